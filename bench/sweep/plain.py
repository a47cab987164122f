"""Each operator's steps as a PyTorch user would write them."""

import functools

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from .shapes import Shape

_FP8, _FP8_LARGEST = torch.float8_e4m3fn, 448
_FP8_BLOCK, _PLANES_TAIL = 128, 64
# cuDNN would take a tenth of a second to plan for each new shape.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@functools.cache
def _fp4_pairs(device: torch.device, dtype: torch.dtype) -> Tensor:
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=dtype, device=device)
    numbers = torch.cat([magnitudes, -magnitudes])
    return torch.cartesian_prod(numbers, numbers).flip(1)


def widened(codes: Tensor, storage: str, dtype: torch.dtype) -> Tensor:
    if storage.endswith("fp4"):
        return _fp4_pairs(codes.device, dtype)[codes.int()].flatten(-2)
    return codes.view(_FP8).to(dtype)


def _scaled(numbers: Tensor, scales: Tensor) -> Tensor:
    groups = numbers.unflatten(-1, (scales.shape[-1], -1))
    return (groups * scales.to(numbers.dtype)[..., None]).flatten(-2)


def _e8m0(scales: Tensor) -> Tensor:
    return (scales.int() << 23).view(torch.float32)


def kv_rows(shape: Shape, cache: Tensor, slots: Tensor) -> Tensor:
    """[*slots.shape, dim] of a cache [pages, P, width]."""
    pages, places, coded = slots // shape.page, slots % shape.page, shape.value_dim
    widen = functools.partial(widened, storage=shape.storage, dtype=shape.dtype)
    if shape.storage == "fp8_planes":
        coded -= _PLANES_TAIL
        planes = cache.flatten(1).tensor_split([shape.page * (coded + 2 * _PLANES_TAIL)], 1)
        data, scales = (plane.unflatten(1, (shape.page, -1))[pages, places] for plane in planes)
        numbers = _scaled(widen(data[..., :coded]), _e8m0(scales[..., : coded // _PLANES_TAIL]))
        return torch.cat([numbers, data[..., coded:].view(torch.bfloat16).to(shape.dtype)], -1)
    rows = cache[pages, places]
    if shape.storage == "floats":
        return rows
    if shape.storage == "mxfp8":
        return _scaled(widen(rows[..., :coded]), _e8m0(rows[..., coded:]))
    if shape.storage == "nvfp4":
        return _scaled(widen(rows[..., : coded // 2]), rows[..., coded // 2 :].view(_FP8))
    codes, scales, rope = rows.tensor_split([coded, coded + 4 * coded // _FP8_BLOCK], -1)
    latent = _scaled(widen(codes), scales.view(torch.float32))
    if shape.dim == coded:
        return latent
    return torch.cat([latent, rope.view(torch.bfloat16).to(shape.dtype)], -1)


def kv_store(shape: Shape, rows: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
    if shape.storage == "fp8_blocks":
        groups = rows[:, : shape.value_dim].float().unflatten(1, (-1, _FP8_BLOCK))
        scales = groups.abs().amax(2, keepdim=True).clamp_(min=1e-4) / _FP8_LARGEST
        parts = [(groups * scales.reciprocal()).to(_FP8).flatten(1), scales.flatten(1)]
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
            keys = _scaled(keys, _e8m0(scales).view(shape.requests, keys.shape[1], -1))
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
