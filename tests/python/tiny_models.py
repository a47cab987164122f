"""Seeded models of every family that `patch` serves, with rows far longer than their selections."""

import copy

import pytest
from torch_reference import torch

transformers = pytest.importorskip("transformers")

from indexattn.integrations.transformers import releases  # noqa: E402

TOKENS, K = 40, 12
INDEXED = "indexed_attention"
COMMON = {
    "vocab_size": 200,
    "hidden_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
# With few heads, ReLU leaves ties at 0, which torch.topk breaks at will.
INDEXER = {"index_head_dim": 32, "index_n_heads": 32, "index_topk": K}
LATENT = {
    **INDEXER,
    "intermediate_size": 64,
    "mlp_layer_types": ["dense"] * 3,
    "num_key_value_heads": 4,
    "kv_lora_rank": 128,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 12,
}
SHARING = {"indexer_types": ["full", "shared", "full"]}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
HALF_TURNED = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
QWEN = {
    **GROUPED,
    "layer_types": ["linear_attention", INDEXED, INDEXED],
    "rope_parameters": HALF_TURNED,
    "indexer_n_heads": 32,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": K,
    "indexer_compress_ratio": 4,
    "hc_count": 2,
    "hc_lowrank": 8,
    **{f"linear_{name}_head_dim": 8 for name in ("key", "value")},
    **{f"linear_num_{name}_heads": 2 for name in ("key", "value")},
}
EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
QWEN_EXPERTS = {**QWEN, **EXPERTS, "num_experts": 2, "shared_expert_intermediate_size": 16}
V4_KINDS = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}

# The type of each family's text config, and its sizes.
FAMILIES = {
    "deepseek_v32": ("deepseek_v32", LATENT),
    "glm_moe_dsa": ("glm_moe_dsa", {**LATENT, **SHARING}),
    "axk2": ("axk2", LATENT),
    "dots3_note": (
        "dots3_note_text",
        {
            **LATENT,
            "layer_types": [INDEXED, "sliding_attention", INDEXED],
            "head_dim": 24,
            "sliding_window": 10,
            **{f"swa_{name}": 4 for name in ("num_attention_heads", "num_key_value_heads")},
            **{f"swa_{name}": 16 for name in ("q_lora_rank", "kv_lora_rank", "v_head_dim")},
            "swa_head_dim": 24,
            "swa_qk_nope_head_dim": 16,
        },
    ),
    # Layer 1 has no RoPE. Layers 2 and 3 read the rows of 0 and 1, and 3 takes 2's selection too.
    "mistral_large4": (
        "mistral_large4_text",
        {
            **{name: size for name, size in LATENT.items() if name != "q_lora_rank"},
            "num_hidden_layers": 4,
            "mlp_layer_types": ["dense"] * 4,
            "no_rope_layers": [1, 0, 1, 0],
            "kv_source_layers": [0, 1, 0, 1],
            "indexer_types": ["full", "full", "full", "shared"],
        },
    ),
    "hy_v4": ("hy_v4", {**LATENT, **SHARING}),
    "glm5_next": (
        "glm5_next_text",
        {
            **LATENT,
            "num_hidden_layers": 4,
            "mlp_layer_types": ["dense"] * 4,
            "layer_types": ["linear_attention", INDEXED, INDEXED, INDEXED],
            "indexer_types": ["full", "full", "shared", "full"],
            "qk_rope_head_dim": 0,
            "index_kpool": 4,
            "linear_head_dim": 8,
            "linear_num_heads": 2,
            "hc_sinkhorn_iters": 2,
        },
    ),
    "deepseek_v4": (
        "deepseek_v4",
        {
            **INDEXER,
            **EXPERTS,
            "layer_types": V4_KINDS,
            "compress_rates": dict(zip(V4_KINDS[1:], (4, 8), strict=True)),
            "index_topk": K // 4,
            "sliding_window": 6,
            "head_dim": 128,
            "partial_rotary_factor": 1 / 8,
            "q_lora_rank": 32,
            "o_groups": 2,
            "o_lora_rank": 16,
            "mlp_layer_types": ["moe"] * 3,
            "n_routed_experts": 2,
            "hc_sinkhorn_iters": 2,
        },
    ),
    "minimax_m3_vl": (
        "minimax_m3_vl_text",
        {
            **GROUPED,
            "layer_types": ["full_attention", INDEXED, INDEXED],
            "mlp_layer_types": ["dense"] * 3,
            "dense_intermediate_size": 64,
            "rope_parameters": HALF_TURNED,
            "index_n_heads": 2,
            "index_head_dim": 32,
            "index_block_size": 4,
            "index_topk_blocks": K // 4,
        },
    ),
    "qwen4": ("qwen4_text", {**QWEN, "intermediate_size": 64}),
    "qwen4_moe": ("qwen4_moe_text", QWEN_EXPERTS),
    "qwen4_exp": ("qwen4_exp_text", QWEN_EXPERTS),
}
WITH_LATENT_ROWS = [name for name, (_, sizes) in FAMILIES.items() if "kv_lora_rank" in sizes]
IN_EVERY_RELEASE = ("deepseek_v32", "glm_moe_dsa")
# These generate only from a model that also has a vision tower.
VISION_SIZES = {
    "mistral_large4": {**VISION, "model_type": "pixtral", "num_attention_heads": 2, "head_dim": 8},
    "glm5_next": {
        **VISION,
        "num_heads": 2,
        "out_hidden_size": 48,
        "projection_intermediate_size": 8,
    },
}


def tiny_model(family, **changes):
    """Its vectors are disturbed too, since a norm's ones and a bias's zeros would hide a fault."""
    if family not in IN_EVERY_RELEASE and releases.FOUND < releases.NEWEST:
        pytest.skip(f"{family} needs a later transformers")
    text_type, sizes = FAMILIES[family]
    sizes = copy.deepcopy({**COMMON, **sizes, **changes})
    config = transformers.AutoConfig.for_model(text_type, **sizes)
    maker = transformers.AutoModelForCausalLM
    if family in VISION_SIZES:
        vision = dict(VISION_SIZES[family])
        config = transformers.AutoConfig.for_model(family, text_config=config, vision_config=vision)
        config.initializer_range = COMMON["initializer_range"]
        maker = transformers.AutoModelForImageTextToText
    model = maker.from_config(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if "self_attn" in name and (weight.dim() == 1 or not name.endswith("weight")):
            weight.add_(0.3 * torch.randn_like(weight))
    # A generated padding token would otherwise be all zeros, and tie every score.
    model.get_input_embeddings().weight[0].normal_(std=COMMON["initializer_range"])
    return model


def first_with_an_indexer(model):
    layers = (getattr(layer, "self_attn", None) for layer in model.get_decoder().layers)
    return next(layer for layer in layers if "indexer" in repr(layer).lower())


def prompts(*spans):
    """Token ids and their mask, which is 1 over each request's span."""
    columns = torch.arange(TOKENS)
    mask = torch.stack([(columns >= start) & (columns < end) for start, end in spans]).long()
    return torch.randint(11, 200, mask.shape) * mask, mask


def cache_of(result):
    return next(value for value in result.values() if isinstance(value, transformers.Cache))


def typical_error(actual, expected):
    """Of the median token, since rounding flips a pick for some."""
    actual, expected = (x.flatten(2).float() for x in (actual, expected))
    return ((actual - expected).norm(dim=2) / expected.norm(dim=2)).median()
