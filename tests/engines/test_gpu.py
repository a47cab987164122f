"""Each engine on a GPU in bf16. A test's engines run at once, and each takes about 2 GiB."""

import os

import pytest
import torch
from checks import PREFILL_PATHS, SELECTION, STORES, check_drafts, check_serving, compare

pytestmark = pytest.mark.skipif(
    not (os.environ.get("IXA_TEST_REQUIRE_GPU") or torch.cuda.is_available()), reason="no GPU"
)

GRAPHED = {"sparse_attention in a graph"}
IN_ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
BF16 = {"dtype": "bfloat16"}  # Of a checkpoint in fp32, SGLang would make fp16.
VLLM_GRAPHS = BF16 | {
    "compilation_config": {
        "decode_cudagraph_capture_request_sizes": [1, 4],
        "prefill_cudagraph_capture_token_sizes": [192],
    }
}
SGLANG_GRAPHS = BF16 | {"cuda_graph_bs_decode": [1, 4]}
VLLM_OPERATORS = SELECTION | PREFILL_PATHS | {"index_query", "norm_rope"}
SGLANG_OPERATORS = SELECTION | PREFILL_PATHS | STORES

both_caches = pytest.mark.parametrize(
    ("cache", "rows"),
    [
        pytest.param({"kv_cache_dtype": "auto"}, {"cache rows of 576"}, id="bf16"),
        pytest.param({"kv_cache_dtype": "fp8_e4m3"}, {"cache rows of 656"}, id="fp8"),
    ],
)


def check_close(run, operators):
    """The noise is the reference's own error in bf16, where rounding changes a few picks."""
    errors, dense_errors = compare(run)[1], compare(run, dense=True)[1]
    noise = (compare(run, dtype=torch.bfloat16)[1] - errors).abs().mean()
    print(f"{run.name}: bf16's noise is {noise:.1e}")
    assert errors.abs().mean() < 2 * noise < dense_errors.abs().mean()
    check_serving(run, operators)


def tokens(answers):
    return [answer["tokens"] for answer in answers]


def check_graphs(serve_together, engine, family, eager, graphs, operators, variables=()):
    """Requests that come alone have the same shapes in both engines, and so the same sums."""
    cases = [(engine, "cuda", family, options, variables) for options in (eager, graphs)]
    eagerly, replayed = serve_together(cases, alone=True)
    check_close(eagerly, operators)
    check_close(replayed, operators | GRAPHED)
    assert tokens(replayed.alone) == tokens(eagerly.alone)


def check_invariance(run):
    check_close(run, {"sparse_attention batch_invariant"})
    for alone, together in zip(run.alone, run.answers, strict=False):
        assert alone["log_probabilities"] == together["log_probabilities"]


@both_caches
def test_vllm_graphs_give_eager_tokens(serve_together, cache, rows):
    eager, graphs = BF16 | cache | {"enforce_eager": True}, VLLM_GRAPHS | cache
    operators = VLLM_OPERATORS | rows
    check_graphs(serve_together, "vllm", "deepseek_v32", eager, graphs, operators, IN_ONE_PROCESS)


@both_caches
def test_vllm_drafts_in_graphs(serve, cache, rows):
    drafts = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
    run = serve("vllm", "cuda", "deepseek_v32", VLLM_GRAPHS | cache | drafts, IN_ONE_PROCESS)
    check_close(run, VLLM_OPERATORS | GRAPHED | rows)
    check_drafts(run)


def test_vllm_deepseek_v4_in_graphs(serve):
    run = serve("vllm", "cuda", "deepseek_v4", VLLM_GRAPHS, IN_ONE_PROCESS)
    check_close(run, SELECTION | {"compress in a graph", "sparse_attention extra_cache"})


def test_vllm_glm_flash_in_graphs_over_fp8(serve):
    options = VLLM_GRAPHS | {"kv_cache_dtype": "fp8"}
    run = serve("vllm", "cuda", "glm5_next_text", options, IN_ONE_PROCESS)
    check_close(run, SELECTION | {"compress in a graph", "cache rows of 528"})


def test_vllm_is_batch_invariant(serve):
    variables = IN_ONE_PROCESS | {"VLLM_BATCH_INVARIANT": "1"}
    check_invariance(serve("vllm", "cuda", "glm_moe_dsa", VLLM_GRAPHS, variables, alone=True))


@both_caches
def test_sglang_graphs_give_eager_tokens(serve_together, cache, rows):
    eager, graphs = BF16 | cache | {"disable_cuda_graph": True}, SGLANG_GRAPHS | cache
    check_graphs(serve_together, "sglang", "glm_moe_dsa", eager, graphs, SGLANG_OPERATORS | rows)


@both_caches
def test_sglang_drafts_in_graphs(serve, cache, rows):
    drafts = {
        "speculative_algorithm": "EAGLE",
        "speculative_num_steps": 3,
        "speculative_eagle_topk": 1,
        "speculative_num_draft_tokens": 4,
    }
    run = serve("sglang", "cuda", "deepseek_v32", SGLANG_GRAPHS | cache | drafts)
    check_close(run, SGLANG_OPERATORS | GRAPHED | rows)
    check_drafts(run)


def test_sglang_is_batch_invariant(serve):
    options = SGLANG_GRAPHS | {"enable_deterministic_inference": True}
    check_invariance(serve("sglang", "cuda", "deepseek_v32", options, alone=True))
