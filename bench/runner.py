"""Times and checks cases on one device, and prints each as it finishes."""

import contextlib
import functools
import gc
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

import indexattn

from . import report, timing
from .cases import Case
from .checks import CHECKS, Wrong
from .data import PAGE_SIZE, Arguments, Data, Unavailable
from .peers import PEERS, Peer, matmul
from .results import Run
from .workloads import BUILDERS, operator_of

_OURS = "indexattn"
_FAILURES = (Wrong, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
# The peers are written for DeepSeek-V3.2, and for rows of one length with no window.
_PLAIN_TAGS = {"bf16", "fp8", "clustered", "real", "token_table", "verify", "extend", "trim"}


class Runner:
    def __init__(self, device: str, selection: Path | None, with_peers: bool) -> None:
        self.device = torch.device(indexattn.info(device).device)
        self.data = Data(self.device, selection)
        self.with_peers = with_peers
        self.failures = 0

    def _peers(self, case: Case) -> list[Peer]:
        uneven = case.tags - _PLAIN_TAGS or case.window or case.width > case.context
        uneven = uneven or case.live or case.page != PAGE_SIZE
        # A listed case with no target of its own is there to be compared with other cases.
        only_a_reference = case.targets and not case.targets.keys() & {"peer", "baseline"}
        if uneven or only_a_reference or not self.with_peers:
            return []
        return [peer for peer in PEERS if peer.serves(case, self.device)]

    def _time_and_check(self, case: Case, run: Run) -> None:
        torch.manual_seed(0)
        turns = BUILDERS[case.operator](case, self.data)
        self._time(case, turns, run)
        call = functools.partial(operator_of(case), **turns[-1])
        CHECKS[case.operator](functools.partial(timing.run_once, self.device, call), **turns[-1])

    def _time(self, case: Case, turns: list[Arguments], run: Run) -> None:
        candidates: dict[str, list[timing.Call]] = {
            _OURS: [functools.partial(operator_of(case), **arguments) for arguments in turns]
        }
        if "alternating" in case.tags:
            self._time_alternating(case, candidates[_OURS], run)
            return
        work_ratios = {}
        for peer in self._peers(case):
            calls = [call for arguments in turns if (call := peer.bind(case, arguments))]
            if not calls:
                continue
            try:
                timing.rehearse(self.device, calls)
            except (AssertionError, RuntimeError, ValueError) as error:
                print(f"{case.name}: {peer.name} refused it, {error!r:.200}", flush=True)
                continue
            candidates[peer.name], work_ratios[peer.name] = calls, peer.work_ratio(case)
        times = timing.measure(self.device, candidates)
        indexattn.check_faults()
        run.times[case.name] = times[_OURS]
        run.peer_times[case.name] = {
            name: times[name] * ratio for name, ratio in work_ratios.items()
        }

    def _time_alternating(self, case: Case, ours: list[timing.Call], run: Run) -> None:
        """Two thread pools would fight over the cores, and take longer in turns than apart."""
        if self.device.type != "cpu":
            raise Unavailable("alternating is for the CPU")
        theirs = matmul()
        in_turns: list[timing.Call] = [functools.partial(_both, theirs, call) for call in ours]
        times = timing.measure(self.device, {"both": in_turns, _OURS: ours, "matmul": [theirs]})
        run.times[case.name] = times["both"]
        run.peer_times[case.name] = {"the two apart": times[_OURS] + times["matmul"]}

    @contextlib.contextmanager
    def _ready_to_time(self) -> Iterator[None]:
        with contextlib.ExitStack() as scope:
            if self.device.type == "cuda":
                scope.enter_context(torch.cuda.device(self.device))
                scope.enter_context(torch.cuda.stream(torch.cuda.Stream()))
            gc.disable()  # Collecting an old graph during a capture would break the capture.
            scope.callback(gc.enable)
            yield

    def run(self, cases: list[Case]) -> Iterator[Run]:
        """Yields the same Run after each case, so that it can be saved as it grows."""
        info = indexattn.info(self.device)
        run = Run(self.device.type, info.name, info.tier, info.processors, str(torch.__version__))
        print(run.title, flush=True)
        with self._ready_to_time():
            for number, case in enumerate(cases, 1):
                try:
                    with (
                        _status(f"[{number}/{len(cases)}] {case.name}"),
                        _at_tier_of(case, info.tier),
                    ):
                        self._time_and_check(case, run)
                    print(report.line(run, case), flush=True)
                except (Unavailable, torch.OutOfMemoryError) as reason:
                    run.times.pop(case.name, None)
                    run.skipped[case.name] = str(reason).partition(". ")[0]
                    print(f"{case.name}: skipped, {run.skipped[case.name]}", flush=True)
                except _FAILURES as error:
                    self.failures += 1
                    run.failed[case.name] = f"{error!r:.200}"
                    if case.name in run.times:
                        print(report.line(run, case))
                    print(f"{case.name}: FAILED, {error}", flush=True)
                yield run
        print(report.summary(run), flush=True)


@contextlib.contextmanager
def _status(words: str) -> Iterator[None]:
    """On a terminal, a line that the result then replaces."""
    shown = sys.stderr.isatty()
    print(words * shown, end="", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        print("\r\x1b[K" * shown, end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _at_tier_of(case: Case, usual: str) -> Iterator[None]:
    if "sm_80" not in case.tags or usual != "sm_90a":
        yield
        return
    indexattn.set_max_tier("sm_80")
    try:
        yield
    finally:
        indexattn.set_max_tier(usual)


def _both(first: timing.Call, second: timing.Call) -> None:
    first()
    second()
