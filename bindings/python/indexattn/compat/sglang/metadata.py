"""The three modes of batch_metadata, over buffers that may be larger than the batch."""

from typing import Any

from torch import Tensor

import indexattn

from .._releases import drop_in
from .._shared import refuse


def _first(name: str, tensor: Tensor, count: int) -> Tensor:
    size = tensor.shape[0]
    if size < count:
        raise ValueError(f"{name} must have at least {count} rows, got {size}")
    return tensor if size == count else tensor[:count]


def _corner(name: str, table: Tensor | None, rows: int, columns: int) -> Tensor | None:
    if table is None or table.shape == (rows, columns):
        return table
    if table.dim() != 2 or table.shape[0] < rows or table.shape[1] < columns:
        raise ValueError(f"{name} must be at least [{rows}, {columns}], got {list(table.shape)}")
    return table[:rows, :columns]


def _fill(
    inputs: tuple[Tensor, Tensor, Tensor],
    per_request: tuple[Tensor, Tensor],
    per_row: tuple[Tensor | None, Tensor, Tensor],
    tables: tuple[Tensor | None, Tensor | None],
    *,
    batch: int,
    rows: int,
    width: int,
    k: int,
    page_size: int,
    **mode: Any,
) -> None:
    seq_lens, request_ids, req_to_token = inputs
    cache_lens, cu_cache_lens = per_request
    row_lens, selected_lens, cu_selected_lens = per_row
    token_table, page_table = tables
    if page_size < 1:
        raise ValueError(f"physical_page_size must be at least 1, got {page_size}")
    if batch > 0 and (token_table if page_size == 1 else page_table) is None:
        needed = "page_table_1" if page_size == 1 else "real_page_table"
        raise ValueError(f"{needed} is needed when physical_page_size is {page_size}")
    pages = -(-width // page_size)
    indexattn.batch_metadata(
        _first("seq_lens", seq_lens, batch),
        request_ids=_first("req_pool_indices", request_ids, batch),
        req_to_token=req_to_token,
        k=k,
        page_size=page_size,
        tables_per_row=True,
        cache_lens=_first("cache_seqlens", cache_lens, batch),
        cu_cache_lens=_first("cu_seqlens_k", cu_cache_lens, batch + 1),
        row_lens=None if row_lens is None else _first("seqlens_expanded", row_lens, rows),
        selected_lens=_first("dsa_cache_seqlens", selected_lens, rows),
        cu_selected_lens=_first("dsa_cu_seqlens_k", cu_selected_lens, rows + 1),
        token_table=_corner("page_table_1", token_table, rows, width),
        page_table=_corner("real_page_table", page_table if page_size > 1 else None, rows, pages),
        **mode,
    )


@drop_in
def fused_dsa_decode_metadata(
    seq_lens: Tensor,
    req_pool_indices: Tensor,
    req_to_token: Tensor,
    cache_seqlens: Tensor,
    cu_seqlens_k: Tensor,
    page_table_1: Tensor | None,
    dsa_cache_seqlens: Tensor,
    dsa_cu_seqlens_k: Tensor,
    real_page_table: Tensor | None,
    bs: int,
    max_len: int,
    dsa_index_topk: int,
    physical_page_size: int,
    v2p: Tensor | None = None,
) -> None:
    """Writes the lengths, sums and tables of `bs` requests with one row each."""
    refuse(v2p=v2p)
    _fill(
        (seq_lens, req_pool_indices, req_to_token),
        (cache_seqlens, cu_seqlens_k),
        (None, dsa_cache_seqlens, dsa_cu_seqlens_k),
        (page_table_1, real_page_table),
        batch=bs,
        rows=bs,
        width=max_len,
        k=dsa_index_topk,
        page_size=physical_page_size,
    )


@drop_in
def fused_dsa_target_verify_metadata(
    seq_lens: Tensor,
    req_pool_indices: Tensor,
    req_to_token: Tensor,
    cache_seqlens: Tensor,
    cu_seqlens_k: Tensor,
    page_table_1: Tensor | None,
    seqlens_expanded: Tensor,
    dsa_cache_seqlens: Tensor,
    dsa_cu_seqlens_k: Tensor,
    real_page_table: Tensor | None,
    bs: int,
    max_seqlen_k: int,
    dsa_index_topk: int,
    physical_page_size: int,
    next_n: int,
    paged_mqa_ctx_lens_2d: Tensor | None = None,
    v2p: Tensor | None = None,
) -> None:
    """The same for `next_n` draft rows after each request's seq_lens tokens."""
    refuse(v2p=v2p)
    if bs > 0 and next_n < 1:
        raise ValueError(f"fused_dsa_target_verify_metadata: next_n must be positive, got {next_n}")
    _fill(
        (seq_lens, req_pool_indices, req_to_token),
        (cache_seqlens, cu_seqlens_k),
        (seqlens_expanded, dsa_cache_seqlens, dsa_cu_seqlens_k),
        (page_table_1, real_page_table),
        batch=bs,
        rows=bs * next_n,
        width=max_seqlen_k,
        k=dsa_index_topk,
        page_size=physical_page_size,
        draft_tokens=next_n,
        draft_context_lens=_corner("paged_mqa_ctx_lens_2d", paged_mqa_ctx_lens_2d, bs, next_n),
    )


@drop_in
def fused_dsa_draft_extend_metadata(
    seq_lens: Tensor,
    extend_seq_lens: Tensor,
    req_pool_indices: Tensor,
    req_to_token: Tensor,
    cache_seqlens: Tensor,
    cu_seqlens_k: Tensor,
    page_table_1: Tensor | None,
    seqlens_expanded: Tensor,
    dsa_cache_seqlens: Tensor,
    dsa_cu_seqlens_k: Tensor,
    real_page_table: Tensor | None,
    bs: int,
    total_len: int,
    max_seqlen_k: int,
    dsa_index_topk: int,
    physical_page_size: int,
    max_extend_len: int,
    max_total_len: int,
    static_extend_len: bool = False,
    v2p: Tensor | None = None,
) -> None:
    """The same for `total_len` rows: the last extend_seq_lens tokens of each request.

    max_extend_len and max_total_len size Triton's blocks; no length is limited here.
    """
    refuse(v2p=v2p)
    if total_len == 0:
        extend_lens = extend_seq_lens.new_zeros(bs)
    elif static_extend_len:
        extend_lens = extend_seq_lens[:1].expand(bs)
    else:
        extend_lens = _first("extend_seq_lens", extend_seq_lens, bs)
    _fill(
        (seq_lens, req_pool_indices, req_to_token),
        (cache_seqlens, cu_seqlens_k),
        (seqlens_expanded, dsa_cache_seqlens, dsa_cu_seqlens_k),
        (page_table_1, real_page_table),
        batch=bs,
        rows=total_len if bs > 0 else 0,
        width=max_seqlen_k,
        k=dsa_index_topk,
        page_size=physical_page_size,
        extend_lens=extend_lens,
    )
