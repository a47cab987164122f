"""Sparse decode over one or two quantised caches, at the shapes and bounds of FlashMLA's tests.

The GPU runs a sample of 300 at full size. The CPU runs a few of those, with a small batch.
"""

import dataclasses
import itertools
import random

import pytest
from stored_rows import KV_LAYOUTS
from torch_reference import captured, torch

import indexattn
from indexattn.compat import flash_mla, sglang

VALUE_DIM = 512
BOTH = (False, True)
HEADS = (64, 128)
# A pool's mean length, k and page size.
SWEPT_POOLS = [
    (length, k, page_size)
    for length, k, page_sizes in [
        (512, 64, (2, 64, 69)),
        (1024, 576, (2, 61)),
        (2046, 2048, (2, 64, 576)),
    ]
    for page_size in page_sizes
]
CORNER_POOLS = [(512, 64, 61), (650, 576, 53)]


@dataclasses.dataclass(frozen=True)
class Pool:
    length: int
    k: int
    page_size: int
    layout: str = "V4"
    has_lengths: bool = False


@dataclasses.dataclass(frozen=True)
class Case:
    pools: tuple[Pool, ...]
    batch: int
    rows_each: int
    heads: int
    ragged: bool = True
    sinks: bool = True
    all_padding: bool = False
    some_empty: bool = False


def batches_over(sizes):
    """The pools, batch and raggedness of each case. Only V4's rows get lengths or a second pool."""
    v4 = [Pool(*size, has_lengths=flag) for size in sizes for flag in BOTH]
    alone = [(pool,) for pool in [*(Pool(*size, "V32") for size in sizes), *v4]]
    for pools, batch in itertools.product([*alone, *itertools.product(v4, v4)], (4, 74, 321)):
        yield pools, batch, True
        if batch == 74 and not any(pool.has_lengths for pool in pools):
            yield pools, batch, False


def all_cases():
    for (pools, batch, ragged), heads in itertools.product(batches_over(SWEPT_POOLS), HEADS):
        yield from (Case(pools, batch, rows_each, heads, ragged) for rows_each in (1, 3))
    corners = [flags for flags in itertools.product(BOTH, repeat=3) if any(flags)]
    for (pools, batch, ragged), heads in itertools.product(batches_over(CORNER_POOLS), HEADS):
        yield from (Case(pools, batch, 3, heads, ragged, *flags) for flags in corners)

    # The sizes of real models, and the largest k.
    yield from (Case((Pool(32768, 2048, 64, "V32"),), batch, 2, 128) for batch in (2, 64, 74, 128))
    for heads, batch in itertools.product(HEADS, (2, 64, 74, 128, 148, 256)):
        for entries in (Pool(16384, 8 * heads, 64), Pool(16384, 1024, 2, has_lengths=True)):
            yield Case((Pool(16384, 128, 256), entries), batch, 2, heads)
    for heads, layout in itertools.product(HEADS, ("V32", "V4")):
        yield Case((Pool(32768, 16384, 64, layout),), 148, 2, heads)


SAMPLE = random.Random(0).sample(list(all_cases()), 300)


def with_gaps(tensor):
    """The same values in a view with gaps along every dimension."""
    larger = tensor.new_empty([size + 1 for size in tensor.shape[:-1]] + [tensor.shape[-1] + 128])
    return larger[tuple(slice(size) for size in tensor.shape)].copy_(tensor)


