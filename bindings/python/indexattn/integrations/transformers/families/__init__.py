"""An adapter for each family of models."""

from ..layer import Layer
from .axk2 import Axk2Layer
from .dots3_note import Dots3Layer
from .latent import LatentLayer
from .mistral_large4 import MistralLayer

FAMILIES: tuple[type[Layer], ...] = (
    LatentLayer,
    Axk2Layer,
    Dots3Layer,
    MistralLayer,
)
