"""What the shared forward pass asks of a family's adapter."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from .cache import Options
from .releases import INDEXED_LAYER, NEWEST, PACKING_ARGUMENT, Release
from .step import Chunk, Step


class Layer(ABC):
    """One call of an attention module. Making it stores the new tokens' keys."""

    modules: ClassVar[tuple[str, ...]]
    """The names of the attention classes that it serves."""
    oldest: ClassVar[Release] = NEWEST
    layer_types: ClassVar[tuple[str, ...]] = (INDEXED_LAYER,)
    """The entries of config.layer_types that it serves."""
    unpatched_layer_types: ClassVar[tuple[str, ...]] = ()
    """Those that stay transformers' own."""
    arguments: ClassVar[tuple[str, ...]] = ()
    """The arguments that it reads, beyond those of every family."""
    counts_name: ClassVar[str] = INDEXED_LAYER
    """The key of the token counts, if the stock decoder hands a layer all of its masks."""
    packing_argument: ClassVar[str] = PACKING_ARGUMENT
    serves_fp8_cache: ClassVar[bool] = False
    serves_packing: ClassVar[bool] = False
    positions_skip_padding: ClassVar[bool] = False
    """Whether the decoder's default position_ids count from each request's first token."""

    def __init__(self, attention: Any, arguments: dict[str, Any], step: Step) -> None:
        self.attention, self.step = attention, step

    @classmethod
    def check(cls, attention: Any, options: Options) -> None:
        """Refuses sizes or options that are not served."""
        name = type(attention).__name__
        if options.fp8_cache and not cls.serves_fp8_cache:
            raise ValueError(f"patch: {name} has no fp8_cache, as its keys and values are separate")
        if options.prefill not in (None, "direct"):
            raise ValueError(f"patch: {name} has no {options.prefill} prefill, only a direct one")

    @property
    def heads(self) -> int:
        return int(self.attention.config.num_attention_heads)

    @abstractmethod
    def attend(self, chunk: Chunk) -> Tensor:
        """The module's output [R, hidden] for a chunk of the rows. Chunks come in order."""

    def other_results(self) -> tuple[Tensor | None, ...]:
        """What the module returns after its output, beginning with the attention matrix."""
        return (None,)


def joined(parts: list[Tensor]) -> Tensor:
    """torch.cat, which would copy a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def angles(position_embeddings: tuple[Tensor, Tensor], batch: int) -> Tensor:
    """cos_sin with a row for each token, from tables that hold each angle in both halves."""
    halves = torch.cat([table.chunk(2, dim=-1)[0] for table in position_embeddings], dim=-1)
    return halves.expand(batch, -1, -1).flatten(0, 1)
