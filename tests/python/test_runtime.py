"""Loading, devices and settings."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import indexattn

ROOT = Path(__file__).parents[2]


def run_python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, env=os.environ | variables, text=True)


def test_the_cpu_needs_no_driver_and_no_framework():
    program = """
import sys, numpy, indexattn
print(indexattn.topk(numpy.float32([[1, 3, 2]]), k=1).item())
print({"torch", "cupy", "jax", "ml_dtypes"} & set(sys.modules))
try:
    indexattn.info("cuda")
except RuntimeError as error:
    print(error)
"""
    best, frameworks, error = run_python("-c", program, CUDA_VISIBLE_DEVICES="").splitlines()
    assert (best, frameworks) == ("1", "set()")
    assert "CUDA" in error


def test_info_follows_the_settings():
    best = indexattn.info()
    try:
        indexattn.set_max_tier("portable", "sm_80")
        indexattn.set_num_threads(1)
        assert indexattn.info() == indexattn.Info("cpu", best.name, "portable", 1)
    finally:
        indexattn.set_max_tier()
        indexattn.set_num_threads(0)
    assert indexattn.info() == best


def test_a_new_thread_follows_torchs_thread_count():
    pytest.importorskip("torch")
    program = """
import threading, torch, indexattn
torch.set_num_threads(3)
threading.Thread(target=lambda: print(indexattn.info().processors)).start()
"""
    assert run_python("-c", program, OMP_NUM_THREADS="5") == "3\n"


def test_a_cap_below_amx_asks_for_no_permission():
    if indexattn.info().tier != "amx":
        pytest.skip("there is no AMX")
    program = """
import ctypes, indexattn
ARCH_PRCTL, GET_PERMISSIONS, TILE_DATA = 158, 0x1022, 18
for cap in ("avx512", "amx"):
    indexattn.set_max_tier(cap)
    indexattn.info()
    permitted = ctypes.c_uint64()
    ctypes.CDLL(None).syscall(ARCH_PRCTL, GET_PERMISSIONS, ctypes.byref(permitted))
    print(permitted.value >> TILE_DATA & 1)
"""
    assert run_python("-c", program).split() == ["0", "1"]


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="'sse'"):
        indexattn.set_max_tier("sse")
    with pytest.raises(ValueError, match="count"):
        indexattn.set_num_threads(-1)
    with pytest.raises(ValueError, match="count"):
        indexattn.set_num_threads(4097)
    with pytest.raises(TypeError, match="count"):
        indexattn.set_num_threads(1.5)
    with pytest.raises(ValueError, match="'gpu'"):
        indexattn.info("gpu")
    with pytest.raises(TypeError, match="faults"):
        indexattn.check_faults([0, 0])


def test_the_package_holds_the_headers_of_its_library():
    include = Path(indexattn.get_include())
    assert (include / "dlpack/dlpack.h").is_file()
    core = (include / "indexattn/core.h").read_text()
    for part, number in zip(
        ("MAJOR", "MINOR", "PATCH"), indexattn.__version__.split("."), strict=True
    ):
        assert f"#define IXA_VERSION_{part} {number}\n" in core


@pytest.mark.parametrize("arguments", [[], [indexattn.library_path()]], ids=["found", "given"])
def test_the_ctypes_example_runs(arguments):
    output = run_python(ROOT / "examples/python/with_ctypes.py", *arguments)
    assert "selected [1, 3], attention [20.0, 2.0]" in output


def test_one_stream_cannot_stand_for_several_gpus(monkeypatch):
    monkeypatch.setattr(indexattn._operators, "used_gpus", lambda: [0, 1])
    with pytest.raises(ValueError, match="stream belongs to one GPU"):
        indexattn.check_faults(stream=0)
