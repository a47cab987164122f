from itertools import accumulate

import pytest
from torch_reference import attend, captured, ints, relative_error, shuffled, torch

from indexattn.compat import sglang

pytestmark = pytest.mark.usefixtures("torch_device")

UNTOUCHED = -7
K = 40
SEQ_LENS, REQUESTS, EXTENDS, DRAFTS = [70, 1, 33], [4, 0, 2], [3, 4, 0], 2
# Each mode's cache lengths, and each row's (request, length).
MODES = {
    "decode": (SEQ_LENS, [(0, 70), (1, 1), (2, 33)]),
    "verify": ([72, 3, 35], [(0, 71), (0, 72), (1, 2), (1, 3), (2, 34), (2, 35)]),
    "extend": (SEQ_LENS, [(0, 68), (0, 69), (0, 70), (1, 0), (1, 0), (1, 0), (1, 1)]),
}


def metadata_buffers():
    """Larger than any batch here, as a graph's are."""
    vectors = ("cache_seqlens", "cu_seqlens_k", "dsa_cache_seqlens", "dsa_cu_seqlens_k")
    shapes = dict.fromkeys(vectors, (12,)) | {"page_table_1": (9, 90), "real_page_table": (9, 9)}
    return {name: torch.full(shape, UNTOUCHED, dtype=torch.int32) for name, shape in shapes.items()}


def assert_holds(buffer, values):
    expected, values = torch.full_like(buffer, UNTOUCHED), torch.as_tensor(values)
    expected[tuple(map(slice, values.shape))] = values
    assert torch.equal(buffer, expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("page_size", "wide"), [(16, True), (16, False), (1, True)])
def test_metadata_fills_the_batch_and_nothing_else(mode, page_size, wide):
    cache_lens, rows = MODES[mode]
    req_to_token, width, buffers = shuffled(5, 100), 75, metadata_buffers()
    expanded, context_lens = ints([UNTOUCHED] * 12), ints([[UNTOUCHED] * DRAFTS] * 3)
    function, extra = {
        "decode": (sglang.fused_dsa_decode_metadata, {"max_len": width}),
        "verify": (
            sglang.fused_dsa_target_verify_metadata,
            {"next_n": DRAFTS, "paged_mqa_ctx_lens_2d": context_lens},
        ),
        "extend": (
            sglang.fused_dsa_draft_extend_metadata,
            {
                "extend_seq_lens": ints(EXTENDS),
                "total_len": 7,
                "max_extend_len": 4,
                "max_total_len": 12,
            },
        ),
    }[mode]
    if mode != "decode":
        extra |= {"seqlens_expanded": expanded, "max_seqlen_k": width}
    captured(
        function,
        torch.tensor([*SEQ_LENS, 99]),
        req_pool_indices=torch.tensor([*REQUESTS, 99]),
        req_to_token=req_to_token,
        **(buffers if wide else buffers | {"page_table_1": None}),
        bs=3,
        dsa_index_topk=K,
        real_page_size=page_size,
        **extra,
    )

    selected = [min(length, K) for _, length in rows]
    tokens = req_to_token[[REQUESTS[request] for request, _ in rows], :width]
    assert_holds(buffers["cache_seqlens"], cache_lens)
    assert_holds(buffers["cu_seqlens_k"], [0, *accumulate(cache_lens)])
    assert_holds(buffers["dsa_cache_seqlens"], selected)
    assert_holds(buffers["dsa_cu_seqlens_k"], [0, *accumulate(selected)])
    assert_holds(buffers["page_table_1"], tokens if wide else tokens[:0, :0])
    pages = tokens[:, ::page_size] // page_size
    assert_holds(buffers["real_page_table"], pages if page_size > 1 else pages[:0, :0])
    assert_holds(expanded, [] if mode == "decode" else [length for _, length in rows])
    if mode == "verify":
        assert_holds(context_lens, [[length] * DRAFTS for length in cache_lens])


