"""One layer as an engine drives it: a batch of requests on shuffled pages, a step at a time."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import reference
from .device import BFLOAT16
from .models import DRAFT_TOKENS, ROPE_DIM, Shape
from .numbers import Array, from_bfloat16, to_bfloat16
from .stages import Stages

_HISTORY_CHUNK = 8192


@dataclass(frozen=True)
class Places:
    """Of each row's token, or of the entry that it closes: what an operator is told."""

    lens: Array
    positions: Array
    slots: Array
    ratio: int
    checked: list[int]
    """The sampled rows, among those that have a place."""


@dataclass(frozen=True)
class Rows:
    """A step's new tokens. The checks use `requests` and `positions`, which no operator made."""

    requests: Array
    positions: Array
    tokens: Places
    entries: Places
    table: dict[str, Array]
    """The arguments that give each row its pages."""

    def __len__(self) -> int:
        return len(self.requests)

    def seen(self, row: int, ratio: int = 1) -> int:
        """The tokens or entries that a row sees."""
        return int(self.positions[row] + 1) // ratio


class Layer(ABC):
    """Seeded numbers stand for the model's projections."""

    def __init__(self, stages: Stages, shape: Shape, batch: int, context: int) -> None:
        self.stages, self.shape, self.batch = stages, shape, batch
        self.length = 0
        self.random = np.random.default_rng(0)
        size = shape.page_size
        pages = self.random.permutation(batch * -(-context // size)).astype(np.int32)
        self.pages = pages.reshape(batch, -1)
        slots = pages[:, None] * size + np.arange(size, dtype=np.int32)
        self._req_to_token = stages.device.upload(slots.reshape(batch, -1))
        angles = np.outer(np.arange(context), 1e4 ** -np.linspace(0, 1, ROPE_DIM // 2, False))
        self._cos_sin = np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
        self._uploaded_cos_sin = stages.device.upload(self._cos_sin)
        self.rope: dict[str, Any] = {}
        if shape.rope is not None:
            self.rope = {"rope": shape.rope, "rope_last": shape.rope_last}

    @abstractmethod
    def store(self, rows: Rows) -> None:
        """Puts the new tokens in every cache."""

    @abstractmethod
    def attend(self, rows: Rows) -> None:
        """Selects and attends, for each new token."""

    def floats(self, *shape: int) -> Array:
        return self.random.standard_normal(shape, np.float32)

    def projected(self, *shape: int) -> Array:
        """As bfloat16 bits."""
        return to_bfloat16(self.floats(*shape))

    def rms_norm(self, dim: int) -> dict[str, Any]:
        return {"rms": True, "gamma": 1 + 0.1 * self.floats(dim), "eps": self.shape.eps}

    def at(self, places: Places, options: dict[str, Any]) -> dict[str, Any]:
        """An operator's arguments, from the options of reference.turn."""
        if "rope" not in options:
            return options
        return {**options, "cos_sin": self._uploaded_cos_sin, "positions": places.positions}

    def turned(
        self, rows: Rows, places: Places, vectors: Array, options: dict[str, Any], row: int
    ) -> Array:
        """What those options should make of one row. An entry lies at its group's first token."""
        cos_sin = self._cos_sin[rows.positions[row] + 1 - places.ratio]
        return reference.turn(from_bfloat16(vectors[row]), cos_sin, **options)

    def turn(
        self, stage: str, rows: Rows, places: Places, vectors: Array, options: dict[str, Any]
    ) -> Array:
        """Runs and checks norm_rope, or index_key with no cache."""
        outputs = {"out": (BFLOAT16, vectors.shape)}
        (out,) = self.stages.run(stage, vectors, outputs, **self.at(places, options))

        def error(row: int) -> float:
            expected = self.turned(rows, places, vectors, options, row)
            return reference.relative_error(from_bfloat16(out[row]), expected)

        self.stages.check(stage, reference.BFLOAT16_LIMIT, places.checked, error)
        return out

    def fill_history(self, length: int) -> None:
        """Stores the tokens that earlier steps would have, without attending."""
        while self.length < length:
            count = min(length - self.length, max(_HISTORY_CHUNK // self.batch, 1))
            self.store(self._extend(count))

    def reject_drafts(self) -> None:
        """Stores drafts and takes them back, which needs only a shorter length."""
        self.store(self._rows(DRAFT_TOKENS, self.length, draft_tokens=DRAFT_TOKENS))
        self.length -= DRAFT_TOKENS

    # The three kinds of step differ only in what they tell batch_metadata.

    def prefill(self, count: int) -> None:
        self._step(self._extend(count))

    def decode(self) -> None:
        self._step(self._rows(1, self.length + 1))

    def verify(self) -> None:
        self._step(self._rows(DRAFT_TOKENS, self.length, draft_tokens=DRAFT_TOKENS))

    def _step(self, rows: Rows) -> None:
        self.store(rows)
        self.attend(rows)

    def _extend(self, count: int) -> Rows:
        return self._rows(count, self.length + count, extend_lens=self.each_request(count))

    def each_request(self, value: int) -> Array:
        return np.full(self.batch, value, np.int32)

    def _rows(self, count: int, seq_len: int, **mode: Any) -> Rows:
        """Adds `count` tokens to each request."""
        stages, ratio, size = self.stages, self.shape.ratio, self.shape.page_size
        requests = np.repeat(np.arange(self.batch), count)
        positions = np.tile(self.length + np.arange(count), self.batch)
        self.length += count
        names = ["row_requests", "row_lens", "positions", "slots"]
        names += ["entry_lens", "entry_positions", "entry_ids"] if ratio > 1 else []
        page_table, row_requests, *found = stages.run(
            "batch_metadata",
            self.each_request(seq_len),
            {"page_table": (np.int32, self.pages.shape)}
            | dict.fromkeys(names, (np.int32, requests.shape)),
            req_to_token=self._req_to_token,
            page_size=size,
            **({"ratio": ratio} if ratio > 1 else {}),
            **mode,
        )
        table = {"page_table": page_table, "row_requests": row_requests}
        checked = stages.sample(np.arange(len(requests)))
        tokens = entries = Places(found[0], found[1], found[2], 1, checked)
        if ratio > 1:
            lens, firsts, ids = found[3:]
            outputs = {"slots": (np.int32, (len(ids), 1))}
            (slots,) = stages.run(
                "map_indices", ids[:, None], outputs, page_size=size // ratio, **table
            )
            closing = stages.sample(np.flatnonzero((positions + 1) % ratio == 0))
            entries = Places(lens, firsts, slots[:, 0], ratio, closing)
        return Rows(requests, positions, tokens, entries, table)
