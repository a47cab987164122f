"""Every place where the plugin enters SGLang, all through its hook registries."""

import pkgutil

from sglang.srt.arg_groups import choices
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from . import indexer, options
from .backend import Backend, DraftSteps

_REPLACEMENTS = {
    "layers.attention.dsa_backend.DeepseekSparseAttnBackend": Backend,
    "layers.attention.dsa_backend.DeepseekSparseAttnMultiStepBackend": DraftSteps,
    "layers.attention.dsa.dsa_indexer.Indexer.forward": indexer.forward,
    # These two choose among SGLang's kernels, by the GPU's model.
    "arg_groups.overrides._dsa_kv_cache_dtype_default": options.keep,
    "arg_groups.overrides._dsa_split_backend_resolution": options.keep,
}


def install() -> None:
    for name, replacement in _REPLACEMENTS.items():
        target = f"sglang.srt.{name}"
        pkgutil.resolve_name(target)  # The registry only logs a target that is missing.
        HookRegistry.register(target, replacement, HookType.REPLACE)
    choices.add_deterministic_attention_backend_choices(["dsa"])
    choices.add_radix_supported_deterministic_attention_backend_choices(["dsa"])
    # On any device, this step follows the graphs' configuration and precedes a back end's choice.
    register_resolution_hook("handle_cpu_backends")(options.configure)
    register_resolution_hook("handle_speculative_decoding")(options.check_speculation)
