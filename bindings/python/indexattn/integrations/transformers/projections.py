"""The matrix products around the operators, from a latent attention module's own weights."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from .layer import angles
from .releases import refuse


@dataclass(frozen=True)
class Queries:
    """Of R tokens."""

    latent: Tensor
    """[R, H, Dv]. The keys' up-projection is folded in, so it meets cached latents directly."""
    rope: Tensor
    """[R, H, Dr]."""
    compressed: Tensor
    """[R, q_lora_rank], from which the indexer's queries come too."""
    gate: Tensor | None = None
    """[R, H, 1 or v_head_dim]: the logits of the output's gate, in the models that have one."""


def _dense_weight(linear: Any, like: Tensor) -> Tensor:
    """A quantised, adapted or offloaded layer gives its matrix by mapping the identity."""
    if type(linear) is torch.nn.Linear and linear.weight.device == like.device:
        return linear.weight
    return linear(torch.eye(linear.in_features, dtype=like.dtype, device=like.device)).T


def is_one_of(module: Any, class_names: tuple[str, ...]) -> bool:
    """isinstance, for classes of transformers that need not be imported or even exist."""
    return any(
        base.__name__ in class_names and base.__module__.startswith("transformers.models.")
        for base in type(module).__mro__
    )


class Projections:
    """Turns the hidden states [B, S, hidden] of one call into the operators' inputs.

    It serves DeepSeek-V3.2 and GLM-5. Tokens are flattened to B * S rows. Methods that take `rows`
    work on that slice of them, so that a long prompt's queries need not exist all at once.
    """

    modules: ClassVar[tuple[str, ...]] = ("DeepseekV32Attention", "GlmMoeDsaAttention")
    _half_rope_indexers = ("DeepseekV32Attention", "AXK2Attention")

    def __init__(
        self,
        attention: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor] | None,
    ) -> None:
        if not is_one_of(attention, self.modules):
            refuse(f"{type(attention).__name__} through {type(self).__name__}", "use patch")
        self.attention = attention
        self.hidden = hidden_states.flatten(0, 1)
        self.index_rope: Literal["half", "interleaved"] = (
            "half" if is_one_of(attention, self._half_rope_indexers) else "interleaved"
        )
        self.cos_sin = self.hidden[:, :0]
        if attention.qk_rope_head_dim > 0:
            if position_embeddings is None:
                raise TypeError(f"{type(attention).__name__} needs position_embeddings")
            self.cos_sin = angles(position_embeddings, len(hidden_states))
        self.positions = torch.arange(len(self.hidden), device=self.hidden.device)
        """Each token's row of cos_sin."""
        per_head = _dense_weight(attention.kv_b_proj, self.hidden).unflatten(
            0, (attention.num_heads, -1)
        )
        self._key_up, self._value_up = per_head.split(
            [attention.qk_nope_head_dim, attention.v_head_dim], dim=1
        )

    def cache_row(self) -> tuple[Tensor, Tensor]:
        """kv_store's latent [T, Dv] and rope_key [T, Dr]."""
        attention = self.attention
        row = attention.kv_a_proj_with_mqa(self.hidden)
        latent, rope_key = self._normed(
            *row.split([attention.kv_lora_rank, attention.qk_rope_head_dim], dim=-1)
        )
        return latent.to(row.dtype), _turn(rope_key, self.cos_sin).to(row.dtype)

    def index_key(self) -> dict[str, Any]:
        """index_key's inputs, but for its slots."""
        indexer = self.attention.indexer
        key, norm = indexer.wk(self.hidden), indexer.k_norm
        rotation = self._index_rotation(slice(None))
        if norm.weight.device != key.device:  # Offloaded: only its own call fetches the weights.
            return {"key": norm(key.to(norm.weight.dtype)).to(key.dtype), **rotation}
        return {"key": key, "gamma": norm.weight, "beta": norm.bias, "eps": norm.eps, **rotation}

    def queries(self, rows: slice) -> Queries:
        attention = self.attention
        heads, compressed, gate = self._query_heads(rows)
        plain, rope = heads.split([attention.qk_nope_head_dim, attention.qk_rope_head_dim], dim=-1)
        latent = (plain.transpose(0, 1) @ self._key_up).transpose(0, 1)
        rope = _turn(rope, self.cos_sin[rows, None]).to(latent.dtype)
        return Queries(latent, rope, compressed, gate)

    def index_query(self, rows: slice, queries: Queries) -> dict[str, Any]:
        """index_query's inputs."""
        indexer = self.attention.indexer
        hidden = self.hidden[rows].to(indexer.weights_proj.weight.dtype)
        return {
            "query": self._index_heads(rows, queries),
            "head_weights": indexer.weights_proj(hidden),
            "weight_scale": (indexer.n_heads * indexer.head_dim) ** -0.5,
            **self._index_rotation(rows),
        }

    def output(self, attended: Tensor, gate: Tensor | None = None) -> Tensor:
        """The module's result [R, hidden], from sparse_attention's out [R, H, Dv]."""
        values = (attended.transpose(0, 1) @ self._value_up.transpose(1, 2)).transpose(0, 1)
        if gate is not None:
            values = (values * gate.float().sigmoid()).to(values.dtype)
        return self.attention.o_proj(values.flatten(1))

    # The other families override these.

    def _by_head(self, rows: Tensor) -> Tensor:
        return rows.unflatten(-1, (self.attention.num_heads, -1))

    def _normed(self, latent: Tensor, rope_key: Tensor) -> tuple[Tensor, Tensor]:
        return self.attention.kv_a_layernorm(latent), rope_key

    def _query_heads(self, rows: slice) -> tuple[Tensor, Tensor, Tensor | None]:
        """The queries [R, H, D] before RoPE, then Queries' `compressed` and `gate`."""
        attention = self.attention
        compressed = attention.q_a_layernorm(attention.q_a_proj(self.hidden[rows]))
        return self._by_head(attention.q_b_proj(compressed)), compressed, None

    def _index_heads(self, rows: slice, queries: Queries) -> Tensor:
        indexer = self.attention.indexer
        return indexer.wq_b(queries.compressed).unflatten(-1, (indexer.n_heads, -1))

    def _index_rotation(self, rows: slice) -> dict[str, Any]:
        if self.cos_sin.shape[1] == 0:
            return {}
        return {"cos_sin": self.cos_sin, "positions": self.positions[rows], "rope": self.index_rope}


def _turn(vectors: Tensor, cos_sin: Tensor) -> Tensor:
    """The main attention's RoPE, which pairs neighbouring dims in every latent family."""
    cos, sin = cos_sin.chunk(2, dim=-1)
    a, b = vectors[..., 0::2], vectors[..., 1::2]
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)
