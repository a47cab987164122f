"""A step's metadata, which attention's layers and the indexer's each get from a builder."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadata,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MultipleOf,
    max_decode_query_len,
)

import indexattn

from .._serving.faults import fault_log
from .._serving.layer import Step

# vLLM configures only the loggers below its own.
logger = init_logger("vllm.indexattn")

PAGE_MULTIPLE = 64


@dataclass
class Metadata(AttentionMetadata):
    step: Step
    slot_mapping: torch.Tensor
    common: CommonAttentionMetadata
    # vLLM's layers read these. Their "decodes" are the rows that attend over latents.
    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    num_prefills: int = 0
    prefill: Any = None
    shardq: None = None


class Builder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: Any
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._k = vllm_config.model_config.hf_text_config.index_topk
        self._max_model_len = vllm_config.model_config.max_model_len
        self._max_decode_rows = max_decode_query_len(vllm_config)
        # Graphs read these at fixed addresses.
        most_rows = max(
            vllm_config.scheduler_config.max_num_batched_tokens,
            vllm_config.compilation_config.max_cudagraph_capture_size or 0,
        )
        self._rows = torch.zeros(3, most_rows, dtype=torch.int32, device=device)
        self._faults = fault_log(self._rows.device, logger)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Metadata:
        common = common_attn_metadata
        rows = common.num_actual_tokens
        # A step of decodes may be captured, and replayed at any length.
        prefills = common.max_query_len > self._max_decode_rows
        row_lens, selected_lens, row_requests = self._rows[:, :rows]
        step = Step(
            row_lens,
            selected_lens,
            row_requests,
            page_table=common.block_table_tensor,
            max_row_len=common.max_seq_len if prefills else self._max_model_len,
            faults=self._faults.record,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
        )
        metadata = Metadata(step, common.slot_mapping, common, rows, rows, common.num_reqs)
        self._describe_rows(metadata)
        self._faults.step()
        return metadata

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        self._describe_rows(metadata)

    def _describe_rows(self, metadata: Metadata) -> None:
        common, step = metadata.common, metadata.step
        indexattn.batch_metadata(
            common.seq_lens[: common.num_reqs],
            extend_lens=common.query_start_loc[: common.num_reqs + 1].diff(),
            k=self._k,
            row_lens=step.row_lens,
            selected_lens=step.selected_lens,
            row_requests=step.row_requests,
            faults=step.faults,
        )


class PagedBackend(AttentionBackend):
    """What the back ends of the two caches have in common."""

    supported_dtypes = (torch.bfloat16, torch.float16, torch.float32)

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(PAGE_MULTIPLE)]

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True
