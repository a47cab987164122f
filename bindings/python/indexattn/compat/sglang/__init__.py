"""SGLang's and sgl_kernel's functions for DeepSeek Sparse Attention and speculative decoding."""

from .backend import DSATopKBackend, TopKBackend, TopkTransformMethod
from .extend import extend_attention_cpu
from .flash_mla import (
    FlashMLASchedMeta,
    flash_mla_sparse_fwd,
    flash_mla_with_kvcache,
    get_mla_metadata,
)
from .kernels import (
    fused_k_indexer_norm_rope,
    fused_k_indexer_norm_rope_store,
    fused_q_indexer_rope_first_quant,
    gather_spec_extras,
)
from .metadata import (
    fused_dsa_decode_metadata,
    fused_dsa_draft_extend_metadata,
    fused_dsa_target_verify_metadata,
)
from .topk import (
    fast_topk_transform_fused,
    fast_topk_transform_ragged_fused,
    fast_topk_v2,
    plan_topk_v2,
    topk_transform_512_v2,
    topk_transform_packed_v2,
    topk_transform_paged,
    topk_transform_paged_v2,
    topk_transform_ragged_v2,
    topk_v2_plan_is_written,
)

__all__ = [
    "DSATopKBackend",
    "FlashMLASchedMeta",
    "TopKBackend",
    "TopkTransformMethod",
    "extend_attention_cpu",
    "fast_topk_transform_fused",
    "fast_topk_transform_ragged_fused",
    "fast_topk_v2",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "fused_dsa_decode_metadata",
    "fused_dsa_draft_extend_metadata",
    "fused_dsa_target_verify_metadata",
    "fused_k_indexer_norm_rope",
    "fused_k_indexer_norm_rope_store",
    "fused_q_indexer_rope_first_quant",
    "gather_spec_extras",
    "get_mla_metadata",
    "plan_topk_v2",
    "topk_transform_512_v2",
    "topk_transform_packed_v2",
    "topk_transform_paged",
    "topk_transform_paged_v2",
    "topk_transform_ragged_v2",
    "topk_v2_plan_is_written",
]
