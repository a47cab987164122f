"""Logits from mx inputs, and logits in bf16, at the shapes of DeepGEMM's tests.

Each shape goes through every choice of dtypes. The GPU runs all shapes at full size, and the
CPU a sample of them, shrunk. The reference covers some rows, and every other logit must be finite.
"""

import functools
import itertools
import random

import pytest
from stored_rows import FP8, index_layout
from torch_reference import captured, relative_error, torch

import indexattn
from indexattn.compat import deep_gemm

BF16, F32 = torch.bfloat16, torch.float32
KEYS = [("mxfp4", 128), ("mxfp4", 64), ("fp8", 128), ("fp8", 64), ("fp8", 32)]
HEADS = (8, 16, 32, 64)
CHECKED_ROWS = 4

# Then the rows, the keys, and whether the rows are one rank's share of a split context.
FLAT = list(itertools.product(KEYS, HEADS, (2048, 8192), (8192, 65536), (False, True)))
# The requests, their mean length, their rows, and whether a request may have fewer rows.
BATCHES = [
    *itertools.product([256], (8192, 65536), (1, 6), [False]),
    *itertools.product([4096], [8192], (1, 6), [False]),
    *itertools.product([256], (8192, 65536), (6, 10), [True]),
]
PAGED = list(itertools.product(KEYS, (32, 64), HEADS, BATCHES))


def name_of(case):
    return "-".join(map(name_of, case)) if isinstance(case, tuple) else str(case)


def eagerly(function, *args, **kwargs):
    return function(*args, **kwargs)


def as_argument(name, codes, scales):
    """Codes and scales in DeepGEMM's dtypes, with one int32 or one float for each row's scales."""
    packed = scales.view(F32 if name == "fp8" else torch.int32)[..., 0]
    return codes.view(torch.int8 if name == "mxfp4" else FP8), packed


class Queries:
    def __init__(self, name, dim, heads, *rows):
        layout = index_layout(name, dim)
        self.codes, self.scales, _ = layout.random_rows(*rows, heads)
        if name == "fp8":
            self.scales.view(F32).fill_(1)
        codes, scales = as_argument(name, self.codes, self.scales)
        self.name, self.layout, self.argument = (
            name,
            layout,
            (codes, None if name == "fp8" else scales),
        )
        self.weights = torch.randn(torch.Size(rows).numel(), heads).bfloat16()
        count = len(self.weights)
        self.checked = [
            0,
            count - 1,
            *random.Random(count + heads).sample(range(count), CHECKED_ROWS - 2),
        ]

    def logits(self, row, keys):
        query = self.layout.numbers(*(x.flatten(0, -3)[row] for x in (self.codes, self.scales)))
        return self.weights[row].float() @ (query @ keys.T).relu()

    def dtypes(self):
        """The dtypes of the logits and of the weights. fp8 with fp32 logits is tested elsewhere."""
        return [(BF16, BF16), (BF16, F32)] + [(F32, F32)] * (self.name != "fp8")


def assert_logits(logits, dtype, seen, expected):
    """`expected` has the logits of some rows, in the order of their seen columns."""
    indexattn.check_faults()
    assert (logits.dtype, logits.shape) == (dtype, seen.shape)
    assert logits.isfinite().ge_(seen).all()
    actual = torch.cat([logits[row][seen[row]] for row in expected])
    assert relative_error(actual, torch.cat([*expected.values()])) <= (
        1e-3 if dtype == F32 else 3e-3
    )


def check_flat(keys, heads, rows, count, split, call=eagerly):
    queries, layout = Queries(*keys, heads, rows), index_layout(*keys)
    codes, scales, _ = layout.random_rows(count)
    numbers, kv = layout.numbers(codes, scales), as_argument(keys[0], codes, scales)
    starts, ends = torch.zeros(rows, dtype=torch.int32), torch.arange(count - rows, count).int()
    if split:  # One early chunk of the context, and the late one that balances it.
        half = rows // 2
        first = count // rows // 3 * half
        ends = torch.cat([torch.arange(half) + at for at in (first, count - half - first)]).int()
    lengths = ends.tolist()
    expected = {row: queries.logits(row, numbers[: lengths[row]]) for row in queries.checked}
    seen = torch.arange(count) < ends[:, None]
    for (dtype, weights_dtype), width in itertools.product(queries.dtypes(), (0, max(lengths))):
        inputs = (queries.argument, kv, queries.weights.to(weights_dtype), starts, ends)
        options = {"clean_logits": width == 0, "max_seqlen_k": width, "logits_dtype": dtype}
        logits = call(deep_gemm.fp8_fp4_mqa_logits, *inputs, **options)
        assert_logits(logits, dtype, seen[:, : width or count], expected)
        assert width > 0 or logits.isneginf().ne_(seen).all()


