"""A CUDA toolkit or driver that is too old is named, with the version that would do."""

import shutil
import sys

import pytest

import indexattn


@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")
def test_an_old_nvcc_is_refused_when_configuring(root, shell, tmp_path):
    old = tmp_path / "nvcc"
    old.write_text(f"""#!/bin/sh
[ "$1" = --version ] || exec {shutil.which("nvcc")} "$@"
echo "nvcc: NVIDIA (R) Cuda compiler driver"
echo "Cuda compilation tools, release 12.6, V12.6.85"
""")
    old.chmod(0o755)
    output = shell(f"! PATH={tmp_path}:$PATH meson setup build {root} -Dcuda=enabled")
    assert "need nvcc 12.8 or later, but this is 12.6.85" in output


def test_an_old_driver_is_told_from_none(shell, tmp_path):
    try:
        indexattn.info("cuda")
    except RuntimeError as error:
        if "no NVIDIA driver was found" not in str(error):
            pytest.skip(str(error))
    (tmp_path / "driver.c").write_text("int cuDriverGetVersion(int* v) { *v = 11080; return 0; }")
    shell("cc -shared -fPIC driver.c -o libcuda.so.1")
    program = "import indexattn; indexattn.info('cuda')"
    output = shell(f'! {sys.executable} -c "{program}" 2>&1', LD_LIBRARY_PATH=tmp_path)
    assert "the driver supports CUDA 11.8, but this library was built with 1" in output
