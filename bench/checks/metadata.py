"""The operators that move integers and bytes, whose results are exact."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..timing import Call
from .compare import require_equal, require_list, run_afresh, sample, slots_of


def batch_metadata(
    run: Call,
    seq_lens: Tensor,
    request_ids: Tensor,
    req_to_token: Tensor,
    extend_lens: Tensor | None,
    draft_tokens: int,
    k: int,
    page_size: int,
    tables_per_row: bool,
    trim_tables: bool,
    **outputs: Tensor | None,
) -> None:
    """A case gives every request as many rows."""
    run_afresh(run, *outputs.values())
    rows_each = (draft_tokens or 1) if extend_lens is None else int(extend_lens[0])
    cache_lens = seq_lens + draft_tokens
    row_lens = (cache_lens[:, None] + torch.arange(1 - rows_each, 1).to(seq_lens)).flatten()
    lens = {"cache_lens": cache_lens, "row_lens": row_lens, "selected_lens": row_lens.clamp(max=k)}
    lens |= {f"cu_{name}": pad(each.cumsum(0), (1, 0)) for name, each in lens.items()}
    for name, got in outputs.items():
        if got is None:
            continue
        if name in lens:
            require_equal(name, got, lens[name])
            continue
        step = {"page_table": page_size, "token_table": 1}[name]
        for row in sample(len(got)):
            request = row // rows_each if tables_per_row else row
            end = int(cache_lens[request]) if trim_tables else got.shape[1] * step
            wanted = req_to_token[int(request_ids[request]), :end:step] // step
            require_equal(f"row {row} of {name}", got[row, : len(wanted)], wanted)


def gather_rows(run: Call, indices: Tensor, sources: list[Tensor], outputs: list[Tensor]) -> None:
    run_afresh(run, *outputs)
    for number, (source, output) in enumerate(zip(sources, outputs, strict=True)):
        require_equal(f"output {number}", output, source[indices])


def expand_indices(
    run: Call,
    row_lens: Tensor,
    row_requests: Tensor,
    page_table: Tensor,
    page_size: int,
    slots: Tensor,
    window: int = 0,
    blocks: Tensor | None = None,
    block_size: int = 0,
    tail: bool = False,
) -> None:
    run_afresh(run, slots)
    for row in sample(len(slots)):
        length = int(row_lens[row])
        positions = torch.arange(length, device=slots.device)
        wanted = positions[-window:]
        if blocks is not None:
            listed = (blocks[row, :, None] * block_size + positions[:block_size]).flatten()
            open_block = positions[length - tail * (length % block_size) :]
            wanted = torch.cat([listed[(listed >= 0) & (listed < length)], open_block])
        pages = page_table[int(row_requests[row])]
        require_list(f"row {row}", slots[row], slots_of(wanted, pages, page_size))
