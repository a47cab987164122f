"""Norms, RoPE, compression, and the stores and loads."""

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, rms_norm

from ..timing import Call
from .compare import require_close, run_afresh, sample
from .indexer import index_keys
from .sparse import stored_rows

_EPS = 1e-6
# Rounding to the nearest code costs an fp8 number at most 1/16, and normal fp4 ones about 0.1.
_FP8_TOLERANCE, _FP4_TOLERANCE = 1 / 16, 0.15


def _turned(heads: Tensor, cos_sin: Tensor, rope: str, last: bool = False) -> Tensor:
    cos, sin = cos_sin.chunk(2)
    out = heads.clone()
    part = out[..., -len(cos_sin) :] if last else out[..., : len(cos_sin)]
    a, b = (part[..., 0::2], part[..., 1::2]) if rope == "interleaved" else part.chunk(2, -1)
    a[...], b[...] = a * cos - b * sin, a * sin + b * cos
    return out


def index_key(
    run: Call,
    key: Tensor,
    gamma: Tensor,
    beta: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    rope: str,
    slots: Tensor,
    cache: Tensor,
) -> None:
    cache.zero_()
    run()
    page_size = index_keys(cache[:1]).shape[1]
    for row in sample(len(key)):
        normed = layer_norm(key[row].float(), gamma.shape, gamma, beta, _EPS)
        page, place = divmod(int(slots[row]), page_size)
        got = index_keys(cache[page, None])[0, place]
        wanted = _turned(normed, cos_sin[int(positions[row])], rope)
        require_close(f"row {row}", got, wanted, _FP8_TOLERANCE)


def norm_rope(
    run: Call,
    input: Tensor,
    rms: bool,
    cos_sin: Tensor,
    positions: Tensor,
    rope: str,
    rope_last: bool,
    out: Tensor,
) -> None:
    run_afresh(run, out)
    for row in sample(len(out)):
        heads = input[row].float()
        heads = rms_norm(heads, heads.shape[-1:], eps=_EPS) if rms else heads
        wanted = _turned(heads, cos_sin[int(positions[row])], rope, rope_last)
        require_close(f"row {row}", out[row], wanted)


def compress(
    run: Call,
    value: Tensor,
    gate: Tensor,
    bias: Tensor,
    ratio: int,
    overlap: bool,
    positions: Tensor,
    row_requests: Tensor,
    state_table: Tensor,
    value_state: Tensor,
    gate_state: Tensor,
    out: Tensor,
) -> None:
    """A case gives every request as many rows, which end a group, and a ring."""
    rings = value_state.clone(), gate_state.clone()
    run_afresh(run, out)
    rows_each, dim = len(out) // len(state_table), out.shape[1]
    for row in sample(len(out)):
        open_tokens = int(positions[row] + 1) % ratio
        if open_tokens:
            require_close(f"row {row}", out[row], torch.zeros_like(out[row]))
        last = min(row + -open_tokens % ratio, len(out) - 1)
        end, ring = int(positions[last]) + 1, int(state_table[int(row_requests[last]), 0])
        count = min(ratio * (1 + overlap), end)
        new = min(count, last % rows_each + 1)
        earlier = torch.arange(end - count, end - new, device=out.device) % value_state.shape[1]
        values, gates = (
            torch.cat([state[ring, earlier], rows[last + 1 - new : last + 1]])
            for state, rows in zip(rings, (value, gate), strict=True)
        )
        gates = gates + bias.repeat(count // ratio, 1)
        values, gates = (torch.cat([x[:-ratio, :dim], x[-ratio:, -dim:]]) for x in (values, gates))
        require_close(f"row {last}", out[last], (gates.softmax(0) * values).sum(0))


def _both_sides(
    cache: Tensor, cache_format: str, slots: Tensor, latent: Tensor, rope_key: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The sample as the floats hold it, and as the cache does."""
    rows = sample(len(slots))
    floats = torch.cat([part[rows] for part in (latent, rope_key) if part is not None], 1)
    return floats, stored_rows(cache, slots[rows], cache_format)


def kv_store(run: Call, latent: Tensor, cache_format: str, **rest: Tensor) -> None:
    latent.neg_()  # Other cases share the cache, so it cannot be spoiled.
    run()
    floats, stored = _both_sides(latent=latent, cache_format=cache_format, **rest)
    tolerance = _FP4_TOLERANCE if "fp4" in cache_format else _FP8_TOLERANCE
    require_close("the stored sample", stored, floats.float(), tolerance)


def kv_load(run: Call, latent: Tensor, cache_format: str, **rest: Tensor) -> None:
    run_afresh(run, latent, rest["rope_key"])
    floats, stored = _both_sides(latent=latent, cache_format=cache_format, **rest)
    require_close("the loaded sample", floats, stored)
