"""Draws the shapes of calls, and finds for each a tuned one that does as much work."""

import dataclasses
import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch

_TUNED_PAGE, _TUNED_TILE = 64, 64
# An H100 does about this many 16-bit multiply-adds in the time that it reads a byte.
_PRODUCTS_PER_BYTE = 125
_BYTES_PER_NUMBER = {"fp8": 1, "fp8_blocks": 1.125, "fp8_planes": 1.125, "mxfp8": 1}
_BYTES_PER_NUMBER |= {"mxfp4": 0.5, "nvfp4": 0.5}


@dataclass(frozen=True)
class Shape:
    """An operator uses only some of the fields, and leaves the others at their defaults."""

    operator: str
    requests: int = 1
    rows_each: int = 1
    keys: int = 0
    """That each row scores, ranks or attends to. In dense attention, those of the prefix."""
    k: int = 0
    heads: int = 1
    kv_heads: int = 1
    dim: int = 0
    value_dim: int = 0
    dtype: torch.dtype = torch.bfloat16
    storage: str = "floats"
    """Or the cache's format."""
    page: int = _TUNED_PAGE
    offset: int = 0
    """The bytes by which the largest input is off alignment."""

    @property
    def rows(self) -> int:
        return self.requests * self.rows_each

    @property
    def numbers(self) -> int:
        """About the size of the largest tensor that plain PyTorch makes."""
        if self.operator == "sparse_attention":
            return self.rows * max(self.keys, self.heads) * max(self.dim, self.heads)
        keys = self.keys + self.rows_each if self.operator == "extend_attention" else self.keys
        gathered = self.requests * keys * self.kv_heads * self.dim
        return max(self.rows * self.heads * max(keys, self.dim), gathered)

    def work_per_key(self, rows_that_share_it: int) -> float:
        """In bytes read, or in the products that take as long."""
        products = rows_that_share_it * self.heads * (self.dim + self.value_dim)
        size = _BYTES_PER_NUMBER.get(self.storage, self.dtype.itemsize)
        rate = _PRODUCTS_PER_BYTE * (2 if self.storage in ("fp8", "mxfp4") else 1)
        return max(self.dim * size, products / rate)

    def __str__(self) -> str:
        sizes = dataclasses.fields(self)[3:]
        given = [(each.name, getattr(self, each.name), each.default) for each in sizes]
        words = [f"{name}={value}" for name, value, default in given if value != default]
        batch = f"{self.requests}x{self.rows_each}"
        return " ".join([self.operator, batch, *words]).replace("torch.", "")


def _size(draw: random.Random, least: int, most: int) -> int:
    return round(math.exp(draw.uniform(math.log(least), math.log(most))))


def _common(draw: random.Random, operator: str) -> Shape:
    if draw.random() < 0.7:
        requests, rows_each = _size(draw, 1, 256), draw.choice([1, 1, 1, 2, 3, 4])
    else:
        requests, rows_each = draw.choice([1, 1, 2, 3]), _size(draw, 32, 4096)
    dtype = draw.choices([torch.bfloat16, torch.float16, torch.float32], [5, 3, 1])[0]
    offset = draw.choices([0, 8, dtype.itemsize], [6, 1, 1])[0]
    return Shape(operator, requests, rows_each, dtype=dtype, offset=offset)


def _page(draw: random.Random) -> int:
    return draw.choice([1, 2, 8, 16, 24, 32, 64, 64, 128, 192, 256])


def _topk(draw: random.Random, shape: Shape) -> Shape:
    keys = _size(draw, 1000, 1_000_000)
    k = min(draw.choice([16, 100, 512, 1024, 2048, 2051, 4096, 8192]), keys)
    dtype = draw.choice([shape.dtype, torch.float32])
    return dataclasses.replace(shape, keys=keys, k=k, dtype=dtype, offset=shape.offset and 4)


def _scoring(draw: random.Random, shape: Shape) -> Shape:
    keys, storage = _size(draw, 2048, 131_072), draw.choice(["fp8", "fp8", "mxfp4", "floats"])
    return dataclasses.replace(
        shape,
        keys=keys,
        k=draw.choice([100, 512, 2048]) if shape.operator == "index_select" else 0,
        heads=draw.choice([4, 8, 16, 24, 32, 48, 64, 64, 96, 128]),
        dim=draw.choice([64, 96, 128, 128, 128, 256]),
        dtype=shape.dtype if storage == "floats" else torch.bfloat16,
        storage=storage,
        page=_page(draw),
    )


def _latent_rows(draw: random.Random, shape: Shape, storages: list[str]) -> Shape:
    storage = draw.choice(storages)
    if storage == "floats":
        value_dim, rope_dim = draw.choice([64, 80, 128, 192, 256, 512]), draw.choice([0, 32, 64])
    elif storage == "fp8_blocks":
        value_dim, rope_dim = draw.choice([128, 256, 512, 512]), draw.choice([0, 32, 64, 64])
    else:
        value_dim, rope_dim = draw.choice([256, 512, 512]), 0
    return dataclasses.replace(
        shape, dim=value_dim + rope_dim, value_dim=value_dim, storage=storage, page=_page(draw)
    )


