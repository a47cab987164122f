"""Dense attention of new tokens after a cached prefix."""

from typing import Any

import torch
from torch import Tensor

import indexattn

from .._releases import drop_in
from .._shared import UnservedError, refuse


@drop_in
def extend_attention_cpu(
    q_extend: Tensor,
    k_extend: Tensor | None,
    v_extend: Tensor | None,
    o_extend: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    req_to_token: Tensor,
    req_pool_indices: Tensor,
    seq_lens: Tensor,
    extend_seq_lens: Tensor,
    extend_start_loc: Tensor,
    max_len_extend: int,
    sm_scale: float,
    logit_cap: float,
    is_cross_attn: bool = False,
    sliding_window_size: int = 0,
    encoder_lens: Tensor | None = None,
    sinks: Tensor | None = None,
    tree_mask: Tensor | None = None,
    *,
    k_buf_scale: float = 1.0,
    v_buf_scale: float = 1.0,
    is_causal: bool = True,
) -> None:
    """Writes dense attention into o_extend. In spite of its name it runs on CUDA too."""
    if k_buffer.element_size() == 1 or (k_buf_scale, v_buf_scale) != (1, 1):
        raise UnservedError(
            "only pools of floats are served, with a k_buf_scale and a v_buf_scale of 1; "
            f"got a k_buffer of {k_buffer.dtype}, {k_buf_scale} and {v_buf_scale}"
        )
    if not is_cross_attn and (k_extend is None or v_extend is None):
        raise UnservedError("k_extend and v_extend are needed, unless is_cross_attn is set")
    # MLA's pools hold latents rather than this call's keys, and its requests have no prefix.
    pooled = is_cross_attn or k_extend is None or k_extend.shape[1] == k_buffer.shape[1]
    pools: dict[str, Any] = {
        "key_cache": k_buffer,
        "value_cache": v_buffer,
        "req_to_token": req_to_token,
        "request_ids": req_pool_indices,
    }
    common: dict[str, Any] = {
        "seq_lens": seq_lens,
        "extend_lens": extend_seq_lens,
        "extend_starts": extend_start_loc,
        "scale": sm_scale,
        "logit_cap": max(logit_cap, 0.0),
    }
    if not is_causal and not is_cross_attn and tree_mask is None:
        window = sliding_window_size if sliding_window_size > 0 else None
        refuse("with is_causal=False", sliding_window_size=window, encoder_lens=encoder_lens)
        rows = extend_start_loc[:, None] + torch.arange(max_len_extend, device=q_extend.device)
        new = {"key_cache": k_extend, "value_cache": v_extend, "req_to_token": rows}
        parts = [new | {"encoder_lens": extend_seq_lens}]
        if pooled:
            parts.append(pools | {"encoder_lens": seq_lens - extend_seq_lens})
        _attend_to_all(q_extend, [common | part for part in parts], sinks, o_extend)
        return
    if pooled:
        common |= pools | {"encoder_lens": encoder_lens}
    indexattn.extend_attention(
        q_extend,
        key=None if is_cross_attn else k_extend,
        value=None if is_cross_attn else v_extend,
        window=max(sliding_window_size, 0),
        sinks=sinks,
        tree_mask=tree_mask,
        cross=is_cross_attn,
        out=o_extend,
        **common,
    )


def _attend_to_all(
    query: Tensor, parts: list[dict[str, Any]], sinks: Tensor | None, out: Tensor
) -> None:
    """One softmax over the keys of several cross attentions, each given by its arguments."""
    outs = out.new_empty((len(parts), *out.shape))
    lses = out.new_full(outs.shape[:3], -torch.inf, dtype=torch.float32)
    for part, part_out, part_lse in zip(parts, outs, lses, strict=True):
        indexattn.extend_attention(query, cross=True, out=part_out, lse=part_lse, **part)
    indexattn.merge_attention(outs, lses=lses, sinks=sinks, out=out)
