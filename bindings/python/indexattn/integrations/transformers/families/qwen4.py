"""Qwen4: an index key is the mean of a group of tokens, and each head's result has a gate."""

from typing import Any

import torch
from torch import Tensor

from ..groups import Groups
from ..index import Index
from ..step import Chunk, Step
from ..weights import normed_key, turn
from .grouped import GroupedLayer


class QwenLayer(GroupedLayer):
    modules = ("Qwen4TextAttention", "Qwen4MoeTextAttention", "Qwen4ExpTextAttention")

    def __init__(self, attention: Any, arguments: dict[str, Any], step: Step) -> None:
        super().__init__(attention, arguments, step)
        indexer = attention.indexer
        heads = indexer.index_qk_proj(self.hidden).unflatten(-1, (indexer.index_n_heads + 1, -1))
        self.index_heads, groups = heads[:, :-1], Groups(step, indexer.compress_ratio)
        keys = normed_key(groups.compress("index", heads[:, -1]), indexer.k_layernorm)
        self.index = Index(step, {**keys, **self._first_tokens_rotation(groups)}, groups)

    def _first_tokens_rotation(self, groups: Groups) -> dict[str, Any]:
        """A group takes its first token's angles. Those are kept, as images have their own."""
        step, earlier = self.step, groups.ratio - 1
        cos_sin = groups.recent("angles", self.cos_sin, earlier)
        before = cos_sin.shape[1] - step.call.new
        firsts = step.rows + (step.requests + 1) * before - earlier
        positions = torch.where(groups.ids >= 0, firsts, -1)
        return {"cos_sin": cos_sin.flatten(0, 1), "positions": positions, "rope": "half"}

    def query_and_gate(self, rows: slice) -> tuple[Tensor, Tensor | None]:
        both = self.by_head(self.attention.q_proj(self.hidden[rows]))
        return both[:, 0::2], both[:, 1::2].sigmoid()

    def select(self, chunk: Chunk) -> Tensor:
        indexer, rows = self.attention.indexer, chunk.rows
        budget, size = indexer.token_budget, indexer.compress_ratio
        heads = turn(self.index_heads[rows], indexer.q_layernorm, **self.rotation(rows))
        best = self.index.best(chunk, self.index_query(heads), budget // size)
        return self.step.expand(
            rows, self.slot_table, budget + size - 1, blocks=best, block_size=size, tail=True
        )
