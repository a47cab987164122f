"""sgl_kernel's top-k and SGLang's top-k v2, for any k.

Winners come in ascending index and the smaller index wins a tie, so `deterministic` always holds.
Scores are never written.
"""

import torch
from torch import Tensor

import indexattn

from .._releases import drop_in


def requests_of_rows(
    rows: int, cu_seqlens_q: Tensor | None, row_starts: Tensor | None, table_rows: int
) -> Tensor | None:
    """Each row's request, -1 past the last. None where row r is request r, as in decode."""
    if cu_seqlens_q is None:
        if row_starts is not None:
            raise RuntimeError("a paged top-k with row_starts needs cu_seqlens_q")
        return None
    batch = len(cu_seqlens_q) - 1
    if row_starts is None and rows in (batch, table_rows):
        return None
    numbers = torch.arange(rows, dtype=cu_seqlens_q.dtype, device=cu_seqlens_q.device)
    requests = torch.searchsorted(cu_seqlens_q[1:].contiguous(), numbers, right=True)
    return requests.masked_fill_(requests == batch, -1)


@drop_in
def fast_topk_v2(
    score: Tensor, lengths: Tensor, topk: int, row_starts: Tensor | None = None
) -> Tensor:
    """Each row's winners [R, topk], counted from its start, then -1."""
    indices: Tensor = indexattn.topk(score, k=topk, row_lens=lengths, row_starts=row_starts)
    return indices


@drop_in
def fast_topk_transform_fused(
    score: Tensor,
    lengths: Tensor,
    page_table_size_1: Tensor,
    cu_seqlens_q: Tensor,
    topk: int,
    row_starts: Tensor | None = None,
) -> Tensor:
    """The winners mapped through the token table of each row's request."""
    slots: Tensor = indexattn.topk(
        score,
        k=topk,
        row_lens=lengths,
        row_starts=row_starts,
        page_table=page_table_size_1,
        page_size=1,
        row_requests=requests_of_rows(len(score), cu_seqlens_q, row_starts, len(cu_seqlens_q) - 1),
    )
    return slots


@drop_in
def fast_topk_transform_ragged_fused(
    score: Tensor,
    lengths: Tensor,
    topk_indices_offset: Tensor,
    topk: int,
    row_starts: Tensor | None = None,
) -> Tensor:
    """The winners plus each row's offset."""
    slots: Tensor = indexattn.topk(
        score, k=topk, row_lens=lengths, row_starts=row_starts, offsets=topk_indices_offset
    )
    return slots


@drop_in
def plan_topk_v2(
    seq_lens: Tensor, static_threshold: int = -1, *, out: Tensor | None = None
) -> Tensor:
    """A stand-in for SGLang's plan, int32 [R + 1, 2]. Nothing reads it."""
    return seq_lens.new_zeros((len(seq_lens) + 1, 2), dtype=torch.int32) if out is None else out


@drop_in
def topk_v2_plan_is_written(seq_lens: Tensor) -> bool:
    """Whether plan_topk_v2 writes to its `out`, which it never does."""
    return False


@drop_in
def topk_transform_paged_v2(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor | None,
    out_page_indices: Tensor,
    page_size: int,
    metadata: Tensor | None,
    out_raw_indices: Tensor | None = None,
    *,
    deterministic: bool = False,
    trigger_at_entry: bool = False,
) -> None:
    """Fills out_page_indices [R, k] with the winners' slots, and out_raw_indices unmapped.

    With no page_tables, out_page_indices is unmapped too.
    """
    mapped = page_tables is not None
    indexattn.topk(
        scores,
        k=out_page_indices.shape[-1],
        row_lens=seq_lens,
        page_table=page_tables,
        page_size=page_size if mapped else 0,
        slots=out_page_indices if mapped else None,
        indices=out_raw_indices if mapped else out_page_indices,
    )
    if not mapped and out_raw_indices is not None:
        out_raw_indices.copy_(out_page_indices)


topk_transform_512_v2 = topk_transform_paged_v2


@drop_in
def topk_transform_paged(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor,
    out_page_indices: Tensor,
    page_size: int,
    out_raw_indices: Tensor | None = None,
) -> None:
    """topk_transform_paged_v2 with no plan."""
    topk_transform_paged_v2(
        scores, seq_lens, page_tables, out_page_indices, page_size, None, out_raw_indices
    )


@drop_in
def topk_transform_ragged_v2(
    scores: Tensor,
    seq_lens: Tensor,
    *,
    out_offsets: Tensor,
    out_indices: Tensor,
    row_starts: Tensor | None = None,
    deterministic: bool = False,
) -> None:
    """Fills out_indices [R, k] with the winners, counted from row_starts, plus out_offsets."""
    indexattn.topk(
        scores,
        k=out_indices.shape[-1],
        row_lens=seq_lens,
        row_starts=row_starts,
        offsets=out_offsets,
        slots=out_indices,
    )


@drop_in
def topk_transform_packed_v2(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor,
    out_page_indices: Tensor,
    page_size: int,
    *,
    row_starts: Tensor,
    row_to_batch: Tensor | None = None,
    deterministic: bool = False,
) -> None:
    """Fills out_page_indices [R, k] with the slots of the winners, counted from row_starts."""
    indexattn.topk(
        scores,
        k=out_page_indices.shape[-1],
        row_lens=seq_lens,
        row_starts=row_starts,
        page_table=page_tables,
        page_size=page_size,
        row_requests=row_to_batch,
        slots=out_page_indices,
    )
