import pytest

from indexattn import prefill_path


@pytest.mark.parametrize(
    ("heads", "chunk", "context", "over_floats", "over_bytes"),
    [
        (16, 512, 512, "dense", "dense"),
        (16, 16384, 16384, "dense", "dense"),
        (16, 4096, 32768, "direct", "direct"),
        (128, 4096, 4096, "dense", "dense"),
        (128, 16384, 16384, "direct", "widened"),
        (32, 4096, 32768, "direct", "widened"),
        (128, 64, 131072, "direct", "direct"),
        (16, 1, 100, "direct", "direct"),
        (128, 4, 2000, "direct", "direct"),
        (16, 0, 0, "direct", "direct"),
    ],
)
def test_a_gpu_goes_dense_for_short_prompts_and_widens_for_many_heads(
    heads, chunk, context, over_floats, over_bytes
):
    sizes = {"heads": heads, "chunk": chunk, "context": context}
    assert prefill_path(**sizes, byte_cache=False) == over_floats
    assert prefill_path(**sizes, byte_cache=True) == over_bytes


def test_a_cpu_takes_the_path_with_fewer_products():
    def path(chunk, context):
        return prefill_path(heads=128, chunk=chunk, context=context, byte_cache=True, device="cpu")

    assert [path(4096, 4096), path(4096, 32768), path(1, 4096)] == ["dense", "direct", "direct"]


def test_a_caller_without_the_up_projection_never_gets_dense():
    sizes = {"heads": 64, "chunk": 4096, "context": 4096, "byte_cache": True, "can_project": False}
    assert prefill_path(**sizes) == "widened"
    assert prefill_path(**sizes, device="cpu") == "direct"


def test_bad_sizes_and_devices_are_named():
    with pytest.raises(ValueError, match="9 of 8"):
        prefill_path(heads=16, chunk=9, context=8, byte_cache=False)
    with pytest.raises(ValueError, match="'tpu'"):
        prefill_path(heads=16, chunk=8, context=8, byte_cache=False, device="tpu")
