"""Writes the SWIG interface of the operators, and their type stubs."""

from typing import NamedTuple

from . import docstrings
from .headers import DEFAULTS, NOTICE, Field, Kind, Operator, read_size_functions

_IMPORTS = """\
from collections.abc import Sequence
from typing import Any, Literal

from ._outputs import {}
from ._protocols import Stream, Tensor
"""


class Parameter(NamedTuple):
    name: str
    annotation: str
    default: str | None
    doc: str


def _optional(name: str, annotation: str, doc: str) -> Parameter:
    return Parameter(name, f"{annotation} | None", "None", doc)


_SCALARS = {Kind.INTEGER: ("int", "0"), Kind.REAL: ("float", "0.0"), Kind.FLAG: ("bool", "False")}
_SELECTOR = _optional("outputs", "str | Sequence[str]", "The outputs to allocate and return.")
# Sizes that only an output has, and so no input can give.
_OUTPUT_SIZES = {
    "batch_metadata": [
        _optional("rows", "int", "R of allocated outputs, which extend_lens needs."),
        _optional("width", "int", "The positions that allocated tables cover, by default C."),
    ],
    "expand_indices": [_optional("width", "int", "k of allocated outputs, by default enough.")],
    "index_scores": [_optional("width", "int", "W of allocated scores, by default every key.")],
    "topk": [_optional("width", "int", "c of allocated blocks.")],
    "index_select": [_optional("width", "int", "c of allocated blocks.")],
}
# Their calls are short enough for a query of the workspace's size to show.
_WITHOUT_SCRATCH = (
    "batch_metadata",
    "compress",
    "expand_indices",
    "gather_rows",
    "index_key",
    "index_query",
    "kv_load",
    "kv_store",
    "map_indices",
    "norm_rope",
)
_LAUNCH = [
    _optional("workspace", "Tensor", "Flat bytes. Scratch, by default allocated for this call."),
    _optional("faults", "Tensor", "[2] int64. The fault record; see check_faults."),
    _optional("stream", "Stream", "The CUDA stream, by default the framework's current one."),
]


def _parameter(field: Field) -> Parameter:
    if field.kind in _SCALARS:
        annotation, default = _SCALARS[field.kind]
        default = DEFAULTS.get(field.name, default)
    elif field.choice:
        names = ", ".join(f'"{option.name}"' for option in field.choice.options)
        annotation = f"Literal[{names}]"
        default = f'"{field.choice.default}"' if field.choice.default else "None"
    else:
        annotation = "Tensor" if field.kind in (Kind.INPUT, Kind.OUTPUT) else "Sequence[Tensor]"
        default = "None"
    if not field.optional and not field.written:
        return Parameter(field.name, annotation, None, field.doc)
    if default == "None":
        return _optional(field.name, annotation, field.doc)
    return Parameter(field.name, annotation, default, field.doc)


def _allocation_parameters(operator: Operator) -> list[Parameter]:
    if any(field.name == _SELECTOR.name for field in operator.fields):
        return []
    return [_SELECTOR, *_OUTPUT_SIZES.get(operator.name, [])]


def _heading(operator: Operator) -> str:
    """The keyword function's signature and docstring."""
    parameters = [*map(_parameter, operator.fields), *_allocation_parameters(operator), *_LAUNCH]
    declared = [
        f"    {name}: {annotation}{f' = {default}' if default else ''},\n"
        for name, annotation, default, _ in parameters
    ]
    declared.insert(1, "    *,\n")
    doc = docstrings.docstring(
        operator.doc,
        docstrings.section("Args", [f"{p.name}: {p.doc}" for p in parameters]),
        "Returns:\n    The outputs that were passed or allocated: one, or a tuple of several.",
        *docstrings.choices(operator),
        docstrings.terms(operator),
    )
    return f"def {operator.name}(\n{''.join(declared)}) -> Any:\n{doc}"


def _native_names(operator: Operator) -> list[str]:
    return [field.name for field in operator.fields] + [parameter.name for parameter in _LAUNCH]


