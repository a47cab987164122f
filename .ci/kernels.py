"""Reads each CUDA kernel's registers, memory and machine code from a library, with no GPU.

The stack frame holds a kernel's spills and its local arrays. Shared memory is the static part; the
source asserts the dynamic part. A hash is the same from one compile to the next, so a change that
keeps it cannot have changed the kernel's speed.
"""

import argparse
import functools
import hashlib
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.metadata import files
from pathlib import Path

import tomllib
from elftools.elf.elffile import ELFFile

STACK_LIMITS = Path(__file__).with_name("stack_limits.toml")
DRIVER_SHARED_BYTES = 1024


@dataclass(frozen=True, order=True)
class Kernel:
    name: str
    architecture: str
    registers: int
    stack: int
    shared: int
    code: str
    symbol: str

    @property
    def template(self) -> str:
        """The name without template arguments, which change far more often."""
        return self.name.partition("<")[0]

    def __str__(self) -> str:
        sizes = f"{self.registers:9} {self.stack:5} {self.shared:6}"
        return f"{self.architecture:7} {sizes} {self.code} {self.name}"


def output_of(*command: str | Path, folder: str | None = None) -> str:
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


@functools.cache
def plain_name(symbol: str) -> str:
    name = output_of("c++filt", "--no-params", symbol).strip()
    return re.sub(r"ixa::(cuda::)?|\(anonymous namespace\)::", "", name)


def read_kernels(library: Path) -> list[Kernel]:
    installed = files("nvidia-cuda-cuobjdump") or []
    cuobjdump = next(str(file.locate()) for file in installed if file.name == "cuobjdump")
    usage = r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)"
    kernels = []
    with tempfile.TemporaryDirectory() as folder:
        output_of(cuobjdump, "--extract-elf", "all", library.resolve(), folder=folder)
        for cubin in Path(folder).iterdir():
            report = output_of(cuobjdump, "--dump-resource-usage", cubin)
            with cubin.open("rb") as stream:
                elf = ELFFile(stream)
                for symbol, registers, stack, shared in re.findall(usage, report):
                    code = hashlib.sha256(elf.get_section_by_name(f".text.{symbol}").data())
                    architecture = cubin.suffixes[-2][1:]
                    # From Hopper on, the report includes the driver's part of shared memory.
                    drivers = 0 if architecture.startswith("sm_8") else DRIVER_SHARED_BYTES
                    sizes = int(registers), int(stack), max(int(shared) - drivers, 0)
                    name, digest = plain_name(symbol), code.hexdigest()[:12]
                    kernels.append(Kernel(name, architecture, *sizes, digest, symbol))
    if not kernels:
        sys.exit(f"{library} holds no CUDA kernel")
    return sorted(kernels)


def past_their_limit(kernels: list[Kernel]) -> list[Kernel]:
    limits = tomllib.loads(STACK_LIMITS.read_text())
    return [k for k in kernels if k.stack > limits.get(k.architecture, {}).get(k.template, 0)]


def tightest_limits(kernels: list[Kernel]) -> str:
    limits: dict[str, dict[str, int]] = {}
    for kernel in kernels:
        if kernel.stack > 0:
            known = limits.setdefault(kernel.architecture, {})
            known[kernel.template] = max(known.get(kernel.template, 0), kernel.stack)
    lines = ["# The most bytes of stack for any instance of a kernel. One that is absent has none."]
    for architecture, known in sorted(limits.items()):
        lines += ["", f"[{architecture}]", *(f'"{name}" = {most}' for name, most in known.items())]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev kernels", description=__doc__)
    parser.add_argument("library", type=Path, help=argparse.SUPPRESS)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--against", type=Path, help="list only code that this library lacks")
    mode.add_argument("--check", action="store_true", help=f"fail past {STACK_LIMITS.name}")
    mode.add_argument("--limits", action="store_true", help=f"print a tight {STACK_LIMITS.name}")
    mode.add_argument("--needs", action="store_true", help="print the list that tests/gpus reads")
    options = parser.parse_args()

    kernels = shown = read_kernels(options.library)
    if options.limits:
        print(tightest_limits(kernels))
        return
    if options.needs:
        for kernel in kernels:
            print(kernel.symbol, kernel.architecture, kernel.registers, kernel.shared)
        return
    if options.against:
        known = {kernel.code for kernel in read_kernels(options.against)}
        shown = [kernel for kernel in kernels if kernel.code not in known]
    elif options.check:
        shown = past_their_limit(kernels)
    if shown:
        print("GPU     registers stack shared code         kernel", *shown, sep="\n")
    if options.against:
        print(f"{len(shown)} of {len(kernels)} kernels differ.")
    elif options.check:
        print(f"{len(shown)} of {len(kernels)} kernels are past their stack limit.")
        sys.exit(bool(shown))


if __name__ == "__main__":
    main()
