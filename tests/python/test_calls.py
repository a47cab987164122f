"""The keyword functions: outputs, scalars, errors and faults."""

import gc
import inspect
import math
import re
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import indexattn

SCORES = np.float32([[1, 3, 2, 3]])


def test_only_the_outputs_that_are_passed_are_returned(put):
    values = put(np.zeros((1, 1), np.float32))
    assert indexattn.topk(put(SCORES), k=1, values=values) is values
    assert values.tolist() == [[3]]


def test_outputs_names_the_results_and_their_order(put):
    indices = put(np.zeros((1, 1), np.int32))
    results = indexattn.topk(put(SCORES), k=1, indices=indices, outputs=("values", "indices"))
    assert results[0].tolist() == [[3]]
    assert results[1] is indices
    assert indices.tolist() == [[1]]


def test_a_table_or_offsets_make_slots_the_main_output(put):
    table = put(np.int32([[5, 7]]))
    assert indexattn.topk(put(SCORES), k=2, page_table=table, page_size=2).tolist() == [[11, 15]]
    assert indexattn.topk(put(SCORES), k=2, offsets=put(np.int32([10]))).tolist() == [[11, 13]]
    mapped = indexattn.map_indices(put(np.int32([[3, -1]])), page_table=table, page_size=2)
    assert mapped.tolist() == [[15, -1]]


def test_blocks_are_allocated_by_width(put):
    scores = put(np.float32([[1, 9, 2, 3, 8, 0, -1]]))
    blocks = indexattn.topk(scores, k=0, block_size=2, keep_blocks=1, width=2, outputs="blocks")
    assert blocks.tolist() == [[0, 3]]
    assert indexattn.topk(scores, k=4, block_size=2, candidates=blocks).tolist() == [[0, 1, 6, -1]]
    with pytest.raises(ValueError, match="blocks needs width="):
        indexattn.topk(scores, k=0, block_size=2, outputs="blocks")


def test_enums_are_strings(put):
    assert indexattn.topk(put(SCORES), k=1, tie_break="large").tolist() == [[3]]
    turn = {"cos_sin": put(np.float32([[0, 0, 1, 1]])), "positions": put(np.int32([0]))}
    key = put(np.float32([[1, 2, 3, 4]]))
    assert indexattn.index_key(key, rope="half", **turn).tolist() == [[-3, -4, 1, 2]]
    assert indexattn.index_key(key, rope="interleaved", **turn).tolist() == [[-2, 1, -4, 3]]
    with pytest.raises(ValueError, match="index_key: rope"):
        indexattn.index_key(key, **turn)


def test_eps_is_the_models_by_default():
    out = indexattn.index_key(np.float32([[-1e-3, 1e-3]]), gamma=np.ones(2, np.float32))
    np.testing.assert_allclose(out, [[-math.sqrt(0.5), math.sqrt(0.5)]], rtol=1e-5)


def test_metadata_sizes_its_outputs(put):
    seq_lens, slots = put(np.int32([3, 5])), put(np.arange(12, dtype=np.int32).reshape(2, 6))
    assert indexattn.batch_metadata(seq_lens).tolist() == [3, 5]
    assert indexattn.batch_metadata(seq_lens, draft_tokens=None).tolist() == [3, 5]
    assert indexattn.batch_metadata(seq_lens, draft_tokens=2).tolist() == [4, 5, 6, 7]
    extend = {"extend_lens": put(np.int32([2, 1])), "req_to_token": slots, "page_size": 2}
    names = ("row_lens", "cu_cache_lens", "page_table")
    results = indexattn.batch_metadata(seq_lens, **extend, outputs=names, rows=4, width=3)
    assert [r.tolist() for r in results] == [[2, 3, 5, 0], [0, 3, 8], [[0, 1], [3, 4]]]
    with pytest.raises(ValueError, match="rows="):
        indexattn.batch_metadata(seq_lens, **extend)


