"""Other libraries on the same inputs. A peer is timed wherever it is installed and applies.

The calls are those of sgl-deep-gemm, sgl-flash-mla and flashinfer-python, at the releases that
indexattn.compat serves.
"""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

import indexattn

from .cases import Case
from .data import (
    INDEX_DIM,
    INDEX_ROW_BYTES,
    KV_ROW_BYTES,
    LATENT_DIM,
    PAGE_SIZE,
    ROPE_DIM,
    Arguments,
)
from .results import cpu_products
from .timing import Call
from .workloads.indexer import index_kind

_MATMUL_SIZE = 2048
_FLASH_MLA_HEADS = 64
_DEEP_GEMM_ROWS = 4


@dataclass(frozen=True)
class Peer:
    name: str
    operators: tuple[str, ...]
    device_types: tuple[str, ...]
    bind: Callable[[Case, Arguments], Call | None]
    """Prepares a call outside the timing, or gives None if the peer cannot serve the case."""
    modules: tuple[str, ...] = ()
    work_ratio: Callable[[Case], float] = lambda _: 1.0
    """The case's work over the call's, for a peer that stands for a rate."""

    def serves(self, case: Case, device: torch.device) -> bool:
        applies = case.operator in self.operators and device.type in self.device_types
        return applies and all(library(module) is not None for module in self.modules)


@functools.cache
def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def _cpu_product_dtype() -> torch.dtype:
    info = indexattn.info()
    return torch.float32 if cpu_products(info.name, info.tier) == "fp32" else torch.bfloat16


def _torch_topk(case: Case, arguments: Arguments) -> Call:
    return lambda: torch.topk(arguments["scores"], case.k, sorted=False)


def matmul() -> Call:
    a, b, product = torch.randn(3, _MATMUL_SIZE, _MATMUL_SIZE, dtype=_cpu_product_dtype())
    return lambda: torch.matmul(a, b, out=product)


def _share_of_matmul(case: Case) -> float:
    if case.operator == "index_scores":
        keys = case.context - (case.rows_each - 1) / 2
        products = keys * case.index_heads * INDEX_DIM
    else:
        products = min(case.k, case.context) * case.heads * (2 * LATENT_DIM + ROPE_DIM)
    return float(case.rows * products / _MATMUL_SIZE**3)


def _sdpa(case: Case, arguments: Arguments) -> Call | None:
    """On contiguous keys. In decode a group's heads are query rows, which is SDPA's fast form."""

    def by_head(tokens: Tensor) -> Tensor:
        return tokens.unflatten(0, (case.requests, -1)).transpose(1, 2).contiguous()

    if case.rows_each == case.context:
        inputs = [by_head(arguments[name]) for name in ("query", "key", "value")]
        return lambda: scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
    if case.rows_each > 1:
        return None
    keys, values = by_head(arguments["key_cache"]), by_head(arguments["value_cache"])
    query = arguments["query"].unflatten(1, (keys.shape[1], -1))
    return lambda: scaled_dot_product_attention(query, keys, values)


def _cudnn(case: Case, arguments: Arguments) -> Call | None:
    attend = _sdpa(case, arguments)

    def call() -> object:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return attend and attend()

    return attend and call


