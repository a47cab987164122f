"""GLM-5.3-Flash's indexer, which selects among groups of tokens."""

from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture

import indexattn

from .indexer import count_scratch
from .metadata import metadata_of


def forward(
    indexer: Any,
    hidden_states: torch.Tensor,
    query_latent: torch.Tensor,
    positions: torch.Tensor,
    rotary: Any,
) -> torch.Tensor:
    """For Indexer.forward. The model has no RoPE."""
    queries = indexer.wq_b(query_latent)[0].view(-1, indexer.n_head, indexer.head_dim)
    keys, head_weights = indexer.wk_weights_proj(hidden_states)
    gates = hidden_states @ indexer.index_kpool_compress_gate.to(hidden_states.dtype).T
    _store_and_select(indexer, queries, head_weights, keys, gates)
    return indexer.topk_indices_buffer


@eager_break_during_capture
def _store_and_select(
    indexer: Any,
    queries: torch.Tensor,
    head_weights: torch.Tensor,
    keys: torch.Tensor,
    gates: torch.Tensor,
) -> None:
    metadata = metadata_of(indexer.k_cache.prefix)
    if metadata is None:
        count_scratch(keys)
        return
    step, rows, group = metadata.step, metadata.step.rows, indexer.index_kpool
    # Each request has one ring of its latest keys and gates: [requests, 2, ring, D].
    rings, norm, cache = indexer.tail_cache.kv_cache, indexer.k_norm, indexer.k_cache.kv_cache
    normed = indexattn.index_key(
        keys[:rows], gamma=norm.weight, beta=norm.bias, eps=norm.eps, faults=step.faults
    )
    entries = indexattn.compress(
        normed.to(rings.dtype),
        gate=gates[:rows].to(rings.dtype),
        bias=indexer.index_kpool_compress_ape,
        ratio=group,
        positions=metadata.positions,
        row_requests=step.row_requests,
        state_table=metadata_of(indexer.tail_cache.prefix).step.page_table,
        value_state=rings[:, 0],
        gate_state=rings[:, 1],
        out=torch.empty_like(normed),
        faults=step.faults,
    )
    step.store_index_keys(entries, metadata.slot_mapping, cache, hadamard=True)
    codes, weights = step.index_queries(queries[:rows], head_weights[:rows], hadamard=True)
    groups = metadata.held.select(
        codes, weights, cache, indexer.topk_tokens // group, outputs="indices"
    )
    indexattn.expand_indices(
        step.row_lens,
        blocks=groups,
        block_size=group,
        tail=True,
        indices=indexer.topk_indices_buffer[:rows],
        faults=step.faults,
    )
