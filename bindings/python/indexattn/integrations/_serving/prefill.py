"""Attention over latent rows, with a step's prefills on the path that prefill_path picks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import indexattn

from .layer import Step

# The most that a layer holds of widened or projected rows. Longer contexts are read in place.
PREFILL_BYTES = 1 << 30
_NUMBER_BYTES = 2


@dataclass(frozen=True)
class Shape:
    """The attention of one rank."""

    heads: int
    k: int
    latent_dim: int
    rope_dim: int
    plain_dim: int  # The part of a head's key that is projected up from the latent.
    value_dim: int
    byte_cache: bool

    @classmethod
    def of(cls, config: Any, heads: int, byte_cache: bool) -> "Shape":
        dims = config.kv_lora_rank, config.qk_rope_head_dim, config.qk_nope_head_dim
        return cls(heads, config.index_topk, *dims, config.v_head_dim, byte_cache)

    def path(
        self, chunks: list[int], contexts: list[int], can_project: bool, device: Any
    ) -> indexattn.PrefillPath:
        """A step's prefills share their launches, so all go the way of the one with most work."""
        key_dim, room = self.plain_dim + self.rope_dim, PREFILL_BYTES // _NUMBER_BYTES
        projected = sum(contexts) * self.heads * (self.plain_dim + self.value_dim + key_dim)
        if sum(contexts) * (self.latent_dim + self.rope_dim) > room:
            return "direct"
        pairs = zip(chunks, contexts, strict=True)
        chunk, context = max(pairs, key=lambda pair: pair[0] * min(pair[1], self.k))
        return indexattn.prefill_path(
            heads=self.heads,
            chunk=chunk,
            context=context,
            byte_cache=self.byte_cache,
            k=self.k,
            key_dim=key_dim,
            value_dim=self.value_dim,
            can_project=can_project and projected <= room,
            device=device,
        )


class Prefill:
    """Adjacent requests whose contexts each layer loads from its cache once.

    Widened, the loaded rows are each request's context in turn. Dense, they are each request's
    prefix in turn, and then all the new tokens.
    """

    def __init__(
        self,
        step: Step,
        shape: Shape,
        dense: bool,
        requests: slice,
        host_lens: tuple[list[int], list[int]],
        device_lens: tuple[torch.Tensor, torch.Tensor],
        page_size: int,
    ) -> None:
        self._step, self._shape, self.dense = step, shape, dense
        first_row = sum(host_lens[0][: requests.start])
        chunks, contexts = (lens[requests] for lens in host_lens)
        self.rows = slice(first_row, first_row + sum(chunks))
        self.needs_indices = not dense or max(contexts) > shape.k

        self._chunks, self._contexts = (lens[requests].int() for lens in device_lens)
        page_table = step.page_table[requests]
        if dense:
            listed = self._contexts - self._chunks
            longest = max(context - chunk for chunk, context in zip(chunks, contexts, strict=True))
            ends, counts = torch.cat([listed, self._contexts]), torch.cat([listed, self._chunks])
            page_table = page_table.repeat(2, 1)
        else:
            ends = counts = listed = self._contexts
            longest = max(contexts)
            self._row_requests = step.row_requests[self.rows] - requests.start
        positions, runs = indexattn.batch_metadata(
            ends,
            extend_lens=counts,
            rows=sum(contexts),
            outputs=("positions", "row_requests"),
            faults=step.faults,
        )
        self._slots = indexattn.map_indices(
            positions[:, None],
            page_table=page_table,
            page_size=page_size,
            row_requests=runs,
            faults=step.faults,
        )[:, 0]
        # The loaded row of each position of each request, up to its prefix's end when dense.
        starts = listed.cumsum(0, dtype=torch.int32) - listed
        self._table = starts[:, None] + torch.arange(longest, dtype=torch.int32, device=ends.device)

    def _load(self, cache: torch.Tensor, latent: torch.Tensor, rope_key: torch.Tensor) -> None:
        indexattn.kv_load(
            cache,
            slots=self._slots,
            latent=latent,
            rope_key=rope_key if self._shape.rope_dim else None,
            faults=self._step.faults,
        )

    def widen(
        self, cache: torch.Tensor, indices: torch.Tensor, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A cache of floats, and the slots in it of what `rows` have selected."""
        dims = self._shape.latent_dim, self._shape.rope_dim
        floats = cache.new_empty(len(self._slots), sum(dims), dtype=dtype)
        self._load(cache, *floats.split(dims, dim=1))
        return floats, indexattn.map_indices(
            indices[self.rows],
            page_table=self._table,
            page_size=1,
            row_requests=self._row_requests,
            faults=self._step.faults,
        )

    def project(
        self, cache: torch.Tensor, up_projection: Callable[..., Any], dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each head's keys and values. up_projection is an engine's kv_b_proj."""
        shape, tokens = self._shape, len(self._slots)
        latent = cache.new_empty(tokens, shape.latent_dim, dtype=dtype)
        rope_key = latent.new_empty(tokens, shape.rope_dim)
        self._load(cache, latent, rope_key)
        heads = up_projection(latent)[0].view(tokens, shape.heads, -1)
        keys, values = heads.split([shape.plain_dim, shape.value_dim], dim=2)
        if shape.rope_dim:
            keys = torch.cat([keys, rope_key[:, None].expand(-1, shape.heads, -1)], dim=2)
        return keys, values

    def attend_densely(
        self,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        indices: torch.Tensor | None,
        scale: float,
        out: torch.Tensor,
    ) -> None:
        """query and out begin at `rows`, and indices at the step's first row."""
        new = self.rows.stop - self.rows.start
        prefix = {"key_cache": keys, "value_cache": values, "req_to_token": self._table}
        indexattn.extend_attention(
            query[:new],
            key=keys[-new:],
            value=values[-new:],
            seq_lens=self._contexts,
            extend_lens=self._chunks,
            selected=indices[self.rows] if self.needs_indices and indices is not None else None,
            scale=scale,
            out=out[:new],
            faults=self._step.faults,
            **(prefix if len(keys) > new else {}),
        )


def prefill_requests(chunks: list[int], most_decode_rows: int) -> slice | None:
    """From the first request that has more rows than a decode to the last."""
    found = [request for request, chunk in enumerate(chunks) if chunk > most_decode_rows]
    return slice(found[0], found[-1] + 1) if found else None


def attend_over_latents(
    step: Step,
    prefill: Prefill | None,
    query: torch.Tensor,
    query_rope: torch.Tensor,
    cache: torch.Tensor,
    scale: float,
    indices: torch.Tensor | None,
    slots: torch.Tensor | None = None,
) -> torch.Tensor:
    """For the step's leading rows. Their picks come as positions, or as slots, or both."""
    out = query.new_empty(query.shape)

    def attend(rows: slice, pool: torch.Tensor, picks: torch.Tensor) -> None:
        indexattn.sparse_attention(
            query[rows],
            query_rope=query_rope[rows] if query_rope.shape[2] else None,
            cache=pool,
            slots=picks,
            selected_lens=step.selected_lens[rows],
            scale=scale,
            value_dim=query.shape[2],
            batch_invariant=step.batch_invariant,
            out=out[rows],
            faults=step.faults,
        )

    direct = [slice(0, len(query))]
    if prefill and not prefill.dense:
        attend(prefill.rows, *prefill.widen(cache, indices, query.dtype))
        direct = [slice(0, prefill.rows.start), slice(prefill.rows.stop, len(query))]
    for rows in direct:
        if rows.start < rows.stop:
            picks = step.slots_of(indices, cache.shape[1], rows) if slots is None else slots[rows]
            attend(rows, cache, picks)
    return out
