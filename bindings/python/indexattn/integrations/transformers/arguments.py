"""Reads the arguments of a forward pass, and refuses those that are not understood."""

import inspect
from collections.abc import Collection
from typing import Any

from .releases import cache_arguments, refuse

# transformers hands these down to every layer. They do not change a layer's attention, or they
# restate what the mask says.
_WITHOUT_EFFECT = {
    *("use_cache", "cache_position", "return_dict", "output_hidden_states", "output_router_logits"),
    *("input_ids", "token_type_ids", "mm_token_type_ids"),
    *("labels", "shift_labels", "num_items_in_batch", "logits_to_keep"),
    *("cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
}
_ONLY_VALUE = {"output_attentions": False, "is_causal": True}
_READ = {"position_ids", "attention_mask", "cu_seq_lens_q"}


class Signature:
    """Of a module's own forward, as this release has it."""

    def __init__(self, module: Any, understood: Collection[str]) -> None:
        self.owner = type(module).__name__
        parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
        self.positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self.cache_names = cache_arguments(self.positional)
        self.known = {*understood, *self.cache_names, *_READ, *_ONLY_VALUE, *_WITHOUT_EFFECT}

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Every argument, by its name."""
        if len(args) > len(self.positional):
            refuse(f"{len(args)} positional arguments to {self.owner}", "pass them by name")
        arguments = dict(**dict(zip(self.positional, args, strict=False)), **kwargs)
        for name, value in arguments.items():
            if value is None:
                continue
            if name not in self.known:
                refuse(f"the argument {name} of {self.owner}", "leave it out, or unpatch the model")
            check_setting(name, value)
        return arguments

    def cache(self, arguments: dict[str, Any]) -> Any:
        caches = (arguments.get(name) for name in self.cache_names)
        return next((cache for cache in caches if cache is not None), None)


def check_setting(name: str, value: Any) -> None:
    if name in _ONLY_VALUE and value is not None and bool(value) != _ONLY_VALUE[name]:
        refuse(f"{name}={value}")
