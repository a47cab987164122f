"""What Python allocates and returns for the operators on rows and entries."""

import numpy as np
import pytest

import indexattn


def test_kv_load_reads_back_what_was_stored(put):
    rows = np.float32([[1.5] * 32, [-6] * 32])
    cache, slots = put(np.zeros((1, 2, 18), np.uint8)), put(np.int32([1, 0]))
    stored = {"slots": slots, "cache_format": "nvfp4_planes"}
    indexattn.kv_store(put(rows), cache=cache, **stored)
    assert indexattn.kv_load(cache, latent=put(rows * 0), **stored).tolist() == rows.tolist()
    with pytest.raises(TypeError, match="kv_load: latent must be passed"):
        indexattn.kv_load(cache, **stored)


@pytest.mark.parametrize("shape", [(2, 4), (2, 3, 4)])
def test_norm_rope_gives_its_inputs_shape_or_works_in_place(put, shape):
    rows = put(np.full(shape, -3, np.float32))
    expected = np.full(shape, -1)
    np.testing.assert_allclose(indexattn.norm_rope(rows, rms=True).tolist(), expected, rtol=1e-6)
    assert indexattn.norm_rope(rows, rms=True, out=rows) is rows
    np.testing.assert_allclose(rows.tolist(), expected, rtol=1e-6)


def test_compress_returns_its_entries_and_updates_its_state(put):
    state = put(np.zeros((1, 3, 2), np.float32))
    arguments = {
        "ratio": 2,
        "overlap": True,
        "row_requests": put(np.int32([0, 0])),
        "state_table": put(np.int32([[0]])),
        "value_state": state,
    }
    value = put(np.float32([[1, 10], [3, 20]]))
    first = indexattn.compress(value, positions=put(np.int32([0, 1])), **arguments)
    assert first.tolist() == [[0], [15]]
    assert state.tolist() == [[[1, 10], [3, 20], [0, 0]]]
    arguments["positions"] = put(np.int32([2, 3]))
    assert indexattn.compress(value, out=first, **arguments) is first
    assert first.tolist() == [[0], [8.5]]
    assert indexattn.kernel_name(indexattn.compress, value, out=first, **arguments) != "none"


def test_expand_indices_sizes_its_lists(put):
    lens = put(np.int32([5]))
    assert indexattn.expand_indices(lens, window=3).tolist() == [[2, 3, 4]]
    assert indexattn.expand_indices(lens, window=1, width=2).tolist() == [[4, -1]]
    blocks = {"blocks": put(np.int32([[1, -1]])), "block_size": 2, "tail": True}
    slots = indexattn.expand_indices(lens, **blocks, page_table=put(np.int32([[2]])), page_size=8)
    assert slots.tolist() == [[18, 19, 20, -1, -1]]
    with pytest.raises(ValueError, match="window: expected one of window and blocks"):
        indexattn.expand_indices(lens)


def test_an_mx_query_comes_with_its_scales(put):
    codes, weights, scales = indexattn.index_query(
        put(np.full((1, 1, 64), 6, np.float32)),
        head_weights=put(np.float32([[3]])),
        weight_scale=2,
        index_format="mxfp4",
    )
    assert (codes.tolist(), weights.tolist()) == ([[[0x77] * 32]], [[6]])
    assert scales.tolist() == [[[127, 127]]]


def test_metadata_from_prefix_sums_needs_its_rows(put):
    arguments = {"cu_extend_lens": put(np.int32([0, 2])), "ratio": 2, "outputs": "entry_ids"}
    assert indexattn.batch_metadata(put(np.int32([4])), rows=2, **arguments).tolist() == [-1, 1]
    with pytest.raises(ValueError, match="with cu_extend_lens, allocating outputs needs rows="):
        indexattn.batch_metadata(put(np.int32([4])), **arguments)
