"""DeepSeek-V4's layer, between vLLM's projections. All of it works on vLLM's own caches."""

from dataclasses import dataclass
from typing import Any, Final

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture

import indexattn

from . import metadata
from .indexer import count_scratch
from .metadata import metadata_of

_FORMAT: Final = "fp8_planes"
_SELECTED_RATIO = 4  # Layers with larger groups have no indexer, and see every entry.


@dataclass
class Metadata(metadata.Metadata):
    seen_slots: torch.Tensor | None = None
    seen_lens: torch.Tensor | None = None


class Builder(metadata.Builder):
    """For the window's pool and the entries'. It lists what a row sees without selecting."""

    metadata_class = Metadata

    def __init__(self, *arguments: Any, **more: Any) -> None:
        super().__init__(*arguments, **more)
        model = self.vllm_config.model_config
        if self.ratio == 1:
            self._widest = model.hf_config.sliding_window
        elif self.ratio == _SELECTED_RATIO:
            self._widest = 0
        else:
            self._widest = max(model.max_model_len // self.ratio, 1)
        options = {"dtype": torch.int32, "device": self.device}
        self._slots = torch.zeros(self.most_rows, self._widest, **options)
        self._lens = torch.zeros(self.most_rows, **options)

    def describe(self, built: Metadata) -> None:
        super().describe(built)
        if not self._widest:
            return
        held = built.held
        width = min(self._widest, held.max_row_len)
        built.seen_slots, built.seen_lens = (
            self._slots[: held.rows, :width],
            self._lens[: held.rows],
        )
        indexattn.expand_indices(
            held.row_lens,
            window=width,
            page_table=held.page_table,
            page_size=self.page_size,
            row_requests=held.row_requests,
            slots=built.seen_slots,
            selected_lens=built.seen_lens,
            faults=held.faults,
        )


def prepare_and_attend(
    layer: Any,
    hidden_states: torch.Tensor,
    query_latent: torch.Tensor,
    row: torch.Tensor,
    query_latent_scale: None,
    values_and_gates: torch.Tensor | None,
    index_values_and_gates: torch.Tensor | None,
    head_weights: torch.Tensor | None,
    positions: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """For _prepare_and_attn. vLLM has normed `row`, and turns `out` back as it projects it."""
    query = layer.wq_b(query_latent).view(out.shape)
    indexer, index_query = layer.indexer, None
    if indexer is not None:
        index_query = indexer.wq_b(query_latent)[0].view(-1, indexer.n_head, indexer.head_dim)
    _store_and_attend(
        layer, query, row, values_and_gates, index_query, index_values_and_gates, head_weights, out
    )


@eager_break_during_capture
def _store_and_attend(
    layer: Any,
    query: torch.Tensor,
    row: torch.Tensor,
    values_and_gates: torch.Tensor | None,
    index_query: torch.Tensor | None,
    index_values_and_gates: torch.Tensor | None,
    head_weights: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    window = metadata_of(layer.swa_cache_layer.prefix)
    if window is None:
        count_scratch(out)
        out.zero_()
        return
    step, window_cache = window.step, layer.swa_cache_layer.kv_cache
    query, row = query[: step.rows], row[: step.rows]
    turn = _turn(layer, window.positions)
    indexattn.norm_rope(query, rms=True, eps=layer.eps, out=query, faults=step.faults, **turn)
    _store(row, window, window_cache, **turn)

    second_pool = {}
    if layer.compressor is not None:
        entries = metadata_of(layer.prefix)
        compressed, norm = _compress(layer.compressor, values_and_gates)
        _store(compressed, entries, layer.kv_cache, **norm, **_turn(layer, entries.held_positions))
        slots = entries.seen_slots
        if layer.indexer is not None:
            indices = _select(layer, index_query, index_values_and_gates, head_weights)
            slots = entries.step.slots_of(indices, layer.kv_cache.shape[1], slice(None))
        second_pool = {
            "extra_cache": layer.kv_cache,
            "extra_cache_format": _FORMAT,
            "extra_slots": slots,
            "extra_lens": entries.seen_lens,
        }
    indexattn.sparse_attention(
        query,
        cache=window_cache,
        cache_format=_FORMAT,
        slots=window.seen_slots,
        selected_lens=window.seen_lens,
        sinks=layer.attn_sink,
        scale=layer.scale,
        value_dim=layer.head_dim,
        batch_invariant=step.batch_invariant,
        out=out[: step.rows],
        faults=step.faults,
        **second_pool,
    )


def _turn(layer: Any, positions: torch.Tensor) -> dict[str, Any]:
    cos_sin = layer.rotary_emb.cos_sin_cache
    return {"cos_sin": cos_sin, "positions": positions, "rope": "interleaved", "rope_last": True}


def _store(rows: torch.Tensor, pool: Metadata, cache: torch.Tensor, **norm_and_turn: Any) -> None:
    faults = pool.step.faults
    turned = indexattn.norm_rope(rows, out=torch.empty_like(rows), faults=faults, **norm_and_turn)
    indexattn.kv_store(
        turned, slots=pool.slot_mapping, cache=cache, cache_format=_FORMAT, faults=faults
    )


def _compress(compressor: Any, values_and_gates: Any) -> tuple[torch.Tensor, dict[str, Any]]:
    """The entry of each row that closes a group, and the arguments of its norm."""
    state, pages = metadata_of(compressor.state_cache.prefix), compressor.state_cache.kv_cache
    values, gates = values_and_gates[: state.step.rows].chunk(2, dim=1)
    value_state, gate_state = pages.chunk(2, dim=2)
    entries = indexattn.compress(
        values,
        # vLLM's state holds the gates with their bias added.
        gate=gates + compressor.ape[state.positions % compressor.compress_ratio],
        ratio=compressor.compress_ratio,
        overlap=compressor.overlap,
        positions=state.positions,
        row_requests=state.step.row_requests,
        state_table=state.step.page_table,
        state_span=pages.shape[1],
        value_state=value_state,
        gate_state=gate_state,
        out=values.new_empty(len(values), compressor.head_dim),
        faults=state.step.faults,
    )
    return entries, {"rms": True, "gamma": compressor.norm.weight, "eps": compressor.rms_norm_eps}


def _select(layer: Any, query: Any, values_and_gates: Any, head_weights: Any) -> torch.Tensor:
    indexer = layer.indexer
    index, cache = metadata_of(indexer.k_cache.prefix), indexer.k_cache.kv_cache
    step, rows = index.held, index.held.rows
    keys, norm = _compress(indexer.compressor, values_and_gates)
    turn = _turn(layer, index.held_positions)
    step.store_index_keys(keys, index.slot_mapping, cache, **norm, **turn)
    turn = _turn(layer, index.positions)
    codes, weights = step.index_queries(query[:rows], head_weights[:rows], **turn)
    return step.select(codes, weights, cache, indexer.topk_tokens, outputs="indices")