@functools.lru_cache(maxsize=1)
def pool(keys, page_size, tokens, device):
    """The codes and scales of each page, and the cache that holds them."""
    with torch.device(device):
        codes, scales, _ = index_layout(*keys).random_rows(tokens // page_size, page_size)
    cache = torch.cat([codes.flatten(1), scales.flatten(1)], 1)
    return codes, scales, cache.view(len(cache), page_size, 1, -1)


@pytest.fixture(scope="module", autouse=True)
def free_the_pool():
    yield
    pool.cache_clear()


def check_paged(keys, page_size, heads, batch, tokens=32 << 20, call=eagerly):
    requests, mean_length, rows_each, ragged = batch
    codes, scales, cache = pool(keys, page_size, tokens, torch.empty(0).device)
    lengths = torch.randint(mean_length * 7 // 10, mean_length * 13 // 10, (requests,)).int()
    columns = -(-mean_length * 13 // 10 // page_size) + 1
    table = (torch.randperm(requests * columns) % len(cache)).int().view(requests, columns)
    indices = None
    if ragged:
        counts = torch.randint(1, rows_each + 1, (requests,))
        indices, rows_each = torch.arange(requests).repeat_interleave(counts).int(), 1
        within = torch.arange(len(indices)) - (counts.cumsum(0) - counts)[indices]
        row_lens, table = (lengths[indices] + within).int()[:, None], table[indices]
    else:
        row_lens = (torch.rand(requests, rows_each) * lengths[:, None]).int()
        row_lens[:, -1] = lengths
    queries, expected = Queries(*keys, heads, *row_lens.shape), {}
    seen = torch.arange(columns * page_size) < row_lens.view(-1, 1)
    for row in queries.checked:
        pages = table[row // rows_each]
        numbers = queries.layout.numbers(codes[pages], scales[pages]).flatten(0, 1)
        expected[row] = queries.logits(row, numbers)[seen[row]]
    schedule = deep_gemm.get_paged_mqa_logits_metadata(row_lens, page_size, 132, indices)
    for dtype, weights_dtype in queries.dtypes():
        inputs = (queries.argument, cache, queries.weights.to(weights_dtype), row_lens, table)
        rest = (schedule, seen.shape[1], dtype, indices)
        assert_logits(
            call(deep_gemm.fp8_fp4_paged_mqa_logits, *inputs, *rest), dtype, seen, expected
        )


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("keys", KEYS, ids=name_of)
@pytest.mark.parametrize(
    ("cases", "check"), [(FLAT, check_flat), (PAGED, check_paged)], ids=["flat", "paged"]
)
def test_at_full_size(cases, check, keys):
    for case in (case for case in cases if case[0] == keys):
        print(case)  # The last line names a case that fails.
        torch.manual_seed(0)
        with torch.device("cuda"):
            check(*case)


@pytest.mark.usefixtures("torch_device")
@pytest.mark.parametrize(
    "case",
    [*random.Random(0).sample(FLAT, 12), (("mxfp8", 128), 32, 2048, 8192, True)],
    ids=name_of,
)
def test_flat_shrunk(case):
    keys, heads, rows, count, split = case
    check_flat(keys, heads, rows // 256, count // 256, split, captured)


@pytest.mark.usefixtures("torch_device")
@pytest.mark.parametrize(
    "case", [*random.Random(0).sample(PAGED, 16), (("mxfp8", 128), 64, 32, BATCHES[1])], ids=name_of
)
def test_paged_shrunk(case):
    *sizes, (_, mean_length, rows_each, ragged) = case
    check_paged(*sizes, (4, mean_length // 128, rows_each, ragged), 4096, captured)
