"""What the families with separate keys and values share, whose heads attend in groups."""

from abc import abstractmethod
from typing import Any

from torch import Tensor

import indexattn

from ..layer import Layer, angles
from ..step import Chunk, Step
from ..weights import turn


class GroupedLayer(Layer):
    def __init__(self, attention: Any, arguments: dict[str, Any], step: Step) -> None:
        super().__init__(attention, arguments, step)
        self.hidden = arguments["hidden_states"].flatten(0, 1)
        self.cos_sin = angles(arguments["position_embeddings"], step.call.batch)
        keys = self.by_head(attention.k_proj(self.hidden))
        keys = turn(keys, attention.k_norm, **self.rotation(slice(None)))
        self.keys = step.memory.append("keys", keys)
        self.values = step.memory.append("values", self.by_head(attention.v_proj(self.hidden)))
        self.slot_table = step.slot_table(step.call.columns)

    def attend(self, chunk: Chunk) -> Tensor:
        attention = self.attention
        query, gate = self.query_and_gate(chunk.rows)
        attended = indexattn.sparse_attention(
            turn(query, attention.q_norm, **self.rotation(chunk.rows)),
            cache=self.keys,
            value_cache=self.values,
            slots=self.select(chunk),
            scale=attention.scaling,
            value_dim=attention.head_dim,
        )
        return attention.o_proj((attended if gate is None else attended * gate).flatten(1))

    def by_head(self, rows: Tensor) -> Tensor:
        return rows.unflatten(-1, (-1, self.attention.head_dim))

    def rotation(self, rows: slice) -> dict[str, Any]:
        return {"cos_sin": self.cos_sin, "positions": self.step.rows[rows], "rope": "half"}

    def index_query(self, heads: Tensor) -> dict[str, Any]:
        """index_query's inputs, for turned heads [R, Hi, D] that all count alike."""
        ones = heads.new_ones(heads.shape[:2])
        return {"query": heads, "head_weights": ones, "weight_scale": 1.0}

    def query_and_gate(self, rows: slice) -> tuple[Tensor, Tensor | None]:
        """The heads [R, H, D] before their norm, and the factors on their results."""
        return self.by_head(self.attention.q_proj(self.hidden[rows])), None

    @abstractmethod
    def select(self, chunk: Chunk) -> Tensor:
        """Slots [R, k], or [R, Hkv, k]."""
