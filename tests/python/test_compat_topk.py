"""SGLang's and FlashInfer's forms of top-k."""

import sys
from types import SimpleNamespace

import pytest
from torch_reference import captured, ints, shuffled, torch, winners

from indexattn.compat import flashinfer, sglang
from indexattn.compat.sglang import DSATopKBackend, TopKBackend, TopkTransformMethod

pytestmark = pytest.mark.usefixtures("torch_device")

K, PAGE = 24, 16
PAGED, RAGGED = TopkTransformMethod.PAGED, TopkTransformMethod.RAGGED


@pytest.fixture
def rows(torch_device):
    """Five packed rows of three requests, the middle one with none. Scores have many ties."""
    pages = shuffled(5, 16)
    return SimpleNamespace(
        scores=torch.randint(30, (5, 260)).float()[:, 1:],
        lens=ints([99, 100, 0, 10, 120]),
        starts=ints([0, 0, 100, 100, 100]),
        cu_seqlens_q=ints([0, 2, 2, 5]),
        requests=[0, 0, 2, 2, 2],
        offsets=ints([5, 500, 0, 70, 9]),
        pages=pages,
        tokens=(pages[:, :, None] * PAGE + torch.arange(PAGE, dtype=torch.int32)).flatten(1),
    )


def expected_slots(rows, requests=range(5), starts=None):
    return winners(rows.scores, rows.lens, K, starts, lambda r, i: rows.tokens[requests[r], i])


def test_every_unmapped_form_counts_from_the_rows_start(rows):
    expected = winners(rows.scores, rows.lens, K, rows.starts)
    forms = [
        sglang.fast_topk_v2,
        TopKBackend().topk_func,
        *(backend.topk_func for backend in DSATopKBackend),
        lambda *args, **kw: TopKBackend(fuse=False).topk_transform(*args, PAGED, None, **kw),
        lambda *args, **kw: TopKBackend().topk_transform(
            *args, PAGED, None, force_unfused_topk=True, **kw
        ),
    ]
    for form in forms:
        assert (
            captured(form, rows.scores, rows.lens, K, row_starts=rows.starts).tolist() == expected
        )


def test_every_ragged_form_adds_the_offsets(rows):
    scores, lens, starts, offsets = rows.scores, rows.lens, rows.starts, rows.offsets
    results = [
        captured(sglang.fast_topk_transform_ragged_fused, scores, lens, offsets, K, starts),
        captured(flashinfer.top_k_ragged_transform, scores, offsets, lens, K, row_starts=starts),
        captured(
            TopKBackend().topk_transform, scores, lens, K, RAGGED, None, None, offsets, starts
        ),
    ]
    for slots in results:
        assert slots.tolist() == winners(scores, lens, K, starts, lambda r, i: i + offsets[r])
    with pytest.raises(RuntimeError, match="topk_indices_offset"):
        TopKBackend().topk_transform(scores, lens, K, RAGGED, None)


@pytest.mark.parametrize("backend", [TopKBackend(page_size=PAGE), DSATopKBackend.FLASHINFER])
@pytest.mark.parametrize("wide", [True, False])
def test_the_backend_finds_each_rows_table(rows, backend, wide):
    tokens = rows.tokens if wide else None
    metadata = SimpleNamespace(page_table_1=tokens, real_page_table=rows.pages, page_size=PAGE)
    common = (rows.scores, rows.lens, K, PAGED, metadata)
    assert captured(backend.topk_transform, *common).tolist() == expected_slots(rows)
    # A verify step has a table row for each row, whatever cu_seqlens_q says.
    assert captured(backend.topk_transform, *common, rows.cu_seqlens_q).tolist() == expected_slots(
        rows
    )
    packed = captured(backend.topk_transform, *common, rows.cu_seqlens_q, row_starts=rows.starts)
    assert packed.tolist() == expected_slots(rows, rows.requests, rows.starts)
    for listed, requests in (([4, 0, 1], [4, 4, 1, 1, 1]), ([3, 1, 0, 4, 4], [3, 1, 0, 4, 4])):
        slots = backend.topk_transform(*common, rows.cu_seqlens_q, None, rows.starts, listed)
        assert slots.tolist() == expected_slots(rows, requests, rows.starts)


def test_sgl_kernels_paged_forms(rows):
    common = (sglang.fast_topk_transform_fused, rows.scores, rows.lens, rows.tokens)
    assert captured(*common, ints(range(6)), K).tolist() == expected_slots(rows)
    assert captured(*common, rows.cu_seqlens_q, K).tolist() == expected_slots(rows, rows.requests)
    packed = captured(*common, ints([0, 2, 2, 4]), K, rows.starts).tolist()
    assert packed == [*expected_slots(rows, rows.requests, rows.starts)[:4], [-1] * K]

    plan, (slots, raw) = sglang.plan_topk_v2(rows.lens), torch.empty(2, 5, K, dtype=torch.int32)
    assert (plan.shape, plan.dtype) == ((6, 2), torch.int32)
    captured(
        sglang.topk_transform_512_v2, rows.scores, rows.lens, rows.pages, slots, PAGE, plan, raw
    )
    assert slots.tolist() == expected_slots(rows)
    assert raw.tolist() == winners(rows.scores, rows.lens, K)


