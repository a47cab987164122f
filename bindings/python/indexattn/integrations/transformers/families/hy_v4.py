"""Hy4: the indexer's RoPE is on the last dims, and each head has a sink and a gate."""

from dataclasses import replace
from typing import Any

from ..projections import Projections, QueryHeads
from ..releases import NEWEST
from .latent import LatentLayer


class Hy4Projections(Projections):
    modules = ("HYV4Attention",)

    def _unturned_heads(self, rows: slice) -> QueryHeads:
        gate = self._by_head(self.attention.gate_proj(self.hidden[rows]))
        return replace(super()._unturned_heads(rows), gate=gate)

    def _index_rotation(self, rows: slice) -> dict[str, Any]:
        return {**super()._index_rotation(rows), "rope_last": True}


class Hy4Layer(LatentLayer):
    projections_class = Hy4Projections
    modules = Hy4Projections.modules
    oldest = NEWEST
