"""The first release's C programs with its headers, and its Rust programs with the present crates.

The stage `released` has the other two pairings.
"""

import re
import shutil

import pytest

RELEASE = "a6fbe25"
EXPECTED = "the output is 2, as expected"


@pytest.fixture(autouse=True)
def released(root, shell):
    if not (root / ".git").exists():
        pytest.skip("the release is read from git, and this is no clone")
    shell(f"git -C {root} archive {RELEASE} bindings/rust capi/include docs examples/c | tar -x")


def programs_of(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def test_c(shell, installed, tmp_path, device):
    flags = "-std=c99 -Wall -Werror -Icapi/include $(pkg-config --cflags --libs indexattn)"
    assert EXPECTED in shell(f"cc examples/c/layer.c {flags} && ./a.out {device}", **installed)
    (snippet,) = programs_of(tmp_path / "docs/c.md", "c")
    (tmp_path / "snippet.c").write_text(snippet)
    shell(f"cc snippet.c {flags} && ./a.out", **installed)


@pytest.mark.skipif(not shutil.which("cargo"), reason="there is no cargo")
def test_rust(shell, installed, root, tmp_path):
    workspace = tmp_path / "bindings/rust"
    for crate in ("indexattn", "indexattn-sys"):
        shutil.rmtree(workspace / crate / "src")
        shutil.copytree(root / "bindings/rust" / crate / "src", workspace / crate / "src")
    snippets = programs_of(tmp_path / "docs/rust.md", "rust")
    for number, snippet in enumerate(snippets):
        (workspace / f"indexattn/examples/snippet_{number}.rs").write_text(snippet)

    def cargo(command):
        return shell(f"cd {workspace} && cargo --offline {command}", **installed)

    assert EXPECTED in cargo("run --example layer")
    assert "ok. 11 passed" in cargo("test --test api")
    for number in range(len(snippets)):
        cargo(f"run --example snippet_{number}")
