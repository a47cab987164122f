"""The matrix products around the operators, from a latent attention module's own weights."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from .layer import angles
from .releases import refuse
from .weights import matrix, normed_key, turn


@dataclass(frozen=True)
class QueryHeads:
    """Of R tokens, as they meet keys that were projected up to their heads."""

    heads: Tensor
    """[R, H, Dn + Dr]. RoPE has turned the last Dr."""
    compressed: Tensor
    """[R, q_lora_rank], from which the indexer's queries come too."""
    gate: Tensor | None = None
    """[R, H, 1 or v_head_dim]: the logits of the output's gate, in the models that have one."""


@dataclass(frozen=True)
class Queries:
    """Of R tokens, as they meet the cache's rows."""

    latent: Tensor
    """[R, H, Dv]. The keys' up-projection is folded in, so it meets cached latents directly."""
    rope: Tensor
    """[R, H, Dr]."""
    compressed: Tensor
    """[R, q_lora_rank], from which the indexer's queries come too."""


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

    def float_row(self) -> Tensor:
        """[T, Dv + Dr]: the rows of a float cache."""
        projected = self.attention.kv_a_proj_with_mqa(self.hidden)
        row, latent_dim = torch.empty_like(projected), self.attention.kv_lora_rank
        self._norm_latent(projected[:, :latent_dim], row[:, :latent_dim])
        self._turn(self._rope_key(projected[:, latent_dim:]), slice(None), row[:, latent_dim:])
        return row

    def cache_row(self) -> tuple[Tensor, Tensor]:
        """kv_store's latent [T, Dv] and rope_key [T, Dr]."""
        latent, rope_key = self.float_row().tensor_split([self.attention.kv_lora_rank], dim=1)
        return latent, rope_key

    def index_key(self) -> dict[str, Any]:
        """index_key's inputs, but for its slots."""
        indexer = self.attention.indexer
        key = normed_key(indexer.wk(self.hidden), indexer.k_norm)
        return {**key, **self._index_rotation(slice(None))}

    def query_heads(self, rows: slice) -> QueryHeads:
        queries = self._unturned_heads(rows)
        rope = queries.heads[..., self.attention.qk_nope_head_dim :]
        self._turn(rope, rows, rope)
        return queries

    def fold(self, queries: QueryHeads) -> Queries:
        plain, rope = queries.heads.tensor_split([self.attention.qk_nope_head_dim], dim=-1)
        latent = (plain.transpose(0, 1) @ self._up_projections[0]).transpose(0, 1)
        return Queries(latent, rope, queries.compressed)

    def queries(self, rows: slice) -> Queries:
        return self.fold(self.query_heads(rows))

    def index_query(self, rows: slice, queries: Queries | QueryHeads) -> dict[str, Any]:
        """index_query's inputs."""
        indexer = self.attention.indexer
        hidden = self.hidden[rows].to(indexer.weights_proj.weight.dtype)
        return {
            "query": self._index_heads(rows, queries.compressed),
            "head_weights": indexer.weights_proj(hidden),
            "weight_scale": (indexer.n_heads * indexer.head_dim) ** -0.5,
            **self._index_rotation(rows),
        }

    def keys_and_values(self, float_rows: Tensor) -> tuple[Tensor, Tensor]:
        """Cached rows [N, Dv + Dr] projected up to their heads: [N, H, Dn + Dr] and [N, H, Dh]."""
        attention = self.attention
        latent, rope_key = float_rows.tensor_split([attention.kv_lora_rank], dim=1)
        both = self._by_head(attention.kv_b_proj(latent))
        keys, values = both.tensor_split([attention.qk_nope_head_dim], dim=-1)
        if attention.qk_rope_head_dim > 0:
            keys = torch.cat([keys, rope_key[:, None].expand(-1, attention.num_heads, -1)], dim=-1)
        return keys, values

    def unfold(self, attended: Tensor) -> Tensor:
        """Each head's value [R, H, Dh], from sparse_attention's out [R, H, Dv]."""
        return (attended.transpose(0, 1) @ self._up_projections[1].mT).transpose(0, 1)

    def join_heads(self, values: Tensor, gate: Tensor | None = None) -> Tensor:
        """The module's result [R, hidden], from each head's value."""
        if gate is not None:
            values = (values * gate.float().sigmoid()).to(values.dtype)
        return self.attention.o_proj(values.flatten(1))

    def output(self, attended: Tensor) -> Tensor:
        """The module's result [R, hidden], from sparse_attention's out [R, H, Dv]."""
        return self.join_heads(self.unfold(attended))

    @cached_property
    def _up_projections(self) -> tuple[Tensor, Tensor]:
        """Of keys [H, Dn, Dv] and of values [H, Dh, Dv]."""
        attention = self.attention
        per_head = matrix(attention.kv_b_proj, self.hidden).unflatten(0, (attention.num_heads, -1))
        keys, values = per_head.tensor_split([attention.qk_nope_head_dim], dim=1)
        return keys, values

    def _turn(self, vectors: Tensor, rows: slice, out: Tensor) -> None:
        """The main RoPE. It pairs neighbouring dims, then lays pairs out as transformers does."""
        if vectors.shape[-1] > 0:
            halves = vectors.unflatten(-1, (-1, 2)).mT.flatten(-2)
            turn(halves, out=out, cos_sin=self.cos_sin, positions=self.positions[rows], rope="half")

    def _by_head(self, rows: Tensor) -> Tensor:
        return rows.unflatten(-1, (self.attention.num_heads, -1))

    # The other families override these.

    def _norm_latent(self, latent: Tensor, out: Tensor) -> None:
        turn(latent, self.attention.kv_a_layernorm, out)

    def _rope_key(self, projected: Tensor) -> Tensor:
        return projected

    def _unturned_heads(self, rows: slice) -> QueryHeads:
        attention = self.attention
        compressed = turn(attention.q_a_proj(self.hidden[rows]), attention.q_a_layernorm)
        return QueryHeads(self._by_head(attention.q_b_proj(compressed)), compressed)

    def _index_heads(self, rows: slice, compressed: Tensor) -> Tensor:
        indexer = self.attention.indexer
        return indexer.wq_b(compressed).unflatten(-1, (indexer.n_heads, -1))

    def _index_rotation(self, rows: slice) -> dict[str, Any]:
        if self.cos_sin.shape[1] == 0:
            return {}
        return {"cos_sin": self.cos_sin, "positions": self.positions[rows], "rope": self.index_rope}
