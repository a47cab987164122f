"""A.X-K2: one projection gives each head's query and the gate of its output."""

import torch

from ..projections import Projections, QueryHeads
from ..releases import NEWEST
from ..weights import turn
from .latent import LatentLayer


class Axk2Projections(Projections):
    modules = ("AXK2Attention",)

    def _unturned_heads(self, rows: slice) -> QueryHeads:
        attention = self.attention
        raw = attention.q_a_proj(self.hidden[rows])
        normed = turn(raw, attention.q_a_layernorm)
        both = self._by_head(attention.q_gate_proj(torch.cat([normed, raw], dim=-1)))
        heads, gate = both.split([attention.qk_head_dim, attention.v_head_dim], dim=-1)
        return QueryHeads(heads, normed, gate)


class Axk2Layer(LatentLayer):
    projections_class = Axk2Projections
    modules = Axk2Projections.modules
    oldest = NEWEST
