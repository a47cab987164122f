"""The narrow floats that NumPy lacks, as unsigned integers that hold their bits."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


def to_bfloat16(values: Array) -> Array:
    """Rounds toward zero, which is as good as any rule for making up data."""
    return (values.astype(np.float32, copy=False).view(np.uint32) >> 16).astype(np.uint16)


def nearest_bfloat16(values: Array) -> Array:
    """Finite values, rounded to even as kernels round them."""
    bits = values.astype(np.float32).view(np.uint32)
    return from_bfloat16((bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


def from_bfloat16(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32).astype(np.float64)


def _fp8_values() -> Array:
    codes = np.arange(256)
    exponent, fraction = (codes >> 3) & 15, (codes & 7) / 8
    magnitude = np.where(exponent == 0, fraction * 2.0**-6, (1 + fraction) * 2.0 ** (exponent - 7))
    magnitude[(codes & 127) == 127] = np.nan
    return np.where(codes < 128, magnitude, -magnitude)


_FP8_VALUES = _fp8_values()


def from_fp8(codes: Array) -> Array:
    values: Array = _FP8_VALUES[codes]
    return values


_FP4_VALUES = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()


def from_fp4(pairs: Array) -> Array:
    """Two numbers from each byte, its low half first."""
    codes = np.stack([pairs & 15, pairs >> 4], axis=-1)
    values: Array = _FP4_VALUES[codes.reshape(*pairs.shape[:-1], 2 * pairs.shape[-1])]
    return values


def from_e8m0(scales: Array) -> Array:
    return np.where(scales == 255, np.nan, 2.0 ** (scales.astype(np.int32) - 127))
