"""The indexer, over the projections and the norm of SGLang's module."""

from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.model_executor.forward_context import get_attn_backend


def _uses_hadamard(indexer: Any) -> bool:
    """As SGLang does on CUDA, so that its instances and ours can read each other's keys."""
    fused_without = not (indexer.is_neox_style or envs.SGLANG_DISABLE_DSA_INDEXER_FUSION.get())
    return indexer.apply_hadamard and not fused_without


def forward(
    indexer: Any,
    x: torch.Tensor,
    q_lora: torch.Tensor,
    positions: torch.Tensor,
    forward_batch: Any,
    layer_id: int,
    return_indices: bool = True,
) -> torch.Tensor | None:
    """For Indexer.forward. Stores the step's keys, and returns each row's selected slots."""
    backend = get_attn_backend()
    if forward_batch.forward_mode.is_idle():  # Such a step has no metadata.
        return positions.new_full((len(x), indexer.index_topk), -1, dtype=torch.int32)
    step = backend.step_of(len(x))
    cache = backend.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id)
    if indexer.use_dsa_indexer_fusion:
        keys, head_weights = indexer._fused_k_weights(x)
    else:
        keys = indexer.wk(x)[0]
        head_weights = indexer._project_head_gates(x.to(indexer.weights_proj.weight.dtype))
    turn = {
        "cos_sin": indexer.rotary_emb.cos_sin_cache,
        "positions": positions,
        "rope": "half" if indexer.is_neox_style else "interleaved",
        "hadamard": _uses_hadamard(indexer),
    }
    norm = indexer.k_norm
    step.store_index_keys(
        keys,
        forward_batch.out_cache_loc,
        cache,
        gamma=norm.weight,
        beta=norm.bias,
        eps=norm.variance_epsilon,
        **turn,
    )
    # SGLang asks a dense prefill for no selection, since its own serve only short requests.
    needs_indices = backend.prefill and backend.prefill.needs_indices
    if not (return_indices or needs_indices):
        return None
    queries = indexer.wq_b(q_lora)[0].view(-1, indexer.n_heads, indexer.head_dim)
    codes, weights = step.index_queries(queries, head_weights, **turn)
    if not needs_indices:
        return step.select(codes, weights, cache, indexer.index_topk)
    both = ("indices", "slots")
    backend.indices, slots = step.select(codes, weights, cache, indexer.index_topk, outputs=both)
    return slots
