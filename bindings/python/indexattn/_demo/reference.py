"""The operators' arithmetic again, for one row, in plain float64 NumPy."""

import numpy as np

from .numbers import Array, nearest_bfloat16

BFLOAT16_LIMIT = 5e-3
SCORES_LIMIT = 1e-3


def relative_error(actual: Array, expected: Array, size: Array | None = None) -> float:
    """Against the norm of `size`, by default `expected`. It is absolute where that is 0."""
    scale = np.linalg.norm(expected if size is None else size)
    return float(np.linalg.norm(actual - expected) / (scale or 1))


def share_that_differ(actual: Array, listed: Array) -> float:
    """Of a list that should be `listed` and then -1."""
    padded = np.pad(listed, (0, len(actual) - len(listed)), constant_values=-1)
    return float(np.mean(actual != padded))


def turn(
    vectors: Array,
    cos_sin: Array,
    *,
    rms: bool = False,
    gamma: Array | float = 1,
    beta: Array | None = None,
    eps: float = 0,
    rope: str | None = None,
    rope_last: bool = False,
    inverse: bool = False,
    hadamard: bool = False,
) -> Array:
    """A norm, RoPE and Hadamard, under the operators' own options. LayerNorm comes with `beta`."""
    vectors, dim = vectors.copy(), vectors.shape[-1]
    if beta is not None:
        vectors -= vectors.mean(axis=-1, keepdims=True)
    if rms or beta is not None:
        vectors *= gamma / np.sqrt(np.mean(vectors**2, axis=-1, keepdims=True) + eps)
        vectors += 0 if beta is None else beta
    if rope is not None:
        cos, sin = np.split(cos_sin, 2)
        dims = np.arange(len(cos_sin)) + (dim - len(cos_sin) if rope_last else 0)
        first, second = np.split(dims, 2) if rope == "half" else (dims[::2], dims[1::2])
        pairs = (vectors[..., first] + 1j * vectors[..., second]) * (
            cos - 1j * sin if inverse else cos + 1j * sin
        )
        vectors[..., first], vectors[..., second] = pairs.real, pairs.imag
    matrix: Array = np.ones((1, 1))
    while hadamard and len(matrix) < dim:
        matrix = np.kron(matrix, [[1, 1], [1, -1]]) / np.sqrt(2)
    return np.asarray(vectors @ matrix) if hadamard else vectors


def compress(values: Array, gates: Array, ratio: int, overlap: bool) -> Array:
    """The entry of the last group among tokens [n, W], whose gates have their bias."""
    both = np.stack([values, gates]).astype(np.float64)
    terms = both[:, -ratio:]
    if overlap:
        earlier, own = np.split(both, 2, axis=-1)
        terms = np.concatenate([earlier[:, -2 * ratio : -ratio], own[:, -ratio:]], axis=1)
    shares = np.exp(terms[1] - terms[1].max(axis=0))
    return np.asarray((terms[0] * shares).sum(axis=0) / shares.sum(axis=0))


def best(scores: Array, k: int) -> Array:
    """The indices of the k highest that are not -inf, ascending."""
    order = np.argsort(-scores, kind="stable")[:k]
    return np.sort(order[scores[order] > -np.inf])


def best_blocks(scores: Array, count: int, size: int) -> Array:
    """A block ranks as its highest score, and the last is always kept."""
    ranks = np.maximum.reduceat(scores, np.arange(0, len(scores), size))
    ranks[-1] = np.inf
    return best(ranks, count)


def attend(query: Array, keys: Array, values: Array, sinks: Array | float = -np.inf) -> Array:
    """A scaled query [H, D], over keys and values that are [n, D] or [n, H, D]."""
    by_head = "nhd" if keys.ndim == 3 else "nd"
    logits = np.einsum(f"hd,{by_head}->nh", query, keys, optimize=True)
    shares = np.exp(logits - logits.max(axis=0))
    shares /= shares.sum(axis=0) + np.exp(sinks - logits.max(axis=0))
    return np.asarray(np.einsum(f"nh,{by_head}->hd", shares, values, optimize=True))


def attention_error(out: Array, query: Array, rows: Array, sinks: Array | float = -np.inf) -> float:
    """Over a byte cache's rows, which a kernel may round to the query's dtype or keep exact."""
    return min(
        relative_error(out, attend(query, form, form[:, : out.shape[1]], sinks))
        for form in (rows, nearest_bfloat16(rows))
    )
