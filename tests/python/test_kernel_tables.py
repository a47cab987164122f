"""A kernel that no test asks for by name could drop out of the tests unnoticed."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TABLES = sorted(ROOT.glob("impl/ops/*/cuda.cu"))


@pytest.mark.parametrize("source", TABLES, ids=lambda source: source.parent.name)
def test_every_kernel_is_asserted_by_name(source):
    table = re.search(r"kKernels\[\] = \{(.*?)\};", source.read_text(), re.DOTALL)
    kernels = {f"{source.parent.name}/{name}" for name in re.findall(r'\{"(\w+)"', table[1])}
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/*.cpp"))
    assert kernels
    assert kernels - set(re.findall(r'"(\w+/\w+)"', tests)) == set()
