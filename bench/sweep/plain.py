"""Each operator's steps as a PyTorch user would write them."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from .. import formats
from ..formats import FP8, FP8_BLOCK, e8m0, scaled, widened
from .shapes import Shape

_FP8_LARGEST = 448
# cuDNN would take a tenth of a second to plan for each new shape.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def kv_rows(shape: Shape, cache: Tensor, slots: Tensor) -> Tensor:
    return formats.kv_rows(cache, slots, shape.storage, shape.value_dim, shape.dtype)


def kv_store(shape: Shape, rows: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
    if shape.storage == "fp8_blocks":
        groups = rows[:, : shape.value_dim].float().unflatten(1, (-1, FP8_BLOCK))
        scales = groups.abs().amax(2, keepdim=True).clamp_(min=1e-4) / _FP8_LARGEST
        parts = [(groups * scales.reciprocal()).to(FP8).flatten(1), scales.flatten(1)]
        if shape.dim > shape.value_dim:
            parts.append(rows[:, shape.value_dim :].bfloat16())
        rows = torch.cat([part.view(torch.uint8) for part in parts], 1)
    cache.flatten(0, 1)[slots] = rows
    return cache


def index_scores(
    shape: Shape, query: Tensor, weights: Tensor, cache: Tensor, table: Tensor
) -> Tensor:
    pages, key_scales = cache[table], None
    if shape.storage == "floats":
        keys = pages.flatten(1, 2)
    else:
        row_bytes = query.shape[2]
        codes, scales = pages.tensor_split([shape.page * row_bytes], 2)
        query = widened(query, shape.storage, shape.dtype)
        keys = widened(codes, shape.storage, shape.dtype).view(shape.requests, -1, shape.dim)
        if shape.storage == "fp8":
            key_scales = scales.view(torch.float32).flatten(1)[:, None]
        else:
            keys = scaled(keys, e8m0(scales).view(shape.requests, keys.shape[1], -1))
    products = (query.view(shape.requests, -1, shape.dim) @ keys.mT).relu_()
    by_row = products.view(shape.rows, shape.heads, -1)
    scores = (weights.to(shape.dtype)[:, None] @ by_row).view(shape.requests, shape.rows_each, -1)
    scores = scores.float() if key_scales is None else scores * key_scales
    return scores.flatten(0, 1)[:, : shape.keys]


def sparse_attention(shape: Shape, query: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
    keys = kv_rows(shape, cache, slots)
    return (query @ keys.mT * shape.dim**-0.5).softmax(2) @ keys[..., : shape.value_dim]


def extend_attention(
    shape: Shape, query: Tensor, new: list[Tensor], caches: list[Tensor], table: Tensor
) -> Tensor:
    """`new` and `caches` are keys, then values."""
    group, rows_each = shape.heads // shape.kv_heads, shape.rows_each
    query, *new = (tokens.unflatten(0, (shape.requests, -1)) for tokens in (query, *new))
    with sdpa_kernel(_BACKENDS):
        if shape.keys == 0:
            keys, values = (each.repeat_interleave(group, 2).transpose(1, 2) for each in new)
            out = scaled_dot_product_attention(query.transpose(1, 2), keys, values, is_causal=True)
            return out.transpose(1, 2).flatten(0, 1)
        keys, values = (
            torch.cat([cache[table], tokens], 1).transpose(1, 2)
            for cache, tokens in zip(caches, new, strict=True)
        )
        # A group's heads become query rows, which is SDPA's fast form.
        folded = query.transpose(1, 2).reshape(shape.requests, shape.kv_heads, -1, shape.dim)
        mask = None
        if rows_each > 1:
            mask = query.new_ones((rows_each, keys.shape[2]), dtype=torch.bool)
            mask = mask.tril_(shape.keys).repeat(group, 1)
        out = scaled_dot_product_attention(folded, keys, values, mask)
    return out.reshape(shape.requests, shape.heads, rows_each, -1).transpose(1, 2).flatten(0, 1)


def norm_rope(heads: Tensor, cos_sin: Tensor, positions: Tensor, eps: float) -> Tensor:
    cos, sin = cos_sin[positions][:, None].chunk(2, 2)
    half = cos.shape[2]
    a, b, rest = rms_norm(heads, heads.shape[2:], eps=eps).tensor_split([half, 2 * half], 2)
    turned = [(a * cos - b * sin).to(heads.dtype), (a * sin + b * cos).to(heads.dtype)]
    return torch.cat([*turned, rest], 2)
