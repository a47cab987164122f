"""Runs the Python, C and Rust blocks of the README and of every page under docs/.

A page's Python blocks run in order, as one program. A C or Rust block runs if it has a `main`. A
block that needs a GPU, a download or a host says so after its language: ```python no-run.
"""

import re
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def programs(language):
    found = []
    for page in PAGES:
        blocks = re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.M)
        if language == "python":
            blocks = ["\n".join(blocks)] if blocks else []
        else:
            blocks = [block for block in blocks if " main(" in block]
        found += [pytest.param(block, id=page.name) for block in blocks]
    return found


@pytest.mark.parametrize("source", programs("python"))
def test_python(source, shell, tmp_path):
    for framework in ("torch", "jax"):
        if framework in source:
            pytest.importorskip(framework)
    (tmp_path / "snippet.py").write_text(source)
    shell(f"{sys.executable} snippet.py")


@pytest.mark.parametrize("source", programs("c"))
def test_c(source, shell, tmp_path, installed):
    (tmp_path / "snippet.c").write_text(source)
    flags = "-std=c99 -Wall -Werror $(pkg-config --cflags --libs indexattn)"
    shell(f"cc snippet.c {flags} && ./a.out", **installed)


@pytest.mark.skipif(not shutil.which("cargo"), reason="there is no cargo")
@pytest.mark.parametrize("source", programs("rust"))
def test_rust(source, shell, tmp_path, installed):
    shell("cargo init --quiet --vcs none --name snippet")
    shell(f"cargo add --quiet --offline --path {ROOT}/bindings/rust/indexattn")
    (tmp_path / "src/main.rs").write_text(source)
    shell("cargo run --quiet --offline", **installed)
