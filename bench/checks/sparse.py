"""Sparse attention, alone and in the layer."""

import functools

import torch
from torch import Tensor

from ..data import LATENT_DIM, Arguments
from ..formats import kv_rows
from ..timing import Call
from .compare import attention, require_close, run_afresh, sample
from .indexer import index_select


def stored_rows(cache: Tensor, slots: Tensor, cache_format: str) -> Tensor:
    """The float32 rows at the slots that are not padding."""
    storage = "floats" if cache.is_floating_point() else cache_format
    pages = cache[:, None] if cache.dim() == 2 else cache
    return kv_rows(pages, slots[slots >= 0].long(), storage, LATENT_DIM, torch.float32)


def _grouped(query: Tensor, cache: Tensor, value_cache: Tensor, slots: Tensor) -> Tensor:
    """One row, whose slots are [Hkv, k]."""
    heads = torch.arange(len(slots), device=slots.device)[:, None]
    keys, values = (each.flatten(0, 1)[slots.long(), heads] for each in (cache, value_cache))
    logits = query.unflatten(0, (len(slots), -1)) @ keys.float().mT
    return attention(logits, values.float()).flatten(0, 1)


def sparse_attention(
    run: Call,
    query: Tensor,
    cache: Tensor,
    slots: Tensor,
    scale: float,
    value_dim: int,
    out: Tensor,
    batch_invariant: bool = False,
    cache_format: str = "fp8_blocks",
    sinks: Tensor | None = None,
    value_cache: Tensor | None = None,
    extra_cache: Tensor | None = None,
    extra_slots: Tensor | None = None,
    extra_cache_format: str = "fp8_blocks",
) -> None:
    run_afresh(run, out)
    for row in sample(len(out)):
        heads = query[row].float() * scale
        if value_cache is not None:
            wanted = _grouped(heads, cache, value_cache, slots[row])
        else:
            keys = stored_rows(cache, slots[row], cache_format)
            if extra_cache is not None and extra_slots is not None:
                extra = stored_rows(extra_cache, extra_slots[row], extra_cache_format)
                keys = torch.cat([keys, extra])
            wanted = attention(heads @ keys.T, keys[:, :value_dim], sinks)
        require_close(f"row {row} of attention", out[row], wanted)


def layer(run: Call, select: Arguments, attend: Arguments) -> None:
    sparse_attention(functools.partial(index_select, run, **select), **attend)


def byte_prefill(run: Call, load: Arguments, attend: Arguments) -> None:
    from_bytes = {**attend, "cache": load["cache"]}
    sparse_attention(functools.partial(run_afresh, run, attend["cache"]), **from_bytes)
