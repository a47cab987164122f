"""DeepSeek-V3.2 and GLM-5: every head attends to one latent row a token, and an indexer picks them.

The other families with latent rows derive from this layer.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor

import indexattn

from ..cache import Options
from ..index import Index
from ..layer import Layer, joined
from ..projections import Projections, QueryHeads
from ..releases import OLDEST, Release, refuse
from ..step import Chunk, Step

_SCALE_GROUP = 128


class LatentLayer(Layer):
    projections_class: ClassVar[type[Projections]] = Projections
    modules = Projections.modules
    oldest: ClassVar[Release] = OLDEST
    arguments: ClassVar[tuple[str, ...]] = ("prev_topk_indices",)
    serves_packing = True

    def __init__(self, attention: Any, arguments: dict[str, Any], step: Step) -> None:
        super().__init__(attention, arguments, step)
        self.returns_picks = hasattr(attention, "skip_topk")
        self.picks: list[Tensor] = []
        self.projections = self._projections(arguments)
        self.kv_rows = self._store_kv_rows(arguments)[:, :, 0]
        if attention.indexer is not None:
            self.index = self._store_index_keys()
        elif arguments.get("prev_topk_indices") is not None:
            self.shared_picks = arguments["prev_topk_indices"].to(step.call.device).flatten(0, 1)
        else:
            raise ValueError("a layer that shares a selection needs prev_topk_indices")

    @classmethod
    def check(cls, attention: Any, options: Options) -> None:
        if getattr(attention, "q_lora_rank", 0) is None:
            refuse("an indexer whose q_lora_rank is None")
        if options.fp8_cache and attention.kv_lora_rank % _SCALE_GROUP != 0:
            raise ValueError(
                f"patch: fp8_cache needs a kv_lora_rank that is a multiple of {_SCALE_GROUP}, "
                f"got {attention.kv_lora_rank}"
            )

    @property
    def heads(self) -> int:
        return int(self.attention.num_heads)

    def attend(self, chunk: Chunk) -> Tensor:
        queries = self.projections.query_heads(chunk.rows)
        shared = self.attention.indexer is None
        picks = self.shared_picks[chunk.rows] if shared else self._select(chunk, queries)
        if self.returns_picks:
            self.picks.append(picks)
        path = self._path(chunk, picks.shape[1])
        if path == "dense":
            values = self._attend_densely(chunk, queries, picks)
        else:
            values = self._attend_sparsely(chunk, queries, picks, widen=path == "widened")
        return self.projections.join_heads(values, queries.gate)

    def other_results(self) -> tuple[Tensor | None, ...]:
        """Where layers may share a selection, it follows: columns [B, S, k], then -1."""
        if not self.returns_picks:
            return (None,)
        return None, joined(self.picks).unflatten(0, (self.step.call.batch, -1))

    def _path(self, chunk: Chunk, k: int) -> indexattn.PrefillPath:
        attention, options = self.attention, self.step.options
        if self.step.call.new == 1:
            return "direct"
        return options.prefill or indexattn.prefill_path(
            heads=self.heads,
            chunk=chunk.tokens,
            context=chunk.columns,
            byte_cache=options.fp8_cache,
            k=k,
            key_dim=attention.qk_head_dim,
            value_dim=attention.v_head_dim,
            device=self.step.call.device.type,
        )

    def _float_rows(self, chunk: Chunk, dtype: torch.dtype) -> Tensor:
        """The columns that a chunk sees, as [requests * columns, Dv + Dr]."""
        attention, rows = self.attention, self.kv_rows[chunk.requests, : chunk.columns]
        if rows.is_floating_point():
            return rows.flatten(0, 1)
        slots = self.step.numbers(len(rows) * chunk.columns)
        width = attention.kv_lora_rank + attention.qk_rope_head_dim
        floats = rows.new_empty((len(slots), width), dtype=dtype)
        latent, rope_key = floats.tensor_split([attention.kv_lora_rank], dim=1)
        indexattn.kv_load(rows, slots=slots, latent=latent, rope_key=_unless_empty(rope_key))
        return floats

    def _attend_densely(self, chunk: Chunk, queries: QueryHeads, picks: Tensor) -> Tensor:
        """A request's padding counts among its positions here, and no row selects it."""
        attention, device = self.attention, self.step.call.device
        rows = self._float_rows(chunk, queries.heads.dtype)
        keys, values = self.projections.keys_and_values(rows)
        table = self.step.numbers(len(rows)).view(-1, chunk.columns)
        key, value = (
            part.unflatten(0, table.shape)[:, -chunk.tokens :].flatten(0, 1)
            for part in (keys, values)
        )
        prefix = {"key_cache": keys, "value_cache": values, "req_to_token": table}
        return indexattn.extend_attention(
            queries.heads,
            key=key,
            value=value,
            seq_lens=torch.full((len(table),), chunk.columns, device=device),
            extend_lens=torch.full((len(table),), chunk.tokens, device=device),
            selected=picks,
            sinks=getattr(attention, "sinks", None),
            scale=attention.scaling,
            **(prefix if chunk.columns > chunk.tokens else {}),
        )

    def _attend_sparsely(
        self, chunk: Chunk, heads: QueryHeads, picks: Tensor, widen: bool
    ) -> Tensor:
        attention, queries = self.attention, self.projections.fold(heads)
        if widen:
            cache = self._float_rows(chunk, queries.latent.dtype)
        else:
            cache = self.kv_rows[chunk.requests].flatten(0, 1)
        attended = indexattn.sparse_attention(
            queries.latent,
            query_rope=_unless_empty(queries.rope),
            cache=cache,
            slots=self.step.slots(chunk, picks, len(cache)),
            selected_lens=self.step.lens[chunk.rows].clamp(max=picks.shape[1]),
            sinks=getattr(attention, "sinks", None),
            scale=attention.scaling,
            value_dim=attention.kv_lora_rank,
        )
        return self.projections.unfold(attended)

    # The other families override these.

    def _projections(self, arguments: dict[str, Any]) -> Projections:
        embeddings = arguments.get("position_embeddings")
        return self.projections_class(self.attention, arguments["hidden_states"], embeddings)

    def _store_kv_rows(self, arguments: dict[str, Any]) -> Tensor:
        """Returns every token's row, as [B, T, 1, width]."""
        if self.step.options.fp8_cache:
            latent, rope_key = self.projections.cache_row()
            width = indexattn.kv_row_bytes("fp8_blocks", latent.shape[1], rope_key.shape[1])
            rows = latent.new_empty((len(latent), width), dtype=torch.uint8)
            rope_key = _unless_empty(rope_key)
            indexattn.kv_store(latent, rope_key=rope_key, slots=self.step.rows, cache=rows)
        else:
            rows = self.projections.float_row()
        return self.step.memory.append("keys", rows[:, None])

    def _store_index_keys(self) -> Index:
        return Index(self.step, self.projections.index_key())

    def _select(self, chunk: Chunk, queries: QueryHeads) -> Tensor:
        """The columns [R, at most k] that each row attends to."""
        step, rows, k = self.step, chunk.rows, self.attention.indexer.index_topk
        if step.call.columns > k:
            return self.index.best(chunk, self.projections.index_query(rows, queries), k)
        positions = step.numbers(step.call.columns)  # All are picked, so none needs a score.
        seen = positions < step.lens[rows, None]
        return torch.where(seen, positions + step.starts[rows, None], -1).int()


def _unless_empty(rope_part: Tensor) -> Tensor | None:
    return rope_part if rope_part.shape[-1] > 0 else None
