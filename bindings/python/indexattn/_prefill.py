"""The rule that picks how a prefill chunk attends to its selection among latent rows."""

import math
from typing import Literal, TypeAlias

PrefillPath: TypeAlias = Literal["dense", "widened", "direct"]

_LATENT_DIM, _ROPE_DIM = 512, 64

# What a Hopper GPU does in a microsecond. `python -m bench.prefill_rates` measures these.
_NEW_PRODUCTS = 272e6  # Multiply-adds of extend_attention with `selected`, over the chunk's keys.
_PREFIX_PRODUCTS = 219e6  # The same over the prefix, which it finds through a table.
_PROJECTED_PRODUCTS = 322e6
_JOINED_HEADS = 1520  # Heads' keys of 192 that are joined to their RoPE part.
_FOLDED_HEADS = 1160  # Heads' queries that are folded into latents, and whose results are unfolded.
_LOADED_ROWS = 1310
# The keys that sparse_attention reads for up to so many heads, from floats and from bytes.
_SPARSE_KEYS = {16: (5060, 7650), 32: (4990, 3430), 64: (4860, 3320), 128: (2460, 1580)}

_LAUNCH_MICROSECONDS = 5
_DENSE_TILE_ROWS = 128


def _sparse_microseconds(heads: int, keys: int, byte_cache: bool) -> float:
    most = min((size for size in _SPARSE_KEYS if size >= heads), default=max(_SPARSE_KEYS))
    return math.ceil(heads / most) * keys / _SPARSE_KEYS[most][byte_cache]


def prefill_path(
    *,
    heads: int,
    chunk: int,
    context: int,
    byte_cache: bool,
    k: int = 2048,
    key_dim: int = 192,
    value_dim: int = 128,
    can_project: bool = True,
    device: Literal["cpu", "cuda"] = "cuda",
) -> PrefillPath:
    """The fastest way for one request's new tokens to attend to their picks. All give one result.

      dense    project the context up to its heads, then extend_attention with `selected`
      widened  kv_load the context once, then sparse_attention over the floats
      direct   sparse_attention over the cache as it is

    Args:
        heads: The attention heads of this rank.
        chunk: The new tokens.
        context: The request's tokens, the new ones included.
        byte_cache: Whether the cache is quantised. Floats are never widened.
        k: The keys that a token selects.
        key_dim: The numbers in a head's key once projected up, those of RoPE included.
        value_dim: The numbers in its value.
        can_project: Whether the caller has the up-projection, which the dense path needs.
        device: The kind of device.
    """
    if min(heads, k, key_dim, value_dim) < 1 or not 0 <= chunk <= context:
        raise ValueError(
            "prefill_path: heads, k, key_dim and value_dim must be positive and chunk within 0 to "
            f"context, got {heads}, {k}, {key_dim}, {value_dim}, and {chunk} of {context}"
        )
    if device not in ("cpu", "cuda"):
        raise ValueError(f"prefill_path: device must be 'cpu' or 'cuda', got {device!r}")
    prefix, head_dims = context - chunk, heads * (key_dim + value_dim)
    short_rows = max(min(k, context) - prefix, 0)  # They have fewer than k keys to pick.
    selected = chunk * min(k, context) - short_rows**2 // 2
    if device == "cpu":  # Every product there runs at about one rate, and hides its decoding.
        # The sparse paths fold the same weights into the queries, so only the prefix is extra.
        dense_products = (chunk * (prefix + chunk / 2) + prefix * _LATENT_DIM) * head_dims
        sparse_products = selected * heads * (2 * _LATENT_DIM + _ROPE_DIM)
        return "dense" if can_project and dense_products < sparse_products else "direct"

    loading = _LAUNCH_MICROSECONDS + context / _LOADED_ROWS if byte_cache else 0
    folding = chunk * heads / _FOLDED_HEADS
    costs: dict[PrefillPath, float] = {
        "direct": folding + _sparse_microseconds(heads, selected, byte_cache)
    }
    if byte_cache:
        costs["widened"] = loading + folding + _sparse_microseconds(heads, selected, False)
    if can_project:
        rows = math.ceil(chunk / _DENSE_TILE_ROWS) * _DENSE_TILE_ROWS
        attending = rows * head_dims * (prefix / _PREFIX_PRODUCTS + chunk / 2 / _NEW_PRODUCTS)
        projected_dims = head_dims - heads * _ROPE_DIM
        projecting = context * _LATENT_DIM * projected_dims / _PROJECTED_PRODUCTS
        joining = _LAUNCH_MICROSECONDS + context * heads * key_dim / 192 / _JOINED_HEADS
        costs["dense"] = loading + projecting + joining + attending
    return min(costs, key=costs.__getitem__)
