"""The sections of a Python docstring that explain its function's words."""

import re
import textwrap
from collections.abc import Iterable

from .headers import Operator, read_glossary

_ENTRY = textwrap.TextWrapper(96, initial_indent=" " * 4, subsequent_indent=" " * 8)


def section(title: str, entries: Iterable[str]) -> str:
    return "\n".join([f"{title}:", *map(_ENTRY.fill, entries)])


def choices(operator: Operator) -> list[str]:
    """A section for each kind of string that the function takes."""
    used = {field.choice.name: field.choice for field in operator.fields if field.choice}
    return [
        section(
            f"Values of {name}",
            [" ".join(choice.doc.split()), *(f'"{o.name}": {o.doc}' for o in choice.options)],
        )
        for name, choice in used.items()
    ]


def terms(operator: Operator) -> str:
    """In prose a letter may mean something else, so the shapes decide which letters are defined."""
    text = " ".join(field.doc for field in operator.fields)
    shapes = " ".join(re.findall(r"(?<!\w)\[(.*?)\]", text) + re.findall(r"\bP\b", text))
    letters = re.findall(r"[A-Za-z_]+", shapes)
    entries = [
        f"{name}: {meaning}"
        for name, meaning in read_glossary().items()
        if name in letters or (len(name) > 2 and re.search(rf"\b{name}s?\b", text))
    ]
    return section("Terms", entries)


def docstring(*sections: str) -> str:
    return textwrap.indent('"""' + "\n\n".join(sections) + '\n"""\n', " " * 4)
