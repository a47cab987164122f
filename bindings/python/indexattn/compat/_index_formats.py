"""DeepGEMM's mx queries and keys, as index_scores takes them.

fp4 codes are int8 there, and the e8m0 scales of a row are the first bytes of one int32.
"""

from typing import Any

import torch
from torch import Tensor

from ._shared import UnservedError

_FORMATS = {
    "torch.int8": "mxfp4",
    "torch.float4_e2m1fn_x2": "mxfp4",
    "torch.float8_e4m3fn": "mxfp8",
}
_GROUP_BYTES = {"mxfp4": 16, "mxfp8": 32}  # Of the 32 codes that share a scale.
_PACKED_SCALES = 4


def _unpacked(name: str, codes: Tensor, scales: Tensor) -> tuple[str, Tensor, Tensor]:
    """The format, and the codes and the scales as bytes."""
    index_format = _FORMATS.get(str(codes.dtype))
    if index_format is None or scales.dtype != torch.int32:
        raise UnservedError(
            f"with mx scales, {name} must be (int8 for fp4 or float8_e4m3fn, int32), "
            f"got ({codes.dtype}, {scales.dtype})"
        )
    groups = codes.shape[-1] // _GROUP_BYTES[index_format]
    return index_format, codes.view(torch.uint8), scales[..., None].view(torch.uint8)[..., :groups]


def query_arguments(codes: Tensor, scales: Tensor | None) -> dict[str, Any]:
    if scales is None:
        return {"query": codes}
    index_format, codes, scales = _unpacked("q", codes, scales)
    return {"query": codes, "query_scales": scales, "index_format": index_format}


def flat_key_arguments(query: dict[str, Any], codes: Tensor, scales: Tensor) -> dict[str, Any]:
    if "index_format" in query:
        index_format, codes, scales = _unpacked("kv", codes, scales)
        if index_format != query["index_format"]:
            raise UnservedError(f"q is {query['index_format']}, but kv is {index_format}")
    return {"keys": codes, "key_scales": scales}


def paged_keys(query: dict[str, Any], cache: Tensor) -> Tensor:
    """The cache itself. Under 128 dims it pads each key's mx scales, and a copy leaves that out."""
    code_bytes = query["query"].shape[-1]
    groups = query["query_scales"].shape[-1] if "index_format" in query else _PACKED_SCALES
    if groups == _PACKED_SCALES or cache.shape[2:] != (1, code_bytes + _PACKED_SCALES):
        return cache
    page_size = cache.shape[1]
    codes, scales = cache.flatten(1).tensor_split([page_size * code_bytes], dim=1)
    return torch.cat([codes, scales.unflatten(1, (page_size, -1))[..., :groups].flatten(1)], 1)
