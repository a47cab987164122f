"""The operators for torch.compile: the same functions, registered with torch.library.

`indexattn.torch.topk` takes what `indexattn.topk` takes, except `stream`. It allocates outputs in
traceable Python, then calls `torch.ops.indexattn.topk`, which writes to them and returns nothing.
The operators have no gradients, and a backward pass through one raises.
"""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._subclasses import FakeTensor

from . import operators
from ._gradients import forbid_backward
from ._outputs import add_outputs
from ._queries import Query
from ._torch_hooks import is_in_dispatch_mode

_NOT_IN_SCHEMA = ("outputs", "rows", "width", "stream")
_SCALAR_TYPES = {int: "SymInt", float: "float", bool: "bool"}
_MAY_HOLD_FAKES = frozenset([FakeTensor, list, tuple])

_library = torch.library.Library("indexattn", "DEF")


def _schema_entry(parameter: inspect.Parameter, tensor_is_written: bool | None) -> str:
    name, default = parameter.name, parameter.default
    required = default is inspect.Parameter.empty
    if tensor_is_written is None:
        kind = _SCALAR_TYPES.get(parameter.annotation, "str?")
    else:
        kind = f"Tensor({name}!)" if tensor_is_written else "Tensor"
        if name in ("sources", "outputs"):
            return f"{kind}[] {name}"
        kind += "" if required else "?"
    return f"{kind} {name}" if required else f"{kind} {name}={default!r}"


def _named_tensors(names: Iterable[str], values: Iterable[Any]) -> list[tuple[str, torch.Tensor]]:
    return [
        (name, item)
        for name, value in zip(names, values, strict=False)
        for item in (value if isinstance(value, (list, tuple)) else [value])
        if isinstance(item, torch.Tensor)
    ]


def _refuse_stray_fakes(operation: str, tensors: list[tuple[str, torch.Tensor]]) -> None:
    """Outside a mode, one FakeTensor makes torch skip the kernel and leave real outputs stale."""
    fakes = [name for name, tensor in tensors if isinstance(tensor, FakeTensor)]
    if fakes and len(fakes) < len(tensors) and not is_in_dispatch_mode():
        raise ValueError(
            f"{operation}: {fakes[0]} has no data: it is a FakeTensor, and others are not"
        )


def _register(name: str) -> Callable[..., Any]:
    function = getattr(operators, name)
    layouts = operators.LAYOUTS[name]
    written = {tensor: layout[2] for tensor, layout in layouts.items()}
    written |= {"workspace": True, "faults": True}
    parameters = inspect.signature(function).parameters.values()
    # Required ones first: torch tracks writes only to arguments that can be positional.
    in_schema = sorted(
        (p for p in parameters if p.name in written or p.name not in _NOT_IN_SCHEMA),
        key=lambda p: p.default is not p.empty and p.name != "outputs",
    )
    names = [p.name for p in in_schema]
    schema = ", ".join(_schema_entry(p, written.get(p.name)) for p in in_schema)

    def kernel(*values: Any) -> None:
        arguments = dict(zip(names, values, strict=False))
        if all(arguments.get(tensor) is None for tensor in layouts if written[tensor]):
            raise ValueError(f"{name}: torch.ops.indexattn.{name} needs an output to write to")
        function(**arguments)

    def kernel_without_data(*values: Any) -> None:
        """Torch comes here if any one tensor is on the meta device, and then runs nothing."""
        tensors = _named_tensors(names, values)
        on_meta = [key for key, tensor in tensors if tensor.is_meta]
        if on_meta and len(on_meta) < len(tensors):
            raise ValueError(
                f"{name}: {on_meta[0]} has no data: it is on the meta device, and others are not"
            )

    _library.define(f"{name}({schema}) -> ()")
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"indexattn::{name}", kernel_without_data, lib=_library)
    registered = getattr(torch.ops.indexattn, name).default

    first = names[0]
    writes_floats = any(is_output and dtype != "int32" for _, dtype, is_output in layouts.values())
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    del defaults["stream"]
    known = [*names, *defaults]

    def traceable(*args: Any, **kwargs: Any) -> Any:
        if len(args) > 1:
            raise TypeError(f"{name}: arguments after the first are keywords")
        if args and first in kwargs:
            raise TypeError(f"{name}: {first} is given twice")
        arguments = {**defaults, **kwargs, first: args[0]} if args else {**defaults, **kwargs}
        for key in [*names, *kwargs]:
            if key not in arguments or key not in known:
                raise TypeError(f"{name}: {key} is {'required' if key in known else 'unknown'}")
        if isinstance(arguments["workspace"], Query):
            return function(**arguments)
        result = add_outputs(name, layouts, arguments)
        values = [arguments[key] for key in names]
        if not torch.compiler.is_compiling() and not _MAY_HOLD_FAKES.isdisjoint(map(type, values)):
            _refuse_stray_fakes(name, _named_tensors(names, values))
        registered(*values)
        if writes_floats and torch.is_grad_enabled():
            tensors = _named_tensors(names, values)
            inputs = [tensor for key, tensor in tensors if not written.get(key)]
            forbid_backward(name, inputs, [tensor for key, tensor in tensors if written.get(key)])
        return result

    traceable.__name__ = traceable.__qualname__ = name
    traceable.__doc__ = function.__doc__
    return traceable


_functions = {name: _register(name) for name in operators.__all__}
__all__ = list(_functions)
globals().update(_functions)
