"""Checks SGLang's options at start-up, as steps of its own resolution of them."""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.overrides import declare_resolution, model_config_of, resolving_view
from sglang.srt.environ import envs
from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, with_phase

from .._serving import DSA_ARCHITECTURES, refuse, refuse_other_models

_CACHE_DTYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3")

# Options that are served at this value only.
_FIXED_OPTIONS = {
    "dsa_prefill_backend": None,
    "dsa_decode_backend": None,
    "dsa_paged_mqa_logits_backend": "auto",
    "dsa_topk_backend": "sgl-kernel",
    "dcp_size": 1,
    "enable_prefill_cp": False,
    "enable_hisparse": False,
    "enable_two_batch_overlap": False,
    "enable_unified_memory": False,
    "enable_torch_compile": False,
    "enable_return_indexer_topk": False,
    "enable_fp4_indexer": False,
    "enable_dsa_fp4_indexer": False,
    "enable_flashindexer": False,
    "enable_nvidia_megakernel": False,
    "indexer_kv_cache_dtype": None,
    "speculative_adaptive": False,
}

# What a checkpoint may say to change the indexer or attention. Neither model does.
_FIXED_MODEL_FIELDS = {
    "index_init_tokens": 0,
    "index_local_tokens": 0,
    "index_kpool": 1,
    "index_k_norm_type": "layer",
    "indexer_ssmax_scaling": False,
    "learnable_sink": False,
}


def keep(view: Any) -> dict[str, Any]:
    """A pass of the resolution that changes nothing."""
    return {}


def configure(server_args: Any, next_step: Callable[[Any], None]) -> None:
    options, model = resolving_view(server_args), model_config_of(server_args).hf_config
    refuse_other_models(model.architectures[0], DSA_ARCHITECTURES)
    graphs = options.cuda_graph_config
    chose_prefill_graphs = (Phase.PREFILL, "backend") in server_args._cuda_graph_config_locked
    asked: dict[str, object] = {
        f"--device {options.device}": options.device not in ("cpu", "cuda"),
        f"--kv-cache-dtype {options.kv_cache_dtype}": options.kv_cache_dtype not in _CACHE_DTYPES,
        # Faults are read where the host makes a step's metadata.
        "SGLANG_ENABLE_METADATA_GLUE_GRAPH": envs.SGLANG_ENABLE_METADATA_GLUE_GRAPH.get(),
        "CUDA graphs of prefills": (
            chose_prefill_graphs and graphs.prefill.backend != Backend.DISABLED
        ),
    }
    for name in "attention_backend", "prefill_attention_backend", "decode_attention_backend":
        asked[_flag(options, name)] = getattr(options, name) not in (None, "dsa")
    for name, served in _FIXED_OPTIONS.items():
        asked[_flag(options, name)] = getattr(options, name) != served
    for name, usual in _FIXED_MODEL_FIELDS.items():
        asked[f"a model with {name}"] = getattr(model, name, usual) != usual
    refuse(asked)
    declare_resolution(
        server_args,
        "indexattn",
        attention_backend="dsa",
        cuda_graph_config=with_phase(graphs, Phase.PREFILL, backend=Backend.DISABLED),
    )
    next_step(server_args)


def check_speculation(server_args: Any, resolve_speculation: Callable[[Any], None]) -> None:
    """Drafts are chains, from the model's own next-token layer."""
    resolve_speculation(server_args)
    options = resolving_view(server_args)
    algorithm, width = options.speculative_algorithm, options.speculative_eagle_topk
    refuse(
        {
            f"--speculative-algorithm {algorithm}": algorithm not in (None, "EAGLE"),
            f"--speculative-eagle-topk {width}": algorithm and width != 1,
        }
    )


def _flag(options: Any, name: str) -> str:
    value = getattr(options, name)
    return f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}")
