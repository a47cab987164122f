"""One layer's call, as flat rows: where each token is, and the steps that all families share."""

from typing import Any

import torch
from torch import Tensor

import indexattn

from .cache import Memory
from .masks import KeyRanges

_SCALE_BYTES = 4


class Step:
    """Row r is token r % S of request r // S.

    A column counts a request's tokens with its padding, and a position counts from its first token.
    """

    def __init__(self, ranges: KeyRanges, memory: Memory) -> None:
        self.memory, self.call, self.options = memory, memory.call, memory.options
        self.rows = torch.arange(self.call.batch * self.call.new, device=self.call.device)
        self.requests = self.rows // self.call.new
        self.starts = ranges.starts.flatten()
        self.lens = (ranges.ends - ranges.starts).flatten()

    def integers(self, *shape: int) -> Tensor:
        """Room for an operator's integer output."""
        return torch.empty(shape, dtype=torch.int32, device=self.call.device)

    def slots(self, rows: slice, columns: Tensor) -> Tensor:
        """The slots of columns [R, k] in a stream of every token, where a request is one page."""
        slots: Tensor = indexattn.map_indices(
            columns,
            page_table=self.rows[: self.call.batch, None],
            page_size=self.call.columns,
            row_requests=self.requests[rows],
        )
        return slots


class Index:
    """A layer's index keys, one for each token, and the selection among them."""

    def __init__(self, step: Step, inputs: dict[str, Any]) -> None:
        """Stores the new keys. `inputs` are index_key's, with a row for each token."""
        self.step = step
        tokens, dim = inputs["key"].shape
        self.fp8 = step.options.fp8_index
        self.hadamard = self.fp8 and dim & (dim - 1) == 0
        self.scales = None
        if self.fp8:
            # An index cache of one page is all the codes, then all the scales.
            page = inputs["key"].new_empty((1, tokens * (dim + _SCALE_BYTES)), dtype=torch.uint8)
            indexattn.index_key(**inputs, hadamard=self.hadamard, slots=step.rows, cache=page)
            codes, scales = page[0].split([tokens * dim, tokens * _SCALE_BYTES])
            keys = codes.view(tokens, dim)
            self.scales = self._store("index scales", scales.clone().view(torch.float32)).flatten()
        else:
            keys = indexattn.index_key(**inputs)
        self.keys = self._store("index keys", keys)

    def _store(self, name: str, rows: Tensor) -> Tensor:
        return self.step.memory.append(name, rows)

    def _select(self, inputs: dict[str, Any], starts: Tensor, lens: Tensor, **options: Any) -> None:
        query, weights = indexattn.index_query(
            **inputs, hadamard=self.hadamard, outputs=("codes" if self.fp8 else "out", "weights")
        )
        indexattn.index_select(
            query,
            weights=weights,
            keys=self.keys.flatten(0, 1),
            key_scales=self.scales,
            row_starts=starts,
            row_lens=lens,
            max_row_len=self.keys.shape[1],
            **options,
        )

    def best_tokens(self, rows: slice, inputs: dict[str, Any], k: int) -> Tensor:
        """The columns [R, at most k] of each row's best tokens. `inputs` are index_query's."""
        step = self.step
        starts, k = step.starts[rows], min(k, step.call.columns)
        columns = step.integers(len(starts), k)
        first_keys = step.requests[rows] * step.call.columns + starts
        self._select(inputs, first_keys, step.lens[rows], k=k, offsets=starts, slots=columns)
        return columns
