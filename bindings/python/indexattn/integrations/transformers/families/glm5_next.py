"""GLM-5.3-Flash: latent rows with no RoPE, which the indexer picks in groups."""

import torch
from torch import Tensor

import indexattn

from ..groups import Groups
from ..index import Index
from ..projections import Projections, QueryHeads
from ..releases import NEWEST
from ..step import Chunk
from ..weights import parameter
from .latent import LatentLayer


class Glm5NextProjections(Projections):
    modules = ("Glm5NextTextAttention",)


class Glm5NextLayer(LatentLayer):
    projections_class = Glm5NextProjections
    modules = Glm5NextProjections.modules
    oldest = NEWEST
    serves_packing = False

    def _store_index_keys(self) -> Index:
        indexer, projections = self.attention.indexer, self.projections
        groups = Groups(self.step, indexer.index_kpool)
        gate_weight = parameter(indexer, "index_kpool_compress_gate")
        keys = groups.compress(
            "index",
            indexattn.index_key(**projections.index_key()),
            torch.nn.functional.linear(projections.hidden, gate_weight),
            parameter(indexer, "index_kpool_compress_ape"),
        )
        return Index(self.step, {"key": keys}, groups)

    def _select(self, chunk: Chunk, queries: QueryHeads) -> Tensor:
        indexer, step = self.attention.indexer, self.step
        budget, size = indexer.index_topk, indexer.index_kpool
        inputs = self.projections.index_query(chunk.rows, queries)
        return step.expand(
            chunk.rows,
            step.column_table,
            budget + size - 1,
            blocks=self.index.best(chunk, inputs, budget // size),
            block_size=size,
            tail=indexer.index_kpool_always_select_tail,
        )
