"""Checks vLLM's options at start-up, and selects our back end."""

from vllm.config import VllmConfig
from vllm.utils.deep_gemm import mqa_logits_use_mx_scales
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import KVCacheSpecKind

from .._serving import DSA_ARCHITECTURES, refuse, refuse_other_models
from .attention import PAGE_MULTIPLE, Backend

DEEPSEEK_V4 = "DeepseekV4ForCausalLM"
GLM_FLASH_ARCHITECTURES = ("Glm5NextForCausalLM", "Glm5NextForConditionalGeneration")
_ARCHITECTURES = (*DSA_ARCHITECTURES, DEEPSEEK_V4, *GLM_FLASH_ARCHITECTURES)

# As in vLLM's FlashMLA back end, every name of e4m3 means the rows of 656 bytes.
_FP8_ALIASES = ("fp8", "fp8_e4m3")


def configure(config: VllmConfig) -> None:
    """Runs again on each copy of a configuration, such as a draft model's."""
    if config.model_config is None:
        return
    speculation = config.speculative_config
    target = speculation.target_model_config if speculation else config.model_config
    refuse_other_models(target.architecture, _ARCHITECTURES)
    if config.cache_config.cache_dtype in _FP8_ALIASES:
        config.cache_config.cache_dtype = "fp8_ds_mla"
    refuse(_unserved(config))
    kinds = config.attention_config.backend_per_kind
    kinds[KVCacheSpecKind.MLA_ATTENTION.value] = AttentionBackendEnum.CUSTOM


def _unserved(config: VllmConfig) -> dict[str, object]:
    attention, cache, parallel = (
        config.attention_config,
        config.cache_config,
        config.parallel_config,
    )
    backend = attention.backend_per_kind.get(KVCacheSpecKind.MLA_ATTENTION.value, attention.backend)
    index_dtype, score_dtype = attention.indexer_kv_dtype, attention.indexer_logits_dtype
    topk = config.kernel_config.sparse_indexer_topk_backend
    speculation, extras = config.speculative_config, config.additional_config
    decode_backend = extras.get("decode_backend") if isinstance(extras, dict) else None
    return {
        f"--attention-backend {getattr(backend, 'name', None)}": (
            backend not in (None, AttentionBackendEnum.CUSTOM)
        ),
        f"--kv-cache-dtype {cache.cache_dtype}": (
            cache.cache_dtype not in Backend.supported_kv_cache_dtypes
        ),
        f"--block-size {cache.block_size} (only multiples of {PAGE_MULTIPLE})": (
            cache.user_specified_block_size and cache.block_size % PAGE_MULTIPLE
        ),
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--enable-dbo": parallel.use_ubatching,
        "hisparse_config": attention.hisparse_config is not None,
        "indexer_decode_cp": attention.indexer_decode_cp,
        "--monokernel": config.kernel_config.monokernel or decode_backend == "latency_specialized",
        "speculation by dspark": speculation and speculation.use_dspark(),
        "use_non_causal": attention.use_non_causal,
        f"indexer_kv_dtype={index_dtype}": index_dtype not in ("auto", *_FP8_ALIASES),
        f"indexer_logits_dtype={score_dtype}": score_dtype not in ("auto", "float32"),
        f"sparse_indexer_topk_backend={topk}": topk != "auto",
        "the mxfp8 index cache that vLLM writes on SM100": mqa_logits_use_mx_scales(),
    }
