"""The peers' releases that the drop-ins serve, and how their call forms differ.

A drop-in's own signature is its newest peer's. Every other form that it answers to is listed here.
"""

import functools
import importlib.metadata
import inspect
import numbers
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import numpy
from torch import Tensor

from ._shared import UnservedError

Function = TypeVar("Function", bound=Callable[..., Any])

RELEASES = {
    "flashinfer-python": "0.7.8",
    "sgl-deep-gemm": "0.2.5",
    "sgl-flash-mla": "1.0.0",
    "sglang": "1.0.1",
    "sglang-kernel": "0.4.10",
    "vllm": "0.36.0",
}

# The distributions whose functions each module stands in for.
_PEERS = {
    "deep_gemm": ("vllm", "sgl-deep-gemm"),
    "flash_mla": ("sgl-flash-mla", "vllm"),
    "flashinfer": ("flashinfer-python",),
    "sglang": ("sglang", "sglang-kernel"),
}


@dataclass(frozen=True)
class Order:
    """The `names` of the positional arguments from `start` on, in a call where they `fit`."""

    start: int
    fit: Callable[..., bool]
    names: str
    implies: Mapping[str, object] = field(default_factory=dict)


def _is_number(first: object, *_: object) -> bool:
    return isinstance(first, numbers.Real | numpy.bool_)


def _is_flag(first: object, second: object = None, *_: object) -> bool:
    """A 0 or a 1 could be a width too, unless the width follows it."""
    return isinstance(first, bool | numpy.bool_) or (first in (0, 1) and _is_number(second))


def _is_width(first: object, *_: object) -> bool:
    return isinstance(first, numbers.Integral) and int(first) > 1


def _is_optional_tensor(first: object, *_: object) -> bool:
    return first is None or isinstance(first, Tensor)


# The first order that fits is taken. With none, the arguments are in the drop-in's own order.
ORDERS = {
    "deep_gemm.fp8_mqa_logits": [Order(5, _is_width, "max_seqlen_k")],
    "deep_gemm.fp8_fp4_mqa_logits": [
        Order(5, _is_flag, "clean_logits max_seqlen_k logits_dtype"),  # DeepGEMM 54e2261
        Order(6, _is_optional_tensor, "schedule_meta", {"clean_logits": False}),  # sgl-deep-gemm
        Order(5, _is_width, "max_seqlen_k logits_dtype schedule_meta", {"clean_logits": False}),
    ],
    "deep_gemm.fp8_fp4_paged_mqa_logits": [
        Order(7, _is_number, "clean_logits logits_dtype indices"),  # DeepGEMM 54e2261
        Order(7, _is_optional_tensor, "indices"),  # sgl-deep-gemm
    ],
    # vLLM's FlashMLA.
    "flash_mla.flash_mla_sparse_fwd": [Order(7, _is_optional_tensor, "out")],
    "flash_mla.flash_mla_with_kvcache": [
        Order(16, _is_optional_tensor, "out enable_batch_invariant")
    ],
    # SGLang 1.0, which puts the pools' scales after the pools.
    "sglang.extend_attention_cpu": [
        Order(
            6,
            _is_number,
            "k_buf_scale v_buf_scale req_to_token req_pool_indices seq_lens extend_seq_lens "
            "extend_start_loc max_len_extend sm_scale logit_cap is_cross_attn sliding_window_size "
            "encoder_lens sinks tree_mask is_causal",
        )
    ],
}

_PAGE_SIZE = {"real_page_size": "physical_page_size"}
_KEY_NORM = {"key": "k_input", "gamma": "weight", "beta": "bias"}

# Other names of parameters: those of vllm.utils.deep_gemm, and of SGLang before 1.0.
ALIASES = {
    "deep_gemm.fp8_fp4_mqa_logits": {
        "cu_seqlen_ks": "cu_seq_len_k_start",
        "cu_seqlen_ke": "cu_seq_len_k_end",
    },
    "deep_gemm.fp8_fp4_paged_mqa_logits": {
        "block_tables": "block_table",
        "schedule_metadata": "schedule_meta",
        "max_model_len": "max_context_len",
    },
    "deep_gemm.get_paged_mqa_logits_metadata": {"block_size": "block_kv"},
    "sglang.fused_dsa_decode_metadata": _PAGE_SIZE,
    "sglang.fused_dsa_draft_extend_metadata": _PAGE_SIZE,
    "sglang.fused_dsa_target_verify_metadata": _PAGE_SIZE,
    "sglang.fused_k_indexer_norm_rope": _KEY_NORM,
    "sglang.fused_k_indexer_norm_rope_store": _KEY_NORM,
}


def sglang_topk_backend(model_runner: Any) -> str:
    """SGLang 1.0 publishes its resolved settings in a module; before, the runner held them."""
    context, draft = sys.modules.get("sglang.srt.runtime_context"), model_runner.is_draft_worker
    if context is None:
        settings = model_runner.server_args
    else:
        settings = context.get_spec() if draft else context.get_exec().kernel
    name: str = settings.speculative_dsa_topk_backend if draft else settings.dsa_topk_backend
    return name


def _installed(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "none"


def _releases(module: str) -> str:
    served = (f"{name} {RELEASES[name]} (installed: {_installed(name)})" for name in _PEERS[module])
    return f"indexattn.compat.{module} serves {' and '.join(served)}"


def drop_in(function: Function) -> Function:
    """Makes a function take its other call forms, and name the releases in each refusal."""
    module, name = function.__module__.split(".")[2], function.__qualname__
    orders, aliases = ORDERS.get(f"{module}.{name}", []), ALIASES.get(f"{module}.{name}", {})
    parameters = inspect.signature(function).parameters
    known = set(parameters)
    positional = sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters.values())

    def unknown(what: str) -> TypeError:
        return TypeError(f"{name}: {what}; {_releases(module)}")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        moved = {}
        if not kwargs.keys() <= known:
            moved = {aliases[alias]: kwargs.pop(alias) for alias in aliases.keys() & kwargs.keys()}
            if not kwargs.keys() <= known:
                raise unknown(f"unknown argument {', '.join(sorted(kwargs.keys() - known))}")
        limit, count, reordered = positional, len(args), {}
        for order in orders:
            if count > order.start and order.fit(*args[order.start :]):
                names = order.names.split()
                reordered = dict(zip(names, args[order.start :], strict=False))
                args, limit = args[: order.start], order.start + len(names)
                kwargs = {**order.implies, **kwargs}
                break
        if count > limit:
            raise unknown(f"expected at most {limit} positional arguments, got {count}")
        try:
            return function(*args, **reordered, **moved, **kwargs)
        except UnservedError as error:
            raise NotImplementedError(f"{name}: {error}; {_releases(module)}") from None

    return cast("Function", call)
