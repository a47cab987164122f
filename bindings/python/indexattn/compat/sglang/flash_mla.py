"""FlashMLA as SGLang wraps it: another order of arguments, schedules as tensors, lse in base 2."""

from torch import Tensor

from .. import flash_mla
from .._kv_formats import SHARED_ROW_BYTES
from .._releases import drop_in
from .._shared import refuse
from ..flash_mla import FlashMLASchedMeta

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]


@drop_in
def get_mla_metadata(
    cache_seqlens: Tensor | None = None,
    num_q_tokens_per_head_k: int = 0,
    num_heads_k: int = 1,
    num_heads_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
) -> tuple[Tensor, Tensor] | tuple[FlashMLASchedMeta, None]:
    """Stand-ins for the schedule, which are tensors if cache_seqlens is given."""
    if cache_seqlens is None:
        return FlashMLASchedMeta(), None
    return flash_mla.get_mla_decoding_metadata(cache_seqlens, num_q_tokens_per_head_k, num_heads_k)


@drop_in
def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    kv_format: str | None = None,
    *,
    use_legacy: bool = True,
    heads_per_group: int = 0,
) -> tuple[Tensor, Tensor]:
    """compat.flash_mla's function. As in SGLang, a tensor for a schedule means V3.2's rows."""
    refuse(heads_per_group=heads_per_group or None)
    if isinstance(tile_scheduler_metadata, Tensor) and k_cache.shape[-1] == SHARED_ROW_BYTES:
        kv_format = kv_format or "V32_NO_ROPE"
    return flash_mla.flash_mla_with_kvcache(
        q,
        k_cache,
        block_table,
        cache_seqlens,
        head_dim_v,
        tile_scheduler_metadata,
        softmax_scale=softmax_scale,
        causal=causal,
        is_fp8_kvcache=is_fp8_kvcache,
        indices=indices,
        attn_sink=attn_sink,
        extra_k_cache=extra_k_cache,
        extra_indices_in_kvcache=extra_indices_in_kvcache,
        topk_length=topk_length,
        extra_topk_length=extra_topk_length,
        use_legacy=use_legacy,
        kv_format=kv_format,
        descale_q=descale_q,
        descale_k=descale_k,
    )


@drop_in
def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    *,
    use_legacy: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """compat.flash_mla's function, with max_logits and lse in base 2 unless use_legacy is off."""
    return flash_mla.flash_mla_sparse_fwd(
        q, kv, indices, sm_scale, d_v, attn_sink, topk_length, return_log2_lse=use_legacy or None
    )