def test_the_second_version_of_sglangs_top_k(rows):
    scores, lens, starts, offsets = rows.scores, rows.lens, rows.starts, rows.offsets
    out, before = torch.empty(5, K, dtype=torch.int32), scores.clone()
    captured(sglang.topk_transform_paged_v2, scores, lens, None, out, PAGE, None)
    assert out.tolist() == winners(scores, lens, K)
    captured(sglang.topk_transform_paged, scores, lens, rows.pages, out, PAGE)
    assert out.tolist() == expected_slots(rows)

    ragged = {"out_offsets": offsets, "out_indices": out, "row_starts": starts}
    captured(sglang.topk_transform_ragged_v2, scores, lens, **ragged, deterministic=True)
    assert out.tolist() == winners(scores, lens, K, starts, lambda r, i: i + offsets[r])

    packed = {"row_starts": starts, "row_to_batch": ints(rows.requests)}
    captured(sglang.topk_transform_packed_v2, scores, lens, rows.pages, out, PAGE, **packed)
    assert out.tolist() == expected_slots(rows, rows.requests, starts)
    metadata = SimpleNamespace(page_table_1=rows.tokens, token_to_batch_idx=ints(rows.requests))
    transform = DSATopKBackend.SGL_KERNEL.topk_transform
    assert torch.equal(transform(scores, lens, K, PAGED, metadata, row_starts=starts), out)
    assert torch.equal(scores, before)


@pytest.mark.parametrize("published", [False, True])
def test_the_backend_follows_the_servers_settings(monkeypatch, published):
    settings = SimpleNamespace(dsa_topk_backend="sgl-kernel", speculative_dsa_topk_backend="torch")
    if published:
        context = SimpleNamespace(
            get_spec=lambda: settings, get_exec=lambda: SimpleNamespace(kernel=settings)
        )
        monkeypatch.setitem(sys.modules, "sglang.srt.runtime_context", context)
    target, draft = (
        DSATopKBackend.resolve(
            SimpleNamespace(is_draft_worker=draft, server_args=None if published else settings)
        )
        for draft in (False, True)
    )
    assert (target, draft) == (DSATopKBackend.SGL_KERNEL, DSATopKBackend.TORCH)
    assert (target.should_use_topk_v2(), draft.should_use_topk_v2()) == (True, False)


def test_the_backends_options():
    scores, lens = torch.tensor([[1, 1, -torch.inf]]), ints([3])
    assert TopKBackend(tie_break="large").topk_func(scores, lens, 1).tolist() == [[1]]
    assert DSATopKBackend.SGL_KERNEL.topk_func(scores, lens, 3).tolist() == [[0, 1, 2]]
    assert DSATopKBackend("torch").topk_func(scores, lens, 3).tolist() == [[0, 1, -1]]
    assert TopKBackend().topk_func(scores, lens, 0).shape == (1, 0)
    assert TopKBackend().topk_func(scores[:0], lens[:0], 2).shape == (0, 2)
    with pytest.raises(ValueError, match="tie_break"):
        TopKBackend(tie_break="any")


def test_flashinfer_shifts_the_table_by_the_rows_start(rows):
    scores, lens, starts, requests = rows.scores, rows.lens, rows.starts, ints(rows.requests)
    transform = flashinfer.top_k_page_table_transform
    slots = captured(transform, scores, rows.tokens, lens, K, requests, row_starts=starts)
    assert slots.tolist() == winners(
        scores, lens, K, starts, lambda r, i: rows.tokens[requests[r], starts[r] + i]
    )

    out, raw = torch.empty(2, 5, K, dtype=torch.int32)
    paged = {"row_starts": starts, "page_size": PAGE, "out": out, "out_raw_indices": raw}
    shifts = ints([0, 1, 2, 3, 4])
    assert (
        captured(transform, scores, rows.pages, lens, K, page_table_row_starts=shifts, **paged)
        is out
    )
    assert out.tolist() == winners(
        scores, lens, K, starts, lambda r, i: rows.tokens[r, r * PAGE + i]
    )
    assert raw.tolist() == winners(scores, lens, K, starts)
    with pytest.raises(ValueError, match="needs page_table_row_starts"):
        transform(scores, rows.pages, lens, K, **paged)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_flashinfer_top_k(rows, dtype):
    scores = rows.scores.to(getattr(torch, dtype))
    expected = scores.sort(dim=1, descending=True, stable=True)
    values, indices = captured(flashinfer.top_k, scores, K, sorted=True)
    torch.testing.assert_close(values, expected.values[:, :K], rtol=0, atol=0)
    torch.testing.assert_close(indices, expected.indices[:, :K])
    ties = torch.ones(1, 4, dtype=scores.dtype)
    assert flashinfer.top_k(ties, 2, tie_break=flashinfer.TopKTieBreak.LARGE)[1].tolist() == [
        [2, 3]
    ]
    with pytest.raises(ValueError, match="tie_break"):
        flashinfer.top_k(ties, 2, tie_break=3)
    with pytest.raises(ValueError, match="at most the 4 columns"):
        flashinfer.top_k(ties, 5)
