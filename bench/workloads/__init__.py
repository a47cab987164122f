"""Each operator's arguments for a case: one set for every cache that the calls take turns over."""

from collections.abc import Callable

import indexattn

from ..cases import Case
from ..data import Arguments, Data
from . import dense, indexer, rows, sparse

BUILDERS: dict[str, Callable[[Case, Data], list[Arguments]]] = {
    "layer": sparse.layer,
    "topk": indexer.topk,
    "index_scores": indexer.index_scores,
    "index_select": indexer.index_select,
    "sparse_attention": sparse.sparse_attention,
    "two_pools": sparse.two_pools,
    "grouped_heads": sparse.grouped_heads,
    "byte_prefill": sparse.byte_prefill,
    "extend_attention": dense.extend_attention,
    "selected_dense": dense.selected_dense,
    "batch_metadata": rows.batch_metadata,
    "gather_rows": rows.gather_rows,
    "index_key": rows.index_key,
    "norm_rope": rows.norm_rope,
    "compress": rows.compress,
    "expand_indices": rows.expand_indices,
    "kv_store": rows.kv_rows,
    "kv_load": rows.kv_rows,
}

# The cases that are not named for the one operator that they call.
_CALLS: dict[str, Callable[..., object]] = {
    "layer": sparse.run_layer,
    "two_pools": indexattn.sparse_attention,
    "grouped_heads": indexattn.sparse_attention,
    "byte_prefill": sparse.run_byte_prefill,
    "selected_dense": indexattn.extend_attention,
}


def operator_of(case: Case) -> Callable[..., object]:
    return _CALLS.get(case.operator) or getattr(indexattn, case.operator)
