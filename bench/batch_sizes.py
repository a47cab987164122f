"""Times sparse attention at every batch size, and fails if one more row costs too much.

R + 1 rows may take 15% more than their share, which is (R + 1) / R times as long as R rows.
"""

import argparse
import functools
import sys
from collections.abc import Sequence

import torch

import indexattn

from . import cases, timing
from .data import Data
from .workloads import BUILDERS

_MOST_EXCESS = 0.15
_CONTEXT = 8192


def times_by_rows(device: torch.device, heads: int, most_rows: int) -> list[float]:
    """From one row up. Calls take turns over the rows of a larger batch, so their keys are cold."""
    case = cases.parse(f"sparse_attention {2 * most_rows}x1x{_CONTEXT} heads={heads} fp8")
    turns = BUILDERS[case.operator](case, Data(device, None))
    times = []
    for rows in range(1, most_rows + 1):
        shared = {name: turns[0][name][:rows] for name in ("query", "out")}
        calls: list[timing.Call] = [
            functools.partial(indexattn.sparse_attention, **turn | shared | {"slots": slots})
            for turn in turns
            for slots in turn["slots"].split(rows)[: -(-most_rows // rows)]
        ]
        times.append(timing.measure(device, {"ours": calls})["ours"])
    return times


def excesses(times: Sequence[float]) -> dict[int, float]:
    """For each count of rows, what it takes beyond its share of the time of one row fewer."""
    return {
        rows: times[rows - 1] / (times[rows - 2] * rows / (rows - 1)) - 1
        for rows in range(2, len(times) + 1)
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.batch_sizes", description=__doc__)
    add = parser.add_argument
    add("--heads", type=int, nargs="+", default=[16, 128], help="default: 16 and 128")
    add("--rows", type=int, default=256, help="the largest batch (default: 256)")
    add("--all", action="store_true", help="also list the sizes that are fine")
    flags = parser.parse_args(argv)
    if flags.rows < 2 or min(flags.heads) < 1:
        parser.error("--rows must be at least 2, and --heads at least 1")
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")

    worst = 0.0
    for heads in flags.heads:
        with torch.cuda.stream(torch.cuda.Stream()):
            times = times_by_rows(torch.device("cuda"), heads, flags.rows)
        found = excesses(times)
        for rows, excess in found.items():
            if excess > _MOST_EXCESS or flags.all:
                print(f"{heads} heads, {rows} rows: {times[rows - 1]:.1f} us, {excess:+.1%}")
        rows = max(found, key=lambda rows: found[rows])
        print(f"At {heads} heads, the worst step is to {rows} rows: {found[rows]:+.1%}.")
        worst = max(worst, found[rows])
    return int(worst > _MOST_EXCESS)


if __name__ == "__main__":
    sys.exit(main())
