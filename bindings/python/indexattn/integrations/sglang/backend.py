"""The `dsa` attention back end: a step's metadata, the KV store and attention."""

import dataclasses
import functools
import logging
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool
from sglang.srt.runtime_context import get_exec, get_parallel, get_spec

import indexattn

from .._serving import refuse
from .._serving.faults import fault_log
from .._serving.layer import Step
from .._serving.prefill import Prefill, Shape, attend_over_latents, prefill_requests

logger = logging.getLogger("sglang.indexattn")


@functools.cache
def _announce(device: torch.device) -> None:
    logger.info(
        "indexattn %s (%s) has taken over metadata, both stores, the indexer, selection and"
        " sparse attention. Prefills run without CUDA graphs.",
        indexattn.__version__,
        indexattn.info(device).tier,
    )


class Backend(AttentionBackend):
    """The indexer gives it slots, which SGLang also hands to the layers that share a selection."""

    needs_cpu_seq_lens = False
    extend_dummy_seqs_capped_by_req_pool = True
    plans_padded_extend_rows = True
    forward_metadata: Step
    prefill: Prefill | None = None
    indices: torch.Tensor | None = (
        None  # The latest indexer's positions, if the prefill needs them.
    )

    def __init__(
        self,
        model_runner: Any,
        skip_prefill: bool = False,
        seed_dsa_topk_from_draft_extend: bool = False,
    ) -> None:
        super().__init__()
        pool = self.token_to_kv_pool = model_runner.token_to_kv_pool
        refuse(
            {
                f"the KV pool {type(pool).__name__}": type(pool) is not DSATokenToKVPool,
                "drafts that share a selection under --disaggregation-mode": (
                    seed_dsa_topk_from_draft_extend
                    and model_runner.server_args.disaggregation_mode != "null"
                ),
            }
        )
        self.req_to_token_pool = model_runner.req_to_token_pool
        self.kv_cache_dtype = model_runner.kv_cache_dtype
        self._req_to_token = self.req_to_token_pool.req_to_token
        config, parallel = model_runner.model_config.hf_config, get_parallel()
        heads = config.num_attention_heads // parallel.attn_tp_size
        self._shape = Shape.of(config, heads, byte_cache=pool.dsa_kv_cache_store_fp8)
        self._draft_tokens = get_spec().speculative_num_draft_tokens or 0
        self._draft_extend_len = self._req_to_token.new_full((1,), self._draft_tokens)
        self._batch_invariant = get_exec().deterministic.enable_deterministic_inference
        # A stage of a pipeline may begin with a selection that it got as slots alone.
        self._always_direct = self._batch_invariant or parallel.pp_size > 1
        self._faults = fault_log(self._req_to_token.device, logger)
        _announce(self._req_to_token.device)

    # Metadata

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self.forward_metadata = self.describe(forward_batch, *self._layout(forward_batch))
        self.prefill = self._plan_prefill(forward_batch)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self._graph_buffers = self._buffers(max_bs, max_num_tokens, self._req_to_token.shape[1])

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        layout = self._layout(forward_batch, for_graph=True)
        self.forward_metadata = self.describe(forward_batch, *layout, for_graph=True)
        self.prefill = None

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def update_verify_buffers_to_fill_after_draft(self, *_: Any) -> None:
        """A chain of drafts needs no mask."""

    def _layout(self, batch: Any, for_graph: bool = False) -> tuple[int, dict[str, Any]]:
        """The step's rows, and the arguments that tell batch_metadata its mode."""
        mode, requests = batch.forward_mode, batch.batch_size
        if mode.is_decode_or_idle():
            return requests, {}
        if mode.is_target_verify():
            return requests * self._draft_tokens, {"draft_tokens": self._draft_tokens}
        if for_graph:  # Draft-extend, the one graph that extends.
            lens = self._draft_extend_len.expand(requests)
            return requests * self._draft_tokens, {"extend_lens": lens}
        return len(batch.out_cache_loc), {"extend_lens": batch.extend_seq_lens}

    def _buffers(self, requests: int, rows: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        pages = -(-length // self.token_to_kv_pool.page_size)
        return self._req_to_token.new_empty(3, rows), self._req_to_token.new_empty(requests, pages)

    def describe(
        self, batch: Any, rows: int, mode: dict[str, Any], for_graph: bool = False
    ) -> Step:
        requests, longest = batch.batch_size, self._req_to_token.shape[1]
        if batch.forward_mode.is_extend_without_speculative() and requests:
            longest = int(batch.seq_lens_cpu.max())
        by_row, table = self._graph_buffers if for_graph else self._buffers(requests, rows, longest)
        row_lens, selected_lens, row_requests = by_row[:, :rows]
        step = Step(
            row_lens,
            selected_lens,
            row_requests,
            page_table=table[:requests],
            max_row_len=longest,
            faults=self._faults.record,
            batch_invariant=self._batch_invariant,
        )
        indexattn.batch_metadata(
            batch.seq_lens[:requests],
            request_ids=batch.req_pool_indices[:requests],
            req_to_token=self._req_to_token,
            k=self._shape.k,
            page_size=self.token_to_kv_pool.page_size,
            trim_tables=True,
            row_lens=row_lens,
            selected_lens=selected_lens,
            row_requests=row_requests,
            page_table=step.page_table,
            faults=step.faults,
            **mode,
        )
        self._faults.step()
        return step

    def _plan_prefill(self, batch: Any) -> Prefill | None:
        if self._always_direct or not batch.forward_mode.is_extend_without_speculative():
            return None
        chunks, contexts = list(batch.extend_seq_lens_cpu), batch.seq_lens_cpu.tolist()
        requests = prefill_requests(chunks, most_decode_rows=1)
        if requests is None:
            return None
        # SGLang gives all the rows of a step one form of query.
        can_project = requests == slice(0, len(chunks))
        device = self._req_to_token.device.type
        path = self._shape.path(chunks[requests], contexts[requests], can_project, device)
        if path == "direct":
            return None
        return Prefill(
            self.forward_metadata,
            self._shape,
            path == "dense",
            requests,
            host_lens=(chunks, contexts),
            device_lens=(batch.extend_seq_lens, batch.seq_lens),
            page_size=self.token_to_kv_pool.page_size,
        )

    def step_of(self, rows: int) -> Step:
        """Data-parallel attention may pad a batch after its metadata was made."""
        step = self.forward_metadata
        if rows == step.rows:
            return step
        pad = functools.partial(torch.nn.functional.pad, pad=(0, rows - step.rows))
        return dataclasses.replace(
            step,
            row_lens=pad(step.row_lens),
            selected_lens=pad(step.selected_lens),
            row_requests=pad(step.row_requests, value=-1),
        )

    # Attention

    @property
    def use_mha(self) -> bool:
        """The model then calls prepare_prefill_qkv, and attends with what that returns."""
        return self.prefill is not None and self.prefill.dense

    def _cache(self, layer: Any) -> torch.Tensor:
        cache = self.token_to_kv_pool.get_key_buffer(layer.layer_id)
        return cache.view(torch.uint8) if self._shape.byte_cache else cache

    def _store(self, latent: torch.Tensor, rope_key: torch.Tensor, layer: Any, batch: Any) -> None:
        indexattn.kv_store(
            latent,
            rope_key=rope_key,
            slots=batch.out_cache_loc,
            cache=self._cache(layer),
            scale_format="pow2" if self.token_to_kv_pool.kv_scale_ue8m0 else "linear",
            faults=self._faults.record,
        )

    def prepare_prefill_qkv(
        self,
        *,
        q: torch.Tensor,
        q_pe: torch.Tensor,
        kv_a: torch.Tensor,
        k_pe: torch.Tensor,
        positions: torch.Tensor,
        layer: Any,
        forward_batch: Any,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        assert self.prefill
        q[..., self._shape.plain_dim :], k_pe = layer.rotary_emb(positions, q_pe, k_pe)
        self._store(kv_a, k_pe, layer, forward_batch)
        return q, *self.prefill.project(self._cache(layer), layer.kv_b_proj, q.dtype)

    def forward_extend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        q_rope: torch.Tensor | None = None,
        k_rope: torch.Tensor | None = None,
        topk_indices: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if self.prefill and self.prefill.dense:
            out = q.new_empty(len(q), *v.shape[1:])
            self.prefill.attend_densely(q, k, v, self.indices, layer.scaling, out)
            out[self.prefill.rows.stop :] = 0  # Padding.
            return out
        if save_kv_cache:
            self._store(k, k_rope, layer, forward_batch)
        step, cache = self.step_of(len(q)), self._cache(layer)
        return attend_over_latents(
            step, self.prefill, q, q_rope, cache, layer.scaling, self.indices, topk_indices
        )

    forward_decode = forward_extend


class DraftSteps:
    """The back ends of a chain's decodes. Decode j sees what row j of a verify step would."""

    needs_cpu_seq_lens = False
    runner_ids = None

    def __init__(
        self,
        model_runner: Any,
        topk: int,
        speculative_num_steps: int,
        seed_dsa_topk_from_draft_extend: bool = False,
    ) -> None:
        self.attn_backends = [Backend(model_runner) for _ in range(speculative_num_steps - 1)]

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self._describe(forward_batch, for_graph=False)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self.attn_backends[0].init_cuda_graph_state(max_bs, max_bs * len(self.attn_backends))

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        self._describe(forward_batch, for_graph=True)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        """All is done before the replay."""

    def _describe(self, batch: Any, for_graph: bool) -> None:
        count = len(self.attn_backends)
        rows, mode = batch.batch_size * count, {"draft_tokens": count}
        chain = self.attn_backends[0].describe(batch, rows, mode, for_graph)
        for j, backend in enumerate(self.attn_backends):
            backend.forward_metadata = dataclasses.replace(
                chain,
                row_lens=chain.row_lens[j::count],
                selected_lens=chain.selected_lens[j::count],
                row_requests=chain.row_requests[j::count],
            )