_KV_STORAGES = ["floats", "floats", "fp8_blocks", "fp8_blocks", "fp8_planes", "mxfp8", "nvfp4"]


def _sparse(draw: random.Random, shape: Shape) -> Shape:
    return dataclasses.replace(
        _latent_rows(draw, shape, _KV_STORAGES),
        keys=draw.choice([128, 300, 512, 1024, 2048, 2048, 2051, 4096]),
        heads=draw.choice([1, 4, 8, 12, 16, 20, 32, 40, 64, 96, 128]),
    )


def _dense(draw: random.Random, shape: Shape) -> Shape:
    dim = draw.choice([32, 40, 64, 72, 80, 96, 112, 128, 128, 160, 192, 256, 320, 512, 576])
    kv_heads = draw.choice([1, 2, 3, 4, 8])
    fresh = shape.rows_each > 4 and draw.random() < 0.5
    return dataclasses.replace(
        shape,
        keys=0 if fresh else _size(draw, 256, 32_768),
        heads=kv_heads * draw.choice([1, 2, 4, 5, 7, 8, 16]),
        kv_heads=kv_heads,
        dim=dim,
        value_dim={192: draw.choice([128, 192]), 320: 256, 576: 512}.get(dim, dim),
    )


def _norm_rope(draw: random.Random, shape: Shape) -> Shape:
    dim = draw.choice([64, 80, 96, 128, 192, 256, 512, 576])
    return dataclasses.replace(shape, heads=draw.choice([1, 5, 16, 64, 128]), dim=dim)


# Each operator's share of the calls, and the rest of its shape.
_DRAWS: dict[str, tuple[int, Callable[[random.Random, Shape], Shape]]] = {
    "topk": (3, _topk),
    "index_scores": (4, _scoring),
    "index_select": (1, _scoring),
    "sparse_attention": (5, _sparse),
    "extend_attention": (4, _dense),
    "kv_store": (1, lambda draw, shape: _latent_rows(draw, shape, ["floats", "fp8_blocks"])),
    "kv_load": (1, lambda draw, shape: _latent_rows(draw, shape, _KV_STORAGES)),
    "norm_rope": (1, _norm_rope),
}


def drawn(seed: int, count: int, most_numbers: int) -> list[Shape]:
    draw = random.Random(seed)
    operators = [name for name, (share, _) in _DRAWS.items() for _ in range(share)]
    shapes: list[Shape] = []
    while len(shapes) < count:
        operator = operators[len(shapes) % len(operators)]
        shape = _DRAWS[operator][1](draw, _common(draw, operator))
        if shape.numbers <= most_numbers:
            shapes.append(shape)
    return shapes


def _with_equal_work(tuned: Shape, shape: Shape, rows_that_share_a_key: int) -> Shape:
    ratio = shape.work_per_key(rows_that_share_a_key) / tuned.work_per_key(rows_that_share_a_key)
    keys = math.ceil(shape.keys * ratio / _TUNED_TILE) * _TUNED_TILE
    return dataclasses.replace(tuned, keys=max(keys, tuned.k))


def nearest_tuned(shape: Shape) -> Shape:
    """The same batch at the models' sizes, aligned, with one size set to do as much work."""
    usual = Shape(shape.operator, shape.requests, shape.rows_each, k=shape.k)
    like = dataclasses.replace
    if shape.operator == "topk":
        keys = math.ceil(shape.keys / _TUNED_TILE) * _TUNED_TILE
        return like(usual, keys=keys, k=min(shape.k, 2048), dtype=torch.float32)
    if shape.operator in ("index_scores", "index_select"):
        tuned = like(usual, heads=32 if shape.heads <= 32 else 64, dim=128, storage="fp8")
        return _with_equal_work(tuned, shape, shape.rows_each)
    if shape.operator == "extend_attention":
        kv_heads = math.ceil(shape.kv_heads * (shape.dim + shape.value_dim) / 256)
        heads = kv_heads * shape.heads // shape.kv_heads
        return like(usual, keys=shape.keys, heads=heads, kv_heads=kv_heads, dim=128, value_dim=128)
    if shape.operator == "norm_rope":
        return like(usual, heads=math.ceil(shape.heads * shape.dim / 512), dim=512)
    storage = "floats" if shape.storage == "floats" else "fp8_blocks"
    latent = like(usual, dim=576, value_dim=512, storage=storage)
    if shape.operator == "sparse_attention":
        heads = next(tuned for tuned in (16, 64, 128) if tuned >= shape.heads)
        return _with_equal_work(like(latent, heads=heads), shape, 1)
    return like(latent, requests=1, rows_each=math.ceil(shape.rows * shape.dim / latent.dim))
