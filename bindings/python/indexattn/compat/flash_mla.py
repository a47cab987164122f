"""FlashMLA's attention, for any number of heads.

As there, an index past the cache is padding, and lse is natural and +inf for a row with no key.
"""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

import indexattn

from ._kv_formats import cache_format, extra_cache_format
from ._releases import drop_in
from ._shared import UnservedError, per_row, refuse, require_shape

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_decoding_metadata",
    "get_mla_metadata",
]

_SCHEDULE_WORDS = 8  # Of each row of FlashMLA's schedule.


@dataclasses.dataclass(eq=False)
class FlashMLASchedMeta:
    """Nothing reads these fields: the kernels balance their own work."""

    have_initialized: bool = False
    config: object = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None

    def copy_(self, other: object) -> "FlashMLASchedMeta":
        """For callers that refresh a graph's schedule as a tensor. All schedules are alike."""
        return self


def _new_splits(lengths: Tensor) -> Tensor:
    return lengths.new_zeros(len(lengths) + 1, dtype=torch.int32)


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, Tensor | None]:
    """Stand-ins for the schedule and, if cache_seqlens [B] is given, for num_splits [B + 1]."""
    lengths = args[0] if args else kwargs.get("cache_seqlens")
    return FlashMLASchedMeta(), _new_splits(lengths) if isinstance(lengths, Tensor) else None


@drop_in
def get_mla_decoding_metadata(
    seqlens_k: Tensor,
    num_q_tokens_per_head_k: int,
    h_k: int,
    h_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
    use_legacy: bool = False,
) -> tuple[Tensor, Tensor]:
    """Zeros in place of the schedule and of num_splits [B + 1]."""
    return seqlens_k.new_zeros((1, _SCHEDULE_WORDS), dtype=torch.int32), _new_splits(seqlens_k)


def _mark_empty_rows(lse: Tensor) -> Tensor:
    return lse.nan_to_num_(nan=math.nan, posinf=math.inf, neginf=math.inf)


