"""indexattn.capi declares what the C compiler and the linker see."""

import ctypes
import re
import shutil
import sys
from pathlib import Path

import pytest

import indexattn
from indexattn import capi

HEADERS = "".join(path.read_text() for path in Path(indexattn.get_include()).glob("indexattn/*.h"))


def test_every_struct_and_constant_is_the_compilers(shell, tmp_path):
    values = {}
    for name in ["DLDevice", "DLDataType", "DLTensor", *re.findall(r"struct (\w+) \{", HEADERS)]:
        struct = getattr(capi, name)
        values[f"sizeof({name})"] = ctypes.sizeof(struct)
        for field, kind in struct._fields_:
            values[f"offsetof({name}, {field})"] = getattr(struct, field).offset
            values[f"sizeof((({name}*)0)->{field})"] = ctypes.sizeof(kind)
    names = re.findall(r"\b(IXA_\w+) = \d", HEADERS) + re.findall(r"#define (IXA_\w+) \d", HEADERS)
    names += [name for name in vars(capi) if name.startswith("kDL")]
    values |= {name: getattr(capi, name) for name in names}
    checks = "".join(f'_Static_assert({c} == {value}, "{c}");\n' for c, value in values.items())
    (tmp_path / "layout.c").write_text(f"#include <indexattn/indexattn.h>\n{checks}")
    shell(f"cc -fsyntax-only layout.c -I{indexattn.get_include()}")


def test_every_exported_function_has_its_types(shell):
    exported = re.findall(r" T (ixa_\w+)", shell(f"nm -D {indexattn.library_path()}"))
    library = capi.load()
    assert "ixa_topk" in exported
    for name in exported:
        parameters = re.search(rf"IXA_API .* {name}\(([^)]*)\)", HEADERS)[1]
        count = 0 if parameters == "void" else parameters.count(",") + 1
        assert len(getattr(library, name).argtypes) == count, name
    assert library.ixa_version().decode() == indexattn.__version__
    with pytest.raises(ctypes.ArgumentError):
        library.ixa_topk(None, capi.ixa_kv_store_args(), None)


def test_a_struct_sets_its_size_and_refuses_an_unknown_field():
    assert capi.ixa_launch().struct_size == ctypes.sizeof(capi.ixa_launch)
    with pytest.raises(AttributeError, match="row_len"):
        capi.ixa_topk_args(row_len=None)


def test_a_copy_needs_only_the_standard_library(shell, tmp_path):
    shutil.copy(capi.__file__, tmp_path)
    program = "import capi; print(capi.load().ixa_version().decode())"
    found = {"LD_LIBRARY_PATH": Path(indexattn.library_path()).parent, "PYTHONPATH": ""}
    assert shell(f"{sys.executable} -S -c '{program}'", **found).strip() == indexattn.__version__
