"""Mistral Large 4: queries grow with position, and a layer may lack RoPE or read another's rows."""

from typing import Any

from torch import Tensor

from ..projections import Projections, QueryHeads
from ..releases import NEWEST
from .latent import LatentLayer


class MistralProjections(Projections):
    modules = ("MistralLarge4TextAttention",)

    def __init__(
        self,
        attention: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        position_ids: Tensor,
    ) -> None:
        super().__init__(attention, hidden_states, position_embeddings)
        self.position_ids = position_ids.expand(len(hidden_states), -1).flatten()

    def _scaled(self, owner: Any, heads: Tensor, rows: slice) -> Tensor:
        return owner.softmax_scaling(heads[None], self.position_ids[None, rows], False)[0]

    def _unturned_heads(self, rows: slice) -> QueryHeads:
        heads = self._by_head(self.attention.q_proj(self.hidden[rows]))
        return QueryHeads(self._scaled(self.attention, heads, rows), self.hidden[rows])

    def _index_heads(self, rows: slice, compressed: Tensor) -> Tensor:
        indexer = self.attention.indexer
        heads = indexer.wq_b(indexer.q_input_norm(compressed))
        return self._scaled(indexer, heads.unflatten(-1, (indexer.n_heads, -1)), rows)


class MistralLayer(LatentLayer):
    modules = MistralProjections.modules
    oldest = NEWEST
    arguments = (*LatentLayer.arguments, "shared_kv_states")

    def _projections(self, arguments: dict[str, Any]) -> Projections:
        names = ("hidden_states", "position_embeddings", "position_ids")
        return MistralProjections(self.attention, *(arguments[name] for name in names))

    def _store_kv_rows(self, arguments: dict[str, Any]) -> Tensor:
        attention = self.attention
        shared, kind = arguments["shared_kv_states"], "rope" if attention.use_rope else "nope"
        if attention.is_kv_shared_layer:
            if len(shared[kind]) != 1:
                raise ValueError("shared_kv_states is an unpatched layer's: patch the whole model")
            return shared[kind][0]
        rows = super()._store_kv_rows(arguments)
        if attention.store_full_length_kv:
            shared[kind] = (rows,)
        return rows