@pytest.mark.parametrize(
    ("bs", "total_len", "static", "sums", "expanded"),
    [(0, 0, False, [0], []), (2, 0, False, [0, 9, 14], []), (2, 4, True, [0, 9, 14], [8, 9, 4, 5])],
)
def test_draft_extend_with_no_rows_or_one_length(bs, total_len, static, sums, expanded):
    buffers, seqlens_expanded = metadata_buffers(), ints([UNTOUCHED] * 6)
    captured(
        sglang.fused_dsa_draft_extend_metadata,
        ints([9, 5]),
        ints([2, 2]),
        ints([1, 0]),
        shuffled(2, 32),
        **buffers,
        seqlens_expanded=seqlens_expanded,
        bs=bs,
        total_len=total_len,
        max_seqlen_k=32,
        dsa_index_topk=K,
        physical_page_size=16,
        max_extend_len=2,
        max_total_len=4,
        static_extend_len=static,
    )
    assert_holds(buffers["cu_seqlens_k"], sums)
    assert_holds(buffers["dsa_cu_seqlens_k"], [0, *accumulate(expanded)])
    assert_holds(seqlens_expanded, expanded)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"bs": 3}, ValueError, "seq_lens must have at least 3 rows"),
        ({"max_len": 91}, ValueError, r"page_table_1 must be at least \[2, 91\]"),
        ({"real_page_table": None}, ValueError, "real_page_table is needed"),
        ({"v2p": object()}, NotImplementedError, "v2p"),
    ],
)
def test_metadata_refusals_name_the_argument(change, error, message):
    arguments = metadata_buffers() | {
        "bs": 2,
        "max_len": 32,
        "dsa_index_topk": K,
        "real_page_size": 16,
    }
    with pytest.raises(error, match=message):
        sglang.fused_dsa_decode_metadata(
            ints([9, 5]), ints([1, 0]), shuffled(2, 99), **arguments | change
        )


@pytest.mark.parametrize("count", [0, 5])
@pytest.mark.parametrize("with_hidden", [False, True])
def test_gather_spec_extras(count, with_hidden):
    indices = torch.randint(20, (count, 2))[:, 0]
    hidden = torch.randn(20, 3, 33).bfloat16() if with_hidden else None
    buffers = (torch.rand(20, 4), shuffled(20, 4).long(), shuffled(20), hidden)
    gathered = captured(sglang.gather_spec_extras, indices, *buffers)
    for rows, buffer in zip(gathered, buffers, strict=True):
        torch.testing.assert_close(
            rows, None if buffer is None else buffer[indices], rtol=0, atol=0
        )


@pytest.mark.parametrize(
    "form", ["plain", "cap", "window", "sinks", "tree", "encoder", "cross", "mla", "all", "mla all"]
)
@pytest.mark.parametrize("with_scales", [False, True])
def test_extend_attention(form, with_scales):
    causal = not form.endswith("all")
    form = {"all": "sinks", "mla all": "mla"}.get(form, form)
    new, scale = 5, 0.3
    prefixes = [0, 0] if form == "mla" else [37, 6]
    encoder_lens = [9, 4] if form in ("encoder", "cross") else [0, 0]
    query, key, value = (torch.randn(2 * new, heads, 32).bfloat16() for heads in (4, 2, 2))
    pools = torch.randn(2, 150, *((1, 48) if form == "mla" else (2, 32))).bfloat16()
    req_to_token, requests, out = shuffled(3, 50), [2, 0], torch.empty_like(query)
    cap, window = 1.5 * (form == "cap"), 8 if form == "window" else -1
    sinks = torch.randn(4).bfloat16() if form == "sinks" else None
    tree = (torch.rand(2, new, new) < 0.5).tril() | torch.eye(new, dtype=torch.bool)
    captured(
        sglang.extend_attention_cpu,
        *((query, None, None) if form == "cross" else (query, key, value)),
        out,
        *pools,
        *((1.0, 1.0) if with_scales else ()),
        req_to_token,
        torch.tensor(requests),
        torch.tensor(prefixes) + new,
        ints([new, new]),
        ints([0, new]),
        new,
        scale,
        cap,
        form == "cross",
        window,
        torch.tensor(encoder_lens) if any(encoder_lens) else None,
        sinks,
        tree.flatten() if form == "tree" else None,
        *([causal] if with_scales else []),
        **({} if with_scales or causal else {"is_causal": False}),
    )

    for b, (prefix, encoder) in enumerate(zip(prefixes, encoder_lens, strict=True)):
        rows, table = slice(b * new, (b + 1) * new), req_to_token[requests[b]]
        keys, values = key[rows], value[rows]
        if prefix:
            held = pools[:, table[encoder : encoder + prefix]]
            keys, values = torch.cat([held[0], keys]), torch.cat([held[1], values])
        behind = prefix + torch.arange(new)[:, None] - torch.arange(prefix + new)
        visible = ((behind >= 0) | (not causal)) & ((behind < window) | (window < 0))
        if form == "tree":
            visible[:, prefix:] = tree[b]
        if form == "cross":
            (keys, values), visible = pools[:, table[:encoder]], visible.new_ones(new, encoder)
        expected, _, _ = attend(query[rows], keys, values, visible, scale, sinks, cap)
        assert relative_error(out[rows], expected) <= 5e-3


