"""Looks for cliffs among random legal calls, and fails if it finds one.

A call is listed if it disagrees with the same steps in plain PyTorch, if it is slower than they
are, or if it is 16-bit or quantised and takes over 4 times as long as a tuned call with as much
work. Each of the three is timed on one set of inputs, so whatever fits in L2 is warm.
"""

import argparse
import functools
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import torch

import indexattn

from .. import timing
from . import shapes
from .shapes import Shape
from .trials import BUILDERS

_MOST_TIMES_TUNED = 4
# These allow for PyTorch, which rounds every step to the dtype. The test suite has the real bounds.
_TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 1e-4}
# A code that falls the other way moves its number by a sixteenth.
_QUANTISED_TOLERANCE = 2e-2


@dataclass(frozen=True)
class Result:
    shape: Shape
    kernel: str
    error: float
    ours_us: float
    plain_us: float
    tuned_us: float

    @property
    def is_wrong(self) -> bool:
        tolerance = _TOLERANCES[self.shape.dtype]
        if self.shape.operator == "topk":
            tolerance = 0
        elif self.shape.operator == "kv_store" and self.shape.storage != "floats":
            tolerance = _QUANTISED_TOLERANCE
        return not self.error <= tolerance

    @property
    def findings(self) -> list[str]:
        is_bounded = self.shape.dtype != torch.float32 or self.shape.operator == "topk"
        found = {
            "wrong": self.is_wrong,
            "slower than PyTorch": self.ours_us > self.plain_us,
            "far from tuned": is_bounded and self.ours_us > _MOST_TIMES_TUNED * self.tuned_us,
        }
        return [finding for finding, holds in found.items() if holds]

    def __str__(self) -> str:
        times = f"{self.ours_us:.1f} us, PyTorch {self.plain_us:.1f}, tuned {self.tuned_us:.1f}"
        verdict = ", ".join(self.findings) or "fine"
        return f"{self.shape} [{self.kernel}]: {times}, error {self.error:.0e}: {verdict}"


def examine(shape: Shape, device: torch.device) -> Result:
    operator, build = getattr(indexattn, shape.operator), BUILDERS[shape.operator]
    with device:
        trial, tuned = build(shape), build(shapes.nearest_tuned(shape))
    ours_us, tuned_us = (
        timing.quickly(device, functools.partial(operator, **each.arguments))
        for each in (trial, tuned)
    )
    plain_us = timing.quickly(device, trial.plain)
    indexattn.check_faults()
    got, expected = (trial.comparable(each).float() for each in (trial.output, trial.plain()))
    error = float((got - expected).norm() / expected.norm())
    kernel = indexattn.kernel_name(operator, **trial.arguments)
    return Result(shape, kernel, error, ours_us, plain_us, tuned_us)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__)
    add = parser.add_argument
    add("pattern", nargs="?", default="", metavar="REGEX", help="run only the calls that match")
    add("--seed", type=int, default=0)
    add("--calls", type=int, default=300, help="how many to draw (default: 300)")
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--numbers", type=int, help="the most in a tensor (default: 2^27, or 2^22 on the CPU)")
    add("--all", action="store_true", help="also list the calls that are fine")
    flags = parser.parse_args(argv)

    numbers = flags.numbers or 1 << (27 if flags.device.type == "cuda" else 22)
    drawn = shapes.drawn(flags.seed, flags.calls, numbers)
    chosen = [shape for shape in drawn if re.search(flags.pattern, str(shape))]
    torch.manual_seed(flags.seed)
    listed = 0
    for shape in chosen:
        result = examine(shape, flags.device)
        listed += bool(result.findings)
        if result.findings or flags.all:
            print(result, flush=True)
    print(f"{listed} of {len(chosen)} calls have findings on {indexattn.info(flags.device).name}.")
    return 1 if listed or not chosen else 0


if __name__ == "__main__":
    sys.exit(main())
