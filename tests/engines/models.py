"""Tiny models with the real head sizes, built from a seed, and their checkpoints."""

import re

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, Glm5NextTextModel, logging

logging.disable_progress_bar()

K = 128
_LAYERS = 3
_HIDDEN = 256
_WEIGHT_STD = 0.05
_EMBEDDING_STD = 0.4  # Level with what attention adds, so that both decide the next token.
_DAMPING = 0.1

_SIZES = {
    "vocab_size": 512,
    "hidden_size": _HIDDEN,
    "intermediate_size": 256,
    "num_hidden_layers": _LAYERS,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 128,
    "index_head_dim": 128,
    "index_topk": K,
    "max_position_embeddings": 4096,
    "initializer_range": _WEIGHT_STD,
    "rms_norm_eps": 1e-6,
    "pad_token_id": None,  # Its embedding would be zero, and tie every score.
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_DSA = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": _LAYERS + 1,  # The engines' experts need their compiled kernels.
    "moe_layer_freq": 1,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
_FAMILIES = {
    "deepseek_v32": {
        **_DSA,
        "index_n_heads": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "rope_parameters": _YARN | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "glm_moe_dsa": {
        **_DSA,
        "index_n_heads": 32,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "indexer_rope_interleave": True,
        "index_topk_pattern": "FSF",  # The second layer uses the first's selection.
        "index_share_for_mtp_iteration": True,
    },
    "deepseek_v4": {
        "layer_types": [
            "compressed_sparse_attention",
            "heavily_compressed_attention",
            "sliding_attention",
        ],
        "index_topk": K // 8,
        "num_key_value_heads": 1,
        "o_groups": 2,
        "o_lora_rank": 128,
        "moe_intermediate_size": 256,
        "n_routed_experts": 2,
        "num_experts_per_tok": 1,
        "rope_parameters": _YARN,
    },
    "glm5_next_text": {
        "architectures": ["Glm5NextForCausalLM"],
        "layer_types": ["indexed_attention", "linear_attention", "indexed_attention"],
        "linear_num_heads": 1,
        "index_kpool": 4,
        "mhc": True,
        "mla_use_nope": True,
        "indexer_rope_interleave": True,
    },
}


class _GlmFlash(torch.nn.Module):
    """transformers has this model's head only together with its vision tower."""

    def __init__(self, config):
        super().__init__()
        self.config, self.model = config, Glm5NextTextModel(config)
        self.lm_head = torch.nn.Linear(_HIDDEN, config.vocab_size, bias=False)
        torch.nn.init.normal_(self.lm_head.weight, std=_WEIGHT_STD)

    def save_pretrained(self, folder):
        self.config.save_pretrained(folder)
        weights = {}
        for name, weight in self.state_dict().items():
            name = re.sub(r"(attn|ffn)_hc\.", r"hc_\1_", name).replace("forget_gate.", "")
            if "conv1d" in name:
                for part, third in zip("qkv", weight.chunk(3), strict=True):
                    weights[name.replace("conv1d", f"{part}_conv1d")] = third.clone()
            else:
                weights[name] = weight
        save_file(weights, folder / "model.safetensors")


@torch.no_grad()
def build(family):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **_SIZES | _FAMILIES[family], attn_implementation="eager")
    make = _GlmFlash if family == "glm5_next_text" else AutoModelForCausalLM.from_config
    model = make(config).eval()
    for name, weight in model.named_parameters():
        if name.endswith("compress_gate"):  # Its ones would make a group's key one token's.
            weight.normal_(std=_WEIGHT_STD)
        elif weight.min() == weight.max():  # Norms, biases and sinks start as constants.
            weight += 0.2 * torch.randn_like(weight)
        weight.copy_(weight.bfloat16())  # vLLM holds some weights in bf16 in any model.
    model.model.embed_tokens.weight *= _EMBEDDING_STD / _WEIGHT_STD
    if family == "deepseek_v4":
        for layer in model.model.layers:
            layer.mlp.experts.down_proj.zero_()  # The rig has only the shared expert.
    if family == "glm5_next_text":
        model.model.layers[1].self_attn.o_proj.weight.zero_()  # The rig has no linear attention.
    if _has_draft_layer(family):
        for layer in model.model.layers[1:]:
            layer.self_attn.o_proj.weight *= _DAMPING
            layer.mlp.down_proj.weight *= _DAMPING
    return model


def _has_draft_layer(family):
    return "num_nextn_predict_layers" in _FAMILIES[family]


def save_checkpoint(family, folder):
    build(family).save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    if family == "deepseek_v4":
        weights = {
            _released_name(name): weight
            for name, weight in weights.items()
            if not re.search(r"ffn\.(experts|gate)", name)
        }
    if _has_draft_layer(family):
        weights |= _draft_layer(weights)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def _released_name(name):
    """transformers restores most of DeepSeek-V4's names when it saves, but not these."""
    name = name.removeprefix("model.").replace("hc_head.hc_", "hc_head_")
    return name.replace("embed_tokens", "embed").replace(".attn.norm.", ".attn.kv_norm.")


def _draft_layer(weights):
    """The draft is the model's first layer. The others are damped, so it is often right."""
    first = "model.layers.0."
    layer = {name.removeprefix(first): w for name, w in weights.items() if name.startswith(first)}
    layer |= {
        "enorm.weight": torch.ones(_HIDDEN),
        "hnorm.weight": torch.ones(_HIDDEN),
        "eh_proj.weight": torch.eye(_HIDDEN, 2 * _HIDDEN) * _EMBEDDING_STD,
        "embed_tokens.weight": weights["model.embed_tokens.weight"],
        "shared_head.norm.weight": weights["model.norm.weight"],
        "shared_head.head.weight": weights["lm_head.weight"],
    }
    return {f"model.layers.{_LAYERS}.{name}": weight.clone() for name, weight in layer.items()}
