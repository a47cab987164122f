"""A layer's calls, in terms that both engines have."""

from dataclasses import dataclass
from typing import Any

import torch

import indexattn


@dataclass
class Step:
    """The rows of one step, for every layer. A padding row has length 0 and request -1."""

    row_lens: torch.Tensor  # [R]
    selected_lens: torch.Tensor  # [R]
    row_requests: torch.Tensor  # [R]
    page_table: torch.Tensor  # [B, Wp]
    max_row_len: int
    faults: torch.Tensor
    batch_invariant: bool

    @property
    def rows(self) -> int:
        return self.row_lens.shape[0]

    def store_index_keys(
        self, keys: torch.Tensor, slots: torch.Tensor, cache: torch.Tensor, **norm_and_turn: Any
    ) -> None:
        indexattn.index_key(
            keys, slots=slots, cache=cache, scale_format="pow2", faults=self.faults, **norm_and_turn
        )

    def index_queries(
        self, queries: torch.Tensor, head_weights: torch.Tensor, **turn: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        _, heads, dim = queries.shape
        codes, weights = indexattn.index_query(
            queries,
            head_weights=head_weights,
            weight_scale=(heads * dim) ** -0.5,
            scale_format="pow2",
            faults=self.faults,
            **turn,
        )
        return codes, weights

    def select(
        self,
        codes: torch.Tensor,
        weights: torch.Tensor,
        cache: torch.Tensor,
        k: int,
        **outputs: Any,
    ) -> Any:
        return indexattn.index_select(
            codes,
            weights=weights,
            row_lens=self.row_lens,
            row_requests=self.row_requests,
            cache=cache,
            page_table=self.page_table,
            k=k,
            max_row_len=self.max_row_len,
            faults=self.faults,
            **outputs,
        )

    def slots_of(self, indices: torch.Tensor, page_size: int, rows: slice) -> torch.Tensor:
        return indexattn.map_indices(
            indices[rows],
            page_table=self.page_table,
            page_size=page_size,
            row_requests=self.row_requests[rows],
            faults=self.faults,
        )
