"""The row gather, and the indexer's keys and queries."""

from torch import Tensor

import indexattn

from .._releases import drop_in

_SCALE_BYTES = 4


@drop_in
def gather_spec_extras(
    indices: Tensor,
    topk_p_buf: Tensor,
    topk_index_buf: Tensor,
    output_tokens_buf: Tensor,
    hidden_states_buf: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The rows `indices` of each buffer, in one launch."""
    sources = [topk_p_buf, topk_index_buf, output_tokens_buf]
    if hidden_states_buf is not None:
        sources.append(hidden_states_buf)
    topk_p, topk_index, tokens, *hidden_states = indexattn.gather_rows(indices, sources=sources)
    return topk_p, topk_index, tokens, hidden_states[0] if hidden_states else None


@drop_in
def fused_k_indexer_norm_rope(
    k_input: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    cos_sin_cache: Tensor,
    positions: Tensor,
    *,
    hadamard: bool = False,
    neox_style: bool = False,
) -> Tensor:
    """LayerNorm and RoPE of k_input [T, D], with interleaved pairs unless neox_style is set."""
    out: Tensor = indexattn.index_key(
        k_input,
        gamma=weight,
        beta=bias,
        eps=eps,
        cos_sin=cos_sin_cache,
        positions=positions,
        rope="half" if neox_style else "interleaved",
        hadamard=hadamard,
    )
    return out


@drop_in
def fused_k_indexer_norm_rope_store(
    k_input: Tensor,
    cache: Tensor,
    out_cache_loc: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    cos_sin_cache: Tensor,
    positions: Tensor,
    page_size: int,
    *,
    hadamard: bool = False,
    neox_style: bool = False,
) -> None:
    """The same, quantised into the index cache at the slots out_cache_loc."""
    page_bytes = page_size * (k_input.shape[-1] + _SCALE_BYTES)
    if cache.shape[1:].numel() != page_bytes:
        raise ValueError(
            f"fused_k_indexer_norm_rope_store: page_size {page_size} needs a cache of "
            f"[pages, {page_bytes}], got {list(cache.shape)}"
        )
    indexattn.index_key(
        k_input,
        slots=out_cache_loc,
        cache=cache,
        gamma=weight,
        beta=bias,
        eps=eps,
        cos_sin=cos_sin_cache,
        positions=positions,
        rope="half" if neox_style else "interleaved",
        hadamard=hadamard,
    )


@drop_in
def fused_q_indexer_rope_first_quant(
    q_input: Tensor,
    weight: Tensor,
    weight_scale: float,
    cos_sin_cache: Tensor,
    positions: Tensor,
    *,
    hadamard: bool = False,
    neox_style: bool = False,
) -> tuple[Tensor, Tensor]:
    """The fp8 codes of q_input [R, Hi, D] after RoPE, and weights [R, Hi, 1] with their scales."""
    codes, weights = indexattn.index_query(
        q_input,
        head_weights=weight,
        weight_scale=float(weight_scale),
        cos_sin=cos_sin_cache,
        positions=positions,
        rope="half" if neox_style else "interleaved",
        hadamard=hadamard,
        outputs=("codes", "weights"),
    )
    return codes, weights[..., None]
