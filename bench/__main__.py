"""Times and checks the operators, beside whichever peers are installed."""

import argparse
import itertools
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from . import cases, pages, report, results


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", metavar="REGEX", help="the listed cases to run (default: all)")
    add("--case", action="append", default=[], help="any case, as in 'layer 8x1x65536 heads=32'")
    add("--device", help="cpu, cuda or cuda:N (default: cuda if there is one)")
    add("--tier", action="append", help="a tier to run, such as avx2 or sm_80; may be repeated")
    add("--threads", action="append", type=int, help="CPU threads to run with; may be repeated")
    add("--no-peers", action="store_true", help="time indexattn alone")
    add(
        "--selection", type=Path, help="from examples/python/real_text.py --tokens 8192 --selection"
    )
    add("--list", action="store_true", help="print the cases' names rather than run them")
    add(
        "--load",
        nargs="+",
        type=Path,
        metavar="JSON",
        help="report earlier results, and run nothing",
    )
    add("--json", type=Path, help="write the results here")
    add("--markdown", type=Path, help="write the tables here")
    add(
        "--docs",
        type=Path,
        metavar="FOLDER",
        help="keep the results in bench/results, and rewrite the manual's figures from there",
    )
    return parser


def _measure(flags: argparse.Namespace) -> list[results.Run]:
    # Reporting needs neither of these.
    import torch

    import indexattn

    from .runner import Runner
    from .workloads import BUILDERS

    device = flags.device or ("cuda" if torch.cuda.is_available() else "cpu")
    device_type = device.partition(":")[0]
    if device_type not in ("cpu", "cuda"):
        raise ValueError(f"--device must be cpu, cuda or cuda:N, got {device!r}")
    chosen = cases.matching(device_type, flags.patterns or ([] if flags.case else [""]))
    chosen += [cases.listed(device_type).get(name) or cases.parse(name) for name in flags.case]
    if not chosen:
        raise ValueError(f"no {device_type} case matches {flags.patterns}; --list names them")
    if unknown := {case.operator for case in chosen} - BUILDERS.keys():
        raise ValueError(
            f"a case's operator must be one of {list(BUILDERS)}, got {unknown.pop()!r}"
        )
    if flags.threads and (device_type != "cpu" or min(flags.threads) < 1):
        raise ValueError("--threads must be at least 1, and is for --device cpu")
    if flags.list:
        print("\n".join(case.name for case in chosen))
        return []

    runner = Runner(device, flags.selection, with_peers=not flags.no_peers)
    runs: dict[str, results.Run] = {}
    for tier, threads in itertools.product(flags.tier or [None], flags.threads or [None]):
        if tier:
            indexattn.set_max_tier(tier)
            if indexattn.info(device).tier != tier:
                print(f"Skipped the tier {tier}, which {device} does not have.")
                continue
        if threads:
            torch.set_num_threads(threads)
        indexattn.set_num_threads(torch.get_num_threads())
        for run in runner.run(chosen):
            runs[run.title] = run
            if flags.json:
                results.save(list(runs.values()), flags.json)
    if runner.failures:
        raise RuntimeError(f"{runner.failures} of the cases failed")
    return list(runs.values())


def main(argv: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(argv)
    try:
        runs = results.load(flags.load) if flags.load else _measure(flags)
        tables = "\n\n".join(map(report.markdown, runs))
        if flags.json:
            results.save(runs, flags.json)
        if flags.markdown:
            flags.markdown.write_text(tables + "\n")
        if flags.docs:
            pages.update(runs, flags.docs)
        if flags.load and not (flags.markdown or flags.docs):
            print(tables)
    except (ImportError, OSError, RuntimeError, ValueError, re.error) as error:
        print(f"bench: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
