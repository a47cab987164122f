"""The back end of attention over latents: the KV store, and attention to the selected tokens."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.sparse_mla_attention import SharedTopkIndicesBuffer
from vllm.v1.attention.backend import AttentionBackend, MLAAttentionImpl, MultipleOf
from vllm.v1.attention.backends.mla.sparse_utils import SparseMLAPrefillRoute

import indexattn

from .._serving import refuse
from .._serving.faults import fault_log
from .._serving.prefill import Prefill, Shape, attend_over_latents, prefill_requests
from . import metadata
from .metadata import logger

PAGE_MULTIPLE = 64
_STORED_ROPE_DIM = 64  # vLLM's rows of bytes keep room for RoPE in a model that has none.


@dataclass
class Metadata(metadata.Metadata):
    loaded: Prefill | None = None
    # vLLM's layers read the rest. Their "decodes" are the rows that attend over latents.
    num_actual_tokens: int = 0
    num_decode_tokens: int = 0
    num_decodes: int = 0
    num_prefills: int = 0
    prefill: Any = None
    shardq: None = None


class Builder(metadata.Builder):
    metadata_class = Metadata

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: Any
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        model = vllm_config.model_config
        heads = model.get_num_attention_heads(vllm_config.parallel_config)
        self._shape = Shape.of(model.hf_text_config, heads, kv_cache_spec.dtype == torch.uint8)
        self._can_project = not vllm_config.attention_config.sparse_mla_force_mqa

    def build(self, *arguments: Any, **more: Any) -> Metadata:
        built: Metadata = super().build(*arguments, **more)
        built.num_actual_tokens = built.num_decode_tokens = built.step.rows
        if built.common.max_query_len > self.most_decode_rows and not built.step.batch_invariant:
            built.loaded = self._plan_prefill(built)
        if built.loaded and built.loaded.dense:
            built.num_decode_tokens = built.loaded.rows.start
            built.prefill = SimpleNamespace(route=SparseMLAPrefillRoute.MASKED_MHA)
        return built

    def _plan_prefill(self, built: Metadata) -> Prefill | None:
        common = built.common
        chunks = common.query_start_loc_cpu.diff().tolist()
        contexts = common.seq_lens_cpu_upper_bound.tolist()  # They are exact for prefills.
        requests = prefill_requests(chunks, self.most_decode_rows)
        if requests is None:
            return None
        # vLLM gives unabsorbed queries to the step's last rows only.
        can_project = self._can_project and not any(chunks[requests.stop :])
        device = built.positions.device.type
        path = self._shape.path(chunks[requests], contexts[requests], can_project, device)
        if path == "direct":
            return None
        return Prefill(
            built.step,
            self._shape,
            path == "dense",
            requests,
            host_lens=(chunks, contexts),
            device_lens=(common.query_start_loc.diff(), common.seq_lens),
            page_size=self.page_size,
        )


class Attention(MLAAttentionImpl, SharedTopkIndicesBuffer):
    """Reads the selected positions from vLLM's buffer, so layers share them as they do in vLLM."""

    is_sparse = True
    supports_pcp = False
    supports_dense_mha_prefill = False  # It would have vLLM set up its own dense kernels.

    def __init__(
        self,
        *,
        num_heads: int,
        head_size: int,
        scale: float,
        sliding_window: int | None,
        kv_cache_dtype: str,
        kv_lora_rank: int,
        kv_b_proj: Any,
        indexer: Any,
        topk_indices_buffer: torch.Tensor,
        **_: Any,
    ) -> None:
        refuse({"sparse attention with a sliding window": sliding_window is not None})
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.kv_cache_dtype, self.kv_b_proj = kv_cache_dtype, kv_b_proj
        self.init_topk_indices_buffer(indexer, topk_indices_buffer)
        self._faults = fault_log(topk_indices_buffer.device, logger).record
        self._spare_rope = kv_cache_dtype == "fp8_ds_mla" and head_size == kv_lora_rank
        self._read_width = (
            indexattn.kv_row_bytes("fp8_blocks", kv_lora_rank, 0) if self._spare_rope else None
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
        if self._spare_rope:
            k_pe = k_pe.new_zeros(_STORED_ROPE_DIM).expand(tokens, -1)
        indexattn.kv_store(
            kv_c_normed[:tokens],
            rope_key=k_pe[:tokens] if k_pe.shape[-1] else None,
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
        cache = kv_c_and_k_pe_cache[..., : self._read_width]
        step, loaded, indices = attn_metadata.step, attn_metadata.loaded, self.topk_indices_buffer
        return attend_over_latents(step, loaded, *q, cache, self.scale, indices), None

    def forward_mha(
        self,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: Metadata,
        k_scale: torch.Tensor,
        output: torch.Tensor,
        output_scale: None = None,
    ) -> None:
        loaded, cache = attn_metadata.loaded, kv_c_and_k_pe_cache[..., : self._read_width]
        assert loaded
        keys, values = loaded.project(cache, self.kv_b_proj, q.dtype)
        out = output.view(len(output), self.num_heads, -1)
        loaded.attend_densely(q, keys, values, self.topk_indices_buffer, self.scale, out)


class Backend(AttentionBackend):
    supported_dtypes = (torch.bfloat16, torch.float16, torch.float32)
    supported_kv_cache_dtypes = ("auto", "bfloat16", "float16", "fp8_ds_mla")

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return Attention

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(PAGE_MULTIPLE)]

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False  # A prefill's rows are counted on the host.
