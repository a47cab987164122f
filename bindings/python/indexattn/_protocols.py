"""The types of arguments that may come from any framework."""

from typing import Any, Protocol, TypeAlias


class Tensor(Protocol):
    """An array of NumPy, torch, CuPy, JAX or any other library that speaks DLPack."""

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...


class _CudaStream(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...


class _TorchStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...


class _CuPyStream(Protocol):
    @property
    def ptr(self) -> int: ...


Stream: TypeAlias = int | _CudaStream | _TorchStream | _CuPyStream
"""A cudaStream_t as an int, or a stream object of torch, CuPy or cuda-python."""
