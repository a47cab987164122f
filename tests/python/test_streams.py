"""CUDA streams and graphs, from each framework."""

import os
import subprocess
import sys

import numpy as np
import pytest

import indexattn

pytestmark = pytest.mark.usefixtures("gpu")

# Wide enough for one row to be split, which takes a workspace.
WIDTH = 1 << 18
BUSY_CYCLES = 50_000_000


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_a_processes_first_call_can_be_captured(torch):
    program = """
import torch, indexattn
scores, written = torch.zeros(1, 3, device="cuda"), torch.tensor([[1.0, 3, 2]], device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    scores.copy_(written)
    best = indexattn.topk(scores, k=1)
graph.replay()
print(best.item())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1\n"


def test_a_graph_keeps_its_workspace_and_reads_new_lengths(torch):
    scores = torch.arange(WIDTH, device="cuda").float()[None]
    row_lens = torch.ones(1, dtype=torch.int32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        best = indexattn.topk(scores, k=1, row_lens=row_lens)
    for length in (WIDTH, 0, 2049):
        row_lens.fill_(length)
        graph.replay()
        assert best.item() == length - 1


@pytest.mark.parametrize("form", ["current", "object", "handle"])
def test_a_call_runs_after_the_work_of_its_torch_stream(torch, form):
    scores, side = torch.zeros(1, 2 * WIDTH, device="cuda")[:, ::2], torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(BUSY_CYCLES)
        scores[0, 7].fill_(1)
        if form == "current":
            best = indexattn.topk(scores, k=1)
    if form != "current":
        best = indexattn.topk(scores, k=1, stream=side if form == "object" else side.cuda_stream)
    side.synchronize()
    assert best.item() == 7


def test_cupy_captures_on_its_current_stream():
    cupy = pytest.importorskip("cupy")
    scores, best = cupy.zeros((1, 3), "float32"), cupy.zeros((1, 1), "int32")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as side:
        side.begin_capture()
        indexattn.topk(scores, k=1, indices=best)
        graph = side.end_capture()
        scores.set(np.float32([[1, 3, 2]]))
        graph.launch()
        assert best.tolist() == [[1]]


@pytest.mark.parametrize("default_stream", [False, True])
def test_jax_inputs_need_a_stream_and_outputs(default_stream):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax, cupy = pytest.importorskip("jax"), pytest.importorskip("cupy")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    scores = jax.numpy.arange(WIDTH, dtype="float32")[None]
    best = cupy.empty((1, 1), "int32")
    stream = cupy.cuda.Stream(null=default_stream, non_blocking=not default_stream)
    indexattn.topk(scores, k=1, indices=best, stream=stream)
    stream.synchronize()
    assert best.item() == WIDTH - 1
    with pytest.raises(ValueError, match=r"topk: scores .*stream="):
        indexattn.topk(scores, k=1, indices=best)
    with pytest.raises(TypeError, match="topk: indices must be passed"):
        indexattn.topk(scores, k=1, stream=stream)


@pytest.mark.parametrize("framework", ["jax", "cupy", "torch"])
def test_a_temporary_outlives_a_kernel_that_waits_on_another_stream(torch, framework):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module = pytest.importorskip(framework)
    if framework == "jax" and module.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    arrays = module.numpy if framework == "jax" else module
    best, side = torch.zeros(1, 1, dtype=torch.int32, device="cuda"), torch.cuda.Stream()
    with torch.device("cuda"):
        peak = arrays.asarray(np.float32(np.arange(4096) == 7)[None])
    for _ in range(20):
        scores = peak * 2
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(BUSY_CYCLES)
        indexattn.topk(scores, k=1, indices=best, stream=side)
        del scores
        reusers = [peak * 0 for _ in range(4)]
        side.synchronize()
        assert best.item() == 7
        del reusers


def test_a_process_may_end_while_temporaries_are_held(torch):
    program = """
import torch, indexattn
side = torch.cuda.Stream()
for _ in range(100):
    indexattn.topk(torch.ones(1, 3, device="cuda"), k=1, stream=side)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("default_stream", [False, True])
def test_cupy_allocates_on_a_given_stream_without_a_warning(default_stream):
    cupy = pytest.importorskip("cupy")
    scores = cupy.arange(WIDTH, dtype="float32")[None]
    cupy.cuda.Device().synchronize()
    stream = cupy.cuda.Stream(null=default_stream, non_blocking=not default_stream)
    best = indexattn.topk(scores, k=1, stream=stream.ptr)
    stream.synchronize()
    assert best.item() == WIDTH - 1


def test_a_pinned_cache_is_stored_to_and_gathered_from_by_the_gpu(torch):
    cache, slots = torch.zeros(4, 8).pin_memory(), torch.tensor([2], device="cuda")
    indexattn.kv_store(torch.ones(1, 8, device="cuda"), slots=slots, cache=cache)
    (rows,) = indexattn.gather_rows(slots, sources=[cache])
    assert rows.is_cuda
    assert rows.tolist() == [[1] * 8]
    assert cache.sum(1).tolist() == [0, 0, 8, 0]


def test_a_tensor_on_another_device_is_named(torch):
    with pytest.raises(ValueError, match="topk: row_lens"):
        indexattn.topk(torch.ones(1, 3, device="cuda"), k=1, row_lens=torch.tensor([1]))


def test_pinned_memory_is_the_cpus(torch):
    assert indexattn.topk(torch.tensor([[1.0, 3, 2]]).pin_memory(), k=1).item() == 1


def test_the_gpus_tier_can_be_capped():
    try:
        indexattn.set_max_tier("sm_80")
        assert indexattn.info("cuda").tier == "sm_80"
    finally:
        indexattn.set_max_tier()
