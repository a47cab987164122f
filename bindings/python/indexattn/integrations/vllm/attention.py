"""The attention back end: the KV store, and attention over the selected tokens."""

from typing import Any

import torch
from vllm.model_executor.layers.attention.sparse_mla_attention import SharedTopkIndicesBuffer
from vllm.platforms import current_platform
from vllm.v1.attention.backend import MLAAttentionImpl

import indexattn

from .._serving import refuse
from .._serving.faults import fault_log
from .metadata import Metadata, PagedBackend, logger


class Attention(MLAAttentionImpl, SharedTopkIndicesBuffer):
    """Reads the selected positions from vLLM's buffer, so layers share them as they do in vLLM."""

    is_sparse = True
    supports_pcp = False
    supports_dense_mha_prefill = False

    def __init__(
        self,
        *,
        num_heads: int,
        head_size: int,
        scale: float,
        sliding_window: int | None,
        kv_cache_dtype: str,
        indexer: Any,
        topk_indices_buffer: torch.Tensor,
        **_: Any,
    ) -> None:
        refuse({"sparse attention with a sliding window": sliding_window is not None})
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        self.init_topk_indices_buffer(indexer, topk_indices_buffer)
        self._faults = fault_log(topk_indices_buffer.device, logger).record
        on_gpu = current_platform.is_cuda()
        logger.info_once(
            "indexattn %s (%s) has taken over metadata, %s, selection and sparse attention.",
            indexattn.__version__,
            indexattn.info(topk_indices_buffer.device).tier,
            "index scores" if on_gpu else "both stores, the indexer",
        )

    def record_logical_topk_ready(self) -> None:
        """Selection and attention are on one stream, so there is nothing to order."""

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        *_: Any,
    ) -> None:
        if kv_cache.numel() == 0:  # The run that measures memory has no cache.
            return
        tokens = min(len(slot_mapping), len(kv_c_normed))
        indexattn.kv_store(
            kv_c_normed[:tokens],
            rope_key=k_pe[:tokens, 0],
            slots=slot_mapping[:tokens],
            cache=kv_cache,
            scale_format="pow2" if kv_cache.dtype == torch.uint8 else "linear",
            faults=self._faults,
        )

    def forward_mqa(
        self,
        q: tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: Metadata,
        layer: Any,
    ) -> tuple[torch.Tensor, None]:
        query, query_rope = q
        step, rows = attn_metadata.step, len(query)
        slots = indexattn.map_indices(
            self.topk_indices_buffer[:rows],
            page_table=step.page_table,
            page_size=kv_c_and_k_pe_cache.shape[1],
            row_requests=step.row_requests[:rows],
            faults=step.faults,
        )
        return step.attend(query, query_rope, kv_c_and_k_pe_cache, slots, self.scale), None


class Backend(PagedBackend):
    supported_kv_cache_dtypes = ("auto", "bfloat16", "float16", "fp8_ds_mla")

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return Attention

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True
