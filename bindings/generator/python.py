"""Writes the SWIG interface of the operators, and their type stubs."""

import re
import textwrap
from typing import NamedTuple

from .headers import DEFAULTS, NOTICE, Field, Kind, Operator, read_glossary

_IMPORTS = """\
from collections.abc import Sequence
from typing import Any, Literal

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
    "index_scores": [_optional("width", "int", "W of allocated scores, by default every key.")],
}
# Their calls are short enough for a query of the workspace's size to show.
_WITHOUT_SCRATCH = (
    "batch_metadata",
    "gather_rows",
    "index_key",
    "index_query",
    "kv_store",
    "map_indices",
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


def _glossary(operator: Operator) -> str:
    """Defines the operator's words. In prose a letter may mean something else, so shapes decide."""
    text = " ".join(field.doc for field in operator.fields)
    shapes = " ".join(re.findall(r"(?<!\w)\[(.*?)\]", text) + re.findall(r"\bP\b", text))
    letters = re.findall(r"[A-Za-z_]+", shapes)
    rows = [
        f"    {name}: {meaning}"
        for name, meaning in read_glossary().items()
        if name in letters or (len(name) > 2 and re.search(rf"\b{name}s?\b", text))
    ]
    return "Terms:\n" + "\n".join(rows)


def _heading(operator: Operator) -> str:
    """The keyword function's signature and docstring."""
    parameters = [*map(_parameter, operator.fields), *_allocation_parameters(operator), *_LAUNCH]
    declared = [
        f"    {name}: {annotation}{f' = {default}' if default else ''},\n"
        for name, annotation, default, _ in parameters
    ]
    declared.insert(1, "    *,\n")
    described = "\n".join(
        textwrap.fill(f"{p.name}: {p.doc}", 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for p in parameters
    )
    returns = "Returns:\n    The outputs that were passed or allocated: one, or a tuple of several."
    sections = "\n\n".join([operator.doc, f"Args:\n{described}", returns, _glossary(operator)])
    doc = textwrap.indent(f'"""{sections}\n"""\n', " " * 4)
    return f"def {operator.name}(\n{''.join(declared)}) -> Any:\n{doc}"


def _native_names(operator: Operator) -> list[str]:
    return [field.name for field in operator.fields] + [parameter.name for parameter in _LAUNCH]


def _keyword_function(operator: Operator) -> str:
    # Python matches keywords several times faster than SWIG's own keyword mode does.
    passed = " or ".join(f"{field.name} is not None" for field in operator.fields if field.written)
    unasked = "".join(f" and {p.name} is None" for p in _allocation_parameters(operator))
    return (
        f"{_heading(operator)}"
        f"    if ({passed}){unasked}:\n"
        f"        return _operators.call_{operator.name}({', '.join(_native_names(operator))})\n"
        f"    return call_with_new_outputs({operator.name}, LAYOUTS[{operator.name!r}], locals())\n"
    )


def _conversion(field: Field) -> str:
    arguments = f'"{field.name}", {field.name}'
    if field.choice:
        options = ", ".join(f'{{"{o.name}", {o.value}}}' for o in field.choice.options)
        arguments += f", {{{options}}}"
    if field.kind in (Kind.INPUTS, Kind.OUTPUTS):
        arguments += f", args.{field.name}_count"
    if field.kind in (Kind.INTEGER, Kind.REAL):
        none_is_zero = field.optional and field.name not in DEFAULTS
        arguments += ", Need::kOptional" if none_is_zero else ", Need::kRequired"
    return f"  args.{field.name} = call.{field.kind.name.lower()}({arguments});\n"


def _native_function(operator: Operator) -> str:
    name = operator.name
    scratch = "kNever" if name in _WITHOUT_SCRATCH else "kSometimes"
    parameters = ", ".join(f"PyObject* {parameter}" for parameter in _native_names(operator))
    return (
        f"PyObject* call_{name}({parameters}) {{\n"
        f'  Call call("{name}", Scratch::{scratch}, workspace, stream);\n'
        f"  ixa_{name}_args args{{}};\n"
        f"  args.struct_size = sizeof args;\n"
        f"{''.join(map(_conversion, operator.fields))}"
        f"  return call.run(args, ixa_{name}, ixa_{name}_workspace, faults);\n}}\n"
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
            _IMPORTS + "from ._outputs import call_with_new_outputs\n",
            _exports(operators),
            _layouts(operators),
            *map(_keyword_function, operators),
        ]
    )
    native = "\n".join(map(_native_function, operators))
    return (
        f'// {NOTICE}\n%include "module.i"\n\n'
        f"%inline %{{\n{native}%}}\n\n%pythoncode %{{\n{python}%}}\n"
    )


def stubs(operators: list[Operator]) -> str:
    return "\n".join(
        [
            f"# {NOTICE}\n{_IMPORTS}from ._outputs import Layouts\n",
            _exports(operators),
            "LAYOUTS: dict[str, Layouts]\n",
            *map(_heading, operators),
        ]
    )
