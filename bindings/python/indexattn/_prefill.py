"""The rule that picks how a prefill chunk attends to its selection among latent rows."""

import math
from typing import Literal, TypeAlias

PrefillPath: TypeAlias = Literal["dense", "widened", "direct"]

_LATENT_DIM, _ROPE_DIM = 512, 64

# An H100's rates, for each microsecond.
_DENSE_PRODUCTS = 290e6  # Multiply-adds of extend_attention with `selected`.
_MATRIX_PRODUCTS = 330e6  # Multiply-adds of the up-projection.
_COPIED_BYTES = 2.5e6
_LAUNCHES = 0.2

# The keys that sparse_attention reads in a microsecond, from floats and from bytes. One kernel
# takes up to 16 heads, and the other takes 64 at a time.
_FEW_HEADS, _HEADS_A_PASS = 16, 64
_FEW_HEADS_KEYS = {"floats": 5500, "bytes": 6200}
_KEYS_A_PASS = {"floats": 4700, "bytes": 3600}
_WIDENING_BYTES = 656 + 1152  # Read and written for each row.


def _sparse_microseconds(heads: int, keys: int, rows: str) -> float:
    if heads <= _FEW_HEADS:
        return keys / _FEW_HEADS_KEYS[rows]
    return math.ceil(heads / _HEADS_A_PASS) * keys / _KEYS_A_PASS[rows]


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
    selected, head_dims = chunk * min(k, context), heads * (key_dim + value_dim)
    dense_products = chunk * (context - chunk / 2) * head_dims
    # The sparse paths fold the same weights into the chunk's queries, so only the prefix is extra.
    projection_products = (context - chunk) * _LATENT_DIM * head_dims
    if device == "cpu":  # Every product there runs at about one rate, and hides its decoding.
        sparse_products = selected * heads * (2 * _LATENT_DIM + _ROPE_DIM)
        cheaper = dense_products + projection_products < sparse_products
        return "dense" if can_project and cheaper else "direct"

    widening = 1 / _LAUNCHES + context * _WIDENING_BYTES / _COPIED_BYTES if byte_cache else 0
    costs: dict[PrefillPath, float] = {
        "direct": _sparse_microseconds(heads, selected, "bytes" if byte_cache else "floats")
    }
    if byte_cache:
        costs["widened"] = widening + _sparse_microseconds(heads, selected, "floats")
    if can_project:
        # Joining each head's key to the shared RoPE part reads and writes it once, in 16 bits.
        joining = 1 / _LAUNCHES + context * heads * key_dim * 4 / _COPIED_BYTES
        products = dense_products / _DENSE_PRODUCTS + projection_products / _MATRIX_PRODUCTS
        costs["dense"] = widening + joining + products
    return min(costs, key=costs.__getitem__)
