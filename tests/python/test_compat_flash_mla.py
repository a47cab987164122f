"""FlashMLA's attention, as its own package, vLLM and SGLang call it."""

import math
import warnings

import pytest
from torch_reference import attend, captured, ints, relative_error, shuffled, torch

import indexattn
from indexattn.compat import flash_mla, sglang

pytestmark = pytest.mark.usefixtures("torch_device")

FP8 = torch.float8_e4m3fn


def sparse_indices(rows, keys, lengths):
    """Indices with padding of both kinds, none valid in row 0, and the keys that they show."""
    indices = (torch.rand(rows, keys + 20).argsort(1)[:, :96] - 10).int()
    indices[0] = keys
    used = (indices >= 0) & (indices < keys) & (torch.arange(96) < lengths[:, None])
    visible = torch.zeros(rows, keys + 1, dtype=torch.bool)
    return indices, visible.scatter_(1, indices.long().masked_fill(~used, keys), True)[:, :keys]


def assert_attention(out, lse, expected):
    assert relative_error(out, expected[0]) <= 5e-3
    assert not out[0].any()
    wanted = expected[1].masked_fill(expected[1].isneginf(), torch.inf).float()
    torch.testing.assert_close(lse, wanted, atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize("heads", [5, 64])
def test_sparse_prefill(heads):
    q, kv = torch.randn(4, heads, 576).bfloat16(), torch.randn(128, 1, 576).bfloat16()
    lengths, sinks = ints([96, 96, 40, 0]), torch.randn(heads)
    sinks[:2] = torch.tensor([torch.inf, -torch.inf])
    indices, visible = sparse_indices(4, 128, lengths)
    out, max_logits, lse = captured(
        flash_mla.flash_mla_sparse_fwd, q, kv, indices[:, None], 0.05, 512, sinks, lengths
    )
    expected = attend(q, kv, kv[..., :512], visible, 0.05, sinks)
    assert_attention(out, lse, expected)
    torch.testing.assert_close(max_logits, expected[2].float(), atol=1e-3, rtol=1e-5)


def test_prefill_into_a_view_and_in_base_2():
    q, kv = torch.randn(4, 8, 576).bfloat16(), torch.randn(128, 1, 576).bfloat16()
    indices, visible = sparse_indices(4, 128, ints([96] * 4))
    call, expected = (q, kv, indices[:, None], 0.05), attend(q, kv, kv[..., :512], visible, 0.05)
    for by_keyword in (False, True):
        out = torch.zeros(4, 16, 512).bfloat16()[:, 8:]
        rest, options = ((), {"out": out}) if by_keyword else ((512, None, None, out), {})
        results = captured(flash_mla.flash_mla_sparse_fwd, *call, *rest, **options)
        assert results[0] is out
        assert_attention(out, results[2], expected)
    for out, max_logits, lse in (
        captured(sglang.flash_mla_sparse_fwd, *call),
        flash_mla.flash_mla_sparse_fwd(*call, 512, None, None, True, True),
    ):
        assert_attention(out, lse * math.log(2), expected)
        torch.testing.assert_close(max_logits * math.log(2), expected[2].float(), atol=1e-3, rtol=0)
    assert_attention(*sglang.flash_mla_sparse_fwd(*call, use_legacy=False)[::2], expected)
    assert flash_mla.flash_mla_sparse_fwd(*call, return_log2_lse=False)[1:] == (None, None)


def fp8_blocks(rope_dim):
    """128 rows as numbers, and as a cache of two pages."""
    codes, rope = torch.randn(128, 4, 128).to(FP8), torch.randn(128, rope_dim).bfloat16()
    scales = 2.0 ** torch.randint(-2, 2, (128, 4))
    kv = torch.cat([(codes.float() * scales[..., None]).flatten(1).bfloat16(), rope], 1)
    packed = torch.cat([part.flatten(1).view(torch.uint8) for part in (codes, scales, rope)], 1)
    return kv, packed.view(FP8).view(2, 64, 1, -1)


@pytest.mark.parametrize("fp8", [True, False])
def test_sparse_decode(fp8):
    kv, packed = fp8_blocks(64)
    cache = packed if fp8 else kv.view(2, 64, 1, -1)
    q, lengths = torch.randn(2, 3, 16, 576).bfloat16(), ints([96, 50])
    indices, visible = sparse_indices(6, 128, lengths.repeat_interleave(3))
    call = (q, cache, None, None, 512, *flash_mla.get_mla_metadata(lengths, 48, 1))
    options = {"is_fp8_kvcache": fp8, "indices": indices.view(2, 3, -1), "topk_length": lengths}
    out, lse = captured(flash_mla.flash_mla_with_kvcache, *call, **options)
    assert (out.shape, lse.shape) == ((2, 3, 16, 512), (2, 16, 3))
    expected = attend(q.flatten(0, 1), kv[:, None], kv[:, None, :512], visible, 576**-0.5)
    assert_attention(out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1), expected)

    # vLLM's two arguments by position, and the package's.
    ordered = (*call, None, False, fp8, options["indices"], None, None, None, lengths, None)
    given = torch.empty_like(out)
    assert flash_mla.flash_mla_with_kvcache(*ordered, given, True)[0] is given
    assert relative_error(given.flatten(0, 1), expected[0]) <= 5e-3
    assert torch.equal(flash_mla.flash_mla_with_kvcache(*ordered, True, False)[0], given)

    refused = {
        "indices": None,
        "causal": True,
        "extra_k_cache": cache,
        "extra_topk_length": lengths,
        "is_fp8_kvcache": not fp8,
        "kv_format": "V5",
        "descale_q": lengths,
        "out": torch.empty(3, 2, 16, 512).bfloat16().transpose(0, 1),
    }
    for name, value in refused.items():
        with pytest.raises((NotImplementedError, ValueError), match=name):
            flash_mla.flash_mla_with_kvcache(*call, **options | {name: value})


