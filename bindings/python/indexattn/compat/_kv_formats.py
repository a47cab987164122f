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
_OURS = {*_BY_NAME.values(), "fp8_plain"}
_RELEASED = "fp8_blocks"  # Also the default, which a cache of floats ignores.
_V4_HEAD_DIM = 512
_V4_ROW_BYTES = 584
_FP4_WITH_ROPE_ROW_BYTES = 352
# FlashMLA's names for V4.1's rows, with their scales in planes. With _NEW they are interleaved.
_V41_BY_WIDTH = {SHARED_ROW_BYTES: "V41", 288: "V41_FP4"}
_IN_PLANES = {"mxfp8": False, "nvfp4": False, "mxfp8_planes": True, "nvfp4_planes": True}


def _named(argument: str, name: str, cache: Tensor) -> str:
    if cache.element_size() != 1:
        raise ValueError(
            f"flash_mla_with_kvcache: {argument} is for caches of bytes, not {cache.dtype}"
        )
    chosen = _BY_NAME.get(name.upper(), name)
    if chosen not in _OURS:
        raise UnservedError(f"{argument}={name!r} is none of {', '.join(_BY_NAME)}")
    return chosen


def _by_width(cache: Tensor, head_dim: int, planes: bool | None) -> str | None:
    """None where several formats have the cache's width, and `planes` does not choose."""
    width = cache.shape[-1] if cache.element_size() == 1 else 0
    if width == _FP4_WITH_ROPE_ROW_BYTES and head_dim > _V4_HEAD_DIM:
        raise UnservedError(f"a cache of {width}-byte rows, fp4 with an fp8 RoPE, is not served")
    if width == _V4_ROW_BYTES:
        return "fp8_planes"
    if head_dim != _V4_HEAD_DIM or width not in _V41_BY_WIDTH:
        return _RELEASED
    return None if planes is None else _BY_NAME[_V41_BY_WIDTH[width] + ("" if planes else "_NEW")]


def _how_to_name(argument: str, cache: Tensor) -> str:
    name = _V41_BY_WIDTH[cache.shape[-1]]
    return (
        f"DeepSeek-V4.1's rows of {cache.shape[-1]} bytes need {argument}='{name}_NEW' "
        f"({_BY_NAME[name + '_NEW']}) if each row's scales follow it, or '{name}' "
        f"({_BY_NAME[name]}) if they end its page"
    )


def cache_format(
    k_cache: Tensor, head_dim: int, kv_format: str | None, use_legacy: bool | None, alone: bool
) -> Any:
    """The format that kv_format names, or else the one that FlashMLA's chosen kernels read."""
    if kv_format is not None:
        return _named("kv_format", kv_format, k_cache)
    if chosen := _by_width(k_cache, head_dim, planes=use_legacy):
        return chosen
    advice = _how_to_name("kv_format", k_cache)
    if k_cache.shape[-1] != SHARED_ROW_BYTES or not alone:
        raise ValueError(f"flash_mla_with_kvcache: {advice}")
    warnings.warn(
        f"flash_mla_with_kvcache reads these rows as kv_format='V32_NO_ROPE' ({_RELEASED}). "
        f"{advice}.",
        stacklevel=4,
    )
    return _RELEASED


def extra_cache_format(
    caches: tuple[Tensor, Tensor],
    head_dim: int,
    main_format: str,
    extra_kv_format: str | None,
    use_legacy: bool | None,
) -> Any:
    """The format that is named, or else k_cache's own, or its sibling of the other width."""
    k_cache, extra = caches
    if extra_kv_format is not None:
        return _named("extra_kv_format", extra_kv_format, extra)
    if (extra.shape[-1], extra.element_size()) == (k_cache.shape[-1], k_cache.element_size()):
        return main_format
    if chosen := _by_width(extra, head_dim, planes=_IN_PLANES.get(main_format, use_legacy)):
        return chosen
    raise ValueError(f"flash_mla_with_kvcache: {_how_to_name('extra_kv_format', extra)}")
