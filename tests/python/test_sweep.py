import dataclasses

import pytest

torch = pytest.importorskip("torch")

from bench.sweep import __main__ as sweep  # noqa: E402
from bench.sweep import shapes, trials  # noqa: E402


def test_the_drawn_calls_are_legal_and_agree_with_plain_pytorch(device):
    drawn = shapes.drawn(seed=0, count=60, most_numbers=1 << 19)
    assert {shape.operator for shape in drawn} == trials.BUILDERS.keys()
    results = [sweep.examine(shape, torch.device(device)) for shape in drawn]
    assert [str(result) for result in results if result.is_wrong] == []


def test_each_kind_of_finding_is_listed():
    shape = shapes.Shape("sparse_attention")
    fine = sweep.Result(shape, "mma16", error=1e-3, ours_us=39, plain_us=40, tuned_us=10)
    assert fine.findings == []
    assert dataclasses.replace(fine, error=float("nan")).findings == ["wrong"]
    slow = dataclasses.replace(fine, ours_us=41)
    assert slow.findings == ["slower than PyTorch", "far from tuned"]
    in_fp32 = dataclasses.replace(slow, shape=dataclasses.replace(shape, dtype=torch.float32))
    assert in_fp32.findings == ["wrong", "slower than PyTorch"]
