"""Scoring and top-k."""

from typing import Any

import torch
from torch import Tensor

import indexattn

from ..cases import Case
from ..data import INDEX_DIM, INDEX_ROW_BYTES, Arguments, Batch, Data

_NONZERO_SHARE = 0.005


def _scores(case: Case, data: Data) -> Tensor:
    scores = data.normal(case.rows, case.width, dtype=torch.float32)
    if "uniform" in case.tags:
        scores.uniform_()
    if "clustered" in case.tags:
        scores.uniform_(1, 1.001)
    if "two_values" in case.tags:
        scores = 1 + (scores > 0) * 2.0**-20
    if "zeros" in case.tags:
        scores = scores.abs() * (torch.rand_like(scores) < _NONZERO_SHARE)
    if "ascending" in case.tags:
        scores = scores.sort().values
    if "real" in case.tags:
        scores.copy_(torch.from_numpy(data.real("scores", case.rows, case.context)))
    return scores.bfloat16() if "bf16" in case.tags else scores


def topk(case: Case, data: Data) -> list[Arguments]:
    """Scores do not rotate: scoring has just written them."""
    picks = {"k": case.k, "page_size": case.page, "slots": data.empty(case.rows, case.k)}
    return [{"scores": _scores(case, data), **picks, **Batch(case).paged_rows(data)}]


def _scoring(case: Case, data: Data, other_bytes: int = 0, **outputs: Any) -> list[Arguments]:
    batch = Batch(case)
    codes, weights = indexattn.index_query(
        data.normal(case.rows, case.index_heads, INDEX_DIM),
        head_weights=data.normal(case.rows, case.index_heads),
        weight_scale=(case.index_heads * INDEX_DIM) ** -0.5,
    )
    shared = {"query": codes, "weights": weights, **batch.paged_rows(data), **outputs}
    copies = data.copies(batch.lens.sum() * INDEX_ROW_BYTES + other_bytes)
    caches = data.index_caches(copies, batch.pages, case.page)
    return [{**shared, "cache": cache} for cache in caches]


def index_scores(case: Case, data: Data) -> list[Arguments]:
    return _scoring(case, data, scores=data.empty(case.rows, case.width, dtype=torch.float32))


def index_select(case: Case, data: Data, other_bytes: int = 0) -> list[Arguments]:
    return _scoring(case, data, other_bytes, k=case.k, slots=data.empty(case.rows, case.k))
