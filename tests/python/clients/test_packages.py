"""Installs the committed tree as a user would: from a wheel, an sdist and a git URL."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.packages


@pytest.fixture(scope="module")
def user():
    """The variables of a machine that has neither nvcc nor this checkout's build."""
    folders = os.environ["PATH"].split(os.pathsep)
    path = os.pathsep.join(folder for folder in folders if not Path(folder, "nvcc").exists())
    # The kernels are tested elsewhere, and optimising them three times more would take minutes.
    return {"PATH": path, "PYTHONPATH": "", "CXXFLAGS": "-O1"}


@pytest.fixture(scope="module")
def source(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("source")
    subprocess.run(["git", "clone", "-q", request.config.rootpath, folder], check=True)
    return folder


@pytest.fixture(scope="module")
def wheel(source, user):
    if not shutil.which("micromamba"):
        pytest.skip("there is no micromamba")
    variables = os.environ | user | {"PATH": os.environ["PATH"]}  # micromamba may lie beside nvcc.
    subprocess.run([source / "dev", "wheel", "-Dcuda=disabled"], env=variables, check=True)
    (built,) = source.glob("dist/*.whl")
    return built


@pytest.fixture
def install_and_run(shell, user, tmp_path):
    """Installs a package for the Python in the folder `clean`, and runs a layer with it."""

    def run(package):
        shell(f"clean/bin/python -m pip install -q {package}", **user)
        path = shell("clean/bin/python -c 'import indexattn as i; print(i.library_path())'", **user)
        assert path.startswith(str(tmp_path.resolve() / "clean"))
        shell("clean/bin/python -m indexattn --context 4096", **user)

    return run


def test_the_wheel_holds_the_library_a_readme_and_dlpacks_notice(wheel):
    assert "-cp310-abi3-manylinux_2_28_" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = archive.read(next(n for n in names if n.endswith("/METADATA"))).decode()
        assert b"Apache License" in archive.read("indexattn/include/dlpack/LICENSE")
    assert re.findall("^Requires-Dist: (.*)", metadata, re.MULTILINE) == ["numpy>=2.1"]
    assert "\n# indexattn\n" in metadata
    files = ["libindexattn.so.0", "py.typed", "operators.pyi", "capi.py"]
    files += ["include/dlpack/dlpack.h", "include/dlpack/NOTICE"]
    assert {f"indexattn/{name}" for name in files} <= set(names)
    assert all(name.startswith("indexattn") and "libgomp" not in name for name in names)


@pytest.mark.parametrize("binary", ["libindexattn.so.0", "_operators.abi3.so"])
def test_the_wheels_binaries_need_and_export_little(wheel, binary, shell, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        path = archive.extract(f"indexattn/{binary}", tmp_path)
    dynamic = shell(f"readelf --dynamic {path}")
    assert re.findall(r"PATH\).*\[(.*)\]", dynamic) == ["$ORIGIN"]
    assert "libstdc++" not in dynamic
    assert not re.search(r"__cxa_|_Unwind_", shell(f"nm --dynamic --defined-only {path}"))


@pytest.mark.parametrize("python", ["python=3.10", "python"], ids=["oldest", "newest"])
def test_the_demo_runs_from_the_wheel(wheel, python, shell, install_and_run):
    shell(f"micromamba create -q -y -p ./clean -c conda-forge {python} pip")
    install_and_run(wheel)


def test_the_demo_runs_from_an_sdist(source, shell, user, install_and_run):
    shell(f"{sys.executable} -m venv clean && clean/bin/pip install -q build", **user)
    shell(f"clean/bin/python -m build --sdist --outdir . {source}", **user)
    install_and_run("*.tar.gz")


def test_the_demo_runs_from_a_git_url(source, shell, user, install_and_run):
    shell(f"{sys.executable} -m venv clean", **user)
    install_and_run(f"git+file://{source}")
