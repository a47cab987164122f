"""The Rust crates, built offline and outside the checkout against the installed library."""

import re
import shutil
from pathlib import Path

import pytest

import indexattn

pytestmark = pytest.mark.skipif(not shutil.which("cargo"), reason="there is no cargo")


@pytest.fixture(scope="module")
def crates(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("rust")
    source = request.config.rootpath / "bindings/rust"
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("target"), dirs_exist_ok=True)
    return f"--offline --manifest-path {folder}/Cargo.toml"


def test_the_example_runs(shell, crates, installed, device):
    output = shell(f"cargo run {crates} --example layer -- {device}", **installed)
    assert "the output is 2, as expected" in output


def test_the_engine_generates_what_the_c_one_does(shell, crates, installed, device, root):
    shell(f"cc {root}/examples/c/engine.c $(pkg-config --cflags --libs indexattn)", **installed)
    output = shell(f"cargo run {crates} --example engine -- {device}", **installed)
    assert output == shell(f"./a.out {device}", **installed)


@pytest.mark.usefixtures("gpu")
def test_cublas_runs_between_operators_on_an_adopted_stream(shell, crates, installed):
    toolkit = Path(shutil.which("nvcc")).resolve().parents[1] / "lib64"
    loaded = installed | {"LD_LIBRARY_PATH": f"{installed['LD_LIBRARY_PATH']}:{toolkit}"}
    output = shell(f"cargo run {crates} -p cublas-example", LIBRARY_PATH=toolkit, **loaded)
    assert "as expected" in output


@pytest.mark.parametrize("kind", ["--tests", "--doc"])
def test_the_crates_own_tests_pass(shell, crates, installed, kind):
    output = shell(f"cargo test {crates} -p indexattn {kind}", **installed)
    assert re.search(r"test result: ok\. [1-9]", output)


def test_a_variable_can_name_the_librarys_folder(shell, crates, installed):
    folder = installed["PKG_CONFIG_PATH"].parent
    command = f"cargo build {crates} -p indexattn-sys -vv 2>&1"
    assert f"native={folder}" in shell(command, PKG_CONFIG="false", INDEXATTN_LIB_DIR=folder)


def test_a_missing_library_is_explained(shell, crates):
    output = shell(f"! cargo build {crates} -p indexattn-sys 2>&1", PKG_CONFIG="false")
    assert "set INDEXATTN_LIB_DIR" in output


def test_the_crates_have_the_librarys_version(shell, crates):
    assert shell(f"cargo pkgid {crates} -p indexattn").endswith(f"#{indexattn.__version__}\n")
