"""Writes the safe Rust builders over bindgen's structs. rustfmt lays them out."""

import re
import textwrap
from collections.abc import Iterator

from .headers import DEFAULTS, NOTICE, Choice, Field, Kind, Operator, read_choices

_PRELUDE = f"""\
//! One builder for each operator. Pass it to `Context::run` or `Scope::run`.
//!
//! Element kinds: *float* is `Bf16`, `F16` or `f32`; *int* is `i32` or `i64`; *fp8* is `Fp8` or
//! `u8`; *bytes* is `u8`, `i8` or `Fp8`.

// {NOTICE}

use std::marker::PhantomData;

use crate::operator::{{operator, size, sized}};
use crate::{{sys, Tensor, TensorMut}};
"""

# A field's Rust type, and the expression that turns it into C's.
_TYPES = {
    Kind.INPUT: ("&'a Tensor<M>", "{}.as_raw()"),
    Kind.OUTPUT: ("&'a mut TensorMut<M>", "{}.as_raw_mut()"),
    Kind.INPUTS: ("&[&'a Tensor<M>]", "{}.iter().map(|tensor| tensor.as_raw()).collect()"),
    Kind.OUTPUTS: (
        "&'a mut [&mut TensorMut<M>]",
        "{}.iter_mut().map(|tensor| tensor.as_raw_mut()).collect()",
    ),
    Kind.INTEGER: ("usize", "size({})"),
    Kind.REAL: ("f64", "{}"),
    Kind.FLAG: ("bool", "{}.into()"),
}
_LISTS = {Kind.INPUTS: "*const sys::DLTensor", Kind.OUTPUTS: "*mut sys::DLTensor"}


def _camel_case(name: str) -> str:
    return "".join(word.capitalize() for word in name.split("_"))


def _doc(text: str) -> str:
    """Tables are fenced, and prose is escaped, so that rustdoc finds no link, test or emphasis."""
    parts = [
        f"```text\n{part}\n```"
        if part.startswith(" ")
        else textwrap.fill(re.sub(r"([\[\]*])", r"\\\1", part), 92)
        for part in text.split("\n\n")
    ]
    return "".join(f"/// {line}".rstrip() + "\n" for line in "\n\n".join(parts).splitlines())


def _enum(choice: Choice) -> str:
    variants = "".join(
        _doc(option.doc or f"`{option.name}`.")
        + ("#[default]\n" if option.value == 0 else "")
        + f"{_camel_case(option.name)} = {option.value},\n"
        for option in choice.options
    )
    derived = f"Clone, Copy, Debug, {'Default, ' if choice.default else ''}PartialEq, Eq"
    return (
        f"{_doc(choice.doc)}#[derive({derived})]\n#[non_exhaustive]\n"
        f"pub enum {_camel_case(choice.name)} {{\n{variants}}}\n"
    )


def _types(field: Field) -> tuple[str, str]:
    return (_camel_case(field.choice.name), "{} as i32") if field.choice else _TYPES[field.kind]


def _parameter(field: Field) -> str:
    return f"{field.name}: {_types(field)[0]}"


def _assignment(builder: str, field: Field) -> str:
    name, value = field.name, _types(field)[1].format(field.name)
    if field.kind not in _LISTS:
        return f"{builder}.args.{name} = {value};\n"
    return (
        f"{builder}.{name} = {value};\n{builder}.args.{name} = {builder}.{name}.as_ptr();\n"
        f"{builder}.args.{name}_count = size({builder}.{name}.len());\n"
    )


def _setter(field: Field) -> str:
    return (
        f"{_doc(field.doc.removeprefix('Optional').lstrip('. '))}"
        f"pub fn {field.name}(mut self, {_parameter(field)}) -> Self {{\n"
        f"{_assignment('self', field)}self\n}}\n"
    )


def _constructor(
    operator: Operator, name: str, doc: str, given: list[Field], also: str = ""
) -> str:
    """Takes the fields in `given`, and then runs the statements in `also`."""
    empty_lists = "".join(f"{f.name}: Vec::new(), " for f in operator.fields if f.kind in _LISTS)
    defaults = "".join(
        f"builder.args.{field.name} = {DEFAULTS[field.name]};\n"
        for field in operator.fields
        if field.optional and field.name in DEFAULTS
    )
    return (
        f"{_doc(doc)}pub fn {name}({', '.join(map(_parameter, given))}) -> Self {{\n"
        f"let mut builder = Self {{ args: sized!(ixa_{operator.name}_args), {empty_lists}"
        f"_tensors: PhantomData }};\n{defaults}"
        f"{''.join(_assignment('builder', field) for field in given)}{also}builder\n}}\n"
    )


def _constructors(operator: Operator) -> Iterator[str]:
    """`new`, and the calls that its required arguments and their borrows cannot express."""
    required = [field for field in operator.fields if not field.optional]
    doc = "\n\n".join(f"`{field.name}`: {field.doc}" for field in required)
    yield _constructor(operator, "new", doc, required)
    for field in required:
        if "It may be left out" in field.doc:
            others = [other for other in required if other != field]
            doc = f"As `new`, with no `{field.name}`."
            yield _constructor(operator, f"without_{field.name}", doc, others)
        if source := re.search(r"It may be (\w+) itself", field.doc):
            others = [other for other in required if other.name != source[1]]
            doc = f"As `new`, where `{field.name}` is also `{source[1]}`."
            alias = f"builder.args.{source[1]} = builder.args.{field.name};\n"
            yield _constructor(operator, "in_place", doc, others, alias)


def _builder(operator: Operator) -> str:
    name, c_name = _camel_case(operator.name), f"ixa_{operator.name}"
    lists = [field for field in operator.fields if field.kind in _LISTS]
    storage = "".join(f"{field.name}: Vec<{_LISTS[field.kind]}>,\n" for field in lists)
    setters = (_setter(field) for field in operator.fields if field.optional)
    methods = "\n".join([*_constructors(operator), *setters])
    return (
        f"{_doc(operator.doc)}#[must_use]\npub struct {name}<'a, M> {{\n"
        f"args: sys::{c_name}_args,\n{storage}_tensors: PhantomData<(&'a (), *mut M)>,\n}}\n\n"
        f"operator!({name}, {c_name}_args, {c_name}, {c_name}_workspace, {c_name}_kernel);\n\n"
        f"impl<'a, M> {name}<'a, M> {{\n{methods}}}\n"
    )


def builders(operators: list[Operator]) -> str:
    used = {field.choice for operator in operators for field in operator.fields}
    choices = [c for c in read_choices().values() if c in used or c.name == "tier"]
    return "\n".join([_PRELUDE, *map(_enum, choices), *map(_builder, operators)])
