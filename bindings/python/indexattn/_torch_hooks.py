"""What the native module asks of torch. It imports this once it has met a torch tensor.

Every call pays for the `is_` functions and for `increment_versions`, so they do the least possible.
"""

from collections.abc import Iterable

import torch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

is_jit_tracing = torch._C._is_tracing
is_in_dispatch_mode = _python_dispatch.is_in_torch_dispatch_mode


def is_in_forward_ad() -> bool:
    return bool(forward_ad._current_level >= 0)


def _increment_each(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)


increment_versions = torch._C._increment_version if torch.__version__ >= "2.5" else _increment_each


def refuse_tracers(operation: str) -> None:
    """A dispatch mode that records no graph, such as a FLOP counter, may miss the call."""
    proxy = torch._C._TorchDispatchModeKey.PROXY
    if (
        is_jit_tracing()
        or torch._C._get_dispatch_mode(proxy) is not None
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    ):
        raise RuntimeError(
            f"{operation}: torch's tracer cannot see this call, so the trace would leave it out;"
            f" call indexattn.torch.{operation}"
        )


def refuse_tangents(operation: str, inputs: Iterable[torch.Tensor]) -> None:
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in inputs):
        raise RuntimeError(
            f"{operation}: indexattn's operators have no gradients, but an input has a tangent;"
            " detach it"
        )


def require_storage(label: str, tensor: torch.Tensor) -> None:
    """Refuses a tensor whose storage has no address, unless it needs none."""
    if 0 in tensor.shape:
        return
    kind = type(tensor).__name__
    if isinstance(tensor, torch._subclasses.FakeTensor):
        cause = "it is a FakeTensor; pass a real one, or trace the functions of indexattn.torch"
    elif hasattr(tensor, "to_local"):
        cause = f"its type is {kind}; pass its to_local() or its full_tensor()"
    elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        cause = f"its type is {kind}; pass the plain tensor that it wraps"
    else:
        cause = "its storage was freed or never allocated; pass a tensor that holds its elements"
    raise ValueError(f"{label} has no data: {cause}")
