"""dots3: rescaled latents, a norm on the RoPE key, and a gate for each head."""

from torch import Tensor

from ..projections import Projections
from ..releases import NEWEST
from .latent import LatentLayer


class Dots3Projections(Projections):
    modules = ("Dots3NoteTextAttention",)

    def _normed(self, latent: Tensor, rope_key: Tensor) -> tuple[Tensor, Tensor]:
        attention = self.attention
        latent = attention.kv_a_layernorm(latent) * attention.kv_lora_scale
        return latent, attention.k_rope_only_layernorm(rope_key)

    def _query_heads(self, rows: slice) -> tuple[Tensor, Tensor, Tensor | None]:
        attention, hidden = self.attention, self.hidden[rows]
        compressed = attention.q_a_layernorm(attention.q_a_proj(hidden)) * attention.q_lora_scale
        heads = self._by_head(attention.q_b_proj(compressed))
        return heads, compressed, self._by_head(attention.g_proj(hidden))


class Dots3Layer(LatentLayer):
    projections_class = Dots3Projections
    modules = Dots3Projections.modules
    oldest = NEWEST
    unpatched_layer_types = ("sliding_attention", "full_attention")
