"""DeepSeek-V4: a window of tokens, and in most layers all or the best of the compressed entries."""

from typing import Any, Final

import torch
from torch import Tensor

import indexattn

from ..cache import Options
from ..groups import Groups
from ..index import Index
from ..layer import Layer
from ..step import Chunk, Step
from ..weights import normed_key, parameter, turn

_FORMAT: Final = "fp8_planes"
_SCALE_GROUP = 64
_ROW_ALIGNMENT = 16  # Of the fast kernels' loads.


def _angles(tables: tuple[Tensor, Tensor], batch: int) -> Tensor:
    """cos_sin with a row for each token, from tables that hold each angle twice running."""
    cos_sin = torch.cat([table[..., ::2] for table in tables], dim=-1)
    return cos_sin.expand(batch, -1, -1).flatten(0, 1)


def _rotation(cos_sin: Tensor, positions: Tensor) -> dict[str, Any]:
    return {"cos_sin": cos_sin, "positions": positions, "rope": "interleaved", "rope_last": True}


class V4Projections:
    """Turns the hidden states [B, S, hidden] of one call into the operators' inputs, as rows."""

    def __init__(
        self, attention: Any, hidden_states: Tensor, embeddings: dict[str, tuple[Tensor, Tensor]]
    ) -> None:
        self.attention, self.hidden = attention, hidden_states.flatten(0, 1)
        self.cos_sin = _angles(embeddings[attention.rope_layer_type], len(hidden_states))
        self.rows = torch.arange(len(self.hidden), device=self.hidden.device)

    def token_rows(self) -> Tensor:
        """[T, D]: each token's key, which is its value too."""
        attention, rotation = self.attention, _rotation(self.cos_sin, self.rows)
        return turn(attention.kv_proj(self.hidden), attention.kv_norm, **rotation)

    def compress_inputs(self, owner: Any) -> dict[str, Any]:
        """For the module's compressor, or for its indexer."""
        return {
            "value": owner.kv_proj(self.hidden),
            "gate": owner.gate_proj(self.hidden),
            "bias": parameter(owner, "position_bias"),
            "overlap": self.attention.compressor.indexer is not None,
        }

    def entry_rotation(self, entry_positions: Tensor) -> dict[str, Any]:
        """The RoPE of each row's entry. A row that closes none is padding."""
        rotary = self.attention.compressor.rotary_emb
        cos_sin = _angles(rotary(self.hidden, entry_positions[None], layer_type="compress"), 1)
        return _rotation(cos_sin, torch.where(entry_positions >= 0, self.rows, -1))

    def queries(self, rows: slice) -> tuple[Tensor, Tensor]:
        """The heads [R, H, D], and the rows [R, q_lora_rank] that the indexer's come from too."""
        attention = self.attention
        compressed = turn(attention.q_a_proj(self.hidden[rows]), attention.q_a_norm)
        heads = attention.q_b_proj(compressed).unflatten(-1, (-1, attention.head_dim))
        rotation = _rotation(self.cos_sin, self.rows[rows])
        return turn(heads, attention.q_b_norm, heads, **rotation), compressed

    def index_query(self, rows: slice, compressed: Tensor) -> dict[str, Any]:
        indexer = self.attention.compressor.indexer
        return {
            "query": indexer.q_b_proj(compressed).unflatten(-1, (indexer.num_heads, -1)),
            "head_weights": indexer.scorer.weights_proj(self.hidden[rows]),
            "weight_scale": (indexer.num_heads * indexer.head_dim) ** -0.5,
            **_rotation(self.cos_sin, self.rows[rows]),
        }

    def output(self, rows: slice, attended: Tensor) -> Tensor:
        """The module's result [R, hidden]. It turns sparse_attention's out back, in place."""
        attention = self.attention
        turn(attended, out=attended, inverse=True, **_rotation(self.cos_sin, self.rows[rows]))
        groups = attended.view(len(attended), attention.config.o_groups, -1)
        return attention.o_b_proj(attention.o_a_proj(groups).flatten(1))


