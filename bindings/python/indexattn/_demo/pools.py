"""What a layer keeps between steps: paged caches, and a compressor's rings."""

from typing import Any

import numpy as np

from . import reference
from .device import BFLOAT16
from .formats import Format
from .layer import Layer, Places, Rows
from .models import DRAFT_TOKENS, LATENT_DIM
from .numbers import Array, from_bfloat16


class Pool:
    """A cache with a row for each `ratio` tokens. All of a layer's pools share its page table."""

    def __init__(self, layer: Layer, row_format: Format, ratio: int = 1) -> None:
        self.layer, self.format, self.ratio = layer, row_format, ratio
        self.page_size = layer.shape.page_size // ratio
        self._shape = (layer.pages.size, self.page_size, row_format.width)
        flat = (layer.pages.size * self.page_size, row_format.width)
        self.cache = layer.stages.device.empty(
            np.uint8, *(self._shape if row_format.planes else flat)
        )
        self._copy: Array | None = None

    def arguments(self, prefix: str = "") -> dict[str, Any]:
        return {f"{prefix}cache": self.cache, f"{prefix}cache_format": self.format.name}

    def table(self, rows: Rows) -> dict[str, Any]:
        return {**rows.table, "page_size": self.page_size}

    def slots(self, request: int, ids: Array) -> Array:
        page, offset = np.divmod(ids, self.page_size)
        return np.asarray(self.layer.pages[request, page] * self.page_size + offset)

    def read(self, request: int, ids: Array) -> Array:
        if self._copy is None:
            self._copy = self.cache.download().reshape(self._shape)
        return self.format.read(self._copy, self.slots(request, ids))

    def check_stored(self, stage: str, rows: Rows, expected: dict[int, Array]) -> None:
        """After every store. `expected` has the numbers that each checked row should have put."""
        self._copy = None

        def error(row: int) -> float:
            stored = self.read(rows.requests[row], np.array([rows.seen(row, self.ratio) - 1]))
            return reference.relative_error(stored[0], expected[row])

        self.layer.stages.check(stage, self.format.rounding, expected, error)

    def store(self, stage: str, rows: Rows, places: Places, numbers: Array) -> None:
        latent, rope_key = np.split(numbers, [LATENT_DIM], axis=1)
        parts = {"rope_key": rope_key} if rope_key.size else {}
        self.layer.stages.run(stage, latent, {}, slots=places.slots, **parts, **self.arguments())
        self.check_stored(stage, rows, {row: from_bfloat16(numbers[row]) for row in places.checked})

    def expand(
        self, stage: str, rows: Rows, width: int, listed: dict[int, Array], output: str, **what: Any
    ) -> list[Array]:
        """expand_indices' `slots` or `indices`, and their count. `listed` has the right ids."""
        stages, places = self.layer.stages, rows.tokens if self.ratio == 1 else rows.entries
        outputs = {
            output: (np.int32, (len(rows), width)),
            "selected_lens": (np.int32, (len(rows),)),
        }
        table = self.table(rows) if output == "slots" else {}
        results = stages.run(stage, places.lens, outputs, **table, **what)
        self.check_list(stage, rows, results[0], listed, output)
        return results

    def check_list(
        self, stage: str, rows: Rows, lists: Array, listed: dict[int, Array], output: str
    ) -> None:
        def error(row: int) -> float:
            ids = listed[row]
            right = self.slots(rows.requests[row], ids) if output == "slots" else ids
            return reference.share_that_differ(lists[row], right)

        self.layer.stages.check(stage, 0, listed, error)


class Compressor:
    """Each request has a ring, long enough to take back a step's drafts."""

    def __init__(self, layer: Layer, stage: str, dim: int, overlap: bool, bias: bool) -> None:
        self.layer, self.stage, self.dim, self.overlap = layer, stage, dim, overlap
        self.width, ratio = dim * (1 + overlap), layer.shape.ratio
        self._ring = ratio * (1 + overlap) - 1 + DRAFT_TOKENS
        self._states = {
            name: layer.stages.device.empty(np.float32, layer.batch, self._ring, self.width)
            for name in ("value_state", "gate_state")
        }
        self._bias = layer.floats(ratio, self.width) if bias else None
        # For the checks: each request's last values and biased gates, up to position `_end`.
        self._recent, self._end = np.zeros((2, layer.batch, 0, self.width), np.float32), 0

    def run(self, rows: Rows, value: Array | None = None) -> Array:
        """The entries as bfloat16 bits, from float32 values that by default are seeded."""
        layer, ratio = self.layer, self.layer.shape.ratio
        value = layer.floats(len(rows), self.width) if value is None else value
        gate = layer.floats(*value.shape)
        (out,) = layer.stages.run(
            self.stage,
            value,
            {"out": (BFLOAT16, (len(rows), self.dim))},
            gate=gate,
            bias=self._bias,
            ratio=ratio,
            overlap=self.overlap,
            positions=rows.tokens.positions,
            row_requests=rows.table["row_requests"],
            state_table=np.arange(layer.batch, dtype=np.int32)[:, None],
            **self._states,
        )
        if self._bias is not None:
            gate += self._bias[rows.positions % ratio]
        kept = self._recent[:, :, : self._recent.shape[2] - (self._end - rows.positions[0])]
        new = np.stack([value, gate]).reshape(2, layer.batch, -1, self.width)
        recent, self._end = np.concatenate([kept, new], axis=2), layer.length
        self._recent = recent[:, :, -self._ring :]

        def error(row: int) -> float:
            count = recent.shape[2] - (layer.length - rows.seen(row))
            values, gates = recent[:, rows.requests[row], :count]
            expected = reference.compress(values, gates, ratio, self.overlap)
            return reference.relative_error(from_bfloat16(out[row]), expected)

        layer.stages.check(self.stage, reference.BFLOAT16_LIMIT, rows.entries.checked, error)
        return out
