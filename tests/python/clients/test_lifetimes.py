"""A CUDA call's temporaries outlive its kernel. test_streams.py shows the same on a real GPU."""

import sys

import indexattn

PROGRAM = """
import ctypes, threading, weakref
import numpy as np
import indexattn
from test_tensors import Managed

driver = ctypes.CDLL("libcuda.so.1")
STREAM = 0x7F0012345678


def call_on_a_temporary():
    scores, died = np.ones((1, 3), np.float32), threading.Event()
    weakref.finalize(scores, died.set)
    indexattn.topk(Managed(scores), k=1, indices=Managed(np.ones((1, 1), np.int32)), stream=STREAM)
    return died


first, second = call_on_a_temporary(), call_on_a_temporary()
assert ctypes.c_void_p.in_dll(driver, "recorded_stream").value == STREAM
assert not first.is_set()
driver.finish()
assert first.wait(60) and not second.is_set()
driver.finish()
assert second.wait(60)

ctypes.c_int.in_dll(driver, "capturing").value = 1
assert call_on_a_temporary().is_set()
assert ctypes.c_int.in_dll(driver, "live_events").value == driver.contexts_left_pushed() == 0
"""


def test_a_temporary_lives_until_its_stream_has_passed(root, shell, tmp_path):
    mock = root / "tests/python/clients/mock_gpu.c"
    flags = f"-shared -fPIC -Wl,-soname,libcuda.so.1 -I{indexattn.get_include()}"
    shell(f"cc {flags} {mock} -o mock.so")
    (tmp_path / "program.py").write_text(PROGRAM)
    path = f"PYTHONPATH=$PYTHONPATH:{root}/tests/python"
    shell(f"{path} LD_PRELOAD=./mock.so timeout 300 {sys.executable} program.py")
