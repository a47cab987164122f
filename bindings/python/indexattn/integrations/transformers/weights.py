"""A module's norms and weights, in the forms that the operators take."""

from typing import Any

import torch
from torch import Tensor

import indexattn

_WIDEST_HEAD = 1024  # That norm_rope takes.

# transformers' RMS norms, whose gamma is the weight or one more than the weight.
_PLAIN_NORMS = {
    f"{family}RMSNorm"
    for family in (
        *("AXK2", "DeepseekV32", "DeepseekV4", "Dots3Note", "Glm5NextText", "GlmMoeDsa"),
        *("HYV4", "MistralLarge4"),
    )
}
_ZERO_CENTRED_NORMS = {
    f"{family}RMSNorm" for family in ("MiniMaxM3VL", "Qwen4Text", "Qwen4ExpText", "Qwen4MoeText")
}


def _rms_options(norm: Any) -> dict[str, Any]:
    """Empty for a norm of any other class."""
    name = type(norm).__name__ if type(norm).__module__.startswith("transformers.models.") else ""
    if name in _PLAIN_NORMS:
        return {"rms": True, "gamma": norm.weight, "eps": norm.variance_epsilon}
    if name in _ZERO_CENTRED_NORMS:
        return {"rms": True, "gamma": 1 + norm.weight.float(), "eps": norm.eps}
    if name == "DeepseekV4UnweightedRMSNorm":
        return {"rms": True, "eps": norm.variance_epsilon}
    return {}


def turn(rows: Tensor, norm: Any = None, out: Tensor | None = None, **rotation: Any) -> Tensor:
    """An RMS norm and then RoPE, in one kernel. A replaced or offloaded norm is called as it is."""
    options = _rms_options(norm)
    if norm is not None and (not options or options.get("gamma", rows).is_meta):
        rows, options = norm(rows).to(rows.dtype), {}
    elif options and rows.shape[-1] > _WIDEST_HEAD:  # The queries' low-rank rows, in most models.
        gamma = options["gamma"].to(rows.dtype)
        normed = torch.nn.functional.rms_norm(rows, gamma.shape, gamma, options["eps"])
        rows, options = normed.to(rows.dtype), {}
    if not options and not rotation:
        return rows if out is None else out.copy_(rows)
    return indexattn.norm_rope(rows, out=out, **options, **rotation)


def normed_key(key: Tensor, norm: Any) -> dict[str, Any]:
    """index_key's `key`, and the arguments that apply a LayerNorm or an RMS norm to it."""
    options = _rms_options(norm)
    if type(norm) is torch.nn.LayerNorm:
        options = {"gamma": norm.weight, "beta": norm.bias, "eps": norm.eps}
    if options and not norm.weight.is_meta:
        return {"key": key, **options}
    return {"key": norm(key.to(norm.weight.dtype)).to(key.dtype)}


def parameter(module: Any, name: str) -> Tensor:
    """Of a module that is never called, so that accelerate would not fetch it once offloaded."""
    if not getattr(module, name).is_meta:
        return getattr(module, name)
    from accelerate.utils import align_module_device

    with align_module_device(module):
        return getattr(module, name).detach()


def matrix(linear: Any, like: Tensor) -> Tensor:
    """A quantised, adapted or offloaded layer gives its matrix by mapping the identity."""
    if type(linear) is torch.nn.Linear and linear.weight.device == like.device:
        return linear.weight
    return linear(torch.eye(linear.in_features, dtype=like.dtype, device=like.device)).T
