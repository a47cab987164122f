"""DeepSeek-V4 and V4.1: one softmax over a window of tokens, a pool of entries and a sink."""

from typing import Any

import numpy as np

from . import reference
from .device import BFLOAT16
from .indexer import Indexer
from .layer import Layer, Rows
from .models import INDEX_DIM, LATENT_DIM, WINDOW, WindowShape
from .numbers import Array, from_bfloat16
from .pools import Compressor, Pool
from .stages import Stages


class WindowLayer(Layer):
    shape: WindowShape

    def __init__(self, stages: Stages, shape: WindowShape, batch: int, context: int) -> None:
        super().__init__(stages, shape, batch, context)
        self._window = Pool(self, shape.window_format)
        self._sinks = 4 + self.floats(shape.heads)  # Large enough to matter beside the keys.
        self._row_turn = self.rms_norm(LATENT_DIM) | self.rope
        self._query_turn = self.rope | ({"rms": True, "eps": shape.eps} if shape.query_norm else {})
        self._entries = Pool(self, shape.entry_format, shape.ratio) if shape.entry_format else None
        self._indexer = Indexer(self) if shape.k else None
        self._index_norm = self.rms_norm(INDEX_DIM)
        # V4 compresses its index keys too. V4.1 projects them from the entries.
        dims = {"compress": LATENT_DIM} if shape.ratio > 1 else {}
        dims |= {"compress keys": INDEX_DIM} if shape.overlap else {}
        self._compressors = {
            dim: Compressor(self, stage, dim, shape.overlap, shape.bias)
            for stage, dim in dims.items()
        }

    def store(self, rows: Rows) -> None:
        tokens = self.projected(len(rows), LATENT_DIM)
        tokens = self.turn("norm_rope tokens", rows, rows.tokens, tokens, self._row_turn)
        self._window.store("kv_store tokens", rows, rows.tokens, tokens)
        if self._entries is not None:
            entries = self._compressed(rows, LATENT_DIM)
            entries = self.turn("norm_rope entries", rows, rows.entries, entries, self._row_turn)
            self._entries.store("kv_store entries", rows, rows.entries, entries)
        if self._indexer is not None:
            self._indexer.store(rows, self._compressed(rows, INDEX_DIM), self._index_norm)

    def _compressed(self, rows: Rows, dim: int) -> Array:
        compressor = self._compressors.get(dim)
        return self.projected(len(rows), dim) if compressor is None else compressor.run(rows)

    def attend(self, rows: Rows) -> None:
        shape, tokens = self.shape, rows.tokens
        query = self.projected(len(rows), shape.heads, LATENT_DIM)
        query = self.turn("norm_rope query", rows, tokens, query, self._query_turn)
        last = {row: np.arange(rows.seen(row))[-WINDOW:] for row in tokens.checked}
        slots, lens = self._window.expand(
            "expand_indices window", rows, WINDOW, last, "slots", window=WINDOW
        )
        pools: dict[str, Any] = {"slots": slots, "selected_lens": lens, **self._window.arguments()}
        listed = [(self._window, last)]
        if self._entries is not None:
            slots, lens, ids = self._entries_seen(rows, self._entries)
            pools |= {"extra_slots": slots, "extra_lens": lens, **self._entries.arguments("extra_")}
            listed.append((self._entries, ids))
        (out,) = self.stages.run(
            "sparse_attention",
            query,
            {"out": (BFLOAT16, query.shape)},
            sinks=self._sinks,
            scale=shape.scale,
            value_dim=LATENT_DIM,
            **pools,
        )

        def error(row: int) -> float:
            stored = np.vstack([pool.read(rows.requests[row], ids[row]) for pool, ids in listed])
            scaled = shape.scale * from_bfloat16(query[row])
            return reference.attention_error(from_bfloat16(out[row]), scaled, stored, self._sinks)

        self.stages.check("sparse_attention", reference.BFLOAT16_LIMIT, tokens.checked, error)
        self.turn("norm_rope result", rows, tokens, out, self.rope | {"inverse": True})

    def _entries_seen(self, rows: Rows, pool: Pool) -> tuple[Array, Array, dict[int, Array]]:
        """Their slots and count, and the ids that each checked row should have."""
        if self._indexer is not None:
            slots, best = self._indexer.select(rows, "slots")
            return slots, np.minimum(rows.entries.lens, self.shape.k), best
        every = {row: np.arange(rows.seen(row, pool.ratio)) for row in rows.tokens.checked}
        most = self.pages.shape[1] * pool.page_size
        slots, lens = pool.expand("expand_indices entries", rows, most, every, "slots", window=most)
        return slots, lens, every
