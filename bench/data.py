"""Random inputs, made on the device. The large caches are made once and shared by all cases."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor

import indexattn

from .cases import Case

Arguments: TypeAlias = dict[str, Any]

PAGE_SIZE, INDEX_DIM, LATENT_DIM, ROPE_DIM = 64, 128, 512, 64
INDEX_ROW_BYTES, KV_ROW_BYTES = 132, 656

_ROTATED_BYTES = 340e6  # Several times the H100's L2, so that no call finds its cache there.
# A prime. Drawing is slow on a CPU, so larger tensors repeat this many numbers.
_MOST_CPU_DRAWS = 2_097_169
_MOST_COPIES = 256
_SMALL_CALL_FACTOR = 32
_TOKENS_PER_FILL = 1 << 18
_SHORTEST_LOG_UNIFORM = 1024
_FLOAT_CACHES = {"bf16": torch.bfloat16, "fp32": torch.float32}


class Unavailable(Exception):
    """A case cannot run here; the message says why."""


class Data:
    def __init__(self, device: torch.device, selection: Path | None) -> None:
        self.device = device
        self._selection = selection
        self._pools: dict[tuple[object, ...], Tensor] = {}

    def copies(self, bytes_read: float, small: bool = False) -> int:
        """How many caches the calls take turns over, when each reads this much of one.

        A `small` call is cheap to prepare, and needs many more turns to leave L2.
        """
        wanted = -int(-_ROTATED_BYTES // bytes_read)
        most = _MOST_COPIES * (_SMALL_CALL_FACTOR if small else 1)
        return min(wanted, most) if self.device.type == "cuda" else 1

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        count = math.prod(shape)
        if self.device.type == "cuda" or count <= _MOST_CPU_DRAWS:
            return torch.randn(shape, dtype=dtype, device=self.device)
        draws = torch.randn(_MOST_CPU_DRAWS).to(dtype)
        return draws.repeat(-(-count // _MOST_CPU_DRAWS))[:count].view(shape)

    def empty(self, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def ints(self, values: object) -> Tensor:
        return torch.from_numpy(np.array(values, np.int32, order="C")).to(self.device)

    def _pool(self, kind: tuple[object, ...], tokens: int, make: Callable[[int], Tensor]) -> Tensor:
        """A cache with a row for each of `tokens`, which is whole pages."""
        have = self._pools.get(kind)
        missing = tokens - (0 if have is None else len(have))
        if missing > 0:
            sizes = [min(_TOKENS_PER_FILL, left) for left in range(missing, 0, -_TOKENS_PER_FILL)]
            self._pools[kind] = torch.cat([*([] if have is None else [have]), *map(make, sizes)])
        return self._pools[kind][:tokens]

    @staticmethod
    def index_row_bytes(kind: str) -> int:
        """`kind` is "bf16", "fp32" or an index format."""
        if kind in _FLOAT_CACHES:
            return INDEX_DIM * _FLOAT_CACHES[kind].itemsize
        return indexattn.index_page_bytes(cast(Any, kind), INDEX_DIM, 1)

    def index_caches(self, copies: int, pages: int, page_size: int, kind: str) -> list[Tensor]:
        def new_rows(tokens: int) -> Tensor:
            keys = self.normal(tokens, INDEX_DIM, dtype=_FLOAT_CACHES.get(kind, torch.bfloat16))
            if kind in _FLOAT_CACHES:
                return keys
            cache = self.empty(tokens, self.index_row_bytes(kind), dtype=torch.uint8)
            arguments: Arguments = {
                "slots": torch.arange(tokens, device=self.device),
                "cache": cache.view(tokens // page_size, -1),
                "index_format": kind,
            }
            indexattn.index_key(keys, **arguments)
            return cache

        pool = self._pool(("index", kind, page_size), copies * pages * page_size, new_rows)
        page = (page_size, INDEX_DIM) if kind in _FLOAT_CACHES else (-1,)
        return list(pool.view(copies, pages, *page))

    @staticmethod
    def kv_row_bytes(kind: str, rope_dim: int) -> int:
        """`kind` is "bf16", "fp32" or a cache format."""
        if kind in _FLOAT_CACHES:
            return (LATENT_DIM + rope_dim) * _FLOAT_CACHES[kind].itemsize
        return indexattn.kv_row_bytes(cast(Any, kind), LATENT_DIM, rope_dim)

    def kv_caches(self, copies: int, slots: int, kind: str, rope_dim: int) -> list[Tensor]:
        """Each is [slots, width]. A format in planes has pages of PAGE_SIZE."""

        def new_rows(tokens: int) -> Tensor:
            dtype = _FLOAT_CACHES.get(kind, torch.bfloat16)
            rows = self.normal(tokens, LATENT_DIM + rope_dim, dtype=dtype)
            if kind in _FLOAT_CACHES:
                return rows
            cache = self.empty(tokens, self.kv_row_bytes(kind, rope_dim), dtype=torch.uint8)
            arguments: Arguments = {
                "rope_key": rows[:, LATENT_DIM:] if rope_dim else None,
                "slots": torch.arange(tokens, device=self.device),
                "cache": cache.view(-1, PAGE_SIZE, cache.shape[1]),
                "cache_format": kind,
            }
            indexattn.kv_store(rows[:, :LATENT_DIM], **arguments)
            return cache

        return list(self._pool((kind, rope_dim), copies * slots, new_rows).view(copies, slots, -1))

    def real(self, name: str, rows: int, context: int) -> np.ndarray:
        """The last rows of an array that examples/python/real_text.py wrote with --selection."""
        if self._selection is None:
            raise Unavailable("it needs --selection")
        with np.load(self._selection) as arrays:
            if arrays["scores"].shape[1] != context or len(arrays[name]) < rows:
                raise Unavailable(f"it needs a --selection of {context} tokens")
            return np.asarray(arrays[name][-rows:])


class Batch:
    """A case's lengths and shuffled pages. Rows are the last tokens of their requests."""

    def __init__(self, case: Case, tokens_per_key: int = 1) -> None:
        self.page_size = case.page
        random = np.random.default_rng(0)
        self.lens = np.full(case.requests, case.context)
        if case.tags & {"log_uniform", "even"}:
            spread = np.geomspace(_SHORTEST_LOG_UNIFORM, case.context, case.requests).astype(int)
            self.lens[:] = (
                random.permutation(spread) if "log_uniform" in case.tags else spread.mean()
            )
        self.row_lens = (self.lens[:, None] + np.arange(1 - case.rows_each, 1)).ravel()
        self.lens //= tokens_per_key
        self.row_lens //= tokens_per_key
        self.row_requests = np.repeat(np.arange(case.requests), case.rows_each)
        used = np.arange(0, case.width // tokens_per_key, case.page) < self.lens[:, None]
        self.pages = int(used.sum())
        self.page_table = np.full(used.shape, -1)
        self.page_table[used] = random.permutation(self.pages)

    def paged_rows(self, data: Data) -> Arguments:
        return {
            "row_lens": data.ints(self.row_lens),
            "page_table": data.ints(self.page_table),
            "row_requests": data.ints(self.row_requests),
        }

    def token_table(self, data: Data) -> Tensor:
        offsets = torch.arange(self.page_size, dtype=torch.int32, device=data.device)
        return (data.ints(self.page_table)[:, :, None] * self.page_size + offsets).flatten(1)
