"""Keeps a CUDA call's tensors alive until its stream has passed it.

torch and CuPy reuse freed memory in the order of their current stream, so a call on that stream
needs none of this. Any other tensor that its caller drops could be overwritten before the kernel
has run. An event follows such a call, and one thread waits for each event and lets the tensors go.
"""

import atexit
import ctypes
import functools
import queue
import threading
from ctypes import byref, c_int, c_void_p
from typing import Any

_EVENT_BLOCKING_SYNC, _EVENT_DISABLE_TIMING = 1, 2
_CAPTURE_MODE_RELAXED = 2

_driver = ctypes.CDLL("libcuda.so.1")
_kept: queue.SimpleQueue[tuple[c_void_p, c_void_p, object] | None] = queue.SimpleQueue()


def _call(function: str, *arguments: Any) -> None:
    if (status := getattr(_driver, function)(*arguments)) != 0:
        raise RuntimeError(f"{function} failed with CUDA error {status}")


@functools.cache
def _primary_context(gpu: int) -> c_void_p:
    device, context = c_int(), c_void_p()
    _call("cuDeviceGet", byref(device), gpu)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


def keep_until_done(owners: object, gpu: int, stream: int) -> None:
    """Does nothing in a graph's capture, whose tensors the graph's owner has to keep."""
    handle, capturing, context, event = c_void_p(stream), c_int(), c_void_p(), c_void_p()
    # A default stream belongs to the current context, and any other to its own.
    _call("cuCtxPushCurrent_v2", _primary_context(gpu))
    try:
        _call("cuStreamIsCapturing", handle, byref(capturing))
        if capturing.value:
            return
        _call("cuStreamGetCtx", handle, byref(context))
        _call("cuCtxSetCurrent", context)
        _call("cuEventCreate", byref(event), _EVENT_BLOCKING_SYNC | _EVENT_DISABLE_TIMING)
        _call("cuEventRecord", event, handle)
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))
    _kept.put((context, event, owners))


def _wait_for(context: c_void_p, event: c_void_p) -> None:
    # These fail only once the context is lost, when no kernel is left to read the tensors.
    _driver.cuCtxSetCurrent(context)
    _driver.cuEventSynchronize(event)
    _driver.cuEventDestroy_v2(event)


def _release_in_order() -> None:
    # Otherwise a wait here would spoil a capture that another thread has begun.
    _driver.cuThreadExchangeStreamCaptureMode(byref(c_int(_CAPTURE_MODE_RELAXED)))
    while (call := _kept.get()) is not None:
        _wait_for(*call[:2])
        del call  # Its tensors must not wait for the next one.


_releaser = threading.Thread(target=_release_in_order, name="indexattn-lifetimes", daemon=True)
_releaser.start()


@atexit.register
def _stop() -> None:
    """A thread that is freeing a torch tensor as the interpreter shuts down aborts the process."""
    _kept.put(None)
    _releaser.join()