class V4Layer(Layer):
    modules = ("DeepseekV4Attention",)
    layer_types = (
        "sliding_attention",
        "compressed_sparse_attention",
        "heavily_compressed_attention",
    )
    serves_fp8_cache = True
    counts_name = "compression"
    packing_argument = "position_ids"
    positions_skip_padding = True

    def __init__(self, attention: Any, arguments: dict[str, Any], step: Step) -> None:
        super().__init__(attention, arguments, step)
        self.projections = projections = V4Projections(
            attention, arguments["hidden_states"], arguments["position_embeddings"]
        )
        rows = self._encoded(projections.token_rows())
        self.window = step.memory.append("keys", rows, keep=attention.sliding_window - 1)
        self.window_table = step.slot_table(self.window.shape[1])
        compressor = attention.compressor
        if compressor is None:
            return
        self.groups = groups = Groups(step, compressor.compress_rate)
        rotation = projections.entry_rotation(groups.positions)
        entries = groups.compress("entry", **projections.compress_inputs(compressor))
        entries = turn(entries, compressor.kv_norm, **rotation)
        self.entries = groups.store("entries", self._encoded(entries))
        if compressor.indexer is not None:
            keys = groups.compress("index", **projections.compress_inputs(compressor.indexer))
            inputs = {**normed_key(keys, compressor.indexer.kv_norm), **rotation}
            self.index = Index(step, inputs, groups)

    @classmethod
    def check(cls, attention: Any, options: Options) -> None:
        super().check(attention, options)
        dim = attention.head_dim
        if options.fp8_cache and (dim % _SCALE_GROUP != 0 or dim == _SCALE_GROUP):
            raise ValueError(
                f"patch: fp8_cache needs a head_dim that is a multiple of {_SCALE_GROUP} and "
                f"more than that, got {dim}"
            )

    def attend(self, chunk: Chunk) -> Tensor:
        attention, step, rows = self.attention, self.step, chunk.rows
        heads, compressed = self.projections.queries(rows)
        window = attention.sliding_window
        pools = {
            **self._pool("", self.window),
            "slots": step.expand(rows, self.window_table, window, window=window),
        }
        if attention.compressor is not None:
            entries = self._entries_seen(chunk, compressed)
            pools |= self._pool("extra_", self.entries[chunk.requests])
            pools["extra_slots"] = step.slots(chunk, entries, len(pools["extra_cache"]))
            pools["extra_lens"] = self.groups.lens[rows].clamp(max=entries.shape[1])
        attended = indexattn.sparse_attention(
            heads, sinks=attention.sinks, scale=attention.scaling, value_dim=heads.shape[2], **pools
        )
        return self.projections.output(rows, attended)

    def _entries_seen(self, chunk: Chunk, compressed: Tensor) -> Tensor:
        """[R, k']: ids of entries, then -1."""
        indexer, lens = self.attention.compressor.indexer, self.groups.lens[chunk.rows]
        if indexer is not None:
            inputs = self.projections.index_query(chunk.rows, compressed)
            return self.index.best(chunk, inputs, indexer.index_topk)
        ids = self.step.integers(len(lens), chunk.columns // self.groups.ratio + 1)
        return indexattn.expand_indices(lens, window=ids.shape[1], indices=ids)

    def _encoded(self, rows: Tensor) -> Tensor:
        """Rows [T, D] as they are cached: [T, 1, width], where each is a page."""
        if not self.step.options.fp8_cache:
            return rows[:, None]
        width = -(-self._row_bytes // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        pages = rows.new_zeros((len(rows), 1, width), dtype=torch.uint8)
        indexattn.kv_store(rows, slots=self.step.rows, **self._pool("", pages[None]))
        return pages

    def _pool(self, prefix: str, stream: Tensor) -> dict[str, Any]:
        """The arguments that name a stream [B, n, 1, width] as a cache."""
        pages = stream.flatten(0, 1)
        if pages.is_floating_point():
            return {f"{prefix}cache": pages}
        return {f"{prefix}cache": pages[..., : self._row_bytes], f"{prefix}cache_format": _FORMAT}

    @property
    def _row_bytes(self) -> int:
        return indexattn.kv_row_bytes(_FORMAT, self.attention.head_dim, 0)
