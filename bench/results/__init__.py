"""What a run measured, its JSON form, and how that stands against the targets.

The JSON files in this folder are the runs that the manual reports.
"""

import dataclasses
import datetime
import json
from dataclasses import dataclass, field
from pathlib import Path

from ..cases import Case, listed, parse


def cpu_products(processor: str, tier: str) -> str:
    """What a CPU multiplies: "amx" tiles, "pairs" of bf16 on AMD's AVX-512, or "fp32"."""
    if tier == "amx":
        return "amx"
    return "pairs" if tier == "avx512" and "AMD" in processor else "fp32"


@dataclass
class Run:
    """One device at one tier and thread count."""

    device_type: str
    processor: str
    tier: str
    processors: int
    torch_version: str
    times: dict[str, float] = field(default_factory=dict)
    """Microseconds, by the name of the case."""
    peer_times: dict[str, dict[str, float]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    """The error of each case that raised or gave a wrong result. It may have a time as well."""
    date: str = field(default_factory=lambda: datetime.date.today().isoformat())

    @property
    def title(self) -> str:
        threads = f", {self.processors} thread{'s' * (self.processors > 1)}"
        return f"{self.processor}, {self.tier}{threads * (self.device_type == 'cpu')}"

    @property
    def has_targets(self) -> bool:
        """Whether this is the hardware that the musts and goals are for."""
        on_h100 = "H100" in self.processor and self.tier == "sm_90a"
        return on_h100 or self.tier in ("avx512", "amx")

    def cases(self) -> list[Case]:
        """Those that were timed and right."""
        known, good = listed(self.device_type), [n for n in self.times if n not in self.failed]
        extra = [parse(name) for name in good if name not in known]
        return [case for name, case in known.items() if name in good] + extra

    def speedup(self, case: Case) -> float | None:
        """Over the recorded peer on an H100, and over the same run's baseline on a CPU."""
        timed = self.peer_times.get(case.name, {}).get(case.targets.get("baseline", ""))
        theirs = case.target("peer_us") if "H100" in self.processor else timed
        return theirs and theirs / self.times[case.name]

    def bounds(self, case: Case) -> tuple[float | None, float | None]:
        """The must and the goal: times on a GPU, speedups on a CPU."""
        if self.device_type == "cuda":
            return case.target("must_us"), case.target("goal_us")
        if not self.has_targets:
            return None, None
        products = cpu_products(self.processor, self.tier)
        prefix = f"{products}_" if f"{products}_must" in case.targets else ""
        return case.target(f"{prefix}must"), case.target(f"{prefix}goal")

    def relative_time(self, case: Case) -> float | None:
        if not case.versus or any(name not in self.times for name in case.versus):
            return None
        low, high = parse(case.versus[0]), parse(case.versus[-1])
        along = (case.requests - low.requests) / ((high.requests - low.requests) or 1)
        line = self.times[low.name] + along * (self.times[high.name] - self.times[low.name])
        return self.times[case.name] / line

    def verdict(self, case: Case) -> str:
        """Either "goal", "met" or "missed", or nothing where no target applies."""
        relative, limit = self.relative_time(case), case.target("at_most")
        if relative is not None and limit is not None:
            return "met" if relative <= limit else "missed"
        (must, goal), speedup = self.bounds(case), self.speedup(case)
        if must is None or goal is None or speedup is None or not self.has_targets:
            return ""
        if self.device_type == "cuda":
            reached = [self.times[case.name] <= bound for bound in (must, goal)]
        else:
            reached = [speedup >= bound for bound in (must, goal)]
        return ("missed", "met", "goal")[sum(reached)]


def save(runs: list[Run], path: Path) -> None:
    path.write_text(json.dumps([dataclasses.asdict(run) for run in runs], indent=1) + "\n")


def load(paths: list[Path]) -> list[Run]:
    """Joins the runs of one machine and tier. A later file's time replaces an earlier one's."""
    runs: dict[str, Run] = {}
    for run in (Run(**fields) for path in paths for fields in json.loads(path.read_text())):
        joined = runs.setdefault(run.title, run)
        earlier = {name: why for name, why in joined.failed.items() if name not in run.times}
        joined.failed = earlier | run.failed
        joined.date = max(joined.date, run.date)
        joined.times |= run.times
        joined.peer_times |= run.peer_times
        skipped = joined.skipped | run.skipped
        joined.skipped = {name: why for name, why in skipped.items() if name not in joined.times}
    return list(runs.values())