def test_every_output_of_metadata_can_be_allocated():
    shapes = {
        "cache_lens": (2,),
        "row_lens": (6,),
        "selected_lens": (6,),
        "cu_cache_lens": (3,),
        "cu_selected_lens": (7,),
        "row_requests": (6,),
        "row_starts": (6,),
        "draft_context_lens": (2, 3),
        "token_table": (6, 9),
        "page_table": (6, 3),
    }
    results = indexattn.batch_metadata(
        np.int32([1, 2]),
        req_to_token=np.zeros((2, 9), np.int32),
        k=4,
        page_size=4,
        draft_tokens=3,
        tables_per_row=True,
        outputs=list(shapes),
    )
    assert [result.shape for result in results] == list(shapes.values())


def test_gather_rows_takes_and_returns_lists(put):
    sources = [put(np.float32([[0, 1], [2, 3]])), put(np.int64([7, 8]))]
    outputs = indexattn.gather_rows(put(np.int32([1, -1])), sources=sources)
    assert [output.tolist() for output in outputs] == [[[2, 3], [0, 0]], [8, 0]]
    assert indexattn.gather_rows(put(np.int32([0, 0])), sources=sources, outputs=outputs) is outputs
    assert outputs[1].tolist() == [7, 7]


def test_a_layer_runs_with_its_caches_updated_in_place(put):
    slots, table, row_lens = put(np.int32([4, 5, 6])), put(np.int32([[1]])), put(np.int32([3]))
    index_cache, kv_cache = put(np.zeros((2, 132 * 4), np.uint8)), put(np.zeros((8, 2), np.float32))
    keys = put(np.float32([[1], [-1], [2]]) * np.ones(128, np.float32))
    assert indexattn.index_key(keys, slots=slots, cache=index_cache) is index_cache
    indexattn.kv_store(put(np.float32([[1, 0], [50, 0], [3, 0]])), slots=slots, cache=kv_cache)
    codes, weights = indexattn.index_query(
        put(np.ones((1, 1, 128), np.float32)), head_weights=put(SCORES[:, :1]), weight_scale=1
    )
    paged = {"weights": weights, "row_lens": row_lens, "cache": index_cache, "page_table": table}
    scores = indexattn.index_scores(codes, **paged)
    np.testing.assert_allclose(scores.tolist(), [[128, 0, 256, -np.inf]], rtol=1e-3)
    assert tuple(indexattn.index_scores(codes, **paged, width=9).shape) == (1, 9)
    out, lse = indexattn.sparse_attention(
        put(np.zeros((1, 1, 2), np.float32)),
        cache=kv_cache,
        slots=indexattn.index_select(codes, **paged, k=2),
        scale=1,
        value_dim=1,
        outputs=("out", "lse"),
    )
    np.testing.assert_allclose([out.item(), lse.item()], [2, math.log(2)], rtol=1e-5)


def test_dense_attention_and_merging_size_their_outputs(put):
    zeros, lengths = put(np.zeros((2, 1, 4), np.float32)), put(np.int32([2]))
    value = put(np.float32([[[2]], [[4]]]))
    out = indexattn.extend_attention(
        zeros, key=zeros, value=value, seq_lens=lengths, extend_lens=lengths, scale=1
    )
    np.testing.assert_allclose(out.tolist(), [[[2]], [[3]]], rtol=1e-5)
    merged = indexattn.merge_attention(value[:, None], lses=zeros[:, :, :1])
    np.testing.assert_allclose(merged.tolist(), [[[3]]], rtol=1e-5)


@pytest.mark.parametrize("with_output", [False, True])
@pytest.mark.parametrize(
    ("error", "name", "value"),
    [
        (TypeError, "scores", [[1.0]]),
        (TypeError, "scores", SCORES.astype(np.float64)),
        (ValueError, "scores", SCORES[0]),
        (ValueError, "scores", SCORES.astype(object)),
        (ValueError, "scores", np.ma.masked_less(SCORES, 2)),
        (TypeError, "k", 1.5),
        (TypeError, "k", None),
        (ValueError, "k", -1),
        (ValueError, "k", 2**70),
        (TypeError, "row_lens", np.float32([1])),
        (ValueError, "row_lens", np.int32([1, 1])),
        (TypeError, "tie_break", 1),
        (ValueError, "tie_break", "big"),
        (TypeError, "drop_neg_inf", "false"),
        (ValueError, "outputs", "scores"),
        (ValueError, "outputs", ()),
        (TypeError, "workspace", 1024),
        (TypeError, "faults", np.zeros(2, np.int32)),
        (TypeError, "stream", "default"),
        (ValueError, "stream", 1),
    ],
)
def test_an_error_names_its_argument(error, name, value, with_output):
    indices = np.full((1, 1), -7, np.int32) if with_output else None
    with pytest.raises(error, match=rf"^topk: .*\b{name}\b"):
        indexattn.topk(**{"scores": SCORES, "k": 1, "indices": indices, name: value})
    assert indices is None or indices == -7


