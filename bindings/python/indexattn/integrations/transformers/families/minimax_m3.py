"""MiniMax-M3: each KV head has an index head of its own, which picks blocks of tokens."""

from typing import Any

from torch import Tensor

from ..cache import Options
from ..index import Index
from ..releases import refuse
from ..step import Chunk, Step
from ..weights import normed_key, turn
from .grouped import GroupedLayer


class MiniMaxLayer(GroupedLayer):
    modules = ("MiniMaxM3VLAttention",)
    unpatched_layer_types = ("full_attention",)

    def __init__(self, attention: Any, arguments: dict[str, Any], step: Step) -> None:
        super().__init__(attention, arguments, step)
        indexer = attention.indexer
        keys = normed_key(indexer.k_proj(self.hidden), indexer.k_norm)
        self.index = Index(step, {**keys, **self.rotation(slice(None))})

    @classmethod
    def check(cls, attention: Any, options: Options) -> None:
        super().check(attention, options)
        if attention.indexer.num_heads != attention.config.num_key_value_heads:
            refuse("a MiniMax-M3 whose index_n_heads differs from its num_key_value_heads")

    def select(self, chunk: Chunk) -> Tensor:
        indexer, rows = self.attention.indexer, chunk.rows
        lists, size = indexer.num_heads, indexer.block_size
        heads = indexer.q_proj(self.hidden[rows]).unflatten(-1, (lists, -1))
        heads = turn(heads, indexer.q_norm, **self.rotation(rows)).flatten(0, 1)[:, None]
        blocks = self.step.integers(len(heads), indexer.topk_blocks)
        self.index.select(
            chunk,
            self.index_query(heads),
            lists,
            no_relu=True,
            k=0,
            block_size=size,
            keep_blocks=min(indexer.local_blocks, indexer.topk_blocks),
            blocks=blocks,
        )
        width = indexer.topk_blocks * size
        slots = self.step.expand(
            rows, self.slot_table, width, lists, blocks=blocks, block_size=size
        )
        return slots.unflatten(0, (-1, lists))
