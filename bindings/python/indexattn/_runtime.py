"""Devices, settings, faults and the library's own files."""

import operator
import re
from dataclasses import dataclass
from pathlib import Path

from . import _frameworks, _operators
from ._protocols import Stream, Tensor

__version__ = _operators.ixa_version()

_FIRST_GPU_TIER = 80
_MAX_THREADS = 4096  # As ixa_context_options allows.


class FaultError(ValueError):
    """A length, index or table entry was out of range. The other rows came out right."""


@dataclass(frozen=True)
class Info:
    """What calls on one device use."""

    device: str
    name: str
    tier: str
    processors: int
    """The threads of a CPU call, or the GPU's multiprocessors."""


def info(device: object = "cpu") -> Info:
    """Describes "cpu", "cuda" or "cuda:N". Raises RuntimeError if there is no such device."""
    named = re.fullmatch(r"cpu|cuda(?::(\d{1,4}))?", str(device))
    if not named:
        raise ValueError(f"info: device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}")
    if named[0] == "cpu":
        return Info("cpu", *_operators.describe_device(_frameworks.CPU, 0))
    ordinal = int(named[1] or 0)
    return Info(f"cuda:{ordinal}", *_operators.describe_device(_frameworks.CUDA, ordinal))


def set_num_threads(count: int) -> None:
    """Sets the most threads that a CPU call uses. 0 follows OpenMP's setting, as at the start."""
    if not hasattr(count, "__index__"):
        raise TypeError(f"set_num_threads: count must be an integer, got {type(count)}")
    if not 0 <= count <= _MAX_THREADS:
        raise ValueError(f"set_num_threads: count must be from 0 to {_MAX_THREADS}, got {count}")
    _operators.set_num_threads(operator.index(count))


def set_max_tier(*tiers: str) -> None:
    """Caps the instruction sets of later calls, as in set_max_tier("avx2", "sm_80").

    A kind of device that is not named uses its best tier. IXA_MAX_TIER still applies.
    """
    known = {name: tier for tier in range(256) if (name := _operators.ixa_tier_name(tier))}
    for name in tiers:
        if name not in known:
            raise ValueError(f"set_max_tier: a tier must be one of {list(known)}, got {name!r}")
    caps = [known[name] for name in tiers]
    _operators.set_max_tiers(
        min((cap for cap in caps if cap < _FIRST_GPU_TIER), default=0),
        min((cap for cap in caps if cap >= _FIRST_GPU_TIER), default=0),
    )


def check_faults(faults: Tensor | None = None, *, stream: Stream | None = None) -> None:
    """Raises FaultError if calls have met tensor contents out of range, and clears the record.

    Args:
        faults: The record that the calls were given. By default it is each GPU's own, which takes
            the faults of CUDA calls that were given none. Such a CPU call raises by itself.
        stream: The stream to wait for, by default the framework's current one.
    """
    handle = None if stream is None else _frameworks.stream_handle("check_faults", stream)
    if faults is None:
        gpus = _operators.used_gpus()
        if handle is not None and len(gpus) > 1:
            raise ValueError(
                f"check_faults: stream belongs to one GPU, but calls have used {len(gpus)};"
                " leave it out, or give the calls a faults record and pass that too"
            )
        for gpu in gpus:
            waited = _frameworks.ambient_stream(gpu) if handle is None else handle
            _operators.check_gpu_faults(gpu, waited)
    else:
        _check_record(faults, handle)


def _check_record(faults: _frameworks.Tensor, handle: int | None) -> None:
    if tuple(getattr(faults, "shape", ())) != (2,) or not str(faults.dtype).endswith("int64"):
        raise TypeError("check_faults: faults must be an int64 tensor of shape [2]")
    framework = _frameworks.framework_of(faults)
    with framework.on_stream(faults, handle):
        record = faults.tolist()
        if any(record):
            framework.clear(faults)
            raise FaultError(_operators.describe_faults(*record))


def library_path() -> str:
    """The file of the loaded C library, for ctypes or a linker."""
    return str(Path(_operators.library_path()).resolve())


def get_include() -> str:
    """The folder that holds indexattn/indexattn.h and dlpack/dlpack.h."""
    return str(Path(__file__).parent / "include")
