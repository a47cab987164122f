"""Scoring and top-k."""

from typing import Any

import torch
from torch import Tensor

from ..data import INDEX_DIM
from ..formats import e8m0, scaled, widened
from ..timing import Call
from .compare import Wrong, require_list, require_near, run_afresh, sample, slots_of

# Of the scores with the weights' magnitudes, since signed weights cancel.
_TOLERANCE, _FULL_PRECISION_TOLERANCE = 1e-3, 2e-5


def topk(
    run: Call,
    scores: Tensor,
    k: int,
    row_lens: Tensor,
    row_requests: Tensor,
    page_table: Tensor,
    page_size: int,
    slots: Tensor,
) -> None:
    run_afresh(run, slots)
    for row in sample(len(slots)):
        ranks = scores[row, : int(row_lens[row])].float().argsort(descending=True, stable=True)
        pages = page_table[int(row_requests[row])]
        require_list(f"row {row}", slots[row], slots_of(ranks[:k].sort().values, pages, page_size))


def index_keys(pages: Tensor, index_format: str = "fp8") -> Tensor:
    """[pages, P, D] float32."""
    if pages.is_floating_point():
        return pages.float()
    code_bytes = INDEX_DIM // (2 if index_format == "mxfp4" else 1)
    page_size = pages.shape[1] // (code_bytes + 4)
    codes, scales = pages.tensor_split([page_size * code_bytes], 1)
    numbers = widened(codes, index_format, torch.float32)
    scales = scales.view(torch.float32) if index_format == "fp8" else e8m0(scales)
    return scaled(numbers, scales).view(len(pages), page_size, INDEX_DIM)


def _scores(
    row: int,
    query: Tensor,
    weights: Tensor,
    cache: Tensor,
    row_lens: Tensor,
    row_requests: Tensor,
    page_table: Tensor,
    query_scales: Tensor | None = None,
    index_format: str = "fp8",
    full_precision: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """A row's scores, the error that each may have, and their slots."""
    pages, length = page_table[int(row_requests[row])], int(row_lens[row])
    keys = index_keys(cache[pages[pages >= 0]], index_format)
    heads = query[row]
    heads = widened(heads, index_format, torch.float32) if heads.itemsize == 1 else heads.float()
    if query_scales is not None:
        heads = scaled(heads, e8m0(query_scales[row]))
    products = (heads @ keys.flatten(0, 1)[:length].T).relu_()
    tolerance = _FULL_PRECISION_TOLERANCE if full_precision else _TOLERANCE
    slots = slots_of(torch.arange(length, device=pages.device), pages, keys.shape[1])
    return weights[row] @ products, tolerance * (weights[row].abs() @ products), slots


def index_scores(run: Call, scores: Tensor, **inputs: Any) -> None:
    run_afresh(run, scores)
    for row in sample(len(scores)):
        wanted, errors, _ = _scores(row, **inputs)
        require_near(f"row {row}", scores[row, : len(wanted)], wanted, errors.norm())


def index_select(
    run: Call,
    k: int,
    slots: Tensor,
    candidates: Tensor | None = None,
    block_size: int = 0,
    **inputs: Any,
) -> None:
    """Scores within their error of each other may rank either way."""
    run_afresh(run, slots)
    for row in sample(len(slots)):
        scores, errors, places = _scores(row, **inputs)
        if candidates is not None:
            blocks = torch.arange(len(scores), device=scores.device) // block_size
            allowed = torch.isin(blocks, candidates[row].long())
            scores, places = scores[allowed], places[allowed]
        picked = torch.isin(places, slots[row].long())
        require_list(f"row {row}", slots[row], places[picked])
        if picked.sum() != min(k, len(scores)):
            raise Wrong(f"row {row} has {picked.sum().item()} picks")
        if len(scores) > k and scores[~picked].max() > scores[picked].min() + errors.max():
            raise Wrong(f"row {row} left out a key that outranks one of its picks")
