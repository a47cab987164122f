"""The hook that runs before a patched decoder, once for all its layers."""

from typing import Any

import torch
from torch import Tensor

from .arguments import Signature, check_setting
from .attention import SparseForward
from .cache import past_length
from .masks import Call, KeyRanges, packed_ranges, padded_ranges
from .releases import INDEXED_LAYER, refuse


class DecoderHook:
    """Refuses what is not served before any layer writes to the cache, and replaces the mask.

    A decoder takes a dict of masks as ready. One that keeps some of transformers' own layers makes
    its masks itself, and the patched layers then read their ranges from its token counts.
    """

    def __init__(self, decoder: Any, forwards: list[SparseForward]) -> None:
        self.forwards, self.family = forwards, forwards[0].family
        self.replaces_masks = len(forwards) == len(decoder.layers)
        self.signature = Signature(decoder, ("inputs_embeds", "ple_input_ids"))

    def __call__(
        self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        arguments = self.signature.bind(args, kwargs)
        for name in ("output_attentions", "is_causal"):
            if arguments.get(name) is None:
                check_setting(name, getattr(decoder.config, name, None))
        inputs = arguments.get("input_ids")
        inputs = arguments.get("inputs_embeds") if inputs is None else inputs
        if inputs is None:
            return (), arguments  # The decoder has its own error for this.
        cache, first = self.signature.cache(arguments), self.forwards[0]
        call = Call.of(inputs, past_length(cache, first.attention.layer_idx, first.options))
        use_cache = arguments.get("use_cache")
        use_cache = decoder.config.use_cache if use_cache is None else use_cache
        ranges = self._ranges(call, arguments, uncached=cache is None and not use_cache)
        if self.replaces_masks:
            arguments["attention_mask"] = {INDEXED_LAYER: ranges}
        if self.family.positions_skip_padding and arguments.get("position_ids") is None:
            arguments["position_ids"] = (ranges.ends - ranges.starts - 1).clamp(min=0)
        return (), arguments

    def _ranges(self, call: Call, arguments: dict[str, Any], uncached: bool) -> KeyRanges:
        mask, name = arguments.get("attention_mask"), self.family.packing_argument
        packing = arguments.get(name)
        if packing is None or (name == "position_ids" and (mask is not None or not uncached)):
            return padded_ranges(call, mask)
        if name == "position_ids":
            begins = packing.diff(prepend=packing[:, :1] - 1) != 1
        else:
            begins = _first_tokens(call, packing, mask)
        if not (self.family.serves_packing and self.replaces_masks) and begins[:, 1:].any():
            refuse(f"sequences packed by {name} in {self.signature.owner}", "pad them as a batch")
        return packed_ranges(call, begins.to(call.device))


def _first_tokens(call: Call, cu_seq_lens: Tensor, mask: Any) -> Tensor:
    if call.batch != 1 or call.past > 0 or mask is not None:
        refuse("cu_seq_lens_q with a batch, a filled cache or an attention_mask", "drop one")
    return torch.isin(torch.arange(call.new, device=cu_seq_lens.device), cu_seq_lens)[None]
