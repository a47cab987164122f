"""The DeepSeek-V4 layer of real_text.py: a window of tokens, and the best entries of 4 tokens each.

Its pools are paged and its compressors keep rings, as in an engine. Every step also stores a few
drafts that are then rejected.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, masking_utils
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek

import indexattn
from indexattn.integrations.transformers.families.deepseek_v4 import V4Projections
from indexattn.integrations.transformers.weights import normed_key, turn

RATIO = 4
PAGE_SIZE = 256
PAGE_ENTRIES = PAGE_SIZE // RATIO
CHUNK = 250  # Tokens per step, so that steps end within a group.
DRAFTS = 3
RING = 2 * RATIO - 1 + DRAFTS


def new_attention(hidden_size: int, heads: int, k: int) -> Any:
    config = deepseek.DeepseekV4Config(
        hidden_size=hidden_size,
        num_hidden_layers=1,
        layer_types=["compressed_sparse_attention"],
        num_attention_heads=heads,
        o_groups=1,
        index_topk=k,
        attn_implementation="eager",
    )
    return deepseek.DeepseekV4Attention(config, layer_idx=0)


def chunks(tokens: int) -> list[slice]:
    return [slice(start, min(start + CHUNK, tokens)) for start in range(0, tokens, CHUNK)]


def embeddings(attention: Any, states: Tensor, positions: Tensor) -> dict[str, Any]:
    return {"compress": attention.compressor.rotary_emb(states, positions[None], "compress")}


def run_transformers(attention: Any, states: Tensor) -> tuple[Tensor, Tensor]:
    """The output [T, hidden] and the picked entries [T, k], with -1 for none."""
    indexer, cache = attention.compressor.indexer, DynamicCache(config=attention.config)
    outputs, picks = [], []
    with indexer.register_forward_hook(lambda _, __, picked: picks.append(picked[0])):
        for rows in chunks(len(states)):
            hidden, positions = states[None, rows], torch.arange(rows.start, rows.stop)
            sizes = (attention.config, hidden, None, cache)
            masks = {
                "sliding_attention": masking_utils.create_sliding_window_causal_mask(*sizes),
                "compression": masking_utils.create_compression_mask(*sizes),
            }
            tables = embeddings(attention, hidden, positions)
            outputs.append(attention(hidden, tables, positions[None], masks, cache)[0][0])
    pad = torch.nn.functional.pad
    picks = [pad(picked, (0, indexer.index_topk - picked.shape[1]), value=-1) for picked in picks]
    return torch.cat(outputs), torch.cat(picks)


class PagedLayer:
    """The same layer on indexattn's operators. A page holds its tokens' rows, then its entries'."""

    def __init__(self, attention: Any, states: Tensor) -> None:
        self.attention, self.tokens = attention, len(states)
        self.compressor, self.indexer = attention.compressor, attention.compressor.indexer
        self.projections = self._projections(states, 0)
        self.pages = torch.randperm(-(-(self.tokens + DRAFTS) // PAGE_SIZE))[None]
        self.req_to_token = (self.pages[..., None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten(1)

        pages, dim = self.pages.numel(), attention.head_dim
        widths = {torch.uint8: indexattn.kv_row_bytes("fp8_planes", dim, 0)}
        self.caches = {
            dtype: torch.empty(pages, PAGE_SIZE + PAGE_ENTRIES, widths.get(dtype, dim), dtype=dtype)
            for dtype in (torch.float32, torch.bfloat16, torch.uint8)
        }
        page_bytes = indexattn.index_page_bytes("fp8", self.indexer.head_dim, PAGE_ENTRIES)
        self.index_cache = torch.empty(pages, page_bytes, dtype=torch.uint8)
        self.rings = {
            owner: torch.empty(2, 1, RING, 2 * owner.head_dim)
            for owner in (self.compressor, self.indexer)
        }
        for rows in chunks(self.tokens):
            # Taking the drafts back needs nothing: the next step starts where they did.
            self._store(torch.cat([states[rows], -states[:DRAFTS]]), rows.start)

    def _projections(self, states: Tensor, start: int) -> V4Projections:
        tables = embeddings(self.attention, states, start + torch.arange(len(states)))
        return V4Projections(self.attention, states[None], tables)

    def _metadata(self, start: int, count: int, *outputs: str) -> Any:
        return indexattn.batch_metadata(
            torch.tensor([start + count]),
            extend_lens=torch.tensor([count]),
            req_to_token=self.req_to_token,
            ratio=RATIO,
            rows=count,
            outputs=outputs,
        )

    def _table(self, rows: int, page_size: int) -> dict[str, Any]:
        requests = torch.zeros(rows, dtype=torch.int32)
        return {"page_table": self.pages, "page_size": page_size, "row_requests": requests}

    def _store(self, states: Tensor, start: int) -> None:
        projections, count = self._projections(states, start), len(states)
        requests, positions, slots, ids, entry_positions = self._metadata(
            start, count, "row_requests", "positions", "slots", "entry_ids", "entry_positions"
        )
        entry_slots = indexattn.map_indices(ids[:, None], **self._table(count, PAGE_ENTRIES))[:, 0]
        rotation = projections.entry_rotation(entry_positions)

        def compressed(owner: Any) -> Tensor:
            inputs = projections.compress_inputs(owner)
            return indexattn.compress(
                inputs.pop("value"),
                **inputs,
                ratio=RATIO,
                positions=positions,
                row_requests=requests,
                state_table=torch.tensor([[0]]),
                value_state=self.rings[owner][0],
                gate_state=self.rings[owner][1],
            )

        rows = projections.token_rows()
        entries = turn(compressed(self.compressor), self.compressor.kv_norm, **rotation)
        for cache in self.caches.values():
            indexattn.kv_store(rows, slots=slots, **pool(cache[:, :PAGE_SIZE]))
            indexattn.kv_store(entries, slots=entry_slots, **pool(cache[:, PAGE_SIZE:]))
        keys = normed_key(compressed(self.indexer), self.indexer.kv_norm)
        indexattn.index_key(
            **keys, **rotation, hadamard=True, slots=entry_slots, cache=self.index_cache
        )

    def select(self) -> Tensor:
        """The entries [T, k] that the fp8 indexer picks."""
        picks = []
        for rows in chunks(self.tokens):
            inputs = self.projections.index_query(rows, self.projections.queries(rows)[1])
            codes, weights = indexattn.index_query(**inputs, hadamard=True)
            lens, requests = self._metadata(rows.start, len(codes), "entry_lens", "row_requests")
            picks.append(
                indexattn.index_select(
                    codes,
                    weights=weights,
                    row_lens=lens,
                    row_requests=requests,
                    cache=self.index_cache,
                    page_table=self.pages,
                    k=self.indexer.index_topk,
                    outputs="indices",
                )
            )
        return torch.cat(picks)

    def store(self, dtype: torch.dtype) -> Tensor:
        """The cache of floats, or for uint8 of 584-byte fp8 rows."""
        return self.caches[dtype]

    def attend(
        self, picks: Tensor, cache: Tensor, stored: torch.dtype, used: torch.dtype
    ) -> Tensor:
        """The output [T, hidden]. Queries are rounded to `stored`, and passed as `used`."""
        attention, outputs = self.attention, []
        for rows in chunks(self.tokens):
            heads, _ = self.projections.queries(rows)
            window = torch.empty(len(heads), attention.sliding_window, dtype=torch.int32)
            indexattn.expand_indices(
                torch.arange(rows.start, rows.stop) + 1,
                window=attention.sliding_window,
                slots=window,
                **self._table(len(heads), PAGE_SIZE),
            )
            attended = indexattn.sparse_attention(
                heads.to(stored).to(used),
                **pool(cache[:, :PAGE_SIZE]),
                slots=window,
                **pool(cache[:, PAGE_SIZE:], "extra_"),
                extra_slots=indexattn.map_indices(
                    picks[rows], **self._table(len(heads), PAGE_ENTRIES)
                ),
                sinks=attention.sinks,
                scale=attention.scaling,
                value_dim=attention.head_dim,
            )
            outputs.append(self.projections.output(rows, attended.float()))
        return torch.cat(outputs)


def pool(pages: Tensor, prefix: str = "") -> dict[str, Any]:
    """The arguments that name a cache, and its format if it is bytes."""
    named = {} if pages.is_floating_point() else {f"{prefix}cache_format": "fp8_planes"}
    return {f"{prefix}cache": pages, **named}
