"""An adapter for each family of models."""

from ..layer import Layer
from .axk2 import Axk2Layer
from .deepseek_v4 import V4Layer
from .dots3_note import Dots3Layer
from .glm5_next import Glm5NextLayer
from .hy_v4 import Hy4Layer
from .latent import LatentLayer
from .minimax_m3 import MiniMaxLayer
from .mistral_large4 import MistralLayer
from .qwen4 import QwenLayer

FAMILIES: tuple[type[Layer], ...] = (
    LatentLayer,
    Axk2Layer,
    Dots3Layer,
    Glm5NextLayer,
    Hy4Layer,
    MiniMaxLayer,
    MistralLayer,
    QwenLayer,
    V4Layer,
)
