"""One sparse-attention layer over a context that is dealt across torch.distributed ranks.

Page g of every request lives on rank g % world_size, as that rank's page g // world_size of the
request. Each rank has its own caches and page table, and the same queries. Functions that take a
Shard are collective: every rank of its group calls them with the same rows, which may be none.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

import indexattn

__all__ = ["Shard", "index_select", "sparse_attention"]

_AFTER_EVERY_POSITION = torch.iinfo(torch.int32).max


@dataclass(frozen=True)
class Shard:
    """One rank's share. A local position counts the tokens of a request that this rank holds."""

    page_size: int
    rank: int
    world_size: int
    group: Any = None

    def __post_init__(self) -> None:
        if self.page_size < 1:
            raise ValueError(f"Shard: page_size must be at least 1, got {self.page_size}")
        if not 0 <= self.rank < self.world_size:
            raise ValueError(f"Shard: rank must be below {self.world_size}, got {self.rank}")

    @staticmethod
    def of_group(page_size: int, group: Any = None) -> "Shard":
        """This process's share in `group`, by default the world."""
        return Shard(page_size, dist.get_rank(group), dist.get_world_size(group), group)

    def local_lens(self, lens: Tensor) -> Tensor:
        """How many of the first `lens` tokens this rank holds."""
        lens, deal = lens.clamp(min=0), self.page_size * self.world_size
        rest = (lens % deal - self.rank * self.page_size).clamp(0, self.page_size)
        return lens // deal * self.page_size + rest

    def local_positions(self, positions: Tensor) -> Tensor:
        """-1 for padding and for other ranks' tokens, so that stores and reads skip them."""
        page = positions // self.page_size
        local = page // self.world_size * self.page_size + positions % self.page_size
        return local.masked_fill((positions < 0) | (page % self.world_size != self.rank), -1)

    def global_positions(self, local: Tensor) -> Tensor:
        page = local // self.page_size * self.world_size + self.rank
        return (page * self.page_size + local % self.page_size).masked_fill(local < 0, -1)

    def slots(
        self, positions: Tensor, page_table: Tensor, row_requests: Tensor | None = None
    ) -> Tensor:
        """This rank's slots for positions [R] or [R, k], and -1 for those it does not hold."""
        local = self.local_positions(positions)
        slots: Tensor = indexattn.map_indices(
            local[:, None] if local.dim() == 1 else local,
            page_table=page_table,
            page_size=self.page_size,
            row_requests=row_requests,
        )
        return slots.view(positions.shape)

    def gather(self, *parts: Tensor) -> list[Tensor]:
        """Every rank's parts, each as [world_size, ...], in one exchange. Wider dtypes go first."""
        if not any(part.numel() for part in parts):  # An idle step, which all ranks share.
            return [part.new_empty((self.world_size, *part.shape)) for part in parts]
        pieces = [part.flatten().view(torch.uint8) for part in parts]
        spare = -sum(map(len, pieces)) % parts[0].element_size()
        pieces.append(pieces[0].new_zeros(spare))
        sent = torch.cat(pieces)
        received = sent.new_empty((self.world_size, len(sent)))
        dist.all_gather(list(received), sent, group=self.group)
        return [
            piece.view(part.dtype).unflatten(1, part.shape)
            for part, piece in zip(parts, received.split(list(map(len, pieces)), 1), strict=False)
        ]


def index_select(
    shard: Shard,
    query: Tensor,
    *,
    weights: Tensor,
    row_lens: Tensor,
    cache: Tensor,
    page_table: Tensor,
    k: int,
    row_requests: Tensor | None = None,
    tie_break: Literal["small", "large"] = "small",
    drop_neg_inf: bool = False,
) -> Tensor:
    """The positions [R, k] that indexattn.index_select would give with the whole context.

    row_lens counts the whole context. cache and page_table are this rank's.
    """
    page_bytes = shard.page_size * (query.shape[-1] + 4)
    if cache.shape[1:].numel() != page_bytes:
        raise ValueError(
            f"index_select: pages of {shard.page_size} tokens need a cache of "
            f"[pages, {page_bytes}], got {list(cache.shape)}"
        )
    # Local order agrees with global order, so a global winner is among its rank's k, ties included.
    local, scores = indexattn.index_select(
        query,
        weights=weights,
        row_lens=shard.local_lens(row_lens),
        cache=cache,
        page_table=page_table,
        row_requests=row_requests,
        k=k,
        tie_break=tie_break,
        drop_neg_inf=drop_neg_inf,
        outputs=("indices", "values"),
    )
    positions, scores = (
        part.transpose(0, 1).flatten(1)
        for part in shard.gather(shard.global_positions(local), scores)
    )
    # With the candidates in the order of their positions, topk breaks ties as it would have.
    real = positions >= 0
    positions, order = positions.masked_fill(~real, _AFTER_EVERY_POSITION).sort(dim=1)
    winners: Tensor = indexattn.topk(
        scores.gather(1, order),
        k=k,
        row_lens=real.sum(1),
        tie_break=tie_break,
        page_table=positions,
        page_size=1,
    )
    return winners


def sparse_attention(
    shard: Shard,
    query: Tensor,
    *,
    cache: Tensor,
    indices: Tensor,
    page_table: Tensor,
    scale: float,
    value_dim: int,
    query_rope: Tensor | None = None,
    row_requests: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """(out, lse) of attention to the positions `indices` [R, k], the same on every rank.

    cache and page_table are this rank's.
    """
    # Sorting puts this rank's slots first, so that it pays for its share alone.
    slots = shard.slots(indices, page_table, row_requests).sort(dim=1, descending=True).values
    out, lse = indexattn.sparse_attention(
        query,
        query_rope=query_rope,
        cache=cache,
        slots=slots,
        selected_lens=(slots >= 0).sum(1),
        scale=scale,
        value_dim=value_dim,
        outputs=("out", "lse"),
    )
    lses, outs = shard.gather(lse, out)
    out, lse = indexattn.merge_attention(outs, lses=lses, sinks=sinks, outputs=("out", "lse"))
    return out, lse
