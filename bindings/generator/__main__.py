"""Writes one generated file: python -m bindings.generator {swig,stubs,rust,ctypes} PATH."""

import argparse
from pathlib import Path

from . import ctypes_module, python, rust
from .headers import read_operators

WRITERS = {
    "swig": lambda: python.swig_interface(read_operators()),
    "stubs": lambda: python.stubs(read_operators()),
    "rust": lambda: rust.builders(read_operators()),
    "ctypes": ctypes_module.declarations,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("what", choices=WRITERS)
parser.add_argument("path", type=Path)
options = parser.parse_args()
options.path.write_text(WRITERS[options.what]())
