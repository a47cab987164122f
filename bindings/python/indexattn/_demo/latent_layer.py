"""DeepSeek-V3.2, GLM-5 and GLM-5.3-Flash: attention over selected tokens' latent rows."""

from typing import Any

import numpy as np

import indexattn

from . import reference
from .device import BFLOAT16
from .indexer import Indexer
from .layer import Layer, Rows
from .models import INDEX_DIM, LATENT_DIM, LatentShape
from .numbers import Array, from_bfloat16, to_bfloat16
from .pools import Compressor, Pool
from .stages import Stages


class LatentLayer(Layer):
    shape: LatentShape

    def __init__(self, stages: Stages, shape: LatentShape, batch: int, context: int) -> None:
        super().__init__(stages, shape, batch, context)
        self._pool, self._row_dim = (
            Pool(self, shape.row_format),
            LATENT_DIM + shape.row_format.plain,
        )
        self._index_norm = {
            "gamma": 1 + 0.1 * self.floats(INDEX_DIM),
            "beta": 0.1 * self.floats(INDEX_DIM),
            "eps": shape.eps,
        }
        self._indexer = Indexer(self, scale_format="pow2" if shape.ratio > 1 else "linear")
        if shape.ratio > 1:
            self._compressor = Compressor(self, "compress", INDEX_DIM, overlap=False, bias=True)

    def store(self, rows: Rows) -> None:
        keys, norm = self.projected(len(rows), INDEX_DIM), self._index_norm
        if self.shape.ratio > 1:  # The norm comes before the groups.
            keys = self.turn("index_key norm", rows, rows.tokens, keys, norm)
            keys, norm = self._compressor.run(rows, from_bfloat16(keys).astype(np.float32)), {}
        self._indexer.store(rows, keys, norm)
        self._pool.store("kv_store", rows, rows.tokens, self.projected(len(rows), self._row_dim))

    def attend(self, rows: Rows) -> None:
        shape = self.shape
        path = indexattn.prefill_path(
            heads=shape.heads,
            chunk=len(rows) // self.batch,
            context=self.length,
            byte_cache=True,
            k=shape.k * shape.ratio,
            key_dim=shape.key_dim,
            value_dim=shape.value_dim,
            device="cpu" if self.stages.device.stream is None else "cuda",
        )
        picks, best = self._select(rows, "slots" if path == "direct" else "indices")
        if path == "direct":
            lens = np.minimum(rows.tokens.lens, picks.shape[1])
            self._attend_sparsely(
                rows, best, slots=picks, selected_lens=lens, cache=self._pool.cache
            )
        elif path == "widened":
            firsts = self.length * rows.table["row_requests"][:, None]
            slots = np.where(picks < 0, picks, picks + firsts)
            self._attend_sparsely(rows, best, slots=slots, cache=self._widened(rows))
        else:
            self._attend_densely(rows, best, picks)

    def _select(self, rows: Rows, output: str) -> tuple[Array, dict[int, Array]]:
        """The tokens' `slots` or `indices`, and the positions that checked rows should have."""
        size = self.shape.ratio
        if size == 1:
            return self._indexer.select(rows, output)
        groups, best = self._indexer.select(rows, "indices")
        for row, ids in best.items():
            tail = np.arange(rows.seen(row, size) * size, rows.seen(row))
            best[row] = np.append(ids[:, None] * size + np.arange(size), tail)
        width, what = self.shape.k * size + size - 1, {"blocks": groups, "block_size": size}
        picks, _ = self._pool.expand("expand_indices", rows, width, best, output, tail=True, **what)
        return picks, best

    def _attend_sparsely(self, rows: Rows, best: dict[int, Array], **keys: Any) -> None:
        heads, scale = (len(rows), self.shape.heads), self.shape.scale
        query, outputs = (
            self.projected(*heads, self._row_dim),
            {"out": (BFLOAT16, (*heads, LATENT_DIM))},
        )
        (out,) = self.stages.run(
            "sparse_attention", query, outputs, scale=scale, value_dim=LATENT_DIM, **keys
        )

        def error(row: int) -> float:
            stored = self._pool.read(rows.requests[row], best[row])
            scaled = scale * from_bfloat16(query[row])
            return reference.attention_error(from_bfloat16(out[row]), scaled, stored)

        self.stages.check("sparse_attention", reference.BFLOAT16_LIMIT, best, error)

    def _widened(self, rows: Rows) -> Array:
        """Every request's rows in order, as bfloat16 bits."""
        positions = np.arange(self.length, dtype=np.int32)
        slots = np.concatenate([self._pool.slots(b, positions) for b in range(self.batch)])
        dims = {"latent": LATENT_DIM, "rope_key": self._row_dim - LATENT_DIM}
        outputs = {name: (BFLOAT16, (len(slots), dim)) for name, dim in dims.items() if dim}
        widened = np.hstack(self.stages.run("kv_load", self._pool.cache, outputs, slots=slots))

        def error(row: int) -> float:
            request, position = rows.requests[row], rows.positions[row]
            stored = self._pool.read(request, np.array([position]))[0]
            loaded = from_bfloat16(widened[request * self.length + position])
            return reference.relative_error(loaded, stored)

        self.stages.check("kv_load", reference.BFLOAT16_LIMIT, rows.tokens.checked, error)
        return widened

    def _keys_and_values(self, widened: Array) -> tuple[Array, Array]:
        """The model's up-projection, which like its other projections is not timed."""
        shape, rope_dim = self.shape, self._row_dim - LATENT_DIM
        latent = from_bfloat16(widened[:, :LATENT_DIM]).astype(np.float32) / LATENT_DIM**0.5
        keys = np.empty((len(widened), shape.heads, shape.key_dim), BFLOAT16)
        values = np.empty((len(widened), shape.heads, shape.value_dim), BFLOAT16)
        plain, rope = np.split(keys, [shape.key_dim - rope_dim], axis=2)
        rope[:] = widened[:, None, LATENT_DIM:]
        for head in (*plain.swapaxes(0, 1), *values.swapaxes(0, 1)):
            head[:] = to_bfloat16(latent @ self.floats(LATENT_DIM, head.shape[1]))
        return keys, values

    def _attend_densely(self, rows: Rows, best: dict[int, Array], selected: Array) -> None:
        shape, (keys, values) = self.shape, self._keys_and_values(self._widened(rows))
        table = np.arange(len(keys), dtype=np.int32).reshape(self.batch, -1)
        new, query = (
            table[rows.requests, rows.positions],
            self.projected(len(rows), *keys.shape[1:]),
        )
        (out,) = self.stages.run(
            "extend_attention",
            query,
            {"out": (BFLOAT16, (len(rows), *values.shape[1:]))},
            key=keys[new],
            value=values[new],
            key_cache=keys,
            value_cache=values,
            req_to_token=table,
            seq_lens=self.each_request(self.length),
            extend_lens=self.each_request(len(rows) // self.batch),
            selected=selected,
            scale=shape.scale,
        )

        def error(row: int) -> float:
            picked = table[rows.requests[row], best[row]]
            expected = reference.attend(
                shape.scale * from_bfloat16(query[row]),
                from_bfloat16(keys[picked]),
                from_bfloat16(values[picked]),
            )
            return reference.relative_error(from_bfloat16(out[row]), expected)

        self.stages.check("extend_attention", reference.BFLOAT16_LIMIT, best, error)
