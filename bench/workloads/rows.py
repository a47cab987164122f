"""The small operators: metadata, copies and stores."""

import numpy as np
import torch

from ..cases import Case
from ..data import INDEX_DIM, INDEX_ROW_BYTES, PAGE_SIZE, ROPE_DIM, Arguments, Batch, Data

_TRIMMED_LENGTH = 1000
_GATHER_ROWS, _GATHER_WIDTH = 4096, 7168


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
    numbers = np.arange(_GATHER_ROWS * 4).reshape(-1, 4)
    sources = [
        data.normal(_GATHER_ROWS, 4, dtype=torch.float32),
        data.ints(numbers).long(),
        data.ints(numbers[:, 0]).long(),
        data.normal(_GATHER_ROWS, _GATHER_WIDTH),
    ]
    indices = data.ints(np.random.default_rng(0).choice(_GATHER_ROWS, case.rows)).long()
    outputs = [source.new_empty((case.rows, *source.shape[1:])) for source in sources]
    return [{"indices": indices, "sources": sources, "outputs": outputs}]


def index_key(case: Case, data: Data) -> list[Arguments]:
    # Only the pages that are written exist: whole ones in prefill, one for each request in decode.
    pages_each = -(-case.rows_each // PAGE_SIZE)
    pages = np.random.default_rng(0).permutation(case.requests * pages_each)
    slots = (pages[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).reshape(case.requests, -1)
    shared = {
        "key": data.normal(case.rows, INDEX_DIM),
        "gamma": data.normal(INDEX_DIM, dtype=torch.float32),
        "beta": data.normal(INDEX_DIM, dtype=torch.float32),
        "cos_sin": data.normal(case.context, ROPE_DIM, dtype=torch.float32).sin_(),
        "positions": data.ints(Batch(case).row_lens - 1).long(),
        "slots": data.ints(slots[:, : case.rows_each].ravel()).long(),
        "rope": "interleaved",
    }
    shape = (data.copies(case.rows * INDEX_ROW_BYTES), len(pages), PAGE_SIZE * INDEX_ROW_BYTES)
    return [{**shared, "cache": cache} for cache in data.empty(*shape, dtype=torch.uint8)]
