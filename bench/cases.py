"""The cases, which cuda.csv and cpu.csv list with their targets.

A case is named `operator REQUESTSxROWS_EACHxCONTEXT`, then any numbers (`heads=16`) and tags.

cuda.csv gives a peer's recorded time, the floor, the must and the goal, in microseconds on an H100.
cpu.csv gives the must and the goal as speeds relative to a baseline that is timed in the same run.
In both, `at_most` bounds a case's time relative to that of `versus`; for `a|b`, relative to the
line between those two at the case's number of requests.
"""

import csv
import re
from dataclasses import dataclass, field
from pathlib import Path

_NUMBERS = {"heads": 16, "index_heads": 64, "k": 2048, "width": 0, "window": 0}
_NUMBERS |= {"page": 64, "d": 128, "live": 0, "candidates": 0, "ratio": 4}
_TAGS = {"bf16", "fp8", "fp32", "mxfp4", "v41", "no_rope", "misaligned", "after_index_keys"}
_TAGS |= {"uniform", "clustered", "two_values", "zeros", "ascending", "peaked", "real"}
_TAGS |= {"octaves", "outliers", "masked"}
_TAGS |= {"log_uniform", "even", "alternating", "invariant", "full_precision", "sm_80"}
CACHE_FORMAT_TAGS = {"fp8_planes", "mxfp8", "nvfp4"}
_TAGS |= CACHE_FORMAT_TAGS
_METADATA_TAGS = {"token_table", "verify", "extend", "trim"}


@dataclass(frozen=True)
class Case:
    name: str
    operator: str
    requests: int
    rows_each: int
    context: int
    heads: int
    index_heads: int
    k: int
    width: int
    """Of the score matrix and the page table, where that exceeds the context."""
    window: int
    page: int
    d: int
    """Of a head in dense attention."""
    candidates: int
    """The blocks that index_select chooses among, if not all."""
    live: int
    """The requests that are not padding, if not all."""
    ratio: int
    """The tokens of an entry."""
    tags: frozenset[str]
    targets: dict[str, str] = field(default_factory=dict, compare=False)

    @property
    def rows(self) -> int:
        return self.requests * self.rows_each

    @property
    def peer(self) -> str:
        return self.targets.get("peer", "")

    @property
    def versus(self) -> list[str]:
        return self.targets["versus"].split("|") if "versus" in self.targets else []

    def target(self, column: str) -> float | None:
        return float(self.targets[column]) if column in self.targets else None


def parse(name: str, targets: dict[str, str] | None = None) -> Case:
    matched = re.fullmatch(r"(\w+) ([1-9]\d*)x([1-9]\d*)(?:x([1-9]\d*))?((?: \w+(?:=\d+)?)*)", name)
    if not matched:
        raise ValueError(f"a case reads like 'layer 16x1x32768 heads=128', got {name!r}")
    words = [word.partition("=") for word in matched[5].split()]
    numbers = {key: int(value) for key, _, value in words if value}
    tags = frozenset(key for key, _, value in words if not value)
    if unknown := (numbers.keys() - _NUMBERS.keys()) | (tags - _TAGS - _METADATA_TAGS):
        raise ValueError(f"{name!r} has unknown words: {', '.join(sorted(unknown))}")
    requests, rows_each, context = int(matched[2]), int(matched[3]), int(matched[4] or 32768)
    if rows_each > context:
        raise ValueError(f"{name!r} has more rows than context")
    sizes = _NUMBERS | numbers
    sizes["width"] = max(sizes["width"], context)
    return Case(
        name, matched[1], requests, rows_each, context, **sizes, tags=tags, targets=targets or {}
    )


def listed(device_type: str) -> dict[str, Case]:
    with Path(__file__).with_name(f"{device_type}.csv").open(newline="") as file:
        rows = [{key: value for key, value in row.items() if value} for row in csv.DictReader(file)]
    return {row["case"]: parse(row["case"], row) for row in rows}


def matching(device_type: str, patterns: list[str]) -> list[Case]:
    """The cases that any of the regular expressions finds, and those they are compared with."""
    cases = listed(device_type)
    wanted = {name for name in cases if any(re.search(pattern, name) for pattern in patterns)}
    wanted |= {other for name in wanted for other in cases[name].versus}
    return [case for name, case in cases.items() if name in wanted]
