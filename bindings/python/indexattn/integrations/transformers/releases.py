"""The releases of transformers that are served, and everything in which they differ."""

import warnings
from collections.abc import Collection
from typing import NoReturn

import torch
import transformers
from torch import Tensor

Release = tuple[int, ...]

OLDEST: Release = (5, 17)
NEWEST: Release = (5, 27)
FOUND: Release = tuple(map(int, transformers.__version__.split(".")[:2]))

INDEXED_LAYER = "indexed_attention" if FOUND >= (5, 18) else "deepseek_sparse_attention"
"""The entry of config.layer_types for a layer that selects, and the key of its mask."""

MASKS_ARE_TOKEN_COUNTS = FOUND >= (5, 26)
"""Whether such a layer's mask is [B, T + 1] running counts of real tokens, or [B, 1, S, T]."""

PACKING_ARGUMENT = "cu_seq_lens_q" if FOUND >= (5, 26) else "position_ids"
"""The argument that tells such a layer where packed sequences begin."""


def cache_arguments(parameters: Collection[str]) -> tuple[str, ...]:
    """The cache's names in a forward pass. Releases that say `cache` take the older name too."""
    return ("cache", "past_key_values") if "cache" in parameters else ("past_key_values",)


def causal_mask(past: int, new: int) -> Tensor:
    """What a stock layer that selects takes as its mask, for one request without padding."""
    if MASKS_ARE_TOKEN_COUNTS:
        return torch.arange(past + new + 1)[None]
    return (torch.arange(past + new) <= past + torch.arange(new)[:, None])[None, None]


def release_note(oldest: Release = OLDEST) -> str:
    first, last = (".".join(map(str, release)) for release in (oldest, NEWEST))
    served = last if first == last else f"{first} to {last}"
    return f"found transformers {transformers.__version__}; served: {served}"


def refuse(what: str, instead: str = "unpatch the model", oldest: Release = OLDEST) -> NoReturn:
    raise NotImplementedError(
        f"indexattn does not serve {what}: {instead} ({release_note(oldest)})"
    )


def check_release(module: str, oldest: Release) -> None:
    """A later release gets a warning here, and a refusal for anything new that it passes."""
    if oldest > FOUND:
        refuse(f"this release's {module}", "upgrade transformers", oldest)
    if FOUND > NEWEST:
        warnings.warn(
            f"indexattn has not been checked against this release's {module}: compare a result "
            f"with the unpatched model's ({release_note(oldest)})",
            stacklevel=4,
        )
