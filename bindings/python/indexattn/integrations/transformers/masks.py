"""A range of keys for each token, in place of transformers' masks."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .releases import MASKS_ARE_TOKEN_COUNTS, refuse


class KeyRanges(NamedTuple):
    """Token (b, s) is column past + s of request b. It sees from starts[b, s] to before ends."""

    starts: Tensor
    ends: Tensor
    past: int


@dataclass(frozen=True)
class Call:
    """The sizes of one forward pass."""

    batch: int
    past: int
    new: int
    device: torch.device

    @staticmethod
    def of(inputs: Tensor, past: int) -> "Call":
        return Call(inputs.shape[0], past, inputs.shape[1], inputs.device)

    @property
    def columns(self) -> int:
        return self.past + self.new

    def causal_ends(self) -> Tensor:
        ends = torch.arange(self.past + 1, self.columns + 1, device=self.device)
        return ends.expand(self.batch, -1)


def padded_ranges(call: Call, mask: Any) -> KeyRanges:
    """From no mask, or from a padding mask [B, past + new]."""
    ends = call.causal_ends()
    if mask is None:
        return KeyRanges(torch.zeros_like(ends), ends, call.past)
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        kind = f"{mask.dim()}-D" if isinstance(mask, Tensor) else type(mask).__name__
        refuse(f"a prepared {kind} attention_mask", "pass the whole model a [batch, tokens] one")
    if mask.shape != (call.batch, call.columns):
        raise ValueError(
            f"attention_mask must have shape [{call.batch}, {call.columns}], got {list(mask.shape)}"
        )
    real = mask.to(call.device, torch.bool)
    if ((real[:, 1:] & ~real[:, :-1]).sum(1) + real[:, 0] > 1).any():
        refuse("padding between tokens in attention_mask", "pad on the left")
    first = real.int().argmax(1, keepdim=True)
    ends = torch.minimum(ends, first + real.sum(1, keepdim=True))
    return KeyRanges(first.expand_as(ends), ends, call.past)


def packed_ranges(call: Call, begins: Tensor) -> KeyRanges:
    """`begins` [B, S] or [1, S] is true at the first token of each sequence."""
    ends = call.causal_ends()
    return KeyRanges((ends - 1).masked_fill(~begins, 0).cummax(1).values, ends, call.past)


def layer_ranges(call: Call, mask: Any) -> KeyRanges:
    """From what reaches an attention module: our ranges, a padding mask or transformers' counts."""
    if isinstance(mask, KeyRanges):
        return KeyRanges(mask.starts.to(call.device), mask.ends.to(call.device), mask.past)
    counts_shape = (call.batch, call.columns + 1)
    if MASKS_ARE_TOKEN_COUNTS and isinstance(mask, Tensor) and mask.shape == counts_shape:
        mask = mask.diff(dim=1)
        if ((mask != 0) & (mask != 1)).any():
            refuse("an attention_mask of counts that do not rise by 0 or 1")
    return padded_ranges(call, mask)
