"""A layer's index keys, and the selection among them."""

from typing import Any

import torch
from torch import Tensor

import indexattn

from .groups import Groups
from .step import Chunk, Step


class Index:
    """It has a key for each token, or with `groups` for each entry."""

    def __init__(self, step: Step, inputs: dict[str, Any], groups: Groups | None = None) -> None:
        """Stores the new keys. `inputs` are index_key's, with a row for each token."""
        self.step, self.groups = step, groups
        store = step.memory.append if groups is None else groups.store
        tokens, dim = inputs["key"].shape
        self.fp8 = step.options.fp8_index
        self.hadamard = self.fp8 and dim & (dim - 1) == 0
        self.scales = None
        if self.fp8:
            # An index cache of one page is all the codes, then all the scales.
            page_bytes = indexattn.index_page_bytes("fp8", dim, tokens)
            page = inputs["key"].new_empty((1, page_bytes), dtype=torch.uint8)
            indexattn.index_key(**inputs, hadamard=self.hadamard, slots=step.rows, cache=page)
            codes, scales = page[0].tensor_split([tokens * dim])
            keys = codes.view(tokens, dim)
            self.scales = store("index scales", scales.clone().view(torch.float32)).flatten()
        else:
            keys = indexattn.index_key(**inputs)
        self.keys = store("index keys", keys)

    def select(self, chunk: Chunk, inputs: dict[str, Any], lists: int = 1, **options: Any) -> None:
        """index_select over the keys that each row sees, with its outputs among `options`.

        `inputs` are index_query's, with `lists` adjacent rows for each of the chunk's.
        """
        step, rows = self.step, chunk.rows
        starts, longest = step.requests[rows] * self.keys.shape[1], chunk.columns
        if self.groups is None:
            starts, lens = starts + step.starts[rows], step.lens[rows]
        else:
            lens, longest = self.groups.lens[rows], longest // self.groups.ratio
        if lists > 1:
            starts, lens = starts.repeat_interleave(lists), lens.repeat_interleave(lists)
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
            max_row_len=longest,
            **options,
        )

    def best(self, chunk: Chunk, inputs: dict[str, Any], k: int) -> Tensor:
        """[R, at most k]: the columns of each row's best tokens, or the ids of its best entries."""
        picks = self.step.integers(len(inputs["query"]), min(k, self.keys.shape[1]))
        if self.groups is None:
            offsets = self.step.starts[chunk.rows]
            self.select(chunk, inputs, k=picks.shape[1], offsets=offsets, slots=picks)
        else:
            self.select(chunk, inputs, k=picks.shape[1], indices=picks)
        return picks
