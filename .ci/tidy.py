"""Runs clang-tidy on each C and C++ source once: tidy.py BUILD_FOLDER FILE_PATTERN."""

import json
import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

Job = tuple[Path, list[str]]
"""A source, and its compiler flags."""


def flags_of(command: str) -> list[str]:
    """Less those that name files, and one that only GCC knows."""
    command = re.sub(r" -((MQ|MF|o|c) |fstack-reuse=)\S+", "", command)
    return [word for word in shlex.split(command) if word.startswith(("-", "/")) and word != "-MD"]


def find_jobs(build: Path) -> list[Job]:
    builds: dict[Path, list[list[str]]] = defaultdict(list)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = (build / entry["file"]).resolve()
        if source.suffix in (".c", ".cpp") and build not in source.parents:
            flags = flags_of(entry["command"])
            builds[source].append(flags[next(i for i, f in enumerate(flags) if f[0] == "-") :])
    # Kernels are compiled once for each tier. Taking the tiers in turn covers each one's headers.
    jobs = [(source, tiers[i % len(tiers)]) for i, (source, tiers) in enumerate(builds.items())]
    client_flags = next(flags for source, flags in jobs if source.parent.name == "capi")
    c_flags = ["-std=c99", *(flag for flag in client_flags if not flag.startswith("-std="))]
    examples = [Path(f"examples/c/{name}.c").resolve() for name in ("layer", "engine")]
    return [*jobs, *((example, c_flags) for example in examples)]


def main(build_folder: str, pattern: str) -> int:
    build = Path(build_folder).resolve()

    def passes(job: Job) -> bool:
        source, flags = job
        command = ["clang-tidy", "--quiet", str(source), "--", *flags, "-w"]
        result = subprocess.run(command, cwd=build, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            print(result.stdout or result.stderr, flush=True)
        return result.returncode == 0

    jobs = [job for job in find_jobs(build) if re.search(pattern, str(job[0]))]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(passes, jobs)).count(False)
    print(f"clang-tidy: {failures} of {len(jobs)} files have findings")
    return 1 if failures or not jobs else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
