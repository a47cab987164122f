"""Stored rows as numbers, in plain PyTorch. A `storage` is a format's name, or "floats"."""

import functools

import torch
from torch import Tensor

FP8, FP8_BLOCK = torch.float8_e4m3fn, 128
_PLANES_TAIL = 64


@functools.cache
def _fp4_pairs(device: torch.device, dtype: torch.dtype) -> Tensor:
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=dtype, device=device)
    numbers = torch.cat([magnitudes, -magnitudes])
    return torch.cartesian_prod(numbers, numbers).flip(1)


def widened(codes: Tensor, storage: str, dtype: torch.dtype) -> Tensor:
    if storage.endswith("fp4"):
        return _fp4_pairs(codes.device, dtype)[codes.int()].flatten(-2)
    return codes.view(FP8).to(dtype)


def scaled(numbers: Tensor, scales: Tensor) -> Tensor:
    groups = numbers.unflatten(-1, (scales.shape[-1], -1))
    return (groups * scales.to(numbers.dtype)[..., None]).flatten(-2)


def e8m0(scales: Tensor) -> Tensor:
    return (scales.int() << 23).view(torch.float32)


def kv_rows(cache: Tensor, slots: Tensor, storage: str, coded: int, dtype: torch.dtype) -> Tensor:
    """[*slots.shape, D] of a cache [pages, P, width], whose latents are `coded` numbers."""
    page = cache.shape[1]
    pages, places = slots // page, slots % page
    widen = functools.partial(widened, storage=storage, dtype=dtype)
    if storage == "fp8_planes":
        coded -= _PLANES_TAIL
        planes = cache.flatten(1).tensor_split([page * (coded + 2 * _PLANES_TAIL)], 1)
        data, scales = (plane.unflatten(1, (page, -1))[pages, places] for plane in planes)
        numbers = scaled(widen(data[..., :coded]), e8m0(scales[..., : coded // _PLANES_TAIL]))
        return torch.cat([numbers, data[..., coded:].view(torch.bfloat16).to(dtype)], -1)
    rows = cache[pages, places]
    if storage == "floats":
        return rows.to(dtype)
    if storage == "mxfp8":
        return scaled(widen(rows[..., :coded]), e8m0(rows[..., coded:]))
    if storage == "nvfp4":
        return scaled(widen(rows[..., : coded // 2]), rows[..., coded // 2 :].view(FP8))
    codes, scales, rope = rows.tensor_split([coded, coded + 4 * coded // FP8_BLOCK], -1)
    latent = scaled(widen(codes), scales.view(torch.float32))
    if rope.shape[-1] == 0:
        return latent
    return torch.cat([latent, rope.view(torch.bfloat16).to(dtype)], -1)
