"""Sparse attention, alone and in the layer."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

import indexattn

from ..cases import Case
from ..data import INDEX_ROW_BYTES, LATENT_DIM, ROPE_DIM, Arguments, Batch, Data
from .indexer import index_select

_PEAKED_DEVIATION = 5
_MISALIGNMENT = 8
# DeepSeek-V4. Its pages of 256 tokens hold 64 entries, and engines set them a multiple of a row's
# data apart.
_WINDOW, _TOKENS_PER_ENTRY, _PLANES_DATA_BYTES = 128, 4, 576
# MiniMax-M3.
_KV_HEADS, _GROUPED_DIM, _BLOCK = 4, 128, 128


def _layout(case: Case) -> tuple[str, int]:
    """The kind of cache, and its RoPE dims."""
    kind = next((tag for tag in ("bf16", "fp32") if tag in case.tags), "fp8_blocks")
    return kind, 0 if "no_rope" in case.tags else ROPE_DIM


def _queries(case: Case, data: Data, dim: int, value_dim: int) -> Arguments:
    dtype = torch.float32 if "fp32" in case.tags else torch.bfloat16
    return {
        "query": data.normal(case.rows, case.heads, dim, dtype=dtype),
        "scale": dim**-0.5 * (_PEAKED_DEVIATION if "peaked" in case.tags else 1),
        "value_dim": value_dim,
        "batch_invariant": "invariant" in case.tags,
        "out": data.empty(case.rows, case.heads, value_dim, dtype=dtype),
    }


def _in_pages(cache: Tensor, page: int, stride: int, offset: int = 0) -> Tensor:
    """A copy of byte rows, in pages that start at `offset` and lie `stride` bytes apart."""
    pages = cache.view(-1, page, cache.shape[-1])
    storage = cache.new_empty(len(pages) * stride + offset)
    return storage.as_strided(pages.shape, (stride, pages.shape[2], 1), offset).copy_(pages)


def _placed(case: Case, cache: Tensor) -> Tensor:
    page_bytes = case.page * cache.shape[1]
    if "misaligned" in case.tags:
        return _in_pages(cache, case.page, page_bytes, _MISALIGNMENT)
    if "after_index_keys" in case.tags:
        index_bytes = case.page * INDEX_ROW_BYTES
        return _in_pages(cache, case.page, index_bytes + page_bytes, index_bytes)
    return cache


def _attention(case: Case, data: Data, slots: Tensor, copies: int) -> list[Arguments]:
    kind, rope_dim = _layout(case)
    shared = {**_queries(case, data, LATENT_DIM + rope_dim, LATENT_DIM), "slots": slots}
    caches = data.kv_caches(copies, Batch(case).pages * case.page, kind, rope_dim)
    return [{**shared, "cache": _placed(case, cache)} for cache in caches]


def _selected_bytes(case: Case, data: Data) -> int:
    keys = case.requests * min(case.rows_each * case.k, case.context)
    return keys * data.kv_row_bytes(*_layout(case))


def _picks(case: Case, data: Data, rows: Arguments, merits: Tensor) -> Tensor:
    slots = indexattn.topk(merits, k=case.k, page_size=case.page, **rows)
    if "real" in case.tags:
        return slots
    return slots.index_select(1, data.ints(np.random.default_rng(0).permutation(case.k)))


def _padded(case: Case, data: Data) -> list[Arguments]:
    """The live requests come first, and the other rows have no key."""
    turns = sparse_attention(dataclasses.replace(case, requests=case.live, live=0), data)
    slots = data.empty(case.rows, case.k).fill_(-1)
    slots[: len(turns[0]["slots"])] = turns[0]["slots"]
    rows = {**_queries(case, data, turns[0]["query"].shape[2], LATENT_DIM), "slots": slots}
    return [{**turn, **rows} for turn in turns]


def sparse_attention(case: Case, data: Data) -> list[Arguments]:
    if case.live:
        return _padded(case, data)
    if "real" in case.tags:
        bits = np.unpackbits(data.real("picks", case.rows, case.context), axis=1)
        merits = torch.from_numpy(bits).to(data.device).float()
    else:
        merits = data.normal(case.rows, case.context, dtype=torch.float32)
    slots = _picks(case, data, Batch(case).paged_rows(data), merits)
    return _attention(case, data, slots, data.copies(_selected_bytes(case, data)))


def layer(case: Case, data: Data) -> list[Arguments]:
    selections = index_select(case, data, _selected_bytes(case, data))
    attentions = _attention(case, data, selections[0]["slots"], len(selections))
    return [{"select": s, "attend": a} for s, a in zip(selections, attentions, strict=True)]


def run_layer(select: Arguments, attend: Arguments) -> None:
    indexattn.index_select(**select)
    indexattn.sparse_attention(**attend)


def byte_prefill(case: Case, data: Data) -> list[Arguments]:
    """The context is widened once, and attention reads the floats."""
    turns = sparse_attention(case, data)
    tokens = len(turns[0]["cache"])
    floats = data.empty(tokens, LATENT_DIM + ROPE_DIM, dtype=torch.bfloat16)
    load = {
        "slots": data.ints(np.arange(tokens)),
        "latent": floats[:, :LATENT_DIM],
        "rope_key": floats[:, LATENT_DIM:],
    }
    return [
        {"load": {**load, "cache": turn["cache"]}, "attend": {**turn, "cache": floats}}
        for turn in turns
    ]


def run_byte_prefill(load: Arguments, attend: Arguments) -> None:
    indexattn.kv_load(**load)
    indexattn.sparse_attention(**attend)


def _pools(case: Case, data: Data, kind: str, copies: int, slots: int) -> list[Tensor]:
    caches = data.kv_caches(copies, slots, kind, 0)
    if kind != "fp8_planes":
        return caches
    stride = -(-case.page * caches[0].shape[1] // _PLANES_DATA_BYTES) * _PLANES_DATA_BYTES
    return [_in_pages(cache, case.page, stride) for cache in caches]


def two_pools(case: Case, data: Data) -> list[Arguments]:
    kinds = ("mxfp8", "nvfp4") if "v41" in case.tags else ("fp8_planes",) * 2
    kinds = ("bf16",) * 2 if "bf16" in case.tags else kinds
    entries = Batch(case, _TOKENS_PER_ENTRY)
    merits = data.normal(case.rows, case.context // _TOKENS_PER_ENTRY, dtype=torch.float32)
    # Each request keeps its new tokens and the window before them, in pages of its own.
    kept = -(-(case.rows_each + _WINDOW) // case.page) * case.page
    last = (np.arange(case.requests)[:, None] * kept + np.arange(case.rows_each)).reshape(-1, 1)
    shared = {
        **_queries(case, data, LATENT_DIM, LATENT_DIM),
        "slots": data.ints(last + 1 + np.arange(_WINDOW)),
        "extra_slots": _picks(case, data, entries.paged_rows(data), merits),
        "sinks": data.normal(case.heads, dtype=torch.float32),
    }
    if "bf16" not in case.tags:
        shared |= {"cache_format": kinds[0], "extra_cache_format": kinds[1]}
    picked = min(case.rows_each * case.k, case.context // _TOKENS_PER_ENTRY)
    sizes = [data.kv_row_bytes(kind, 0) for kind in kinds]
    copies = data.copies(
        case.requests * ((case.rows_each + _WINDOW) * sizes[0] + picked * sizes[1])
    )
    windows = _pools(case, data, kinds[0], copies, case.requests * kept)
    windows = [pool.clone() if pool.is_contiguous() else pool for pool in windows]
    extras = _pools(case, data, kinds[1], copies, entries.pages * case.page)
    return [
        {**shared, "cache": window, "extra_cache": extra}
        for window, extra in zip(windows, extras, strict=True)
    ]


def grouped_heads(case: Case, data: Data) -> list[Arguments]:
    batch = Batch(case)
    merits = torch.rand(case.rows, _KV_HEADS, case.context // _BLOCK, device=data.device)
    blocks = merits.topk(case.k // _BLOCK).indices.sort().values
    positions = (blocks[..., None] * _BLOCK + torch.arange(_BLOCK, device=data.device)).flatten(1)
    slots = batch.token_table(data)[data.ints(batch.row_requests)].gather(1, positions)
    shared = {
        **_queries(case, data, _GROUPED_DIM, _GROUPED_DIM),
        "slots": slots.view(case.rows, _KV_HEADS, case.k),
    }
    copies = data.copies(slots.numel() * 2 * 2 * _GROUPED_DIM)
    pools = data.normal(copies, 2, batch.pages, case.page, _KV_HEADS, _GROUPED_DIM)
    return [{**shared, "cache": keys, "value_cache": values} for keys, values in pools]
