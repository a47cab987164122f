"""DeepGEMM's logits."""

import pytest
from torch_reference import captured, ints, relative_error, shuffled, torch

from indexattn.compat import deep_gemm

pytestmark = pytest.mark.usefixtures("torch_device")

FP8 = torch.float8_e4m3fn


def index_inputs(rows, keys):
    """q, (codes, scales), weights, and the logits of every row against every key."""
    q, codes = torch.randn(rows, 32, 128).to(FP8), torch.randn(keys, 128).to(FP8)
    scales, weights = torch.rand(keys) + 0.5, torch.rand(rows, 32)
    logits = ((q.double() @ codes.double().T).relu() * weights[..., None]).sum(1) * scales
    return q, (codes, scales), weights, logits


def assert_logits(actual, expected, seen, clean, dtype=torch.float32):
    assert (actual.shape, actual.dtype) == (seen.shape, dtype)
    assert relative_error(actual[seen], expected) <= (1e-3 if dtype == torch.float32 else 3e-3)
    assert not clean or actual[~seen].isneginf().all()


@pytest.mark.parametrize(
    ("clean", "max_seqlen_k"), [(True, 0), (False, 0), (False, 201), (True, 201)]
)
def test_flat_logits(clean, max_seqlen_k):
    q, kv, weights, logits = index_inputs(5, 301)
    starts, ends = ints([0, 0, 101, 101, 200]), ints([100, 101, 101, 290, 400])
    columns = torch.arange(301)
    seen = (columns >= starts[:, None]) & (columns < ends[:, None])
    expected = logits[seen]
    if max_seqlen_k:
        seen = columns[:max_seqlen_k] < seen.sum(1, keepdim=True)
    rest = (kv, weights, starts, ends, clean, max_seqlen_k)
    assert_logits(captured(deep_gemm.fp8_mqa_logits, q, *rest), expected, seen, clean)
    assert_logits(deep_gemm.fp8_fp4_mqa_logits((q, None), *rest), expected, seen, clean)
    with pytest.raises(NotImplementedError, match=r"kv must be .*int32"):
        deep_gemm.fp8_fp4_mqa_logits((q, torch.zeros(5, 32).int()), *rest)
    narrow = deep_gemm.fp8_fp4_mqa_logits((q, None), *rest, torch.bfloat16)
    assert_logits(narrow, expected, seen, clean, torch.bfloat16)
    with pytest.raises(NotImplementedError, match="logits_dtype"):
        deep_gemm.fp8_fp4_mqa_logits((q, None), *rest, torch.float16)


@pytest.mark.parametrize("width", [256, 1])
def test_a_number_after_the_ranges_is_max_seqlen_k(width):
    q, kv, weights, logits = index_inputs(2, 2 * width)
    starts, ends = ints([0, width]), ints([width, 2 * width])
    expected = torch.cat([logits[0, :width], logits[1, width:]])
    seen, function = torch.ones(2, width, dtype=torch.bool), deep_gemm.fp8_fp4_mqa_logits
    common = ((q, None), kv, weights, starts, ends)
    schedule = deep_gemm.get_mqa_logits_metadata(starts, ends, 2 * width, 32)
    for scores in (
        captured(function, *common, width),
        function(*common, width, schedule),
        function(q, *common[1:], width, None),
        function(*common, 0, width),
        function(*common[:3], cu_seqlen_ks=starts, cu_seqlen_ke=ends, max_seqlen_k=width),
    ):
        assert_logits(scores, expected, seen, False)
    narrow = captured(function, *common, width, torch.bfloat16, schedule)
    assert_logits(narrow, expected, seen, False, torch.bfloat16)
    assert function(*common, True).shape == (2, 2 * width)
    assert deep_gemm.fp8_mqa_logits(q, *common[1:], width).shape == (2, max(width, 2))


def paged_keys(codes, scales):
    """The cache of the keys in pages of 64, the tables of two requests, and their slots."""
    pages = [part.view(6, -1).view(torch.uint8) for part in (codes, scales)]
    cache, table = torch.cat(pages, 1).view(6, 64, 1, -1), shuffled(2, 3)
    return cache, table, (table[:, :, None] * 64 + torch.arange(64)).flatten(1)[:, :170]


@pytest.mark.parametrize(
    ("context_lens", "row_lens"),
    [
        ([150, 64], [150, 64]),
        ([150, 2], [148, 149, 150, 0, 1, 2]),
        ([[7, 150], [64, 65]], [7, 150, 64, 65]),
    ],
)
@pytest.mark.parametrize("clean", [False, True])
def test_paged_logits(context_lens, row_lens, clean):
    q, (codes, scales), weights, logits = index_inputs(len(row_lens), 6 * 64)
    cache, table, slots = paged_keys(codes, scales)
    logits = logits.gather(1, slots.repeat_interleave(len(row_lens) // 2, 0))
    seen, lens = torch.arange(170) < ints(row_lens)[:, None], ints(context_lens)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lens, 64, deep_gemm.get_num_sms())
    q, rest = q.unflatten(0, (2, -1)), (cache, weights, lens, table, schedule, 170, clean)
    assert_logits(captured(deep_gemm.fp8_paged_mqa_logits, q, *rest), logits[seen], seen, clean)
    assert_logits(deep_gemm.fp8_fp4_paged_mqa_logits((q, None), *rest), logits[seen], seen, clean)


@pytest.mark.parametrize("requests", [[0, 0, 0, 1, 1], [1, 1, 0, 1, 1], [1, 1, 1, 1, 1]])
def test_paged_rows_grouped_by_indices(requests):
    q, (codes, scales), weights, logits = index_inputs(5, 6 * 64)
    cache, table, slots = paged_keys(codes, scales)
    lens, indices = ints([[148], [149], [150], [63], [64]]), ints(requests) + 7
    seen, function = torch.arange(170) < lens, deep_gemm.fp8_fp4_paged_mqa_logits
    expected = logits.gather(1, slots[requests])[seen]
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lens, 64, 4, indices=indices)
    common = ((q[:, None], None), cache, weights, lens, table[requests], schedule, 170)
    for scores in (
        captured(function, *common, indices=indices),
        function(*common, indices),
        function(*common, False, torch.float32, indices),
        function(*common[:6], max_model_len=170, indices=indices),
    ):
        assert_logits(scores, expected, seen, False)
    narrow = captured(function, *common, torch.bfloat16, indices)
    assert_logits(narrow, expected, seen, False, torch.bfloat16)
    with pytest.raises(NotImplementedError, match="eighth argument is clean_logits"):
        deep_gemm.fp8_paged_mqa_logits(*common, torch.bfloat16)
