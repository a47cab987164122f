"""What the checks share: the sample, the comparisons, and the simplest references."""

import random

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..timing import Call

_RANDOM_ROWS = 3
# Twice the manual's bounds, which are against float64 on rows rounded as the kernel rounds them.
_TOLERANCES = {torch.bfloat16: 1e-2, torch.float32: 2e-5}


class Wrong(Exception):
    """A result differs from its reference; the message says where."""


def sample(rows: int) -> list[int]:
    return sorted({0, rows - 1, *random.Random(rows).choices(range(rows), k=_RANDOM_ROWS)})


def run_afresh(run: Call, *outputs: Tensor | None) -> None:
    for output in outputs:
        if output is not None:
            output.fill_(torch.nan if output.is_floating_point() else -2)
    run()


def require_equal(what: str, got: Tensor, wanted: Tensor) -> None:
    if not torch.equal(got, wanted.to(got.dtype)):
        raise Wrong(f"{what} differs from its reference")


def require_near(what: str, got: Tensor, wanted: Tensor, bound: Tensor) -> None:
    error = (got.float() - wanted).norm()
    if not error <= bound:
        raise Wrong(f"{what} is off by {error.item():.3g}, where {bound.item():.3g} is allowed")


def require_close(what: str, got: Tensor, wanted: Tensor, tolerance: float | None = None) -> None:
    require_near(what, got, wanted, (tolerance or _TOLERANCES[got.dtype]) * wanted.norm())


def slots_of(positions: Tensor, pages: Tensor, page_size: int) -> Tensor:
    return pages[positions // page_size].long() * page_size + positions % page_size


def require_list(what: str, got: Tensor, wanted: Tensor) -> None:
    """`got` is `wanted`, and then padding."""
    require_equal(what, got, pad(wanted, (0, max(len(got) - len(wanted), 0)), value=-1))


def attention(logits: Tensor, values: Tensor, sinks: Tensor | None = None) -> Tensor:
    """Logits are [..., heads, keys], values [..., keys, Dv] and sinks [heads]."""
    if sinks is None:
        return logits.softmax(-1) @ values
    return torch.cat([logits, sinks[:, None]], -1).softmax(-1)[..., :-1] @ values
