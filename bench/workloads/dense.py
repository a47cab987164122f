"""Dense attention."""

import numpy as np
import torch

import indexattn

from ..cases import Case
from ..data import Arguments, Batch, Data

HEADS_PER_KV_HEAD = 4
# DeepSeek-V3.2's keys and values, projected up to their heads.
_PROJECTED_DIM, _PROJECTED_VALUE_DIM = 192, 128


def extend_attention(case: Case, data: Data) -> list[Arguments]:
    batch, kv_shape = Batch(case), (max(case.heads // HEADS_PER_KV_HEAD, 1), case.d)
    query = data.normal(case.rows, case.heads, case.d)
    shared: Arguments = {
        "query": query,
        "key": data.normal(case.rows, *kv_shape),
        "value": data.normal(case.rows, *kv_shape),
        "seq_lens": data.ints(batch.lens),
        "extend_lens": data.ints([case.rows_each] * case.requests),
        "scale": case.d**-0.5,
        "window": case.window,
        "out": torch.empty_like(query),
    }
    if case.rows_each == case.context:
        return [shared]
    shared["req_to_token"] = batch.token_table(data)
    tokens = batch.pages * case.page
    copies = data.copies(2 * tokens * shared["key"][0].nbytes)
    pools = data.normal(copies, 2, tokens, *kv_shape)
    return [{**shared, "key_cache": keys, "value_cache": values} for keys, values in pools]


def selected_dense(case: Case, data: Data) -> list[Arguments]:
    """A fresh prompt for each request, under a random selection or a real one."""
    if "real" in case.tags:
        bits = np.unpackbits(data.real("picks", case.rows, case.context), axis=1)
        merits = torch.from_numpy(bits).to(data.device).float()
    else:
        merits = data.normal(case.rows, case.context, dtype=torch.float32)
    row_lens = data.ints(Batch(case).row_lens)
    return [
        {
            "query": data.normal(case.rows, case.heads, _PROJECTED_DIM),
            "key": data.normal(case.rows, case.heads, _PROJECTED_DIM),
            "value": data.normal(case.rows, case.heads, _PROJECTED_VALUE_DIM),
            "seq_lens": data.ints([case.rows_each] * case.requests),
            "extend_lens": data.ints([case.rows_each] * case.requests),
            "selected": indexattn.topk(merits, k=case.k, row_lens=row_lens),
            "scale": _PROJECTED_DIM**-0.5,
            "out": data.empty(case.rows, case.heads, _PROJECTED_VALUE_DIM, dtype=torch.bfloat16),
        }
    ]
