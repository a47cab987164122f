"""The object through which SGLang's attention backend selects keys."""

import dataclasses
from collections.abc import Sequence
from enum import Enum, IntEnum
from typing import Any, Literal

import torch
from torch import Tensor

import indexattn

from .._releases import drop_in, sglang_topk_backend
from .topk import requests_of_rows


class TopkTransformMethod(IntEnum):
    PAGED = 1
    RAGGED = 2


@dataclasses.dataclass(frozen=True)
class TopKBackend:
    """SGLang's top-k backend, with fields in place of its environment variables."""

    tie_break: Literal["small", "large"] = "small"
    fuse: bool = True
    """Whether topk_transform maps the winners to slots."""
    drop_neg_inf: bool = False
    page_size: int = 64
    """Of attn_metadata.real_page_table, which is used where page_table_1 is None."""

    def __post_init__(self) -> None:
        if self.tie_break not in ("small", "large"):
            raise ValueError(f"tie_break must be 'small' or 'large', got {self.tie_break!r}")

    def _select(
        self, score: Tensor, lengths: Tensor, topk: int, row_starts: Tensor | None, **mapping: Any
    ) -> Tensor:
        picks: Tensor = indexattn.topk(
            score,
            k=topk,
            row_lens=lengths,
            row_starts=row_starts,
            tie_break=self.tie_break,
            drop_neg_inf=self.drop_neg_inf,
            **mapping,
        )
        return picks

    @drop_in
    def topk_func(
        self, score: Tensor, lengths: Tensor, topk: int, row_starts: Tensor | None = None
    ) -> Tensor:
        """Each row's winners [R, topk], counted from its start, then -1."""
        return self._select(score, lengths, topk, row_starts)

    @drop_in
    def topk_transform(
        self,
        logits: Tensor,
        lengths: Tensor,
        topk: int,
        topk_transform_method: int,
        attn_metadata: Any,
        cu_seqlens_q_topk: Tensor | None = None,
        topk_indices_offset: Tensor | None = None,
        row_starts: Tensor | None = None,
        batch_idx_list: Sequence[int] | Tensor | None = None,
        force_unfused_topk: bool = False,
        packed_extend_topk: bool = False,
    ) -> Tensor:
        """The winners as slots of a paged or a ragged cache. Packed rows need no flag here."""
        if force_unfused_topk or not self.fuse:
            return self._select(logits, lengths, topk, row_starts)
        if topk_transform_method == TopkTransformMethod.RAGGED:
            if topk_indices_offset is None:
                raise RuntimeError("topk_transform: RAGGED needs topk_indices_offset")
            return self._select(logits, lengths, topk, row_starts, offsets=topk_indices_offset)
        if topk_transform_method != TopkTransformMethod.PAGED:
            raise RuntimeError(
                f"topk_transform_method must be PAGED or RAGGED, got {topk_transform_method!r}"
            )
        table, page_size = attn_metadata.page_table_1, 1
        if table is None:
            table, page_size = attn_metadata.real_page_table, self.page_size
        if batch_idx_list is None and cu_seqlens_q_topk is None and row_starts is not None:
            requests = getattr(attn_metadata, "token_to_batch_idx", None)
            if requests is None:
                raise RuntimeError(
                    "a paged top-k with row_starts needs cu_seqlens_q_topk, batch_idx_list or "
                    "attn_metadata.token_to_batch_idx"
                )
        elif batch_idx_list is None:
            requests = requests_of_rows(len(logits), cu_seqlens_q_topk, row_starts, len(table))
        else:
            requests = _listed_requests(logits, cu_seqlens_q_topk, row_starts, batch_idx_list)
        mapping = {"page_table": table, "page_size": page_size, "row_requests": requests}
        return self._select(logits, lengths, topk, row_starts, **mapping)


def _listed_requests(
    logits: Tensor,
    cu_seqlens_q: Tensor | None,
    row_starts: Tensor | None,
    listed: Sequence[int] | Tensor,
) -> Tensor:
    """`listed` names the table row of each range of cu_seqlens_q, or else of each row."""
    table_rows = torch.as_tensor(listed, dtype=torch.int64, device=logits.device)
    if cu_seqlens_q is None or len(cu_seqlens_q) - 1 != len(table_rows):
        return table_rows
    ranges = requests_of_rows(len(logits), cu_seqlens_q, row_starts, len(table_rows))
    return table_rows if ranges is None else table_rows[ranges].masked_fill_(ranges < 0, -1)


class DSATopKBackend(Enum):
    """Every member runs indexattn. TORCH never selects -inf, like SGLang's torch path."""

    SGL_KERNEL = "sgl-kernel"
    TORCH = "torch"
    FLASHINFER = "flashinfer"

    @classmethod
    def resolve(cls, model_runner: Any) -> "DSATopKBackend":
        """The member that the server's arguments choose for a target or a draft model."""
        return cls(sglang_topk_backend(model_runner))

    def should_use_topk_v2(self) -> bool:
        """Tells SGLang that it may drop its table of tokens, and keep that of pages."""
        return self.is_sgl_kernel()

    def is_sgl_kernel(self) -> bool:
        return self is DSATopKBackend.SGL_KERNEL

    def is_torch(self) -> bool:
        return self is DSATopKBackend.TORCH

    def is_flashinfer(self) -> bool:
        return self is DSATopKBackend.FLASHINFER

    @drop_in
    def topk_func(
        self, score: Tensor, lengths: Tensor, topk: int, row_starts: Tensor | None = None
    ) -> Tensor:
        return TopKBackend(drop_neg_inf=self.is_torch()).topk_func(score, lengths, topk, row_starts)

    @drop_in
    def topk_transform(
        self,
        logits: Tensor,
        lengths: Tensor,
        topk: int,
        topk_transform_method: int,
        attn_metadata: Any,
        cu_seqlens_q_topk: Tensor | None = None,
        topk_indices_offset: Tensor | None = None,
        row_starts: Tensor | None = None,
        batch_idx_list: Sequence[int] | Tensor | None = None,
        force_unfused_topk: bool = False,
        packed_extend_topk: bool = False,
    ) -> Tensor:
        """TopKBackend.topk_transform, with attn_metadata's page_size if it has one."""
        page_size = getattr(attn_metadata, "page_size", TopKBackend.page_size)
        return TopKBackend(drop_neg_inf=self.is_torch(), page_size=page_size).topk_transform(
            logits,
            lengths,
            topk,
            topk_transform_method,
            attn_metadata,
            cu_seqlens_q_topk,
            topk_indices_offset,
            row_starts,
            batch_idx_list,
            force_unfused_topk,
            packed_extend_topk,
        )