def _keyword_function(operator: Operator) -> str:
    # Python matches keywords several times faster than SWIG's own keyword mode does.
    written = [field.name for field in operator.fields if field.written]
    # A state is updated in place. It is no result, and passing it passes no output.
    results = [name for name in written if not name.endswith("_state")]
    passed = " or ".join(f"{name} is not None" for name in results)
    unasked = "".join(f" and {p.name} is None" for p in _allocation_parameters(operator))
    call = f"_operators.call_{operator.name}({', '.join(_native_names(operator))})"
    if results != written:
        call = f"without_states({call}, workspace)"
    return (
        f"{_heading(operator)}"
        f"    if ({passed}){unasked}:\n"
        f"        return {call}\n"
        f"    return call_with_new_outputs({operator.name}, LAYOUTS[{operator.name!r}], locals())\n"
    )


def _converted(field: Field) -> str:
    arguments = f'"{field.name}", {field.name}'
    if field.choice:
        options = ", ".join(f'{{"{o.name}", {o.value}}}' for o in field.choice.options)
        arguments += f", {{{options}}}"
    if field.kind in (Kind.INPUTS, Kind.OUTPUTS):
        arguments += f", args.{field.name}_count"
    if field.kind in (Kind.INTEGER, Kind.REAL):
        none_is_zero = field.optional and field.name not in DEFAULTS
        arguments += ", Need::kOptional" if none_is_zero else ", Need::kRequired"
    return f"call.{field.kind.name.lower()}({arguments})"


def _native_function(operator: Operator) -> str:
    name = operator.name
    scratch = "kNever" if name in _WITHOUT_SCRATCH else "kSometimes"
    parameters = ", ".join(f"PyObject* {parameter}" for parameter in _native_names(operator))
    conversions = "".join(f"  args.{f.name} = {_converted(f)};\n" for f in operator.fields)
    functions = f"ixa_{name}, ixa_{name}_workspace, ixa_{name}_kernel"
    return (
        f"PyObject* call_{name}({parameters}) {{\n"
        f'  Call call("{name}", Scratch::{scratch}, workspace, stream);\n'
        f"  ixa_{name}_args args{{}};\n"
        f"  args.struct_size = sizeof args;\n"
        f"{conversions}"
        f"  return call.run(args, {functions}, faults);\n}}\n"
    )


def _size_heading(function: Operator) -> str:
    declared = "".join(f"    {p.name}: {p.annotation},\n" for p in map(_parameter, function.fields))
    doc = docstrings.docstring(function.doc, *docstrings.choices(function))
    return f"def {function.name}(\n{declared}) -> int:\n{doc}"


def _size_function(function: Operator) -> str:
    names = ", ".join(field.name for field in function.fields)
    return f"{_size_heading(function)}    return _operators.call_{function.name}({names})\n"


def _native_size_function(function: Operator) -> str:
    name = function.name
    parameters = ", ".join(f"PyObject* {field.name}" for field in function.fields)
    return (
        f"PyObject* call_{name}({parameters}) {{\n"
        f'  const Call call("{name}", Scratch::kNever, Py_None, Py_None);\n'
        f"  int64_t bytes = 0;\n"
        f"  check(ixa_{name}({', '.join(map(_converted, function.fields))}, &bytes));\n"
        f"  return PyLong_FromLongLong(bytes);\n}}\n"
    )


def _layouts(operators: list[Operator]) -> str:
    layouts = {
        operator.name: {f.name: (*f.layout, f.written) for f in operator.fields if f.layout}
        for operator in operators
    }
    return f"LAYOUTS = {layouts!r}\n"


def _exports(operators: list[Operator]) -> str:
    names = sorted(operator.name for operator in operators)
    return "__all__ = [\n" + "".join(f'    "{name}",\n' for name in names) + "]\n"


def swig_interface(operators: list[Operator]) -> str:
    python = "\n".join(
        [
            _IMPORTS.format("call_with_new_outputs, without_states"),
            _exports(operators),
            _layouts(operators),
            *map(_keyword_function, operators),
            *map(_size_function, read_size_functions()),
        ]
    )
    native = "\n".join(
        [*map(_native_function, operators), *map(_native_size_function, read_size_functions())]
    )
    return (
        f'// {NOTICE}\n%include "module.i"\n\n'
        f"%inline %{{\n{native}%}}\n\n%pythoncode %{{\n{python}%}}\n"
    )


def stubs(operators: list[Operator]) -> str:
    return "\n".join(
        [
            f"# {NOTICE}\n{_IMPORTS.format('Layouts')}",
            _exports(operators),
            "LAYOUTS: dict[str, Layouts]\n",
            *map(_heading, operators),
            *map(_size_heading, read_size_functions()),
        ]
    )
