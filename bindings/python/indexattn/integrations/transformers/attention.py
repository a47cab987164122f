"""The forward pass of a patched attention module, for every family."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from .arguments import Signature
from .cache import Memory, Options, past_length
from .layer import Layer, joined
from .masks import Call, KeyRanges, layer_ranges
from .releases import INDEXED_LAYER, refuse
from .step import Step

# A long prompt is attended a chunk at a time, since its queries are large: about 1 KiB for each
# head, and up to 16 KiB for each row in the indexer.
_HEADS_PER_CHUNK = 2**18
_ROWS_PER_CHUNK = 8192


class _NoGradient(torch.autograd.Function):
    """Makes a backward pass fail, rather than go around the attention in silence."""

    @staticmethod
    def forward(_context: Any, output: Tensor, *_inputs: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(_context: Any, *_gradients: Tensor) -> NoReturn:
        raise NotImplementedError("indexattn computes no gradients: unpatch the model for training")


class SparseForward:
    def __init__(self, attention: Any, family: type[Layer], options: Options) -> None:
        family.check(attention, options)
        self.attention, self.family, self.options = attention, family, options
        understood = ("hidden_states", "position_embeddings", *family.arguments)
        self.signature = Signature(attention, understood)

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Tensor | None, ...]:
        attention, arguments = self.attention, self.signature.bind(args, kwargs)
        if attention.training:
            refuse("training", "call eval(), or unpatch the model")
        hidden_states = arguments["hidden_states"]
        with torch.no_grad():
            step = self._step(arguments)
            layer = self.family(attention, arguments, step)
            chunks = step.chunks(min(_ROWS_PER_CHUNK, _HEADS_PER_CHUNK // layer.heads))
            output = joined([layer.attend(chunk) for chunk in chunks])
            output = output.unflatten(0, hidden_states.shape[:2])
            step.memory.commit()
        if torch.is_grad_enabled():
            output = _NoGradient.apply(output, hidden_states, *attention.parameters())
        return output, *layer.other_results()

    def _step(self, arguments: dict[str, Any]) -> Step:
        cache, mask = self.signature.cache(arguments), arguments.get("attention_mask")
        layer_index = self.attention.layer_idx
        if isinstance(mask, dict):  # DeepSeek-V4's layers are given all the masks.
            mask = mask.get(INDEXED_LAYER, mask.get(self.family.counts_name, mask))
        if isinstance(mask, KeyRanges):
            past = mask.past
        elif arguments.get("cu_seq_lens_q") is not None:
            refuse(f"cu_seq_lens_q in {self.signature.owner}", "pad the sequences as a batch")
        else:
            past = past_length(cache, layer_index, self.options)
        call = Call.of(arguments["hidden_states"], past)
        return Step(layer_ranges(call, mask), Memory(cache, layer_index, call, self.options))
