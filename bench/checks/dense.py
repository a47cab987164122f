"""Dense attention."""

import torch
from torch import Tensor

from ..timing import Call
from .compare import attention, require_close, run_afresh, sample


def extend_attention(
    run: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seq_lens: Tensor,
    extend_lens: Tensor,
    scale: float,
    out: Tensor,
    window: int = 0,
    selected: Tensor | None = None,
    req_to_token: Tensor | None = None,
    key_cache: Tensor | None = None,
    value_cache: Tensor | None = None,
) -> None:
    """A case gives every request as many new tokens."""
    run_afresh(run, out)
    rows_each = int(extend_lens[0])
    for row in sample(len(out)):
        request = row // rows_each
        keys, values = (new[request * rows_each : row + 1] for new in (key, value))
        if req_to_token is not None and key_cache is not None and value_cache is not None:
            prefix = req_to_token[request, : int(seq_lens[request]) - rows_each]
            keys = torch.cat([key_cache[prefix], keys])
            values = torch.cat([value_cache[prefix], values])
        seen = torch.arange(len(keys), device=out.device)[-window:]
        if selected is not None:
            seen = seen[torch.isin(seen, selected[row].long())]
        keys, values = (tokens[seen].float().transpose(0, 1) for tokens in (keys, values))
        heads = query[row].float().unflatten(0, (len(keys), -1)) * scale
        require_close(f"row {row}", out[row], attention(heads @ keys.mT, values).flatten(0, 1))
