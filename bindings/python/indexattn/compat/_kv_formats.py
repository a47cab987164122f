"""Which cache_format FlashMLA's caches have. Several formats share a width."""

import warnings
from typing import Any

from torch import Tensor

from ._shared import UnservedError

SHARED_ROW_BYTES = 528  # Of V3.2's rows with no RoPE, and of V4.1's.

# FlashMLA's and SGLang's names. kv_format may also be one of ours.
_BY_NAME = {
    "V32": "fp8_blocks",
    "V32_NO_ROPE": "fp8_blocks",
    "V4": "fp8_planes",
    "V41": "mxfp8_planes",
    "V41_FP4": "nvfp4_planes",
    "V41_NEW": "mxfp8",
    "V41_FP4_NEW": "nvfp4",
}
_V4_HEAD_DIM = 512
_V4_ROW_BYTES = 584
_FP4_WITH_ROPE_ROW_BYTES = 352
_V41_BY_WIDTH = {SHARED_ROW_BYTES: "mxfp8", 288: "nvfp4"}
_SERVED = ("fp8_blocks",)


def _v41_format(width: int, planes: bool) -> str:
    return _V41_BY_WIDTH[width] + ("_planes" if planes else "")


def _unnamed_format(width: int, head_dim: int, use_legacy: bool | None) -> str:
    if width == _V4_ROW_BYTES:
        return "fp8_planes"
    if width == _FP4_WITH_ROPE_ROW_BYTES and head_dim > _V4_HEAD_DIM:
        raise UnservedError(f"a k_cache of {width}-byte rows, fp4 with an fp8 RoPE, is not served")
    if head_dim != _V4_HEAD_DIM or width not in _V41_BY_WIDTH:
        return "fp8_blocks"
    if use_legacy is not None:
        return _v41_format(width, planes=use_legacy)
    if width != SHARED_ROW_BYTES:
        raise ValueError(
            f"flash_mla_with_kvcache: a k_cache of {width}-byte rows needs kv_format: "
            "'V41_FP4_NEW' if each row's scales follow it, 'V41_FP4' if they end its page"
        )
    warnings.warn(
        f"flash_mla_with_kvcache reads {width}-byte rows as kv_format='V32_NO_ROPE' (fp8_blocks). "
        "DeepSeek-V4.1's rows have the same width: for them pass kv_format='V41_NEW' (mxfp8) if "
        "each row's scales follow it, or 'V41' (mxfp8_planes) if they end its page.",
        stacklevel=5,
    )
    return "fp8_blocks"


def cache_format(
    k_cache: Tensor, head_dim: int, kv_format: str | None, use_legacy: bool | None
) -> Any:
    """The format that kv_format names, or else the one that FlashMLA's chosen kernels read."""
    if k_cache.element_size() != 1:
        if kv_format is not None:
            raise ValueError(
                f"flash_mla_with_kvcache: kv_format is for caches of bytes, not {k_cache.dtype}"
            )
        return "fp8_blocks"  # The default, which a cache of floats ignores.
    width = k_cache.shape[-1]
    if kv_format is None:
        chosen = _unnamed_format(width, head_dim, use_legacy)
    else:
        chosen = _BY_NAME.get(kv_format.upper(), kv_format)
    if chosen not in _SERVED:
        named = f"a k_cache of {width}-byte rows" if kv_format is None else f"{kv_format=}"
        raise UnservedError(f"{named} is not served")
    return chosen
