"""Microseconds per call, as a median. Each candidate is a list of calls that take turns."""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import TypeAlias

import torch

Call: TypeAlias = Callable[[], object]

_GRAPH_US = 3000  # Long enough to hide a replay's own launch.
_CALLS_PER_GRAPH = (4, 200)
_REPLAYS = 7
# Longer calls are timed singly, after idling, since the GPU's clock sags under a steady load.
_LONG_CALL_US = 1000
_LONG_SAMPLES = 3
_IDLE_SECONDS = 0.06
_LAUNCH_CYCLES = 2_000_000  # A host that has just slept takes over 100 µs to launch a new graph.
_QUICK_CALLS = 8
_SPIN_CYCLES_PER_SECOND = 3e9  # More than any GPU counts.

_CPU_ROUNDS = (3, 25)
_CPU_SECONDS = 1.0
_CPU_SAMPLE_SECONDS = 0.01


def _capture(calls: list[Call]) -> torch.cuda.CUDAGraph:
    # torch.cuda.graph would also collect garbage and empty the allocator, which takes far longer.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for call in calls:
            call()
    finally:
        graph.capture_end()
    return graph


def _replay_us(graph: torch.cuda.CUDAGraph, replays: int) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return [1e3 * start.elapsed_time(end) for start, end in itertools.pairwise(events)]


def _gpu_us(calls: list[Call]) -> float:
    calls[-1]()
    estimate = min(_replay_us(_capture(calls[-1:]), 2))
    if estimate > _LONG_CALL_US:
        samples = []
        for call in itertools.islice(itertools.cycle(calls), _LONG_SAMPLES):
            graph = _capture([call])
            time.sleep(_IDLE_SECONDS)
            # The host queues the replay while this spins, so its launch is not in the time.
            torch.cuda._sleep(_LAUNCH_CYCLES)
            samples += _replay_us(graph, 1)
        return statistics.median(samples)
    fewest, most = _CALLS_PER_GRAPH
    wanted = min(max(round(_GRAPH_US / estimate), fewest), most)
    turns = calls * -(-wanted // len(calls))
    return statistics.median(_replay_us(_capture(turns), 1 + _REPLAYS)[1:]) / len(turns)


def _cpu_sample_us(calls: list[Call]) -> float:
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < _CPU_SAMPLE_SECONDS or count == 0:
        calls[count % len(calls)]()
        count += 1
    return 1e6 * elapsed / count


def _cpu_us(candidates: dict[str, list[Call]]) -> dict[str, float]:
    """Candidates alternate, so that a drifting machine slows them alike."""
    for calls in candidates.values():
        calls[0]()
    samples: dict[str, list[float]] = {name: [] for name in candidates}
    fewest, most = _CPU_ROUNDS
    deadline = time.perf_counter() + _CPU_SECONDS
    for done in range(most):
        if done >= fewest and time.perf_counter() > deadline:
            break
        for name, calls in candidates.items():
            samples[name].append(_cpu_sample_us(calls))
    return {name: statistics.median(times) for name, times in samples.items()}


def rehearse(device: torch.device, calls: list[Call]) -> None:
    """Raises if the calls cannot be timed. Some peers also make a schedule on their first call."""
    for call in calls:
        call()
    if device.type == "cuda":
        _capture(calls[:1])


def run_once(device: torch.device, call: Call) -> None:
    """Runs a call as it is timed, which on a GPU is in a graph."""
    if device.type == "cpu":
        call()
    else:
        _replay_us(_capture([call]), 1)


def measure(device: torch.device, candidates: dict[str, list[Call]]) -> dict[str, float]:
    """On a GPU, the current stream must not be the default one, which cannot be captured."""
    if device.type == "cpu":
        return _cpu_us(candidates)
    return {name: _gpu_us(calls) for name, calls in candidates.items()}


def _queued_us(call: Call, count: int, host_seconds: float) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The host queues the calls while this spins, so its own time is left out.
    torch.cuda._sleep(int((count + 1) * host_seconds * _SPIN_CYCLES_PER_SECOND))
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return float(1e3 * start.elapsed_time(end) / count)


def quickly(device: torch.device, call: Call) -> float:
    """A rougher time, in milliseconds of running, with no graph and no turns over caches."""
    call()
    start = time.perf_counter()
    call()
    host_seconds = time.perf_counter() - start
    if device.type == "cpu":
        return 1e6 * host_seconds
    with torch.cuda.device(device):
        once = _queued_us(call, 1, host_seconds)
        count = min(int(_LONG_CALL_US / once), _QUICK_CALLS)
        return min([once, *(_queued_us(call, count, host_seconds) for _ in range(2) if count > 1)])
