"""Reads the operators and their enums from the public headers.

An operator is a struct `ixa_<name>_args`. A field's comment reads
`[Optional] [shape] dtype. Description`, where a scalar has only the first and the last part.
"""

import re
import textwrap
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HEADERS = ROOT / "capi/include/indexattn"
NOTICE = "Generated from the C headers by `./dev generate`. Do not edit."
# The fields whose zero, which C must keep, is a poor default.
DEFAULTS = {"eps": "1e-6"}

_COMMENT = r"/\*\*((?:(?!\*/).)*)\*/\s*"


class Kind(Enum):
    INPUT = auto()
    OUTPUT = auto()
    INPUTS = auto()
    OUTPUTS = auto()
    INTEGER = auto()
    REAL = auto()
    FLAG = auto()
    CHOICE = auto()


_KINDS = {
    "const DLTensor*": Kind.INPUT,
    "DLTensor*": Kind.OUTPUT,
    "const DLTensor* const*": Kind.INPUTS,
    "DLTensor* const*": Kind.OUTPUTS,
    "int64_t": Kind.INTEGER,
    "double": Kind.REAL,
    "ixa_bool": Kind.FLAG,
}


@dataclass(frozen=True)
class Option:
    name: str
    value: int
    doc: str


@dataclass(frozen=True)
class Choice:
    """An enum typedef, named without its prefix. `options` leaves out UNSET."""

    name: str
    doc: str
    options: tuple[Option, ...]

    @property
    def default(self) -> str | None:
        return next((option.name for option in self.options if option.value == 0), None)


@dataclass(frozen=True)
class Field:
    name: str
    kind: Kind
    doc: str
    choice: Choice | None

    @property
    def optional(self) -> bool:
        return self.doc.startswith("Optional")

    @property
    def written(self) -> bool:
        return self.kind in (Kind.OUTPUT, Kind.OUTPUTS)

    @property
    def layout(self) -> tuple[tuple[str, ...], str] | None:
        """A tensor's named sizes, and its dtype or the tensor whose dtype it shares."""
        found = re.match(r"(?:Optional )?\[(.*?)\] (?:float,? as )?(\w+)", self.doc)
        return (tuple(found[1].split(", ")), found[2]) if found else None


@dataclass(frozen=True)
class Operator:
    name: str
    doc: str
    fields: tuple[Field, ...]


def _prose(comment: str) -> str:
    """The comment's text, rewrapped to leave room for indentation. Indented tables stay."""
    text = "\n".join(re.sub(r"^ *\*? ?", "", line) for line in comment.splitlines()).strip()
    return "\n\n".join(
        part if part.startswith(" ") else textwrap.fill(part, 90, break_on_hyphens=False)
        for part in text.split("\n\n")
    )


def _one_line(comment: str) -> str:
    return " ".join(_prose(comment).split())


def read_source() -> str:
    return "".join(path.read_text() for path in sorted(HEADERS.glob("*.h")))


def read_glossary() -> dict[str, str]:
    """The sizes, terms and kinds of element that the tables in core.h's first comment define."""
    conventions = (HEADERS / "core.h").read_text().partition("*/")[0]
    return dict(re.findall(r"^ \*   (\w+)  +(.+)$", conventions, re.MULTILINE))


def read_choices() -> dict[str, Choice]:
    """The documented enum typedefs, by their C names."""
    choices = {}
    typedef = _COMMENT + r"typedef int32_t ixa_(\w+);\s*enum \{(.*?)\};"
    for doc, name, body in re.findall(typedef, read_source(), re.DOTALL):
        member = rf"(?:{_COMMENT})?IXA_{name.upper()}_(\w+) = (\d+),? *(?:/\*\*<(.*?)\*/)?"
        options = tuple(
            Option(option.lower(), int(value), _one_line(before or after))
            for before, option, value, after in re.findall(member, body, re.DOTALL)
            if option != "UNSET"
        )
        choices[f"ixa_{name}"] = Choice(name, _prose(doc), options)
    return choices


def read_operators() -> list[Operator]:
    """Every operator, without the fields that a binding fills in itself, which have no comment."""
    choices = read_choices()
    operators = []
    struct = _COMMENT + r"typedef struct ixa_(\w+)_args \{(.*?)\} ixa_\2_args;"
    for doc, name, body in re.findall(struct, read_source(), re.DOTALL):
        fields = []
        declaration = rf"(?:{_COMMENT})?(\w[\w *]*) (\w+);"
        for comment, c_type, field in re.findall(declaration, body, re.DOTALL):
            if re.fullmatch(r"struct_size|reserved\w*|\w+_count", field) and not comment:
                continue
            if not comment or (c_type not in _KINDS and c_type not in choices):
                raise ValueError(f"ixa_{name}_args.{field} needs a comment and a known type")
            kind = _KINDS.get(c_type, Kind.CHOICE)
            fields.append(Field(field, kind, _one_line(comment), choices.get(c_type)))
        operators.append(Operator(name, _prose(doc), tuple(fields)))
    return operators


def read_size_functions() -> list[Operator]:
    """The functions that turn a format and sizes into bytes. A format is named after its type."""
    choices = read_choices()
    functions = []
    declaration = _COMMENT + r"IXA_API ixa_status ixa_(\w+_bytes)\(([^)]*),\s+int64_t\* bytes\);"
    for doc, name, parameters in re.findall(declaration, read_source(), re.DOTALL):
        fields = [
            Field(choices[c_type].name, Kind.CHOICE, "", choices[c_type])
            if c_type in choices
            else Field(parameter, _KINDS[c_type], "", None)
            for c_type, parameter in re.findall(r"(\w+) (\w+)", parameters)
        ]
        functions.append(Operator(name, _prose(doc), tuple(fields)))
    return functions
