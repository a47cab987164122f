"""dots3: rescaled latents, a norm on the RoPE key, and a gate for each head."""

from torch import Tensor

from ..projections import Projections, QueryHeads
from ..releases import NEWEST
from ..weights import turn
from .latent import LatentLayer


class Dots3Projections(Projections):
    modules = ("Dots3NoteTextAttention",)

    def _norm_latent(self, latent: Tensor, out: Tensor) -> None:
        super()._norm_latent(latent, out)
        out.mul_(self.attention.kv_lora_scale)

    def _rope_key(self, projected: Tensor) -> Tensor:
        return turn(projected, self.attention.k_rope_only_layernorm)

    def _unturned_heads(self, rows: slice) -> QueryHeads:
        attention, hidden = self.attention, self.hidden[rows]
        normed = turn(attention.q_a_proj(hidden), attention.q_a_layernorm)
        compressed = normed * attention.q_lora_scale
        heads = self._by_head(attention.q_b_proj(compressed))
        return QueryHeads(heads, compressed, self._by_head(attention.g_proj(hidden)))


class Dots3Layer(LatentLayer):
    projections_class = Dots3Projections
    modules = Dots3Projections.modules
    oldest = NEWEST
    unpatched_layer_types = ("sliding_attention", "full_attention")