@pytest.mark.parametrize("k", [True, np.array(2.0), np.array([1, 2])])
def test_a_size_that_is_no_integer_is_named(k):
    with pytest.raises(TypeError, match="topk: k must be an integer"):
        indexattn.topk(np.ones((1, 4), np.float32), k=k)


@pytest.mark.parametrize(
    ("name", "limit", "call"),
    [
        ("k", "CONTEXT", lambda size: indexattn.topk(SCORES, k=size)),
        ("rows", "ROWS", lambda size: indexattn.batch_metadata(np.int32([1]), rows=size)),
        (
            "draft_tokens",
            "ROWS",
            lambda size: indexattn.batch_metadata(np.int32([1, 1]), draft_tokens=size // 2),
        ),
        (
            "value_dim",
            "HEAD_DIM",
            lambda size: indexattn.sparse_attention(
                SCORES[None], cache=SCORES, slots=np.int32([[0]]), scale=1, value_dim=size
            ),
        ),
    ],
)
def test_a_size_past_its_limit_is_refused_before_it_is_allocated(name, limit, call, monkeypatch):
    core = Path(indexattn.get_include(), "indexattn/core.h").read_text()
    most = int(re.search(rf"#define IXA_MAX_{limit} (\d+)", core)[1])
    monkeypatch.setattr(np, "empty", lambda *_: pytest.fail("an output was allocated"))
    with pytest.raises(ValueError, match=f"{name} = {most + 1} is past the limit of {most}$"):
        call(most + 1)


def test_eps_of_none_is_not_taken_for_zero():
    with pytest.raises(TypeError, match="index_key: eps"):
        indexattn.index_key(np.ones((1, 4), np.float32), gamma=np.ones(4, np.float32), eps=None)


def test_scoring_without_keys_names_both_forms():
    query = np.ones((1, 1, 4), np.float32)
    with pytest.raises(ValueError, match="cache and keys"):
        indexattn.index_scores(query, weights=query[..., 0], row_lens=np.int32([1]))


def test_an_option_that_would_be_ignored_is_refused():
    rows, pow2 = np.ones((1, 4), np.float32), {"scale_format": "pow2"}
    with pytest.raises(ValueError, match="topk: page_size"):
        indexattn.topk(rows, k=1, page_size=64)
    with pytest.raises(ValueError, match="kv_store: scale_format"):
        indexattn.kv_store(rows, slots=np.int32([0]), cache=rows.copy(), **pow2)
    with pytest.raises(ValueError, match="index_key: scale_format"):
        indexattn.index_key(rows, **pow2)
    with pytest.raises(ValueError, match="index_query: scale_format"):
        indexattn.index_query(
            rows[None], head_weights=rows[:, :1], weight_scale=1, outputs="out", **pow2
        )


def test_a_cache_is_never_allocated():
    with pytest.raises(TypeError, match="kv_store: cache"):
        indexattn.kv_store(SCORES, slots=np.int32([0]))


def test_a_size_for_outputs_that_are_passed_is_refused():
    with pytest.raises(ValueError, match="batch_metadata: rows"):
        indexattn.batch_metadata(np.int32([1]), row_lens=np.int32([0]), rows=1)


def test_a_fault_is_raised_once(put):
    with pytest.raises(indexattn.FaultError, match="topk"):
        indexattn.topk(put(SCORES), k=1, row_lens=put(np.int32([5])))
        indexattn.check_faults()  # A CPU call has raised already.
    indexattn.check_faults()


def test_a_fault_record_collects_until_it_is_checked(put):
    faults = put(np.zeros(2, np.int64))
    best = indexattn.topk(put(SCORES), k=1, row_lens=put(np.int32([5])), faults=faults)
    assert best.tolist() == [[1]]
    indexattn.check_faults()
    with pytest.raises(indexattn.FaultError, match="topk"):
        indexattn.check_faults(faults)
    assert faults.tolist() == [0, 0]


def test_a_record_made_in_inference_mode_can_be_checked_outside(torch_device):
    torch = pytest.importorskip("torch")
    with torch.inference_mode():
        faults = torch.zeros(2, dtype=torch.int64)
        indexattn.topk(torch.ones(1, 3), k=1, row_lens=torch.tensor([9]), faults=faults)
    with pytest.raises(indexattn.FaultError):
        indexattn.check_faults(faults)
    indexattn.check_faults(faults)


def test_the_minimum_workspace_is_enough(put):
    rising = put(np.arange(1 << 17, dtype=np.float32)[None])
    minimum, preferred = indexattn.workspace_size(indexattn.topk, rising, k=2)
    assert 0 <= minimum <= preferred
    best = indexattn.topk(rising, k=2, workspace=put(np.full(minimum, 0xFF, np.uint8)))
    assert best.tolist() == [[(1 << 17) - 2, (1 << 17) - 1]]


def test_signatures_and_docstrings_come_from_the_headers():
    parameters = list(inspect.signature(indexattn.topk).parameters.values())
    assert all(parameter.kind is parameter.KEYWORD_ONLY for parameter in parameters[1:])
    assert "scores: [R, W] float." in indexattn.topk.__doc__


@pytest.mark.parametrize("name", indexattn.operators.__all__)
def test_help_defines_every_letter_of_its_shapes(name):
    arguments, _, terms = inspect.getdoc(getattr(indexattn, name)).partition("\nTerms:\n")
    shapes = " ".join(re.findall(r": (?:Optional )?\[(.*?)\]", arguments))
    letters = set(re.findall(r"(?<![A-Za-z_])([A-Z][a-z]*|[a-z])\b", shapes))
    assert letters
    assert letters <= set(re.findall(r"^    (\w+): \w", terms, re.MULTILINE))


def test_help_says_how_a_caches_dimensions_are_read():
    for function in (indexattn.kv_store, indexattn.sparse_attention):
        assert "[slots, 2, width] is pages of 2, not two" in " ".join(function.__doc__.split())


def test_calls_leak_neither_references_nor_memory(put):
    scores, strided = put(SCORES), put(np.tile(SCORES, (2, 1))).T
    indices, rows = put(np.zeros((1, 1), np.int32)), put(np.int32([0]))

    def calls():
        for _ in range(200):
            indexattn.topk(scores, k=1, indices=indices)
            indexattn.topk(strided, k=1, outputs=("indices", "values"))
            indexattn.gather_rows(rows, sources=[scores])
            for bad in ({"k": 2}, {"k": "x"}, {"k": 1, "row_lens": []}):
                with pytest.raises((TypeError, ValueError)):
                    indexattn.topk(scores, indices=indices, **bad)

    def footprint():
        gc.collect()
        sys._clear_type_cache()  # It holds the names of recent attribute lookups.
        return [sys.getrefcount(t) for t in (scores, strided, indices, rows)]

    tracemalloc.start()
    try:
        calls()
        references, before = footprint(), tracemalloc.get_traced_memory()[0]
        calls()
        assert footprint() == references
        assert tracemalloc.get_traced_memory()[0] - before < 200 * 16
    finally:
        tracemalloc.stop()


def test_threads_may_call_while_the_settings_change():
    def best_of(shift):
        indexattn.set_num_threads(shift % 3)
        return indexattn.topk(np.roll(np.arange(50_000, dtype=np.float32), shift)[None], k=1).item()

    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(best_of, range(1, 101))) == list(range(100))
    finally:
        indexattn.set_num_threads(0)
