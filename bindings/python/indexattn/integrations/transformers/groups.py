"""Entries: one row for each whole group of m adjacent tokens, counted from a request's first."""

import torch
from torch import Tensor

import indexattn

from .step import Step


class Groups:
    """Which of a call's rows close a group, and the entries that they make."""

    def __init__(self, step: Step, ratio: int) -> None:
        self.step, self.ratio = step, ratio
        self.width = step.call.columns // ratio + 1
        """The slots of each request, as Memory.put_entries lays them out."""
        self.lens, self.ids, self.positions = indexattn.batch_metadata(
            step.token_lens, ratio=ratio, outputs=("entry_lens", "entry_ids", "entry_positions")
        )

    def recent(self, name: str, rows: Tensor, earlier: int) -> Tensor:
        """Stores rows [B * S, W]. Returns them as [B, n, W], after up to `earlier` columns."""
        return self.step.memory.append(name, rows, earlier)[:, -(earlier + self.step.call.new) :]

    def compress(
        self,
        name: str,
        value: Tensor,
        gate: Tensor | None = None,
        bias: Tensor | None = None,
        overlap: bool = False,
    ) -> Tensor:
        """[B * S, D]: the entry of each row that closes a group.

        The open group's tokens are passed again with the new ones, in place of the operator's own
        state. A ring would have to be as long as the most tokens that a cache may ever crop.
        """
        step, earlier = self.step, self.ratio * (1 + overlap) - 1
        value = self.recent(f"{name} values", value, earlier)
        batch, count, width = value.shape
        unused_state = {"value_state": value.new_empty((1, earlier + 1, width))}
        if gate is not None:
            gate = self.recent(f"{name} gates", gate, earlier).flatten(0, 1)
            unused_state["gate_state"] = gate.new_empty((1, earlier + 1, width))
        entries = indexattn.compress(
            value.flatten(0, 1),
            gate=gate,
            bias=bias,
            ratio=self.ratio,
            overlap=overlap,
            positions=step.last_positions(count).flatten(),
            row_requests=step.numbers(batch * count) // count,
            state_table=torch.full((batch, 1), -1, device=value.device),
            out=value.new_empty((batch * count, width // (1 + overlap))),
            **unused_state,
        )
        return entries.unflatten(0, (batch, count))[:, -step.call.new :].flatten(0, 1)

    def store(self, name: str, rows: Tensor) -> Tensor:
        """Stores the rows that close a group. Returns every entry, as [B, width, ...]."""
        return self.step.memory.put_entries(name, rows, self.ids, self.width)
