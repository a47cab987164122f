"""Holds the library and its headers to each ABI that baselines/ records.

Usage: check.py CHECK LIBRARY DLPACK_FLAG...; `freeze` prints a baseline for today's headers.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
INCLUDE = HERE.parents[1] / "capi" / "include"
BASELINES = sorted(HERE.glob("baselines/*.h"))
CURRENT = INCLUDE / "indexattn" / "indexattn.h"
HEADERS = sorted(CURRENT.parent.glob("*.h"))

# The C and C++ runtimes and OpenMP; in particular, nothing of CUDA.
ALLOWED_LIBRARIES = r"ld-linux.*|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|gomp|omp)\.so\.\d+"


def run(*command, stdin=None):
    words = [str(word) for word in command]
    done = subprocess.run(words, input=stdin, text=True, capture_output=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{shlex.join(words)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def require(condition, message):
    if not condition:
        sys.exit(message)


def functions(source):
    """Each function's name, and its declaration."""
    return {match[1]: match[0] for match in re.finditer(r"\b[\w *]+ (ixa_\w+)\([^)]*\)", source)}


def layout_expressions(source):
    """The C expressions whose values a compiled caller depends on."""
    yield from re.findall(r"\b(IXA_\w+) = ", source)
    for name, body in re.findall(r"struct (ixa_\w+) \{(.*?)\}", source, re.DOTALL):
        for field in re.findall(r"(\w+);", body):
            yield f"offsetof({name}, {field})"
            yield f"sizeof((({name}*)0)->{field})"


def typed_names(source):
    """Each function, typedef and field with its type, as text that line breaks do not affect."""
    source = " ".join(source.split()).replace("( ", "(")
    yield from (each.strip() for each in functions(source).values())
    yield from re.findall(r"typedef [^{;]*;", source)
    for name, body in re.findall(r"struct (ixa_\w+) \{(.*?)\}", source):
        yield from (f"{name}: {field.strip()}" for field in body.split(";")[:-1])


class Checks:
    def __init__(self, library, flags, folder):
        self.library = Path(library).resolve()
        self.flags = [*flags, "-I", INCLUDE]
        self.folder = Path(folder)

    def compile(self, source, *flags, language="c"):
        compiler = os.environ.get("CC", "cc") if language == "c" else os.environ.get("CXX", "c++")
        return run(*shlex.split(compiler), *self.flags, "-x", language, "-", *flags, stdin=source)

    def declarations(self, header):
        """The header's own text, without comments, macros or inline functions."""
        text = self.compile(f'#include "{header}"', "-E")
        pieces = re.findall(r'^# \d+ "(.*?)".*\n((?:(?!# ).*\n)*)', text, re.MULTILINE)
        own = "".join(body for path, body in pieces if Path(path) in [*HEADERS, *BASELINES])
        own = re.sub(r"^static inline .*?^\}", "", own, flags=re.MULTILINE | re.DOTALL)
        return own.replace('__attribute__((visibility("default"))) ', "")

    def freeze(self):
        lines = [line for line in self.declarations(CURRENT).splitlines() if line.strip()]
        print("/* Frozen declarations, which every later library must still serve. */")
        print("#pragma once\n\n#include <dlpack/dlpack.h>\n#include <stdint.h>\n")
        print("\n".join(lines))

    def headers(self):
        strict = ["-fsyntax-only", "-Wall", "-Wextra", "-Wpadded", "-pedantic", "-Werror"]
        strict.append("-Wcast-qual")
        for header in HEADERS:
            twice = f'#include "{header}"\n' * 2
            self.compile(twice, "-std=c99", *strict)
            self.compile(twice, "-std=c++11", *strict, language="c++")

    def symbols(self):
        listing = run("nm", "--dynamic", "--defined-only", self.library)
        exported = set(re.findall(r"^\w+ [^A] ([^@\s]+)", listing, re.MULTILINE))
        declared = set(functions(self.declarations(CURRENT)))
        require(exported == declared, f"only exported or only declared: {exported ^ declared}")

    def libraries(self):
        listing = run("readelf", "--dynamic", self.library)
        needed = re.findall(r"\(NEEDED\).*\[(.*)\]", listing)
        extra = [name for name in needed if not re.fullmatch(ALLOWED_LIBRARIES, name)]
        require(needed and not extra, f"unexpected libraries are needed: {extra}")
        require("soname: [libindexattn.so.0]" in listing, "the SONAME has changed")

    def layout(self):
        require(BASELINES, "there is no baseline")
        for baseline in BASELINES:
            self.compare_layout(baseline)

    def compare_layout(self, baseline):
        expressions = list(layout_expressions(self.declarations(baseline)))
        prints = "".join(f'printf("{each} = %ld\\n", (long)({each}));' for each in expressions)
        program = self.folder / "layout"
        values = []
        for header in (baseline, CURRENT):
            includes = f'#include <stddef.h>\n#include <stdio.h>\n#include "{header}"\n'
            self.compile(f"{includes}int main(void) {{ {prints} }}", "-o", program)
            values.append(run(program).splitlines())
        moved = [f"{old}, now {new}" for old, new in zip(*values, strict=True) if old != new]
        require(expressions and not moved, "\n".join(["Only appending is allowed:", *moved]))

    def types(self):
        current = set(typed_names(self.declarations(CURRENT)))
        frozen = {name for each in BASELINES for name in typed_names(self.declarations(each))}
        changed = sorted(frozen - current)
        require(frozen and not changed, "\n".join(["No longer declared so:", *changed]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        getattr(Checks(sys.argv[2], sys.argv[3:], temporary), sys.argv[1])()
