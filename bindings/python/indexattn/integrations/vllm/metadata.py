"""A step's metadata. vLLM has a builder make it for each kind of cache, for all its layers."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadata,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)

import indexattn

from .._serving.faults import fault_log
from .._serving.layer import Step

# vLLM configures only the loggers below its own.
logger = init_logger("vllm.indexattn")


@dataclass
class Metadata(AttentionMetadata):
    common: CommonAttentionMetadata
    step: Step
    positions: torch.Tensor
    # What the cache holds: tokens again, or entries that each stand for a group of them. A row that
    # stores nothing has position and slot -1.
    held: Step
    held_positions: torch.Tensor
    slot_mapping: torch.Tensor


def metadata_of(cache_name: str) -> Any:
    """None in the run that measures memory."""
    by_cache = get_forward_context().attn_metadata
    return None if by_cache is None else by_cache[cache_name]


class Builder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True
    metadata_class = Metadata

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: Any
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        model = vllm_config.model_config
        # GLM-5.3-Flash adds the tokens of the open group to what it selects.
        self._k = (
            model.hf_text_config.index_topk + getattr(model.hf_text_config, "index_kpool", 1) - 1
        )
        self._max_model_len = model.max_model_len
        self.ratio = kv_cache_spec.tokens_per_state
        self.page_size = kv_cache_spec.block_size // self.ratio
        self.most_decode_rows = max_decode_query_len(vllm_config)
        self.most_rows = max(
            vllm_config.scheduler_config.max_num_batched_tokens,
            vllm_config.compilation_config.max_cudagraph_capture_size or 0,
        )
        # Graphs read these at fixed addresses.
        self._by_row = torch.zeros(8, self.most_rows, dtype=torch.int32, device=device)
        self._faults = fault_log(self._by_row.device, logger)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Any:
        common = common_attn_metadata
        rows = common.num_actual_tokens
        # A step of decodes may be captured, and replayed at any length.
        prefills = common.max_query_len > self.most_decode_rows
        row_lens, selected_lens, row_requests, positions, *of_entries = self._by_row[:, :rows]
        step = held = Step(
            row_lens,
            selected_lens,
            row_requests,
            page_table=common.block_table_tensor,
            max_row_len=common.max_seq_len if prefills else self._max_model_len,
            faults=self._faults.record,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
        )
        held_positions, slots = positions, common.slot_mapping[:rows]
        if self.ratio > 1:
            entry_lens, held_positions, slots, _ = of_entries
            longest = max(step.max_row_len // self.ratio, 1)
            held = dataclasses.replace(step, row_lens=entry_lens, max_row_len=longest)
        metadata = self.metadata_class(common, step, positions, held, held_positions, slots)
        self.describe(metadata)
        self._faults.step()
        return metadata

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        self.describe(metadata)

    def describe(self, metadata: Any) -> None:
        """Fills the metadata's tensors from the lengths that vLLM keeps on the device."""
        common, step = metadata.common, metadata.step
        entry_ids = self._by_row[-1, : step.rows]
        of_entries = {
            "ratio": self.ratio,
            "entry_lens": metadata.held.row_lens,
            "entry_ids": entry_ids,
            "entry_positions": metadata.held_positions,
        }
        indexattn.batch_metadata(
            common.seq_lens[: common.num_reqs],
            cu_extend_lens=common.query_start_loc[: common.num_reqs + 1],
            k=self._k,
            row_lens=step.row_lens,
            selected_lens=step.selected_lens,
            row_requests=step.row_requests,
            positions=metadata.positions,
            faults=step.faults,
            **(of_entries if self.ratio > 1 else {}),
        )
        if self.ratio > 1:
            indexattn.map_indices(
                entry_ids[:, None],
                page_table=step.page_table,
                page_size=self.page_size,
                row_requests=step.row_requests,
                slots=metadata.slot_mapping[:, None],
                faults=step.faults,
            )
