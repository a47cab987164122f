"""FlashInfer's top-k functions.

Every call is exact, repeatable and safe to capture, so `deterministic` and `dsa_graph_safe` always
hold. Unless `sorted` is set, winners come in ascending index.
"""

from enum import IntEnum
from typing import Literal

from torch import Tensor

import indexattn

from ._releases import drop_in
from ._shared import new_picks, require_shape

__all__ = ["TopKTieBreak", "top_k", "top_k_page_table_transform", "top_k_ragged_transform"]


class TopKTieBreak(IntEnum):
    NONE = 0
    SMALL = 1
    LARGE = 2


def _tie_rule(tie_break: int) -> Literal["small", "large"]:
    if tie_break not in (TopKTieBreak.NONE, TopKTieBreak.SMALL, TopKTieBreak.LARGE):
        raise ValueError(f"tie_break must be 0 (any), 1 (small) or 2 (large), got {tie_break!r}")
    return "large" if tie_break == TopKTieBreak.LARGE else "small"


@drop_in
def top_k(
    input: Tensor,
    k: int,
    sorted: bool = False,
    deterministic: bool = False,
    tie_break: int = TopKTieBreak.NONE,
    dsa_graph_safe: bool = False,
) -> tuple[Tensor, Tensor]:
    """The k largest of each row of `input` [R, W], as (values, int64 indices)."""
    require_shape("top_k", "input", input, "R", "W")
    if k > input.shape[1]:
        raise ValueError(f"top_k: k must be at most the {input.shape[1]} columns of input, got {k}")
    values, indices = indexattn.topk(
        input, k=k, tie_break=_tie_rule(tie_break), outputs=("values", "indices")
    )
    if sorted:
        order = values.neg().argsort(dim=1, stable=True)  # An ascending sort leaves NaN last.
        values, indices = values.gather(1, order), indices.gather(1, order)
    return values, indices.long()


@drop_in
def top_k_page_table_transform(
    input: Tensor,
    src_page_table: Tensor,
    lengths: Tensor,
    k: int,
    row_to_batch: Tensor | None = None,
    deterministic: bool = False,
    tie_break: int = TopKTieBreak.NONE,
    dsa_graph_safe: bool = False,
    row_starts: Tensor | None = None,
    page_table_row_starts: Tensor | None = None,
    *,
    page_size: int = 1,
    out: Tensor | None = None,
    out_raw_indices: Tensor | None = None,
) -> Tensor:
    """Each row's winners as slots [R, k]. The table is shifted by row_starts, unless told apart."""
    if page_table_row_starts is None:
        if row_starts is not None and page_size != 1:
            raise ValueError(
                "top_k_page_table_transform: row_starts counts tokens, so with page_size > 1 it "
                "needs page_table_row_starts, which counts pages"
            )
        page_table_row_starts = row_starts
    slots = new_picks(input, k) if out is None else out
    indexattn.topk(
        input,
        k=k,
        row_lens=lengths,
        row_starts=row_starts,
        page_table=src_page_table,
        page_size=page_size,
        row_requests=row_to_batch,
        table_starts=page_table_row_starts,
        tie_break=_tie_rule(tie_break),
        slots=slots,
        indices=out_raw_indices,
    )
    return slots


@drop_in
def top_k_ragged_transform(
    input: Tensor,
    offsets: Tensor,
    lengths: Tensor,
    k: int,
    deterministic: bool = False,
    tie_break: int = TopKTieBreak.NONE,
    dsa_graph_safe: bool = False,
    row_starts: Tensor | None = None,
) -> Tensor:
    """Each row's winners [R, k], counted from its start, plus its offset."""
    rule = _tie_rule(tie_break)
    slots: Tensor = indexattn.topk(
        input, k=k, row_lens=lengths, row_starts=row_starts, offsets=offsets, tie_break=rule
    )
    return slots
