"""How each tensor library exports, allocates and names its stream.

The native module comes here for what DLPack's C exchange API does not cover. No library but NumPy
is imported: whoever passes a torch tensor has imported torch.
"""

import contextlib
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Tensor: TypeAlias = Any
"""A tensor whose framework's own methods are used. Public signatures have _protocols.Tensor."""
Exported: TypeAlias = tuple[object, int]
"""A DLPack capsule, and the type code to put in place of its own, or -1."""

CPU, CUDA, _CUDA_MANAGED = 1, 2, 13
_DLPACK_VERSION = (1, 3)
_NO_SYNC = -1
_LEGACY_DEFAULT_STREAM = 1
_ML_DTYPE_CODES = {"bfloat16": 4, "float8_e4m3fn": 10}


def _capsule(tensor: Tensor, stream: int | None) -> Exported:
    try:
        return tensor.__dlpack__(stream=stream, max_version=_DLPACK_VERSION), -1
    except TypeError:  # A producer from before DLPack 1.0.
        return tensor.__dlpack__(stream=stream), -1


def _numpy_dtype(dtype: Any) -> Any:
    """Names mean the same in every library, but NumPy has fp8 only with ml_dtypes."""
    name = str(dtype).rpartition(".")[2]
    if name not in _ML_DTYPE_CODES:
        return np.dtype(dtype).newbyteorder("=") if isinstance(dtype, np.dtype) else np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        return np.dtype(f"u{2 if name == 'bfloat16' else 1}")
    return np.dtype(getattr(ml_dtypes, name))


class Framework:
    """Any DLPack producer. On the CPU, NumPy allocates for it."""

    def on_gpu(self, tensor: Tensor) -> bool:
        return tensor.__dlpack_device__()[0] in (CUDA, _CUDA_MANAGED)

    def export(self, tensor: Tensor, written: bool, stream: int | None) -> Exported:
        if not self.on_gpu(tensor):
            return _capsule(tensor, None)
        if stream is None:
            raise ValueError("its library has no current stream, so the call needs stream=")
        # The producer makes this stream wait until the tensor is ready.
        return _capsule(tensor, stream or _LEGACY_DEFAULT_STREAM)

    def empty(self, like: Tensor, shape: tuple[int, ...], dtype: Any) -> Tensor | None:
        """A new tensor on the device of `like`, if this library can give a writable one."""
        return None if self.on_gpu(like) else np.empty(shape, _numpy_dtype(dtype))

    def compact(self, tensor: Tensor) -> Tensor | None:
        return None if self.on_gpu(tensor) else np.ascontiguousarray(np.from_dlpack(tensor))

    def clear(self, tensor: Tensor) -> None:
        tensor[...] = 0

    def current_stream(self, gpu: int) -> int:
        return 0

    def on_stream(self, like: Tensor, stream: int | None) -> AbstractContextManager[Any]:
        """Orders this library's allocations and copies with the work of `stream`."""
        return contextlib.nullcontext()


class _NumPy(Framework):
    def export(self, tensor: Tensor, written: bool, stream: int | None) -> Exported:
        if written and not tensor.flags.writeable:
            raise ValueError("it is written, but it is read-only")
        if hasattr(tensor, "mask"):
            raise ValueError("a masked array would lose its mask")
        dtype = tensor.dtype
        if dtype.isbuiltin == 2 and dtype.name in _ML_DTYPE_CODES:  # 2 is a registered type.
            bits = tensor.view(f"u{dtype.itemsize}")
            return self.export(bits, written, stream)[0], _ML_DTYPE_CODES[dtype.name]
        try:
            return _capsule(tensor, None)
        except BufferError:
            if written:
                raise
        # DLPack can describe neither swapped bytes nor strides that split an element.
        return _capsule(tensor.astype(dtype.newbyteorder("="), order="C"), None)

    def compact(self, tensor: Tensor) -> Tensor | None:
        return np.ascontiguousarray(tensor)


class _Jax(Framework):
    def on_gpu(self, tensor: Tensor) -> bool:
        return not self._is_traced(tensor) and super().on_gpu(tensor)

    def _is_traced(self, tensor: Tensor) -> bool:
        return isinstance(tensor, sys.modules["jax"].core.Tracer)

    def export(self, tensor: Tensor, written: bool, stream: int | None) -> Exported:
        if self._is_traced(tensor):
            raise ValueError(
                "it has no data under jax.jit, vmap or grad; make the call inside"
                " jax.experimental.buffer_callback"
            )
        if written:
            raise ValueError("it is written, but JAX arrays are read-only")
        return super().export(tensor, written, stream)


class _Torch(Framework):
    def on_gpu(self, tensor: Tensor) -> bool:
        return bool(tensor.is_cuda)

    def export(self, tensor: Tensor, written: bool, stream: int | None) -> Exported:
        if is_lazy_view(tensor):
            if written:
                raise ValueError("it is written, but it is a negated or conjugated view")
            with self.on_stream(tensor, stream):
                tensor = tensor.detach().resolve_conj().resolve_neg()
        # Tensor.__dlpack__ refuses parameters, and its stream ordering breaks graph capture.
        return sys.modules["torch"].utils.dlpack.to_dlpack(tensor.detach()), -1

    def empty(self, like: Tensor, shape: tuple[int, ...], dtype: Any) -> Tensor | None:
        torch = sys.modules["torch"]
        if not isinstance(dtype, torch.dtype):
            dtype = getattr(torch, str(dtype))
        return like.new_empty(shape, dtype=dtype)

    def compact(self, tensor: Tensor) -> Tensor | None:
        return tensor.detach().contiguous()

    def clear(self, tensor: Tensor) -> None:
        with sys.modules["torch"].inference_mode():  # A tensor made in it is read-only outside.
            tensor.zero_()

    def current_stream(self, gpu: int) -> int:
        return int(sys.modules["torch"].cuda.current_stream(gpu).cuda_stream)

    def on_stream(self, like: Tensor, stream: int | None) -> AbstractContextManager[Any]:
        if stream is None or not like.is_cuda:
            return contextlib.nullcontext()
        cuda = sys.modules["torch"].cuda
        wrapped = (
            cuda.ExternalStream(stream, like.device) if stream else cuda.default_stream(like.device)
        )
        scope: AbstractContextManager[Any] = cuda.stream(wrapped)
        return scope


