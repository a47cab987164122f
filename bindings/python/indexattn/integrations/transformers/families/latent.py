"""DeepSeek-V3.2 and GLM-5: every head attends to one latent row a token, and an indexer picks them.

The other families with latent rows derive from this layer.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor

import indexattn

from ..cache import Options
from ..layer import Layer
from ..projections import Projections, Queries
from ..releases import OLDEST, Release, refuse
from ..step import Index, Step

_SCALE_GROUP = 128
_SCALE_BYTES = 4


class LatentLayer(Layer):
    projections_class: ClassVar[type[Projections]] = Projections
    modules = Projections.modules
    oldest: ClassVar[Release] = OLDEST
    arguments: ClassVar[tuple[str, ...]] = ("prev_topk_indices",)
    serves_packing = True

    def __init__(self, attention: Any, arguments: dict[str, Any], step: Step) -> None:
        super().__init__(attention, arguments, step)
        self.picks: list[Tensor] = []
        self.projections = self._projections(arguments)
        self.kv_rows = self._store_kv_rows(arguments).flatten(0, 2)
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

    def attend(self, rows: slice) -> Tensor:
        attention, queries = self.attention, self.projections.queries(rows)
        shared = attention.indexer is None
        picks = self.shared_picks[rows] if shared else self._select(rows, queries)
        self.picks.append(picks)
        attended = indexattn.sparse_attention(
            queries.latent,
            query_rope=queries.rope if attention.qk_rope_head_dim else None,
            cache=self.kv_rows,
            slots=self.step.slots(rows, picks),
            selected_lens=self.step.lens[rows].clamp(max=picks.shape[1]),
            sinks=getattr(attention, "sinks", None),
            scale=attention.scaling,
            value_dim=attention.kv_lora_rank,
        )
        return self.projections.output(attended, queries.gate)

    def other_results(self) -> tuple[Tensor | None, ...]:
        """Where layers may share a selection, it follows: columns [B, S, k], then -1."""
        if not hasattr(self.attention, "skip_topk"):
            return (None,)
        return None, torch.cat(self.picks).unflatten(0, (self.step.call.batch, -1))

    def _projections(self, arguments: dict[str, Any]) -> Projections:
        embeddings = arguments.get("position_embeddings")
        return self.projections_class(self.attention, arguments["hidden_states"], embeddings)

    def _store_kv_rows(self, arguments: dict[str, Any]) -> Tensor:
        """Returns every token's row, as [B, T, 1, width]."""
        latent, rope_key = self.projections.cache_row()
        if self.step.options.fp8_cache:
            (tokens, codes), rope_dim = latent.shape, rope_key.shape[1]
            width = codes + codes // _SCALE_GROUP * _SCALE_BYTES + 2 * rope_dim
            rows = latent.new_empty((tokens, width), dtype=torch.uint8)
            rope_key = rope_key if rope_dim else None
            indexattn.kv_store(latent, rope_key=rope_key, slots=self.step.rows, cache=rows)
        else:
            rows = torch.cat([latent, rope_key], dim=-1)
        return self.step.memory.append("keys", rows[:, None])

    def _store_index_keys(self) -> Index:
        return Index(self.step, self.projections.index_key())

    def _select(self, rows: slice, queries: Queries) -> Tensor:
        inputs = self.projections.index_query(rows, queries)
        return self.index.best_tokens(rows, inputs, self.attention.indexer.index_topk)