def test_scaled_pools_are_refused():
    x, lens = torch.zeros(1, 1, 32), ints([1])
    with pytest.raises(NotImplementedError, match=r"k_buf_scale.*0\.5"):
        sglang.extend_attention_cpu(x, x, x, x, x, x, 0.5, 1.0, *[lens] * 5, 1, 1.0, 0.0)


@pytest.mark.parametrize("neox_style", [False, True])
def test_index_queries_are_turned_and_quantised(neox_style):
    query, gates = torch.randn(3, 4, 128).bfloat16(), torch.randn(3, 132).bfloat16()[:, 128:]
    angles, positions = torch.rand(10, 32) * 6, ints([7, 0, 3])
    inputs = (query, gates, 0.25, torch.cat([angles.cos(), angles.sin()], 1), positions)
    codes, weights = captured(
        sglang.fused_q_indexer_rope_first_quant, *inputs, neox_style=neox_style
    )
    a, b = (slice(32), slice(32, 64)) if neox_style else (slice(0, 64, 2), slice(1, 64, 2))
    expected = query.float()
    pairs = torch.complex(expected[..., a], expected[..., b])
    pairs *= torch.polar(torch.ones(()), angles[positions, None])
    expected[..., a], expected[..., b] = pairs.real, pairs.imag
    assert (codes.dtype, weights.shape) == (torch.float8_e4m3fn, (3, 4, 1))
    assert relative_error(codes.float() * weights, expected * gates[..., None] * 0.25) < 0.04


def test_index_keys_are_normed_turned_and_stored():
    key, (gamma, beta) = torch.randn(3, 192).bfloat16()[:, :128], torch.randn(2, 128)
    angles, positions = torch.rand(10, 32) * 6, ints([7, 0, 3])
    inputs = (gamma, beta, 1e-6, torch.cat([angles.cos(), angles.sin()], 1), positions)
    expected = torch.nn.functional.layer_norm(key.float(), [128], gamma, beta, 1e-6)
    pairs = torch.view_as_complex(expected[:, :64].unflatten(1, (32, 2)))
    pairs *= torch.polar(torch.ones(()), angles[positions])
    assert relative_error(captured(sglang.fused_k_indexer_norm_rope, key, *inputs), expected) < 3e-3

    older = dict(zip(("gamma", "beta", "eps", "cos_sin_cache", "positions"), inputs, strict=True))
    assert relative_error(sglang.fused_k_indexer_norm_rope(key=key, **older), expected) < 3e-3

    cache, slots = torch.zeros(2, 16 * 132, dtype=torch.uint8), torch.tensor([17, -1, 3])
    captured(sglang.fused_k_indexer_norm_rope_store, key, cache, slots, *inputs, 16)
    codes, scales = cache.tensor_split([16 * 128], dim=1)
    stored = codes.reshape(32, 128).view(torch.float8_e4m3fn).float()
    stored *= scales.reshape(32, 4).view(torch.float32)
    assert relative_error(stored[[17, 3]], expected[[0, 2]]) < 0.04
    assert stored.any(1).sum() == 2
    with pytest.raises(ValueError, match="page_size 64 needs"):
        sglang.fused_k_indexer_norm_rope_store(key, cache, slots, *inputs, 64)
