"""The figures of docs/performance.md and of the README, written from the kept results.

A page's part lies between the lines `<!-- bench: NAME -->` and `<!-- bench: end -->`.
"""

import re
import statistics
from pathlib import Path

from . import chart, results
from .cases import Case
from .report import failures, number, table
from .results import Run

# The groups of the headline and the charts are patterns over the names of cases that have a peer.
_DECODE, _PREFILL = r"\d+x[1-4]x\d+", r"1x4096x\d+"
_HEADLINE = {
    "Decode layer, 128 heads": f"layer {_DECODE} heads=128",
    "Decode layer, 16 heads": f"layer {_DECODE} heads=16",
    "Prefill, selection": f"index_select {_PREFILL}",
    "Prefill, attention": f"(sparse_attention|byte_prefill) {_PREFILL}",
    "DeepSeek-V4's attention, decode": f"two_pools {_DECODE}",
    "DeepSeek-V4's attention, prefill": f"two_pools {_PREFILL}",
}
_CHARTS = {
    "layer": ("One decode layer (score, select, attend)", f"layer {_DECODE}"),
    "prefill": ("Prefill", f"(index_select|sparse_attention|byte_prefill) {_PREFILL}"),
    "v4": ("DeepSeek-V4's attention", "two_pools"),
}
_STAGES = [
    "index_scores 1x1x131072 index_heads=64",
    "index_scores 64x1x32768 index_heads=64",
    "index_scores 64x1x32768 index_heads=64 mxfp4",
    "index_scores 1x4096x131072 index_heads=64",
    "topk 1x1x131072",
    "topk 64x1x32768",
    "topk 4096x1x32768",
    "sparse_attention 1x1x32768 heads=128 fp8",
    "sparse_attention 64x1x32768 heads=128 fp8",
    "sparse_attention 1x1x32768 heads=16 fp8",
    "sparse_attention 64x1x32768 heads=16 fp8",
    "sparse_attention 1x4096x32768 heads=128 bf16",
    "grouped_heads 64x1x32768 heads=64",
    "selected_dense 1x8192x8192 heads=16",
    "extend_attention 1x16384x16384 heads=32",
    "extend_attention 64x1x8192 heads=32",
    "batch_metadata 64x1x131072",
    "index_key 1x16384",
    "kv_store 1x16384 fp8",
    "kv_load 1x32768 fp8",
    "norm_rope 1x4096 heads=64",
    "compress 1x16384",
]
_LIBRARIES = "best chain|DeepGEMM|SGLang|FlashMLA|FlashInfer|cuDNN"
_CPU_LAYER = "layer 4x1x32768 heads=16"


def _with_peers(run: Run, pattern: str) -> list[Case]:
    found = [case for case in run.cases() if re.match(rf"{pattern}\b", case.name)]
    return [case for case in found if run.speedup(case)]


def _speedups(run: Run, cases: list[Case]) -> tuple[str, str]:
    """Their geometric mean, and their range."""
    speedups = [run.speedup(case) or 0 for case in cases]
    extremes = dict.fromkeys(number(each, "×") for each in (min(speedups), max(speedups)))
    return number(statistics.geometric_mean(speedups), "×"), " to ".join(extremes)


def _headline(run: Run) -> str:
    rows = []
    for work, pattern in _HEADLINE.items():
        if cases := _with_peers(run, pattern):
            peers = sorted(set(re.findall(_LIBRARIES, " ".join(case.peer for case in cases))))
            mean, extremes = _speedups(run, cases)
            about = {"On an H100": work, "Against": ", ".join(peers)}
            rows.append(about | {"Speedup": mean, "Range": extremes, "Cases": str(len(cases))})
    return table(rows)


def _stages(run: Run) -> str:
    cases = {case.name: case for case in run.cases()}
    rows = [
        {
            "Case": case.name,
            "µs": number(run.times[case.name]),
            "Floor, µs": case.targets.get("floor_us", ""),
            "Peer": case.peer,
            "Peer, µs": case.targets.get("peer_us", ""),
            "Speedup": number(run.speedup(case), "×"),
        }
        for case in (cases[name] for name in _STAGES if name in cases)
    ]
    return table(rows)


