"""Makes a backward pass through an operator raise, where it would otherwise lose a gradient.

Outputs are tied to inputs through empty slices, which move no data. The tie is made of registered
operators, so torch.compile keeps it, and raises when the backward pass runs and not when it is
compiled.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

_library = torch.library.Library("indexattn", "FRAGMENT")


def _same(scalar: torch.Tensor, operation: str) -> torch.Tensor:
    return scalar.clone()


def _refuse(gradient: torch.Tensor, operation: str) -> torch.Tensor:
    raise RuntimeError(
        f"{operation}: indexattn's operators have no gradients; to train around this call,"
        " detach its inputs or make it under torch.no_grad()"
    )


def _remember(ctx: Any, inputs: tuple[torch.Tensor, str], output: torch.Tensor) -> None:
    ctx.operation = inputs[1]


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
    return torch.ops.indexattn._refuse_gradient(gradient, ctx.operation), None


for _name, _kernel in (("_without_gradient", _same), ("_refuse_gradient", _refuse)):
    _library.define(f"{_name}(Tensor scalar, str operation) -> Tensor")
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"indexattn::{_name}", _same, lib=_library)
torch.library.register_autograd(
    "indexattn::_without_gradient", _backward, setup_context=_remember, lib=_library
)


def _takes_history(output: torch.Tensor) -> bool:
    """Whether torch would record an in-place write to it, rather than refuse the write."""
    base = output if output._base is None else output._base
    if base.is_leaf and base.requires_grad:
        return False
    if torch.compiler.is_compiling():
        return True
    if output.is_inference():
        return False
    # These are the views from unbind or split, and those that were made without grad mode.
    autograd = torch._C._autograd
    return base is output or autograd._get_creation_meta(output) == autograd.CreationMeta.DEFAULT


def _is_weight_vector(tensor: torch.Tensor) -> bool:
    """A norm's weights and sinks require grad from birth, even where nothing is being trained."""
    return isinstance(tensor, torch.nn.Parameter) and tensor.dim() == 1


def _warn(operation: str, reason: str) -> None:
    remedy = "so a backward pass would miss the call; make it under torch.no_grad()"
    warnings.warn(f"{operation}: {reason}, {remedy}", stacklevel=4)


def forbid_backward(
    operation: str, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
) -> None:
    """Call it after the outputs are written. An output's own history is as stale as an input's."""
    if not torch.is_grad_enabled():
        return
    floats = [output for output in outputs if output.is_floating_point() or output.is_complex()]
    tied = [output for output in floats if _takes_history(output)]
    sources = [tensor for tensor in (*inputs, *tied) if tensor.requires_grad]
    if not floats or not sources:
        return
    if not torch.compiler.is_compiling():
        if all(map(_is_weight_vector, sources)):
            _warn(operation, "a parameter requires grad, but the result is a constant")
            return
        if len(tied) < len(floats):
            _warn(operation, "an input requires grad, but torch records no write to this output")
    nothing = sum(tensor[:0].real.float().sum() for tensor in sources)
    tie = torch.ops.indexattn._without_gradient(nothing, operation)
    for output in tied:
        output[:0].copy_(tie)
