"""Calls operators on a device, and keeps each stage's time and its worst error."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

import indexattn

from .device import Buffer, Device
from .numbers import Array

Outputs: TypeAlias = Mapping[str, tuple[DTypeLike, tuple[int, ...]]]

_SAMPLED_ROWS = 4
_TIMED_RUNS = 5
_SECONDS_PER_STAGE = 0.2  # A stage is not run again once it has taken this long.


class Stages:
    """A stage is named by its operator, and then by what tells it from that operator's others."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.step: str | None = None
        """The step under way. Nothing is timed or checked while it is None."""
        self.seconds: dict[str, dict[str, float]] = {}
        """Of each stage, in each step that ran it."""
        self.errors: dict[str, tuple[float, float]] = {}
        """Each checked stage's largest error, or NaN if any was, and its limit."""

    def run(
        self,
        stage: str,
        first: Array | Buffer,
        outputs: Outputs,
        **arguments: Any,
    ) -> list[Array]:
        """Arrays are copied to the device and outputs back, which is not timed."""
        device, operator = self.device, getattr(indexattn, stage.split()[0])
        for name, value in arguments.items():
            if isinstance(value, np.ndarray):
                arguments[name] = device.upload(value)
        results = {name: device.empty(dtype, *shape) for name, (dtype, shape) in outputs.items()}
        arguments |= {"stream": device.stream, **results}
        uploaded = first if isinstance(first, Buffer) else device.upload(first)
        _, preferred = indexattn.workspace_size(operator, uploaded, **arguments)
        workspace = device.empty(np.uint8, preferred)
        # A second compress would find its own tokens in the rings. The rest change nothing.
        runs = 1 if self.step is None or stage.startswith("compress") else _TIMED_RUNS
        times: list[float] = []
        while len(times) < runs and sum(times) < _SECONDS_PER_STAGE:
            start = time.perf_counter()
            operator(uploaded, workspace=workspace, **arguments)
            device.wait()
            times.append(time.perf_counter() - start)
        indexattn.check_faults()
        if self.step is not None:
            self.seconds.setdefault(stage, {})[self.step] = min(times)
        return [result.download() for result in results.values()]

    def sample(self, rows: Array) -> list[int]:
        """Those of the rows that are checked."""
        if self.step is None or len(rows) == 0:
            return []
        return np.unique(rows[np.linspace(0, len(rows) - 1, _SAMPLED_ROWS, dtype=int)]).tolist()

    def check(
        self, stage: str, limit: float, rows: Iterable[int], error_of: Callable[[int], float]
    ) -> None:
        for row in rows:
            worst, _ = self.errors.get(stage, (0.0, limit))
            self.errors[stage] = float(np.maximum(worst, error_of(row))), limit

    def failed(self) -> list[str]:
        return [stage for stage, (error, limit) in self.errors.items() if not error <= limit]