def _losses(run: Run) -> str:
    rows = []
    for case in run.cases():
        peers = dict(run.peer_times.get(case.name, {}))
        if recorded := case.target("peer_us"):
            peers[case.peer] = min(recorded, peers.get(case.peer, recorded))
        ours = run.times[case.name]
        peer, theirs = min(peers.items(), key=lambda each: each[1], default=("", ours))
        if theirs < ours:
            times = {"µs": number(ours), "Peer": peer, "Peer, µs": number(theirs)}
            rows.append({"Case": case.name, **times, "Speedup": number(theirs / ours, "×")})
    return table(sorted(rows, key=lambda row: row["Speedup"]))


def _other_tier(run: Run) -> list[str]:
    if not (cases := _with_peers(run, f"layer {_DECODE}")):
        return []
    mean, extremes = _speedups(run, cases)
    return [
        f"Held to the tier `{run.tier}`, the H100 runs the decode layer at {mean} the speed of the "
        f"best chain, which keeps Hopper's instructions ({extremes}; measured on {run.date})."
    ]


def _cpus(runs: list[Run]) -> str:
    def cell(run: Run, case: Case) -> str:
        if case not in run.cases():
            return ""
        speedup = number(run.speedup(case), "×")
        ms = run.times[case.name] / 1000
        return (number(ms) if ms >= 1 else f"{ms:.3f}") + (speedup and f" ({speedup})")

    parts = []
    for processor in dict.fromkeys(run.processor for run in runs):
        own = [run for run in runs if run.processor == processor]
        cases = {case.name: case for run in own for case in run.cases() if run.speedup(case)}
        rows = [
            {"Case": name, "Baseline": case.targets["baseline"]}
            | {run.title.removeprefix(f"{processor}, "): cell(run, case) for run in own}
            for name, case in cases.items()
        ]
        dates = " and ".join(sorted({run.date for run in own}))
        parts += [f"{processor}, measured on {dates}:", table(rows)]
    return "\n\n".join(parts + [line for run in runs for line in failures(run)])


def _cpu_headline(runs: list[Run]) -> str:
    speedups = {
        run.tier: number(run.speedup(case), "×")
        for run in runs
        for case in _with_peers(run, f"{_CPU_LAYER}$")
        if run.processors == 1
    }
    said = " and ".join(f"{speedup} (`{tier}`)" for tier, speedup in speedups.items())
    return (
        said and f"On one CPU core, a decode layer runs at {said} the speed of PyTorch's operators."
    )


def _rewrite(page: Path, parts: dict[str, list[str]]) -> None:
    text = page.read_text()
    for name, paragraphs in parts.items():
        begin, end = f"<!-- bench: {name} -->", "<!-- bench: end -->"
        section = re.search(f"{begin}(.*?){end}", text, re.DOTALL)
        if not section:
            raise ValueError(f"{page} lacks the lines {begin} and {end}")
        body = "".join(f"{paragraph}\n\n" for paragraph in paragraphs if paragraph)
        text = f"{text[: section.start(1)]}\n\n{body}{text[section.end(1) :]}"
    page.write_text(text)


def update(new: list[Run], docs: Path) -> None:
    """Each new run replaces the kept one of its machine and tier, and the pages follow."""
    kept = docs.resolve().parent / "bench/results"
    for run in new:
        name = "-".join(re.findall("[a-z0-9_]+", run.title.lower().replace("(r)", "")))
        results.save([run], kept / f"{name}.json")
    runs = results.load(sorted(kept.glob("*.json")))
    cpus = [run for run in runs if run.device_type == "cpu"]
    h100s = [run for run in runs if "H100" in run.processor]
    h100 = next((run for run in h100s if run.has_targets), None)
    if h100 is None:
        raise ValueError(f"the pages need a run of an H100 at sm_90a, and {kept} has none")

    pictures = []
    for name, (title, pattern) in _CHARTS.items():
        if cases := _with_peers(h100, pattern):
            (docs / f"{name}.svg").write_text(chart.svg(title, h100, cases))
            pictures.append(f"![{title}]({name}.svg)")
    measured = f"{h100.processor}, measured on {h100.date}."
    others = [line for run in h100s if run is not h100 for line in _other_tier(run)]
    parts = {
        "headline": [_headline(h100), measured, *failures(h100), *pictures],
        "stages": [_stages(h100), *others],
        "losses": [_losses(h100)],
        "cpu": [_cpus(cpus)],
    }
    _rewrite(docs / "performance.md", parts)
    _rewrite(kept.parents[1] / "README.md", {"headline": [_headline(h100), _cpu_headline(cpus)]})