class Keys:
    """A pool's cache, indices and lengths. Every row that is not selected holds NaN."""

    def __init__(self, case, pool):
        batch, page_size, layout = case.batch, pool.page_size, KV_LAYOUTS[pool.layout]
        spread = torch.randn(batch) * pool.length / 2 * case.ragged
        lengths = (pool.length + spread).long().clamp(min=case.rows_each)
        lengths *= (torch.rand(batch) >= case.some_empty / 2) & (not case.all_padding)
        page_counts = -(-lengths // page_size)
        pages, longest = int(page_counts.sum()) + 1, max(int(lengths.max()), pool.k)

        # Each row draws distinct positions of its request, and the rest of its k are padding.
        ranks = torch.rand(batch, case.rows_each, longest)
        ranks += torch.arange(longest) >= lengths[:, None, None]
        positions = ranks.topk(pool.k, largest=False).indices
        seen = positions < lengths[:, None, None]
        first_pages = (page_counts.cumsum(0) - page_counts)[:, None, None]
        page_numbers = (first_pages + positions // page_size) * seen
        slots = torch.randperm(pages)[page_numbers] * page_size + positions % page_size
        self.indices = with_gaps(slots.masked_fill(~seen, -1).int())
        self.lengths = None
        if pool.has_lengths:
            self.lengths = torch.randint(pool.k + 1, (batch,), dtype=torch.int32)
            seen &= torch.arange(pool.k) < self.lengths[:, None, None]

        # Slot -1 stands for what is not seen, so that `numbers` always has a row for it.
        used, row_of_key = slots.masked_fill(~seen, -1).unique(return_inverse=True)
        rows = layout.random_rows(len(used))
        self.numbers = layout.numbers(*rows)
        stored = [part[used >= 0] for part in rows]
        self.cache = layout.cache(pages, page_size, used[used >= 0], stored, page_alignment=576)
        self.row_of_key, self.seen = row_of_key.flatten(0, 1), seen.flatten(0, 1)


def expected_results(query, pools, scale, sinks):
    """out and lse for query [R, H, D], some rows at a time."""
    step = max(1, 2**19 // sum(pool.seen.shape[1] for pool in pools))
    outs, lses = [], []
    for rows in (slice(start, start + step) for start in range(0, len(query), step)):
        keys = torch.cat([pool.numbers[pool.row_of_key[rows]] for pool in pools], 1)
        seen = torch.cat([pool.seen[rows] for pool in pools], 1)[:, None]
        logits = (query[rows].float() @ keys.mT * scale).masked_fill_(~seen, -torch.inf)
        lse = logits.logsumexp(2)
        total = lse if sinks is None else torch.logaddexp(lse, sinks)
        outs.append((logits - total[..., None]).exp_().nan_to_num_() @ keys[..., :VALUE_DIM])
        lses.append(lse.masked_fill(lse.isneginf(), torch.inf))
    return torch.cat(outs), torch.cat(lses)


def assert_within(actual, expected, absolute, relative):
    bound = (relative * expected.abs()).clamp(absolute, 1e30)
    wrong = ~((actual == expected) | ((actual - expected).abs() <= bound))
    assert not wrong.any(), f"{actual[wrong][:4]} should be {expected[wrong][:4]}"


def check(case, function=flash_mla.flash_mla_with_kvcache, **options):
    pools = [Keys(case, pool) for pool in case.pools]
    dim = pools[0].numbers.shape[1]
    q = torch.randn(case.batch, case.rows_each, case.heads, dim).clamp_(-1, 1).bfloat16()
    sinks, scale = None, dim**-0.55
    if case.sinks:
        sinks = torch.randn(case.heads)
        sinks[::4], sinks[1::4] = torch.inf, -torch.inf
    options |= {"indices": pools[0].indices, "topk_length": pools[0].lengths, "attn_sink": sinks}
    for extra in pools[1:]:
        options |= {"extra_k_cache": extra.cache, "extra_indices_in_kvcache": extra.indices}
        options |= {"extra_topk_length": extra.lengths}
    common = (with_gaps(q), pools[0].cache, None, None, VALUE_DIM, *flash_mla.get_mla_metadata())
    out, lse = function(*common, scale, False, is_fp8_kvcache=True, **options)
    indexattn.check_faults()

    wanted, wanted_lse = expected_results(q.flatten(0, 1), pools, scale, sinks)
    out, wanted = out.flatten(0, 1).float(), wanted.bfloat16().float()
    assert_within(out, wanted, 1e-3, 2.01 / 128)
    assert (out - wanted).square().sum() <= 5e-6 * (out.square() + wanted.square()).sum()
    assert_within(lse.transpose(1, 2).flatten(0, 1), wanted_lse, 1e-6, 8.01 / 65536)


def test_the_cases_are_as_many_as_flash_mlas():
    layouts = [case.pools[0].layout for case in all_cases()]
    assert (len(layouts), layouts.count("V4")) == (4748, 4502)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("first", range(0, len(SAMPLE), 30))
def test_the_sample_at_full_size(first):
    for number in range(first, first + 30):
        print(number, SAMPLE[number])  # The last line names a case that fails.
        torch.manual_seed(number)
        with torch.device("cuda"):
            check(SAMPLE[number])


@pytest.mark.parametrize("number", range(20))
def test_part_of_the_sample_on_the_cpu(number):
    torch.manual_seed(number)
    check(dataclasses.replace(SAMPLE[number], batch=3))


def small_case(*layouts):
    sizes = [(90, 64, 16), (200, 100, 2)]
    pools = (Pool(*size, layout, True) for size, layout in zip(sizes, layouts, strict=False))
    return Case(tuple(pools), batch=3, rows_each=2, heads=16)


@pytest.mark.usefixtures("torch_device")
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("layouts", "options"),
    [
        *((name, {"kv_format": name}) for name in KV_LAYOUTS),
        ("V41_NEW", {"kv_format": "mxfp8"}),
        ("V41 V41", {"kv_format": "v41"}),
        ("V41 V41_FP4", {"kv_format": "V41"}),
        ("V41 V41_FP4", {"use_legacy": True}),
        ("V41_NEW V41_FP4_NEW", {"kv_format": "V41_NEW"}),
        ("V41_NEW V41_FP4_NEW", {"use_legacy": False}),
        ("V41_NEW V4", {"kv_format": "V41_NEW"}),
        ("V4 V41_FP4_NEW", {"extra_kv_format": "V41_FP4_NEW"}),
    ],
    ids=str,
)
def test_named_formats(layouts, options):
    def replayed(*args, **kwargs):
        return captured(flash_mla.flash_mla_with_kvcache, *args, **kwargs)

    check(small_case(*layouts.split()), replayed, **options)


@pytest.mark.usefixtures("torch_device")
def test_sglang_reads_planes_unless_it_asks_for_the_newer_kernels():
    check(small_case("V41", "V41_FP4"), sglang.flash_mla_with_kvcache)
    check(small_case("V41_NEW", "V41_FP4_NEW"), sglang.flash_mla_with_kvcache, use_legacy=False)


@pytest.mark.parametrize(
    ("layouts", "advice"),
    [
        ("V41_FP4", " kv_format='V41_FP4_NEW'"),
        ("V41_NEW V41_NEW", " kv_format='V41_NEW'"),
        ("V41_NEW V41_FP4_NEW", " kv_format='V41_NEW'"),
        ("V4 V41_FP4", " extra_kv_format='V41_FP4_NEW'"),
    ],
)
def test_a_width_that_formats_share_is_not_guessed(layouts, advice):
    with pytest.raises(ValueError, match=advice):
        check(small_case(*layouts.split()))
