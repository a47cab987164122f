"""Checks a case's result against plain PyTorch, on a sample of its rows.

A check takes a function that runs the case, and the case's arguments. It spoils the outputs first,
so that an earlier call's cannot pass. It names every argument that it models, so any other raises.
"""

from collections.abc import Callable

from . import dense, indexer, metadata, rows, sparse
from .compare import Wrong

__all__ = ["CHECKS", "Wrong"]

CHECKS: dict[str, Callable[..., None]] = {
    "layer": sparse.layer,
    "topk": indexer.topk,
    "index_scores": indexer.index_scores,
    "index_select": indexer.index_select,
    "sparse_attention": sparse.sparse_attention,
    "two_pools": sparse.sparse_attention,
    "grouped_heads": sparse.sparse_attention,
    "byte_prefill": sparse.byte_prefill,
    "extend_attention": dense.extend_attention,
    "selected_dense": dense.extend_attention,
    "batch_metadata": metadata.batch_metadata,
    "gather_rows": metadata.gather_rows,
    "expand_indices": metadata.expand_indices,
    "index_key": rows.index_key,
    "norm_rope": rows.norm_rope,
    "compress": rows.compress,
    "kv_store": rows.kv_store,
    "kv_load": rows.kv_load,
}
