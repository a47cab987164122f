"""Scoring and top-k."""

from typing import Any

import torch
from torch import Tensor

import indexattn

from ..cases import Case
from ..data import INDEX_DIM, Arguments, Batch, Data

_NONZERO_SHARE = 0.005
_BLOCK_SIZE = 8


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
    if "octaves" in case.tags:
        scores = -scores.uniform_(-40, 40).exp2()
    if "outliers" in case.tags:
        scores += 1e4 * (torch.rand_like(scores) < 1.3 * case.k / case.context)
    if "masked" in case.tags:
        scores.masked_fill_(torch.rand_like(scores) > case.k / case.context, -1e30)
    if "ascending" in case.tags:
        scores = scores.sort().values
    if "real" in case.tags:
        scores.copy_(torch.from_numpy(data.real("scores", case.rows, case.context)))
    return scores.bfloat16() if "bf16" in case.tags else scores


def topk(case: Case, data: Data) -> list[Arguments]:
    """Scores do not rotate: scoring has just written them."""
    picks = {"k": case.k, "page_size": case.page, "slots": data.empty(case.rows, case.k)}
    return [{"scores": _scores(case, data), **picks, **Batch(case).paged_rows(data)}]


def index_kind(case: Case) -> str:
    """The keys' format or dtype. In a layer, such tags are of the KV cache."""
    kinds = ("mxfp4", "mxfp8", "bf16", "fp32") if case.operator.startswith("index_s") else ()
    return next((kind for kind in kinds if kind in case.tags), "fp8")


def _index_query(case: Case, data: Data) -> Arguments:
    kind = index_kind(case)
    dtype = torch.float32 if kind == "fp32" else torch.bfloat16
    query = data.normal(case.rows, case.index_heads, INDEX_DIM, dtype=dtype)
    names = {"codes": "query", "weights": "weights"}
    shared: Arguments = {}
    if kind in ("bf16", "fp32"):
        names = {"out": "query", "weights": "weights"}
    elif kind != "fp8":
        names["query_scales"], shared["index_format"] = "query_scales", kind
    arguments: Arguments = {
        "head_weights": data.normal(case.rows, case.index_heads),
        "weight_scale": (case.index_heads * INDEX_DIM) ** -0.5,
        "outputs": list(names),
        **shared,
    }
    made = indexattn.index_query(query, **arguments)
    return {**dict(zip(names.values(), made, strict=True)), **shared}


def _scoring(case: Case, data: Data, other_bytes: int = 0, **more: Any) -> list[Arguments]:
    batch, kind = Batch(case), index_kind(case)
    shared = {**_index_query(case, data), **batch.paged_rows(data), **more}
    shared["full_precision"] = "full_precision" in case.tags
    copies = data.copies(batch.lens.sum() * data.index_row_bytes(kind) + other_bytes)
    caches = data.index_caches(copies, batch.pages, case.page, kind)
    return [{**shared, "cache": cache} for cache in caches]


def _candidates(case: Case, data: Data) -> Arguments:
    """Each row's own, as DeepSeek-V4.1's later layers have them."""
    if not case.candidates:
        return {}
    draws = data.normal(case.rows, case.context // _BLOCK_SIZE, dtype=torch.float32)
    return {"candidates": draws.topk(case.candidates).indices.int(), "block_size": _BLOCK_SIZE}


def index_scores(case: Case, data: Data) -> list[Arguments]:
    return _scoring(case, data, scores=data.empty(case.rows, case.width, dtype=torch.float32))


def index_select(case: Case, data: Data, other_bytes: int = 0) -> list[Arguments]:
    picks = {"k": case.k, "slots": data.empty(case.rows, case.k), **_candidates(case, data)}
    return _scoring(case, data, other_bytes, **picks)