def test_fp4_with_an_fp8_rope_is_refused_by_name():
    q, cache = torch.zeros(1, 1, 64, 576).bfloat16(), torch.zeros(1, 64, 1, 352).to(FP8)
    with pytest.raises(NotImplementedError, match="cache of 352-byte rows"):
        flash_mla.flash_mla_with_kvcache(q, cache, None, None, 512, None, indices=ints([[[0]]]))


def test_a_part_with_no_key_drops_out_of_a_merge():
    q, kv = torch.zeros(1, 1, 576).bfloat16(), torch.full((4, 1, 576), 3.0).bfloat16()
    parts = [flash_mla.flash_mla_sparse_fwd(q, kv, ints([[[slot]]]), 1.0) for slot in (2, -1)]
    outs, _, lses = map(torch.stack, zip(*parts, strict=True))
    assert lses[1].isposinf().all()
    assert indexattn.merge_attention(outs, lses=lses).eq(3).all()


def test_rows_of_528_bytes_warn_unless_their_format_is_named():
    (kv, cache), q = fp8_blocks(0), torch.randn(3, 1, 8, 512).bfloat16()
    indices, visible = sparse_indices(3, 128, ints([96] * 3))
    expected = attend(q[:, 0], kv[:, None], kv[:, None], visible, 512**-0.5)
    call = (q, cache, None, None, 512)
    options = {"is_fp8_kvcache": True, "indices": indices[:, None]}
    with pytest.warns(UserWarning, match="kv_format='V32_NO_ROPE'.*'V41_NEW'") as caught:
        results = [flash_mla.flash_mla_with_kvcache(*call, None, **options)]
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for name in ("V32_NO_ROPE", "fp8_blocks"):
            results.append(flash_mla.flash_mla_with_kvcache(*call, None, kv_format=name, **options))
        schedule = sglang.get_mla_metadata(ints([1, 1, 1]), 8, 1, 8, True, 96)
        results.append(captured(sglang.flash_mla_with_kvcache, *call, *schedule, **options))
    for out, lse in results:
        assert_attention(out[:, 0], lse[..., 0], expected)
    with pytest.raises(NotImplementedError, match="heads_per_group"):
        sglang.flash_mla_with_kvcache(*call, *schedule, heads_per_group=8, **options)


@pytest.mark.parametrize("module", [flash_mla, sglang])
def test_schedules_can_be_sliced_and_copied_as_sglang_does(module):
    sizes = {"num_q_tokens_per_head_k": 64, "num_heads_k": 1, "is_fp8_kvcache": True, "topk": 96}
    schedule, splits = module.get_mla_metadata(cache_seqlens=ints([1] * 8), **sizes)
    new_schedule, new_splits = module.get_mla_metadata(cache_seqlens=ints([5] * 3), **sizes)
    assert schedule.copy_(new_schedule) is schedule
    assert splits[:4].copy_(new_splits).shape == (4,)
    schedule, splits = module.get_mla_metadata()
    assert (schedule.have_initialized, splits) == (False, None)


@pytest.mark.parametrize(("kv_heads", "rows_each", "causal"), [(1, 1, 0), (1, 3, 1), (2, 2, 0)])
def test_dense_decode(kv_heads, rows_each, causal):
    q = torch.randn(3, rows_each, 4, 576).bfloat16()
    cache, table = torch.randn(9, 16, kv_heads, 576).bfloat16(), shuffled(3, 3)
    lengths, keys = [0, 41, 2], cache[table].flatten(1, 2)
    table[0], table[2, 1:] = -1, 2**31 - 1  # Past a request's end, a table holds anything.
    call = (q, cache, table, ints(lengths), 512, *flash_mla.get_mla_metadata())
    out, lse = captured(flash_mla.flash_mla_with_kvcache, *call, causal=bool(causal))
    parts = []
    for b, length in enumerate(lengths):
        ends = length + causal * torch.arange(1 - rows_each, 1)
        visible = torch.arange(48) < ends[:, None]
        parts.append(attend(q[b], keys[b], keys[b, ..., :512], visible, 576**-0.5))
    expected = [torch.cat(part) for part in zip(*parts, strict=True)]
    assert_attention(out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1), expected)

    table[1, 0] = 2**28  # Times the page size, this would wrap to slot 0.
    with pytest.raises(indexattn.FaultError, match="slot"):
        flash_mla.flash_mla_with_kvcache(*call)
        indexattn.check_faults()
