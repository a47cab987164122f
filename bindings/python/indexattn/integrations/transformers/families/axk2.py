"""A.X-K2: one projection gives each head's query and the gate of its output."""

import torch
from torch import Tensor

from ..projections import Projections
from ..releases import NEWEST
from .latent import LatentLayer


class Axk2Projections(Projections):
    modules = ("AXK2Attention",)

    def _query_heads(self, rows: slice) -> tuple[Tensor, Tensor, Tensor | None]:
        attention = self.attention
        raw = attention.q_a_proj(self.hidden[rows])
        normed = attention.q_a_layernorm(raw)
        both = self._by_head(attention.q_gate_proj(torch.cat([normed, raw], dim=-1)))
        heads, gate = both.split([attention.qk_head_dim, attention.v_head_dim], dim=-1)
        return heads, normed, gate


class Axk2Layer(LatentLayer):
    projections_class = Axk2Projections
    modules = Axk2Projections.modules
    oldest = NEWEST