@dataclass(frozen=True)
class _StreamHandle:
    """A cudaStream_t in CUDA's stream protocol."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class _CuPy(Framework):
    def export(self, tensor: Tensor, written: bool, stream: int | None) -> Exported:
        # CuPy exports a negative stride as a vast one.
        if any(step < 0 and n > 1 for step, n in zip(tensor.strides, tensor.shape, strict=True)):
            if written:
                raise ValueError("it is written, but CuPy cannot export a reversed view; copy it")
            with self.on_stream(tensor, stream):
                tensor = self.compact(tensor)
        return _capsule(tensor, _NO_SYNC)

    def empty(self, like: Tensor, shape: tuple[int, ...], dtype: Any) -> Tensor | None:
        with like.device:
            return sys.modules["cupy"].empty(shape, "u1" if dtype == "float8_e4m3fn" else dtype)

    def compact(self, tensor: Tensor) -> Tensor | None:
        with tensor.device:
            return sys.modules["cupy"].ascontiguousarray(tensor)

    def current_stream(self, gpu: int) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(gpu).ptr)

    def on_stream(self, like: Tensor, stream: int | None) -> AbstractContextManager[Any]:
        return contextlib.nullcontext() if stream is None else self._on_external(like, stream)

    @contextlib.contextmanager
    def _on_external(self, like: Tensor, stream: int) -> Iterator[None]:
        cuda = sys.modules["cupy"].cuda
        wrapped = (
            cuda.Stream.from_external(_StreamHandle(stream))
            if hasattr(cuda.Stream, "from_external")  # From CuPy 14.
            else cuda.ExternalStream(stream)
        )
        with like.device, wrapped:  # It becomes the stream of the current device.
            yield


TORCH = _Torch()
_CUPY = _CuPy()
_NUMPY = _NumPy()
_OTHER = Framework()
_BY_CLASS = (("torch", "Tensor", TORCH), ("cupy", "ndarray", _CUPY), ("jax", "Array", _Jax()))


def framework_of(tensor: Tensor) -> Framework:
    if isinstance(tensor, np.ndarray):
        return _NUMPY
    for module, name, framework in _BY_CLASS:
        if isinstance(tensor, getattr(sys.modules.get(module), name, ())):
            return framework
    return _OTHER


def is_torch(tensor: Tensor) -> bool:
    return framework_of(tensor) is TORCH


def on_gpu(tensor: Tensor) -> bool:
    return framework_of(tensor).on_gpu(tensor)


def is_lazy_view(tensor: Tensor) -> bool:
    """Whether torch has yet to apply a sign to the tensor's bytes, which DLPack cannot say."""
    return is_torch(tensor) and bool(tensor.is_neg() or tensor.is_conj())


def require_tensor(label: str, value: object) -> None:
    if not hasattr(value, "__dlpack__"):
        raise TypeError(f"{label} must be a tensor with __dlpack__, got {type(value)}")


def export(label: str, tensor: Tensor, written: bool, stream: int | None) -> Exported:
    require_tensor(label, tensor)
    try:
        return framework_of(tensor).export(tensor, written, stream)
    except (BufferError, RuntimeError, ValueError) as error:
        raise ValueError(f"{label} cannot be shared through DLPack: {error}") from error


def compact(tensor: Tensor, stream: int | None) -> Tensor | None:
    framework = framework_of(tensor)
    with framework.on_stream(tensor, stream):
        return framework.compact(tensor)


def new_workspace(label: str, like: Tensor, size: int, stream: int | None) -> Tensor:
    framework = framework_of(like)
    with framework.on_stream(like, stream):
        workspace = framework.empty(like, (size,), "uint8")
    if workspace is None:
        raise TypeError(f"{label} must be passed with {type(like)}; {size} bytes serve best")
    return workspace


def current_stream(tensor: Tensor) -> int:
    return framework_of(tensor).current_stream(tensor.__dlpack_device__()[1])


def is_current_stream(tensor: Tensor, stream: int) -> bool:
    """False for a library that has no current stream."""
    return framework_of(tensor) in (TORCH, _CUPY) and current_stream(tensor) == stream


def ambient_stream(gpu: int) -> int:
    """The current stream of whichever library is using the GPU."""
    torch = sys.modules.get("torch")
    stream = TORCH.current_stream(gpu) if torch and torch.cuda.is_initialized() else 0
    return stream or (_CUPY.current_stream(gpu) if sys.modules.get("cupy") else 0)


def stream_handle(operation: str, stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int):
        raise TypeError(f"{operation}: stream must be a CUDA stream or an int, got {type(stream)}")
    if not 0 <= handle < 2**64:
        raise ValueError(f"{operation}: stream must be a cudaStream_t, got {handle}")
    return handle