@drop_in
def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    use_legacy: bool = False,
    return_log2_lse: bool | None = None,
    *,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attends q [R, H, D] to the rows of kv [N, 1, D] in indices [R, 1, k].

    Returns out [R, H, d_v], max_logits [R, H] and lse [R, H]. The last two are in base 2 if
    return_log2_lse is True, and are None if it is False.
    """
    name = "flash_mla_sparse_fwd"
    require_shape(name, "q", q, "R", "H", "D")
    require_shape(name, "kv", kv, "N", 1, "D")
    require_shape(name, "indices", indices, "R", 1, "k")
    if out is None:
        out = q.new_empty((*q.shape[:2], d_v))
    wanted = return_log2_lse is None or return_log2_lse
    statistics = q.new_empty((2, *q.shape[:2]), dtype=torch.float32)
    max_logits, lse = statistics if wanted else (None, None)
    indexattn.sparse_attention(
        q,
        cache=kv[:, 0],
        slots=indices[:, 0],
        scale=sm_scale,
        value_dim=d_v,
        selected_lens=topk_length,
        sinks=attn_sink,
        pad_out_of_range=True,
        out=out,
        max_logits=max_logits,
        lse=lse,
    )
    if wanted:
        _mark_empty_rows(lse)
    if return_log2_lse:
        statistics.mul_(math.log2(math.e))
    return out, max_logits, lse


def _dense_keys(
    q: Tensor, k_cache: Tensor, block_table: Tensor | None, lengths: Tensor | None, causal: bool
) -> dict[str, Any]:
    """sparse_attention's arguments that list each row's whole request."""
    name = "flash_mla_with_kvcache"
    if block_table is None or lengths is None:
        raise ValueError(f"{name}: without indices, block_table and cache_seqlens are needed")
    (batch, rows_each), (pages, page_size) = q.shape[:2], k_cache.shape[:2]
    require_shape(name, "block_table", block_table, batch, "pages")
    require_shape(name, "cache_seqlens", lengths, batch)
    # A table's unused columns may hold anything, which must not overflow into a valid slot.
    firsts = block_table.clamp(-1, pages)[:, None, :, None].expand(-1, rows_each, -1, -1)
    offsets = torch.arange(page_size, dtype=firsts.dtype, device=q.device)
    row_lens = lengths[:, None].expand(-1, rows_each)
    if causal and rows_each > 1:
        row_lens = row_lens + torch.arange(1 - rows_each, 1, device=q.device)
    slots = offsets.add(firsts, alpha=page_size).flatten(2).flatten(0, 1)
    return {"slots": slots, "selected_lens": row_lens.flatten()}


def _listed(q: Tensor, name: str, indices: Tensor, lengths: Tensor | None) -> tuple[Tensor, Any]:
    """The slots [B * n, k] and the lengths [B * n] of indices [B, n, k] and lengths [B]."""
    require_shape("flash_mla_with_kvcache", name, indices, *q.shape[:2], "k")
    return indices.flatten(0, 1), None if lengths is None else per_row(lengths, q.shape[1])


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
    is_fp8_kvcache: bool | None = None,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    enable_batch_invariant: bool = False,
    use_legacy: bool | None = None,
    kv_format: str | None = None,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
    *,
    out: Tensor | None = None,
    extra_kv_format: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends q [B, n, H, D] to the slots of k_cache [pages, P, 1, width] in indices [B, n, k].

    One softmax also covers the slots of extra_k_cache. Without indices it attends to the
    cache_seqlens tokens in block_table, and k_cache may have several heads. Returns
    out [B, n, H, head_dim_v] and lse [B, H, n].
    """
    name = "flash_mla_with_kvcache"
    refuse(descale_q=descale_q, descale_k=descale_k)
    if q.element_size() == 1:
        raise UnservedError(f"a q of {q.dtype} is not served")
    if is_fp8_kvcache is not None and is_fp8_kvcache != (k_cache.element_size() == 1):
        raise ValueError(
            f"{name}: is_fp8_kvcache is {is_fp8_kvcache}, but k_cache is {k_cache.dtype}"
        )
    require_shape(name, "q", q, "B", "n", "H", "D")
    require_shape(name, "k_cache", k_cache, "pages", "P", "Hkv" if indices is None else 1, "width")
    (batch, rows_each, heads, head_dim), kv_heads = q.shape, k_cache.shape[2]
    if kv_heads == 0 or heads % kv_heads != 0:
        raise ValueError(f"{name}: q's {heads} heads are no multiple of k_cache's {kv_heads}")
    if indices is None:
        refuse("without indices", topk_length=topk_length, extra_k_cache=extra_k_cache)
        keys = _dense_keys(q, k_cache, block_table, cache_seqlens, causal)
    elif causal:
        raise ValueError(f"{name}: causal must be False with indices, which decide what is seen")
    else:
        slots, lengths = _listed(q, "indices", indices, topk_length)
        keys = {"slots": slots, "selected_lens": lengths, "pad_out_of_range": True}
    alone = extra_k_cache is None
    keys["cache_format"] = chosen = cache_format(k_cache, head_dim, kv_format, use_legacy, alone)
    if extra_k_cache is None:
        refuse(
            "without extra_k_cache",
            extra_indices_in_kvcache=extra_indices_in_kvcache,
            extra_topk_length=extra_topk_length,
            extra_kv_format=extra_kv_format,
        )
    elif extra_indices_in_kvcache is None:
        raise ValueError(f"{name}: extra_k_cache needs extra_indices_in_kvcache")
    else:
        require_shape(name, "extra_k_cache", extra_k_cache, "pages", "P", 1, "width")
        keys["extra_cache"] = extra_k_cache[:, :, 0]
        keys["extra_slots"], keys["extra_lens"] = _listed(
            q, "extra_indices_in_kvcache", extra_indices_in_kvcache, extra_topk_length
        )
        keys["extra_cache_format"] = extra_cache_format(
            (k_cache, extra_k_cache), head_dim, chosen, extra_kv_format, use_legacy
        )

    if out is None:
        out = q.new_empty((batch, rows_each, heads, head_dim_v))
    require_shape(name, "out", out, batch, rows_each, heads, head_dim_v)
    if min(batch, rows_each) > 1 and out.stride(0) != rows_each * out.stride(1):
        raise ValueError(f"{name}: out's rows must be evenly spaced, got strides {out.stride()}")
    lse = q.new_empty((batch, rows_each, heads), dtype=torch.float32)
    by_row = (q.flatten(0, 1), out.flatten(0, 1), lse.flatten(0, 1))
    for kv_head in range(kv_heads):
        own = slice(kv_head * heads // kv_heads, (kv_head + 1) * heads // kv_heads)
        query, own_out, own_lse = by_row if kv_heads == 1 else (x[:, own] for x in by_row)
        indexattn.sparse_attention(
            query,
            cache=k_cache[:, :, kv_head],
            scale=head_dim**-0.5 if softmax_scale is None else softmax_scale,
            value_dim=head_dim_v,
            sinks=None if attn_sink is None else attn_sink.chunk(kv_heads)[kv_head],
            batch_invariant=enable_batch_invariant,
            out=own_out,
            lse=own_lse,
            **keys,
        )
    return out, _mark_empty_rows(lse).transpose(1, 2)
