"""The indexer of DeepSeek-V3.2 and GLM-5, in vLLM's two forms. Both fill its top-k buffer."""

from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.utils.torch_utils import direct_register_custom_op

import indexattn

from .._serving.faults import fault_log
from .._serving.prefill import PREFILL_BYTES
from .metadata import logger, metadata_of


def count_scratch(like: torch.Tensor) -> None:
    """In the run that measures memory, takes what a prefill may. Selection takes less."""
    like.new_empty(PREFILL_BYTES, dtype=torch.uint8)


def queries_for_cuda_model(
    positions: torch.Tensor,
    query_rope: torch.Tensor,
    cos_sin: torch.Tensor,
    index_query: torch.Tensor | None,
    index_cos_sin: torch.Tensor | None,
    query_latent: torch.Tensor,
    query_scale: torch.Tensor,
    head_weights: torch.Tensor | None,
    dim_scale: float,
    head_scale: float,
    *,
    index_rope_interleave: bool,
    **_: Any,
) -> tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor]:
    """For fused_q, whose three blocks for each head of each token take long to launch.

    Returns the indexer's codes and weights, if the layer has one, and the turned query_rope.
    """
    common = {"positions": positions, "faults": fault_log(positions.device, logger).record}
    turned = query_rope.new_empty(query_rope.shape)
    indexattn.norm_rope(query_rope, cos_sin=cos_sin, rope="interleaved", out=turned, **common)
    if index_query is None or head_weights is None:
        return None, None, turned
    codes, weights = indexattn.index_query(
        index_query,
        head_weights=head_weights,
        weight_scale=dim_scale * head_scale,
        cos_sin=index_cos_sin,
        rope="interleaved" if index_rope_interleave else "half",
        scale_format="pow2",
        **common,
    )
    return codes, weights, turned


def select_for_cuda_model(
    hidden_states: torch.Tensor,
    cache_name: str,
    cache: torch.Tensor,
    codes: torch.Tensor,
    query_scales: None,
    keys: None,
    weights: torch.Tensor,
    quant_block_size: int,
    scale_fmt: str,
    k: int,
    head_dim: int,
    max_model_len: int,
    max_total_seq_len: int,
    picks: torch.Tensor,
    **_: Any,
) -> torch.Tensor:
    """For sparse_attn_indexer. The model's fused norm and RoPE have stored both kinds of keys."""
    metadata = metadata_of(cache_name)
    if metadata is None:
        count_scratch(codes)
    else:
        rows = metadata.step.rows
        metadata.step.select(codes[:rows], weights[:rows], cache, k, indices=picks[:rows])
    return picks


def forward(
    indexer: Any,
    hidden_states: torch.Tensor,
    query_latent: torch.Tensor,
    positions: torch.Tensor,
    rotary: Any,
) -> torch.Tensor:
    """For Indexer.forward of the model that the CPU runs, which torch.compile may trace."""
    torch.ops.vllm.indexattn_indexer(
        indexer.wq_b(query_latent)[0].view(-1, indexer.n_head, indexer.head_dim),
        indexer.wk_weights_proj(hidden_states)[0],
        indexer.k_norm.weight,
        indexer.k_norm.bias,
        indexer.k_norm.eps,
        rotary.cos_sin_cache,
        positions,
        "half" if rotary.is_neox_style else "interleaved",
        indexer.k_cache.prefix,
        indexer.topk_indices_buffer,
    )
    return indexer.topk_indices_buffer


def _store_and_select(
    queries: torch.Tensor,
    keys_and_weights: torch.Tensor,
    gamma: torch.Tensor,
    beta: torch.Tensor,
    eps: float,
    cos_sin: torch.Tensor,
    positions: torch.Tensor,
    rope: str,
    cache_name: str,
    picks: torch.Tensor,
) -> None:
    metadata = metadata_of(cache_name)
    if metadata is None:
        return
    step, rows = metadata.step, metadata.step.rows
    cache = get_forward_context().no_compile_layers[cache_name].kv_cache
    keys, head_weights = keys_and_weights[:rows].tensor_split([queries.shape[2]], dim=1)
    turn = {"cos_sin": cos_sin, "positions": positions[:rows], "rope": rope}
    slots = metadata.slot_mapping
    step.store_index_keys(keys, slots, cache, gamma=gamma, beta=beta, eps=eps, **turn)
    codes, weights = step.index_queries(queries[:rows], head_weights, **turn)
    step.select(codes, weights, cache, picks.shape[1], indices=picks[:rows])


direct_register_custom_op(
    "indexattn_indexer", _store_and_select, mutates_args=["picks"], fake_impl=lambda *_: None
)
