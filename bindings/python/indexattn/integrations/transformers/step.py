"""One layer's call, as flat rows: where each token is, and how its rows are cut into chunks."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

import indexattn

from .cache import Memory
from .masks import KeyRanges


@dataclass(frozen=True)
class Chunk:
    """The same run of new tokens in each of some adjacent requests."""

    rows: slice
    requests: slice
    tokens: int
    columns: int
    """Those of each request, up to the run's end."""


class Step:
    """Row r is token r % S of request r // S.

    A column counts a request's tokens with its padding, and a position counts from its first token.
    """

    def __init__(self, ranges: KeyRanges, memory: Memory) -> None:
        self.memory, self.call, self.options = memory, memory.call, memory.options
        self._ranges = ranges
        self.rows = self.numbers(self.call.batch * self.call.new)
        self.requests = self.rows // self.call.new
        self.starts = ranges.starts.flatten()
        self.lens = (ranges.ends - ranges.starts).flatten()

    def numbers(self, count: int) -> Tensor:
        return torch.arange(count, device=self.call.device)

    def integers(self, *shape: int) -> Tensor:
        """Room for an operator's integer output."""
        return torch.empty(shape, dtype=torch.int32, device=self.call.device)

    def chunks(self, most_rows: int) -> list[Chunk]:
        batch, new = self.call.batch, self.call.new
        together, chunks = max(most_rows // new, 1), []
        for first in range(0, batch, together):
            requests = slice(first, min(first + together, batch))
            for start in range(0, new, most_rows):
                end = min(start + most_rows, new)
                rows = slice(first * new + start, (requests.stop - 1) * new + end)
                chunks.append(Chunk(rows, requests, end - start, self.call.past + end))
        return chunks

    def slots(self, chunk: Chunk, columns: Tensor, size: int) -> Tensor:
        """The slots of columns [R, k], in `size` rows that the chunk's requests share equally."""
        requests = chunk.requests.stop - chunk.requests.start
        if requests == 1:
            return columns
        return indexattn.map_indices(
            columns,
            page_table=self.rows[:requests, None],
            page_size=size // requests,
            row_requests=self.requests[: len(columns)],
        )

    # The rest assume that a request holds one sequence.

    def last_positions(self, count: int) -> Tensor:
        """[B, count]: the positions of the last columns, or -1 for padding."""
        columns = self.numbers(count) + (self.call.columns - count)
        start, end = self._ranges.starts[:, :1], self._ranges.ends[:, -1:]
        return (columns - start).masked_fill_((columns < start) | (columns >= end), -1)

    @cached_property
    def token_lens(self) -> Tensor:
        """As lens, but 0 for padding on either side."""
        return self.last_positions(self.call.new).flatten() + 1

    @cached_property
    def column_table(self) -> Tensor:
        """[B, T]: the column of each position."""
        return self._ranges.starts[:, :1] + self.numbers(self.call.columns)

    def slot_table(self, held: int) -> Tensor:
        """[B, T]: the slot of each position, in a stream that holds the last `held` columns."""
        firsts = self.rows[: self.call.batch, None] * held - (self.call.columns - held)
        return self.column_table + firsts

    def expand(self, rows: slice, table: Tensor, width: int, lists: int = 1, **what: Any) -> Tensor:
        """expand_indices through one of those tables, with `lists` adjacent lists for each row."""
        lens, requests = self.token_lens[rows], self.requests[rows]
        if lists > 1:
            lens, requests = lens.repeat_interleave(lists), requests.repeat_interleave(lists)
        slots = self.integers(len(lens), min(width, self.call.columns))
        indexattn.expand_indices(
            lens, page_table=table, page_size=1, row_requests=requests, slots=slots, **what
        )
        return slots
