"""Each engine on the CPU. A start takes most of a test's time, so each checks several things."""

from checks import PREFILL_PATHS, SELECTION, STORES, check_drafts, check_serving, compare

OPERATORS = SELECTION | STORES | PREFILL_PATHS
GROUPS = {"compress", "expand_indices"}

VLLM = {"dtype": "float32", "enforce_eager": True}
LOOKED_UP_DRAFTS = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}
IN_ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
SGLANG = {"dtype": "float32", "disable_cuda_graph": True, "disable_overlap_schedule": True}


def check_exact(run):
    agreed, errors, close_calls = compare(run)
    sure = ~close_calls
    assert sure.float().mean() > 0.75
    assert agreed[sure].all() and errors[sure].abs().mean() < 2e-3 and errors.abs().median() < 1e-4
    agreed, errors, _ = compare(run, dense=True)
    assert not agreed[sure].all() and errors[sure].abs().mean() > 5e-2
    # Nothing of a faulty step lasts.
    tokens = run.answers[1]["tokens"]
    assert run.after_fault["tokens"][: len(tokens)] == tokens


def check_refusals(run):
    assert run.refusals
    for name, message in run.refusals.items():
        assert f"indexattn does not serve {name}" in str(message)


def test_vllm_glm_traced_on_two_ranks(serve):
    options = VLLM | {"tensor_parallel_size": 2, "enforce_eager": False}
    without_inductor = {"VLLM_CPU_CI_ENV": "1"}
    run = serve("vllm", "cpu", "glm_moe_dsa", options, IN_ONE_PROCESS | without_inductor)
    check_serving(run, OPERATORS, ranks=2)
    check_exact(run)


def test_vllm_deepseek_with_drafts(serve):
    options = VLLM | {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
    refused = {
        "--kv-cache-dtype fp8_e5m2": {"kv_cache_dtype": "fp8_e5m2"},
        "--block-size 16": {"block_size": 16},
        "--attention-backend TRITON_MLA": {"attention_backend": "TRITON_MLA"},
        "--monokernel": {"additional_config": {"decode_backend": "latency_specialized"}},
        "DeepseekV3ForCausalLM": {"hf_overrides": {"architectures": ["DeepseekV3ForCausalLM"]}},
    }
    run = serve("vllm", "cpu", "deepseek_v32", options, IN_ONE_PROCESS, refused)
    check_serving(run, OPERATORS)
    check_exact(run)
    check_drafts(run)
    check_refusals(run)


def test_vllm_deepseek_v4_takes_back_drafts(serve):
    run = serve("vllm", "cpu", "deepseek_v4", VLLM | LOOKED_UP_DRAFTS, IN_ONE_PROCESS)
    check_serving(run, SELECTION | STORES | GROUPS | {"norm_rope", "sparse_attention extra_cache"})
    check_exact(run)
    assert run.drafts[1] - run.drafts[0] > 20


def test_vllm_glm_flash_takes_back_drafts(serve):
    run = serve("vllm", "cpu", "glm5_next_text", VLLM | LOOKED_UP_DRAFTS, IN_ONE_PROCESS)
    check_serving(run, OPERATORS | GROUPS)
    check_exact(run)
    assert run.drafts[1] - run.drafts[0] > 20


def test_sglang_glm_on_two_ranks(serve):
    options = SGLANG | {"tp_size": 2, "enable_mixed_chunk": True}
    run = serve("sglang", "cpu", "glm_moe_dsa", options, {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"})
    check_serving(run, OPERATORS, ranks=2)
    check_exact(run)


def test_sglang_deepseek_with_drafts(serve):
    drafts = {
        "speculative_algorithm": "EAGLE",
        "speculative_num_steps": 3,
        "speculative_eagle_topk": 1,
        "speculative_num_draft_tokens": 4,
    }
    refused = {
        "--kv-cache-dtype fp8_e5m2": {"kv_cache_dtype": "fp8_e5m2"},
        "--attention-backend triton": {"attention_backend": "triton"},
        "--dsa-decode-backend fa3": {"dsa_decode_backend": "fa3"},
        "--enable-hisparse": {"enable_hisparse": True},
    }
    run = serve("sglang", "cpu", "deepseek_v32", SGLANG | drafts, refused=refused)
    check_serving(run, OPERATORS | {"batch_metadata draft_tokens"})
    check_exact(run)
    check_drafts(run)
    check_refusals(run)
