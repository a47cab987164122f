"""A layer's calls, in terms that both engines have."""

from dataclasses import dataclass
from typing import Any

import torch

import indexattn

# The most scratch that index_select asks for.
SELECT_WORKSPACE_BYTES = 256 << 20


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
    ) -> torch.Tensor:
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

    def attend(
        self,
        query: torch.Tensor,
        query_rope: torch.Tensor,
        cache: torch.Tensor,
        slots: torch.Tensor,
        scale: float,
    ) -> torch.Tensor:
        """Sparse attention over latents, for as many of the leading rows as `query` has."""
        rows, _, latent_dim = query.shape
        return indexattn.sparse_attention(
            query,
            query_rope=query_rope,
            cache=cache,
            slots=slots,
            selected_lens=self.selected_lens[:rows],
            scale=scale,
            value_dim=latent_dim,
            batch_invariant=self.batch_invariant,
            faults=self.faults,
        )
