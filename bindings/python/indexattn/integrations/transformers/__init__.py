"""Runs transformers' models that have an indexer on indexattn, with compact caches."""

from typing import Any, get_args

from transformers import PreTrainedModel

from indexattn import PrefillPath

from .attention import SparseForward
from .cache import Options
from .decoder import DecoderHook
from .families import FAMILIES
from .layer import Layer
from .projections import Projections, is_one_of
from .releases import check_release, refuse, release_note

__all__ = ["Projections", "patch", "unpatch"]


def _forward_attribute(module: Any) -> str:
    """accelerate's device hooks take over `forward`, and call `_old_forward`."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def _family_of(module: Any) -> type[Layer] | None:
    """None for a module that stays as it is."""
    family = next((family for family in FAMILIES if is_one_of(module, family.modules)), None)
    if family is None:
        return None
    name = type(module).__name__
    check_release(name, family.oldest)
    if type(module).forward.__qualname__.partition(".")[0] not in family.modules:
        refuse(f"{name}, which has a forward of its own", "leave it unpatched")
    layer_type = module.config.layer_types[module.layer_idx]
    if layer_type in family.unpatched_layer_types:
        return None
    if layer_type not in family.layer_types:
        refuse(f"the layer type {layer_type} of {name}", "leave it unpatched")
    return family


def patch(
    model: Any,
    *,
    fp8_index: bool = False,
    fp8_cache: bool = False,
    prefill: PrefillPath | None = None,
) -> Any:
    """Makes a model, or one attention module, attend through indexattn. Returns it.

    Weights and their names are untouched. A patched model serves inference only.

    Args:
        model: A module that is or holds the attention of a family in docs/integrations.md.
        fp8_index: Quantise the indexer's queries and keys, as the models were trained.
        fp8_cache: Keep latents in fp8: 656 bytes a token in DeepSeek-V3.2, and 584 a row in V4.
        prefill: The path over latent rows for every prefill, in place of prefill_path's choice.
    """
    if prefill not in (None, *get_args(PrefillPath)):
        raise ValueError(f"patch: prefill must be one of {get_args(PrefillPath)}, got {prefill!r}")
    if prefill == "widened" and not fp8_cache:
        raise ValueError("patch: prefill='widened' needs fp8_cache, as floats are never widened")
    options, forwards = Options(bool(fp8_index), bool(fp8_cache), prefill), {}
    for module in model.modules():
        if family := _family_of(module):
            forwards[module] = SparseForward(module, family, options)
    if not forwards:
        served = ", ".join(name for family in FAMILIES for name in family.modules)
        raise TypeError(
            f"patch: {type(model).__name__} has no layer with an indexer that is one of {served} "
            f"({release_note()})"
        )
    unpatch(model)
    for module, forward in forwards.items():
        setattr(module, _forward_attribute(module), forward)
    for module in model.modules():
        layers = getattr(module, "layers", ()) if isinstance(module, PreTrainedModel) else ()
        attentions = [getattr(layer, "self_attn", None) for layer in layers]
        patched = [forwards[attention] for attention in attentions if attention in forwards]
        if patched:
            hook = module.register_forward_pre_hook(DecoderHook(module, patched), with_kwargs=True)
            module.indexattn_mask_hook = hook
    return model


def unpatch(model: Any) -> Any:
    """Restores transformers' own attention. Caches made while patched cannot be used with it."""
    for module in model.modules():
        attribute = _forward_attribute(module)
        if isinstance(getattr(module, attribute), SparseForward):
            delattr(module, attribute)
            if attribute != "forward":
                setattr(module, attribute, type(module).forward.__get__(module))
        if hasattr(module, "indexattn_mask_hook"):
            module.indexattn_mask_hook.remove()
            del module.indexattn_mask_hook
    return model
