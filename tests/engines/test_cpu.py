"""Each engine on the CPU. A start takes most of a test's time, so each checks several things."""

from checks import DENSE, check_drafts, check_serving, compare

OPERATORS = {
    "batch_metadata",
    "index_key",
    "index_query",
    "index_select",
    "kv_store",
    "sparse_attention",
}

VLLM = {"dtype": "float32", "enforce_eager": True}
IN_ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
SGLANG = {"dtype": "float32", "disable_cuda_graph": True, "disable_overlap_schedule": True}


def check_exact(run):
    agreed, error = compare(run)
    dense_agreed, dense_error = compare(run, DENSE)
    print(f"mean error {error:.1e}; of dense attention {dense_error:.1e}")
    assert agreed == 1 and error < 2e-3
    assert dense_agreed < 1 and dense_error > 5e-2
    # Nothing of a faulty step lasts.
    tokens = run.answers[1]["tokens"]
    assert run.after_fault["tokens"][: len(tokens)] == tokens


def check_refusals(run):
    assert run.refusals
    for name, message in run.refusals.items():
        assert f"indexattn does not serve {name}" in str(message)


def test_vllm_glm_on_two_ranks(serve):
    options = VLLM | {"tensor_parallel_size": 2}
    run = serve("vllm", "cpu", "glm_moe_dsa", options, IN_ONE_PROCESS)
    check_serving(run, OPERATORS, ranks=2)
    check_exact(run)


def test_vllm_deepseek_with_drafts(serve):
    options = VLLM | {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
    refused = {
        "--kv-cache-dtype fp8_e5m2": {"kv_cache_dtype": "fp8_e5m2"},
        "--block-size 16": {"block_size": 16},
        "--attention-backend TRITON_MLA": {"attention_backend": "TRITON_MLA"},
        "DeepseekV3ForCausalLM": {"hf_overrides": {"architectures": ["DeepseekV3ForCausalLM"]}},
    }
    run = serve("vllm", "cpu", "deepseek_v32", options, IN_ONE_PROCESS, refused)
    check_serving(run, OPERATORS)
    check_exact(run)
    check_drafts(run)
    check_refusals(run)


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
