"""Writes the C API's declarations for ctypes, as a module that needs no other."""

import re

from .headers import read_source

_PRELUDE = '''\
"""The C API of indexattn, declared for ctypes under its C names.

This file is generated from the C headers, and needs only the standard library, so a program can
copy it. `load()` gives the library, with each function's types set.
"""

import ctypes
from ctypes import (
    CFUNCTYPE, POINTER, c_char_p, c_double, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p,
)
from pathlib import Path

kDLCPU, kDLCUDA, kDLCUDAHost, kDLCUDAManaged = 1, 2, 3, 13
kDLInt, kDLUInt, kDLFloat, kDLBfloat, kDLBool, kDLFloat8_e4m3fn = 0, 1, 2, 4, 6, 10


class _Struct(ctypes.Structure):
    # With no __dict__, here and in each subclass, a misspelt field is an error.
    __slots__ = ()


class _SizedStruct(_Struct):
    """Takes its fields as keywords, and sets struct_size itself."""

    __slots__ = ()

    def __init__(self, **fields: object) -> None:
        super().__init__(**{"struct_size": ctypes.sizeof(self), **fields})


def load(path: str | Path | None = None) -> ctypes.CDLL:
    """Loads the library at `path`; by default the one beside this file, or else the system's."""
    beside = Path(__file__).with_name("libindexattn.so.0")
    library = ctypes.CDLL(str(path or (beside if beside.exists() else beside.name)))
    for name, (result, *parameters) in _FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library
'''

# DLPack's structs never change within its first major version.
_DLPACK = """
typedef struct DLDevice { int32_t device_type; int32_t device_id; } DLDevice;
typedef struct DLDataType { uint8_t code; uint8_t bits; uint16_t lanes; } DLDataType;
typedef struct DLTensor {
  void* data; DLDevice device; int32_t ndim; DLDataType dtype;
  int64_t* shape; int64_t* strides; uint64_t byte_offset;
} DLTensor;
"""

_WHOLE_TYPES = {"void": "None", "void*": "c_void_p", "char*": "c_char_p", "double": "c_double"}


def _ctype(c_type: str) -> str:
    """A context is opaque, so it is a void pointer. A typedef or a struct keeps its name."""
    bare = re.sub(r"\bconst\b|\s", "", c_type).replace("ixa_context*", "void*")
    if bare in _WHOLE_TYPES:
        return _WHOLE_TYPES[bare]
    if bare.endswith("*"):
        return f"POINTER({_ctype(bare[:-1])})"
    return re.sub(r"^(u?int\d+)_t$", r"c_\1", bare)


def _signature(result: str, parameters: str) -> str:
    types = [result, *re.findall(r"(\w[\w\s*]*) \w+(?:,|$)", parameters)]
    return ", ".join(map(_ctype, types))


def _struct(name: str, body: str) -> str:
    fields = re.findall(r"(\w[\w *]*) (\w+);", body)
    if len(fields) != body.count(";"):
        raise ValueError(f"{name} has a field that is not a type and a name; use a typedef")
    base = "_SizedStruct" if fields[0][1] == "struct_size" else "_Struct"
    rows = "".join(f'        ("{field}", {_ctype(c_type)}),\n' for c_type, field in fields)
    return f"\nclass {name}({base}):\n    __slots__ = ()\n    _fields_ = (\n{rows}    )\n"


def _typedef(text: str) -> str:
    if struct := re.fullmatch(r"struct (\w+) \{(.*)\} \1", text, re.DOTALL):
        return _struct(struct[1], struct[2]) + "\n"
    if callback := re.fullmatch(r"(.*) \(\*(\w+)\)\((.*)\)", text, re.DOTALL):
        return f"{callback[2]} = CFUNCTYPE({_signature(callback[1], callback[3])})"
    c_type, name = text.rsplit(" ", 1)
    return f"{name} = {_ctype(c_type)}"


def declarations() -> str:
    source = _DLPACK + re.sub(r"/\*.*?\*/", "", read_source(), flags=re.DOTALL)
    typedefs = re.findall(r"typedef ([^;{]*(?:\{[^}]*\} \w+)?);", source)
    typedefs.sort(key=lambda text: not text.startswith("int32_t"))  # Enums come before structs.
    numbers = re.findall(r"\b(IXA_\w+) (?:= )?(\d+)\b", source)
    dtypes = re.findall(r"#define (IXA_\w+) ixa_dtype\((.*)\)", source)
    functions = re.findall(r"^IXA_API (.*) (ixa_\w+)\(([^)]*)\);", source, re.MULTILINE)
    lines = [
        _PRELUDE,
        *(_typedef(text) for text in typedefs if text != "struct ixa_context ixa_context"),
        *(f"{name} = {value}" for name, value in numbers),
        *(f"{name} = DLDataType({arguments}, 1)" for name, arguments in dtypes),
        "\n# Each function's result, then its parameters.\n_FUNCTIONS = {",
        *(f'    "{name}": [{_signature(result, given)}],' for result, name, given in functions),
        "}\n",
    ]
    return "\n".join(lines)