def _torch_layer(case: Case, arguments: Arguments) -> Call | None:
    select, attend, dtype = arguments["select"], arguments["attend"], _cpu_product_dtype()
    if case.rows_each > 1 or case.context % PAGE_SIZE or "bf16" in case.tags:
        return None

    def widen(codes: Tensor) -> Tensor:
        return codes.view(torch.float8_e4m3fn).to(dtype)

    def call() -> Tensor:
        table = select["page_table"].long()
        codes, scales = select["cache"][table].tensor_split([PAGE_SIZE * INDEX_DIM], dim=2)
        keys = widen(codes).view(case.requests, -1, INDEX_DIM)
        products = (keys @ widen(select["query"]).mT).relu_()
        scores = (products @ select["weights"].to(dtype)[:, :, None])[:, :, 0]
        scores = scores * scales.view(torch.float32).flatten(1)
        picks = scores.topk(min(case.k, case.context), sorted=False).indices
        rows = attend["cache"][table.gather(1, picks // PAGE_SIZE) * PAGE_SIZE + picks % PAGE_SIZE]
        codes, scales, rope = rows.tensor_split([LATENT_DIM, KV_ROW_BYTES - 2 * ROPE_DIM], dim=2)
        scales = scales.view(torch.float32).to(dtype)
        values = (widen(codes).unflatten(2, (scales.shape[2], -1)) * scales[..., None]).flatten(2)
        keys = torch.cat([values, rope.view(torch.bfloat16).to(dtype)], dim=2)
        return (attend["query"].to(dtype) @ keys.mT * attend["scale"]).softmax(2) @ values

    return call


def _flashinfer_topk(case: Case, arguments: Arguments) -> Call:
    return lambda: library("flashinfer").top_k_page_table_transform(
        arguments["scores"],
        arguments["page_table"],
        arguments["row_lens"],
        case.k,
        row_to_batch=arguments["row_requests"],
        page_size=PAGE_SIZE,
        out=arguments["slots"],
    )


def _deep_gemm(case: Case, arguments: Arguments) -> Call | None:
    deep_gemm, query, weights = library("deep_gemm"), arguments["query"], arguments["weights"]
    cache, table, lens = arguments["cache"], arguments["page_table"], arguments["row_lens"]
    if index_kind(case) != "fp8" or case.page != PAGE_SIZE or arguments["full_precision"]:
        return None
    if hasattr(deep_gemm, "set_pdl"):  # Dependent launch, which indexattn uses too.
        deep_gemm.set_pdl(True)
    if case.rows_each <= _DEEP_GEMM_ROWS:
        query, lens = query.unflatten(0, (case.requests, -1)), lens.view(case.requests, -1)
        cache = cache.view(-1, PAGE_SIZE, 1, INDEX_ROW_BYTES)
        plan = deep_gemm.get_paged_mqa_logits_metadata(lens, PAGE_SIZE, deep_gemm.get_num_sms())
        return lambda: deep_gemm.fp8_fp4_paged_mqa_logits(
            (query, None), cache, weights, lens, table, plan, case.width
        )
    if case.requests > 1:
        return None
    codes, scales = cache[table[0]].tensor_split([PAGE_SIZE * INDEX_DIM], dim=1)
    keys = (codes.reshape(-1, INDEX_DIM).view(query.dtype), scales.flatten().view(torch.float32))
    starts = torch.zeros_like(lens)
    return lambda: deep_gemm.fp8_fp4_mqa_logits(
        (query, None), keys, weights, starts, lens, case.width
    )


# A case's turns share one query, as indexattn's do, or it would be cold in L2 for the peer alone.
@functools.lru_cache(maxsize=1)
def _with_padded_heads(query: Tensor) -> Tensor:
    return pad(query, (0, 0, 0, -query.shape[1] % _FLASH_MLA_HEADS))


def _flash_mla(case: Case, arguments: Arguments) -> Call:
    flash_mla, cache, slots = library("flash_mla"), arguments["cache"], arguments["slots"]
    query, scale = _with_padded_heads(arguments["query"]), arguments["scale"]
    if "bf16" in case.tags:
        return lambda: flash_mla.flash_mla_sparse_fwd(query, cache[:, None], slots[:, None], scale)
    cache, plan = cache.view(-1, PAGE_SIZE, 1, KV_ROW_BYTES), flash_mla.get_mla_metadata()[0]
    query, slots = (rows.unflatten(0, (case.requests, -1)) for rows in (query, slots))
    return lambda: flash_mla.flash_mla_with_kvcache(
        query, cache, None, None, LATENT_DIM, plan, None, scale, False, True, slots, kv_format="V32"
    )


def _peers_in_a_row(case: Case, arguments: Arguments) -> Call | None:
    select = arguments["select"]
    score, attend = _deep_gemm(case, select), _flash_mla(case, arguments["attend"])
    if score is None:
        return None

    def call() -> object:
        _flashinfer_topk(case, {**select, "scores": score()})()
        return attend()

    return call


PEERS = [
    Peer("torch.topk", ("topk",), ("cpu", "cuda"), _torch_topk),
    Peer("SDPA", ("extend_attention",), ("cpu",), _sdpa),
    Peer("cuDNN", ("extend_attention",), ("cuda",), _cudnn),
    Peer("torch operators", ("layer",), ("cpu",), _torch_layer),
    Peer(
        "torch.matmul's rate",
        ("index_scores", "sparse_attention"),
        ("cpu",),
        lambda _case, _arguments: matmul(),
        work_ratio=_share_of_matmul,
    ),
    Peer("FlashInfer", ("topk",), ("cuda",), _flashinfer_topk, ("flashinfer",)),
    Peer("DeepGEMM", ("index_scores",), ("cuda",), _deep_gemm, ("deep_gemm",)),
    Peer("FlashMLA", ("sparse_attention",), ("cuda",), _flash_mla, ("flash_mla",)),
    Peer(
        "DeepGEMM + FlashInfer + FlashMLA",
        ("layer",),
        ("cuda",),
        _peers_in_a_row,
        ("deep_gemm", "flashinfer", "flash_mla"),
    ),
]
