"""Makes a shape's tensors, on torch's default device, and binds both ways of computing it."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import indexattn

from . import plain
from .shapes import Shape

_ROPE_DIM, _POSITIONS, _EPS = 64, 4096, 1e-6
_MOST_SLOTS = 1 << 16


@dataclass(frozen=True)
class Trial:
    arguments: dict[str, Any]
    output: Tensor
    """The argument that holds the result."""
    plain: Callable[[], Tensor]
    comparable: Callable[[Tensor], Tensor] = lambda result: result
    """Turns either result into numbers that should agree."""


def _placed(shape: Shape, tensor: Tensor) -> Tensor:
    if shape.offset == 0:
        return tensor
    skipped = math.ceil(shape.offset / tensor.itemsize)
    return tensor.new_empty(skipped + tensor.numel())[skipped:].view(tensor.shape).copy_(tensor)


def _shuffled(*sizes: int) -> Tensor:
    return torch.randperm(math.prod(sizes), dtype=torch.int32).view(sizes)


def _repeated(count: int, value: int) -> Tensor:
    return torch.full((count,), value, dtype=torch.int32)


def _ascending(values: Tensor) -> Tensor:
    return values.sort().values


def topk(shape: Shape) -> Trial:
    scores = _placed(shape, torch.randn(shape.rows, shape.keys, dtype=shape.dtype))
    values = scores.new_empty(shape.rows, shape.k)
    indices = torch.empty_like(values, dtype=torch.int32)
    arguments = {"scores": scores, "k": shape.k, "indices": indices, "values": values}
    return Trial(arguments, values, lambda: scores.topk(shape.k, sorted=False).values, _ascending)


def scoring(shape: Shape) -> Trial:
    table = _shuffled(shape.requests, math.ceil(shape.keys / shape.page))
    cache = keys = torch.randn(table.numel(), shape.page, shape.dim, dtype=shape.dtype)
    query = torch.randn(shape.rows, shape.heads, shape.dim, dtype=shape.dtype)
    arguments: dict[str, Any] = {}
    if shape.storage != "floats":
        arguments["index_format"] = shape.storage
        page_bytes = indexattn.index_page_bytes(dim=shape.dim, page_size=shape.page, **arguments)
        cache = torch.empty(len(keys), page_bytes, dtype=torch.uint8)
        slots = torch.arange(len(keys) * shape.page)
        indexattn.index_key(keys.flatten(0, 1), slots=slots, cache=cache, **arguments)
        query = query.to(torch.float8_e4m3fn)
    if shape.storage == "mxfp4":
        query = torch.randint(256, (shape.rows, shape.heads, shape.dim // 2), dtype=torch.uint8)
    cache, weights = _placed(shape, cache), torch.rand(shape.rows, shape.heads)
    arguments |= {
        "query": query,
        "weights": weights,
        "row_lens": _repeated(shape.rows, shape.keys),
        "cache": cache,
        "page_table": table,
        "row_requests": torch.arange(shape.rows, dtype=torch.int32) // shape.rows_each,
    }
    score = functools.partial(plain.index_scores, shape, query, weights, cache, table)
    if shape.operator == "index_scores":
        scores = torch.empty(shape.rows, shape.keys)
        return Trial(arguments | {"scores": scores}, scores, score)
    values = torch.empty(shape.rows, shape.k)
    indices = torch.empty_like(values, dtype=torch.int32)
    arguments |= {"k": shape.k, "indices": indices, "values": values}
    return Trial(arguments, values, lambda: score().topk(shape.k, sorted=False).values, _ascending)


def _format(shape: Shape) -> dict[str, Any]:
    return {} if shape.storage == "floats" else {"cache_format": shape.storage}


def _parts(shape: Shape, rows: Tensor) -> dict[str, Any]:
    rope_key = rows[:, shape.value_dim :] if shape.dim > shape.value_dim else None
    return {"latent": rows[:, : shape.value_dim], "rope_key": rope_key, **_format(shape)}


def _kv_cache(shape: Shape, least_slots: int) -> Tensor:
    pages = math.ceil(least_slots / shape.page)
    cache = rows = torch.randn(pages, shape.page, shape.dim, dtype=shape.dtype)
    if shape.storage != "floats":
        rope_dim = shape.dim - shape.value_dim
        width = indexattn.kv_row_bytes(
            latent_dim=shape.value_dim, rope_dim=rope_dim, **_format(shape)
        )
        cache = torch.empty(pages, shape.page, width, dtype=torch.uint8)
        slots = torch.arange(pages * shape.page)
        indexattn.kv_store(slots=slots, cache=cache, **_parts(shape, rows.flatten(0, 1)))
    return _placed(shape, cache)


def sparse_attention(shape: Shape) -> Trial:
    count = min(shape.rows * shape.keys, _MOST_SLOTS)
    cache = _kv_cache(shape, count)
    slots = torch.randint(count, (shape.rows, shape.keys), dtype=torch.int32)
    query = torch.randn(shape.rows, shape.heads, shape.dim, dtype=shape.dtype)
    out = query.new_empty(shape.rows, shape.heads, shape.value_dim)
    arguments = {"query": query, "cache": cache, "slots": slots, "out": out, **_format(shape)}
    arguments |= {"scale": shape.dim**-0.5, "value_dim": shape.value_dim}
    return Trial(arguments, out, lambda: plain.sparse_attention(shape, query, cache, slots))


def extend_attention(shape: Shape) -> Trial:
    def keys_and_values(tokens: int) -> list[Tensor]:
        return [
            _placed(shape, torch.randn(tokens, shape.kv_heads, dim, dtype=shape.dtype))
            for dim in (shape.dim, shape.value_dim)
        ]

    query = torch.randn(shape.rows, shape.heads, shape.dim, dtype=shape.dtype)
    table = _shuffled(shape.requests, shape.keys)
    new, caches = keys_and_values(shape.rows), keys_and_values(table.numel())
    out = query.new_empty(shape.rows, shape.heads, shape.value_dim)
    arguments = {
        "query": query,
        "key": new[0],
        "value": new[1],
        "seq_lens": _repeated(shape.requests, shape.keys + shape.rows_each),
        "extend_lens": _repeated(shape.requests, shape.rows_each),
        "scale": shape.dim**-0.5,
        "out": out,
    }
    if shape.keys > 0:
        arguments |= {"key_cache": caches[0], "value_cache": caches[1], "req_to_token": table}
    return Trial(arguments, out, lambda: plain.extend_attention(shape, query, new, caches, table))


def kv_store(shape: Shape) -> Trial:
    cache, slots = _kv_cache(shape, shape.rows), _shuffled(shape.rows)
    rows, twin = torch.randn(shape.rows, shape.dim, dtype=shape.dtype), cache.clone()
    return Trial(
        {"slots": slots, "cache": cache, **_parts(shape, rows)},
        cache,
        lambda: plain.kv_store(shape, rows, twin, slots),
        lambda stored: plain.kv_rows(shape, stored, slots),
    )


def kv_load(shape: Shape) -> Trial:
    cache, slots = _kv_cache(shape, shape.rows), _shuffled(shape.rows)
    rows = torch.empty(shape.rows, shape.dim, dtype=shape.dtype)
    arguments = {"slots": slots, "cache": cache, **_parts(shape, rows)}
    return Trial(arguments, rows, lambda: plain.kv_rows(shape, cache, slots))


def norm_rope(shape: Shape) -> Trial:
    heads = _placed(shape, torch.randn(shape.rows, shape.heads, shape.dim, dtype=shape.dtype))
    cos_sin = torch.randn(_POSITIONS, _ROPE_DIM).sin_()
    positions, out = torch.randint(_POSITIONS, (shape.rows,)), torch.empty_like(heads)
    arguments = {"input": heads, "cos_sin": cos_sin, "positions": positions, "out": out}
    arguments |= {"rms": True, "eps": _EPS, "rope": "half"}
    return Trial(arguments, out, lambda: plain.norm_rope(heads, cos_sin, positions, _EPS))


BUILDERS: dict[str, Callable[[Shape], Trial]] = {
    "topk": topk,
    "index_scores": scoring,
    "index_select": scoring,
    "sparse_attention": sparse_attention,
    "extend_attention": extend_attention,
    "kv_store": kv_store,
    "kv_load": kv_load,
    "norm_rope": norm_rope,
}
