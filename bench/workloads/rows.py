"""The small operators: metadata, copies and stores."""

import numpy as np
import torch

from ..cases import CACHE_FORMAT_TAGS, Case
from ..data import (
    INDEX_DIM,
    INDEX_ROW_BYTES,
    LATENT_DIM,
    PAGE_SIZE,
    ROPE_DIM,
    Arguments,
    Batch,
    Data,
)

_TRIMMED_LENGTH = 1000
_GATHER_ROWS, _GATHER_WIDTH = 4096, 7168
_OVERLAPPING_RATIO = 4


def batch_metadata(case: Case, data: Data) -> list[Arguments]:
    drafts = case.rows_each if "verify" in case.tags else 0
    length = _TRIMMED_LENGTH if "trim" in case.tags else case.context - drafts
    shared: Arguments = {
        "seq_lens": data.ints([length] * case.requests).long(),
        "request_ids": data.ints(np.random.default_rng(0).permutation(case.requests)).long(),
        "extend_lens": data.ints([case.rows_each] * case.requests)
        if "extend" in case.tags
        else None,
        "draft_tokens": drafts,
        "k": case.k,
        "page_size": PAGE_SIZE,
        "tables_per_row": True,
        "trim_tables": "trim" in case.tags,
        "cache_lens": data.empty(case.requests),
        "cu_cache_lens": data.empty(case.requests + 1),
        "row_lens": data.empty(case.rows) if case.rows_each > 1 else None,
        "selected_lens": data.empty(case.rows),
        "cu_selected_lens": data.empty(case.rows + 1),
        "page_table": data.empty(case.rows, -(-case.context // PAGE_SIZE)),
        "token_table": data.empty(case.rows, case.context) if "token_table" in case.tags else None,
    }
    table = Batch(case).token_table(data)
    return [{**shared, "req_to_token": table.clone()} for _ in range(data.copies(table.nbytes))]


def gather_rows(case: Case, data: Data) -> list[Arguments]:
    copies = data.copies(case.rows * _GATHER_WIDTH * torch.bfloat16.itemsize, small=True)
    count = max(copies * case.rows, _GATHER_ROWS)
    numbers = np.arange(count * 4).reshape(-1, 4)
    sources = [
        data.normal(count, 4, dtype=torch.float32),
        data.ints(numbers).long(),
        data.ints(numbers[:, 0]).long(),
        data.normal(count, _GATHER_WIDTH),
    ]
    order = np.random.default_rng(0).permutation(count)[: copies * case.rows]
    outputs = [source.new_empty((case.rows, *source.shape[1:])) for source in sources]
    return [
        {"indices": indices, "sources": sources, "outputs": outputs}
        for indices in data.ints(order).long().view(copies, -1)
    ]


def _scattered(case: Case, copies: int) -> np.ndarray:
    """[copies, rows] different places: adjacent within a page of a request, else far apart."""
    run = min(case.rows_each, PAGE_SIZE)
    runs = -(-case.rows_each // run)
    firsts = np.random.default_rng(0).permutation(copies * case.requests * runs) * run
    places = (firsts[:, None] + np.arange(run)).reshape(copies, case.requests, -1)
    return places[..., : case.rows_each].reshape(copies, -1)


def _rotations(data: Data, places: np.ndarray) -> list[Arguments]:
    cos_sin = data.normal(int(places.max()) + 1, ROPE_DIM, dtype=torch.float32).sin_()
    return [
        {"cos_sin": cos_sin, "positions": positions, "rope": "interleaved"}
        for positions in data.ints(places).long()
    ]


def index_key(case: Case, data: Data) -> list[Arguments]:
    token_bytes = INDEX_DIM * torch.bfloat16.itemsize + ROPE_DIM * torch.float32.itemsize
    copies = data.copies(case.rows * (token_bytes + INDEX_ROW_BYTES), small=True)
    places = _scattered(case, copies)
    pages = int(places.max()) // PAGE_SIZE + 1
    cache = data.empty(pages, PAGE_SIZE * INDEX_ROW_BYTES, dtype=torch.uint8)
    return [
        {"key": key, "gamma": gamma, "beta": beta, "slots": slots, "cache": cache, **rotation}
        for key, gamma, beta, slots, rotation in zip(
            data.normal(copies, case.rows, INDEX_DIM),
            data.normal(copies, INDEX_DIM, dtype=torch.float32),
            data.normal(copies, INDEX_DIM, dtype=torch.float32),
            data.ints(places).long(),
            _rotations(data, places),
            strict=True,
        )
    ]


def norm_rope(case: Case, data: Data) -> list[Arguments]:
    """DeepSeek-V4's query."""
    out = data.empty(case.rows, case.heads, LATENT_DIM, dtype=torch.bfloat16)
    copies = data.copies(out.nbytes)
    return [
        {"input": heads, "rms": True, "rope_last": True, "out": out, **rotation}
        for heads, rotation in zip(
            data.normal(copies, *out.shape), _rotations(data, _scattered(case, copies)), strict=True
        )
    ]


def compress(case: Case, data: Data) -> list[Arguments]:
    """DeepSeek-V4's entries, in rings. Groups of 4 overlap, and longer ones do not."""
    overlap = case.ratio == _OVERLAPPING_RATIO
    width, ring = LATENT_DIM * (1 + overlap), case.ratio * (1 + overlap)
    batch = Batch(case)

    def floats(*shape: int) -> torch.Tensor:
        return data.normal(*shape, width, dtype=torch.float32)

    out = data.empty(case.rows, LATENT_DIM, dtype=torch.float32)
    copies = data.copies(2 * max(case.rows, case.requests * ring) * width * torch.float32.itemsize)
    return [
        {
            "value": floats(case.rows),
            "gate": floats(case.rows),
            "bias": floats(case.ratio),
            "ratio": case.ratio,
            "overlap": overlap,
            "positions": data.ints(batch.row_lens - 1),
            "row_requests": data.ints(batch.row_requests),
            "state_table": data.ints(np.random.default_rng(0).permutation(case.requests)[:, None]),
            "value_state": floats(case.requests, ring),
            "gate_state": floats(case.requests, ring),
            "out": out,
        }
        for _ in range(copies)
    ]


def expand_indices(case: Case, data: Data) -> list[Arguments]:
    """A window, or else GLM-5.3-Flash's k groups and its open one."""
    batch = Batch(case)
    shared = {**batch.paged_rows(data), "page_size": case.page}
    if case.window:
        return [{**shared, "window": case.window, "slots": data.empty(case.rows, case.window)}]
    picks = np.random.default_rng(0).random((case.rows, case.k)) * batch.row_lens[:, None]
    blocks = data.ints(np.sort(picks // case.ratio))
    slots = data.empty(case.rows, (case.k + 1) * case.ratio - 1)
    shared |= {"block_size": case.ratio, "tail": True, "slots": slots}
    return [{**shared, "blocks": blocks.clone()} for _ in range(data.copies(blocks.nbytes))]


def kv_rows(case: Case, data: Data) -> list[Arguments]:
    """The arguments that kv_store and kv_load have in common."""
    kind = next(iter(case.tags & CACHE_FORMAT_TAGS), "fp8_blocks")
    rope_dim = ROPE_DIM if kind == "fp8_blocks" else 0
    width = data.kv_row_bytes(kind, rope_dim)
    copies = data.copies(case.rows * width)
    places = _scattered(case, copies)
    pages = int(places.max()) // PAGE_SIZE + 1
    (cache,) = data.kv_caches(1, pages * PAGE_SIZE, kind, rope_dim)
    shared = {"cache": cache.view(pages, PAGE_SIZE, width), "cache_format": kind}
    return [
        {
            **shared,
            "slots": slots,
            "latent": rows[:, :LATENT_DIM],
            "rope_key": rows[:, LATENT_DIM:] if rope_dim else None,
        }
        for rows, slots in zip(
            data.normal(copies, case.rows, LATENT_DIM + rope_dim), data.ints(places), strict=True
        )
    ]
