"""The layers of the models that the demo can imitate."""

from dataclasses import dataclass, replace
from typing import Literal

from . import formats
from .formats import Format

INDEX_DIM = 128
LATENT_DIM = 512
ROPE_DIM = 64
WINDOW = 128
DRAFT_TOKENS = 4
CANDIDATE_BLOCK = 8


@dataclass(frozen=True, kw_only=True)
class Shape:
    """One kind of layer."""

    name: str
    heads: int
    """Of one rank, when eight share the layer."""
    scale: float
    page_size: int
    rope: Literal["half", "interleaved"] | None
    rope_last: bool = False
    eps: float = 1e-6
    ratio: int = 1
    """The tokens of an entry."""
    index_heads: int = 0
    index_format: Format = formats.INDEX_FP8
    hadamard: bool = True
    k: int = 0
    """The tokens or entries that a row selects, if the layer has an indexer."""
    candidate_blocks: int = 0
    """The blocks that one selection leaves for the next to choose among."""


@dataclass(frozen=True, kw_only=True)
class LatentShape(Shape):
    """Every token has a row. Entries, if there are any, serve the indexer alone."""

    row_format: Format
    key_dim: int
    value_dim: int
    """Of a head, once a row is projected up."""


@dataclass(frozen=True, kw_only=True)
class WindowShape(Shape):
    """A row attends to the last tokens, and to entries if it has a format for them."""

    window_format: Format
    entry_format: Format | None = None
    query_norm: bool
    bias: bool = False
    overlap: bool = False


_V4 = WindowShape(
    name="DeepSeek-V4, window only",
    heads=8,
    scale=LATENT_DIM**-0.5,
    page_size=256,
    rope="interleaved",
    rope_last=True,
    window_format=formats.FP8_PLANES,
    query_norm=True,
)
_V4_ENTRIES = replace(_V4, entry_format=formats.FP8_PLANES, bias=True)
_V41 = replace(
    _V4,
    page_size=128,
    eps=1e-20,
    index_heads=32,
    index_format=formats.INDEX_MXFP4,
    hadamard=False,
    k=512,
    window_format=formats.MXFP8,
    entry_format=formats.NVFP4,
    query_norm=False,
)
_V32 = LatentShape(
    name="DeepSeek-V3.2",
    heads=16,
    scale=0.13523378,
    page_size=64,
    rope="half",
    index_heads=64,
    k=2048,
    row_format=formats.FP8_BLOCKS,
    key_dim=192,
    value_dim=128,
)
_GLM = replace(_V32, heads=8, scale=1 / 16, index_heads=32, key_dim=256, value_dim=256)

MODELS: dict[str, tuple[LatentShape | WindowShape, ...]] = {
    "v3.2": (_V32,),
    "v4": (
        _V4,
        replace(_V4_ENTRIES, name="DeepSeek-V4, all entries of 128 tokens", ratio=128),
        replace(
            _V4_ENTRIES,
            name="DeepSeek-V4, the best entries of 4 tokens",
            ratio=4,
            overlap=True,
            index_heads=64,
            k=512,
        ),
    ),
    "v4.1": (
        replace(_V41, name="DeepSeek-V4.1, entries of 2 tokens", ratio=2),
        replace(_V41, name="DeepSeek-V4.1, entries of 1 token", candidate_blocks=2048),
    ),
    "glm-5": (replace(_GLM, name="GLM-5", rope="interleaved"),),
    "glm-5.3-flash": (
        replace(
            _GLM,
            name="GLM-5.3-Flash",
            page_size=256,
            rope=None,
            ratio=4,
            k=512,
            row_format=formats.FP8_BLOCKS_NO_ROPE,
        ),
    ),
}
