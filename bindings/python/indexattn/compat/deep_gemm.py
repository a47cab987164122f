"""DeepGEMM's indexer logits. The kernels balance their own work, so no schedule is read."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

import indexattn

from ._index_formats import flat_key_arguments, paged_keys, query_arguments
from ._releases import drop_in
from ._shared import UnservedError, per_row, require_shape

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_mqa_logits_metadata",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
]

_ROW_ALIGNMENT = 1024  # In bytes. Top-k kernels that follow DeepGEMM count on aligned rows.

Query: TypeAlias = Tensor | tuple[Tensor, Tensor | None]


def _parts(q: Query) -> tuple[Tensor, Tensor | None]:
    codes, scales = q if isinstance(q, tuple | list) else (q, None)
    return codes, scales


def _logits(width: int, dtype: torch.dtype, query: Tensor, **arguments: Any) -> Tensor:
    if dtype not in (torch.float32, torch.bfloat16):
        raise UnservedError(f"logits_dtype must be float32 or bfloat16, got {dtype!r}")
    unit = _ROW_ALIGNMENT // dtype.itemsize
    logits = query.new_empty((len(query), -(-width // unit) * unit), dtype=dtype)[:, :width]
    indexattn.index_scores(query, scores=logits, **arguments)
    return logits


@drop_in
def fp8_fp4_mqa_logits(
    q: Query,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
    schedule_meta: Tensor | None = None,
    *,
    clean_logits: bool = True,
) -> Tensor:
    """Scores q [R, Hi, D] against each row's range of the flat keys kv = (codes, scales).

    A column is a key's distance from the row's start, or with max_seqlen_k = 0 its number. Columns
    outside the range hold -inf with clean_logits, and anything without. If q is (codes, scales),
    then it and kv are mxfp8, or mxfp4 for codes of int8, with one int32 for each row's scales.
    """
    query, (codes, scales) = query_arguments(*_parts(q)), kv
    return _logits(
        max_seqlen_k if max_seqlen_k > 0 else len(codes),
        logits_dtype,
        **query,
        **flat_key_arguments(query, codes, scales),
        weights=weights,
        row_starts=cu_seq_len_k_start,
        row_lens=cu_seq_len_k_end.clamp(max=len(codes)) - cu_seq_len_k_start,
        absolute_columns=bool(max_seqlen_k <= 0),
        fill=bool(clean_logits),
    )


def _first_rows(indices: Tensor) -> Tensor:
    """The first row of each row's run of equal indices. Rows that name one table share reads."""
    numbers = torch.arange(len(indices), device=indices.device)
    return numbers.masked_fill_(indices == indices.roll(1), 0).cummax(0).values


@drop_in
def fp8_fp4_paged_mqa_logits(
    q: Query,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
    *,
    clean_logits: bool = False,
) -> Tensor:
    """Scores q [B, n, Hi, D] against the paged index cache, giving [B * n, max_context_len].

    context_lens is [B, n], or [B] where row i sees L - n + i + 1 keys. Adjacent rows with equal
    indices [B] are one request, whose pages are the first one's row of block_table.
    """
    name, (codes, scales) = "fp8_fp4_paged_mqa_logits", _parts(q)
    require_shape(name, "q", codes, "B", "n", "Hi", "D")
    batch, rows_each = codes.shape[:2]
    if scales is not None:
        require_shape(name, "q's scales", scales, *codes.shape[:3])
    query = query_arguments(codes.flatten(0, 1), None if scales is None else scales.flatten(0, 1))
    if context_lens.dim() == 1:
        context_lens = context_lens[:, None]
        if rows_each > 1:
            context_lens = context_lens + torch.arange(1 - rows_each, 1, device=codes.device)
    require_shape(name, "context_lens", context_lens, batch, rows_each)
    requests = None
    if indices is not None:
        require_shape(name, "indices", indices, batch)
        require_shape(name, "block_table", block_table, batch, "pages")
        requests = per_row(_first_rows(indices), rows_each)
    elif rows_each > 1:
        requests = per_row(torch.arange(batch, device=codes.device), rows_each)
    return _logits(
        max_context_len,
        logits_dtype,
        **query,
        weights=weights,
        cache=paged_keys(query, kv_cache),
        page_table=block_table,
        row_requests=requests,
        row_lens=context_lens.flatten(),
        fill=bool(clean_logits),
    )


@drop_in
def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """fp8_fp4_mqa_logits under its older name, which SGLang calls."""
    ranges = (cu_seq_len_k_start, cu_seq_len_k_end)
    return fp8_fp4_mqa_logits(
        q, kv, weights, *ranges, max_seqlen_k=max_seqlen_k, clean_logits=clean_logits
    )


@drop_in
def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """fp8_fp4_paged_mqa_logits under its older name, which SGLang calls."""
    if isinstance(clean_logits, Tensor | torch.dtype):
        raise UnservedError(f"the eighth argument is clean_logits, got {clean_logits!r}")
    keys = (kv_cache, weights, context_lens, block_table, None, max_context_len)
    return fp8_fp4_paged_mqa_logits(q, *keys, indices=indices, clean_logits=clean_logits)


@drop_in
def get_mqa_logits_metadata(
    cu_seq_len_k_start: Tensor, cu_seq_len_k_end: Tensor, num_kv_tokens: int, num_heads: int
) -> Tensor:
    """An empty stand-in for the schedule of flat keys."""
    return cu_seq_len_k_start.new_empty(0, dtype=torch.int32)


@drop_in
def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Zeros in the shape of DeepGEMM's schedule, for callers that copy it into a buffer."""
    return context_lens.new_zeros((num_sms + 1, 2), dtype=torch.int32)


def get_num_sms() -> int:
    """The current GPU's multiprocessors, or with no GPU the CPU's threads."""
    device = f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu"
    return indexattn.info(device).processors
