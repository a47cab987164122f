"""What a call would get, and the sizes of caches."""

import numpy as np
import pytest

import indexattn


def attention(torch, dtype, width):
    cache, slots = torch.zeros(64, width, dtype=dtype), torch.zeros(1, 2048, dtype=torch.int32)
    query = torch.zeros(1, 16, width, dtype=dtype)
    return {"query": query, "cache": cache, "slots": slots, "scale": 1, "value_dim": width - 64}


@pytest.mark.parametrize("module", ["indexattn", "indexattn.torch"])
def test_the_models_sizes_get_a_tuned_kernel(module, torch_device):
    torch, operation = pytest.importorskip("torch"), pytest.importorskip(module).sparse_attention
    name = indexattn.kernel_name(operation, **attention(torch, torch.bfloat16, 576))
    assert name
    assert not name.startswith("general")


@pytest.mark.usefixtures("gpu")
def test_other_sizes_get_a_general_kernel_on_the_gpu():
    torch = pytest.importorskip("torch")
    with torch.device("cuda"):
        arguments = attention(torch, torch.float32, 71)
    assert indexattn.kernel_name(indexattn.sparse_attention, **arguments).startswith("general")


def test_a_cpu_kernels_name_follows_the_tier():
    try:
        indexattn.set_max_tier("portable")
        assert indexattn.kernel_name(indexattn.topk, np.ones((1, 3), np.float32), k=1) == "portable"
    finally:
        indexattn.set_max_tier()


@pytest.mark.parametrize("query", [indexattn.kernel_name, indexattn.workspace_size])
def test_a_query_checks_the_call_and_does_not_run_it(query, put):
    scores, indices = put(np.ones((3, 2), np.float32)).T, put(np.full((2, 1), -7, np.int32))
    scratch = put(np.zeros(8, np.uint8))
    passed = query(indexattn.topk, scores, k=1, indices=indices, workspace=scratch)
    assert passed == query(indexattn.topk, scores, k=1)
    assert indices.tolist() == [[-7], [-7]]
    with pytest.raises(ValueError, match="topk: indices"):
        query(indexattn.topk, scores, k=2, indices=indices)


def test_the_bytes_of_a_kv_row():
    assert indexattn.kv_row_bytes("fp8_blocks", latent_dim=512, rope_dim=64) == 656
    formats = ("fp8_blocks", "fp8_planes", "mxfp8", "nvfp4_planes", "fp8_plain")
    assert [indexattn.kv_row_bytes(name, 512, 0) for name in formats] == [528, 584, 528, 288, 512]


def test_the_bytes_of_an_index_page():
    formats = ("fp8", "mxfp8", "mxfp4")
    sizes = [indexattn.index_page_bytes(name, dim=128, page_size=64) for name in formats]
    assert sizes == [8448, 8448, 4352]


def test_a_size_function_names_a_bad_argument():
    with pytest.raises(ValueError, match=r"^kv_row_bytes: cache_format must be 'fp8_blocks' or"):
        indexattn.kv_row_bytes("fp7", 512, 64)
    with pytest.raises(ValueError, match=r"^kv_row_bytes: latent_dim"):
        indexattn.kv_row_bytes("fp8_blocks", 0, 64)
    with pytest.raises(TypeError, match=r"^index_page_bytes: page_size must be an integer"):
        indexattn.index_page_bytes("fp8", 128, 64.0)
