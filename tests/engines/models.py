"""Tiny checkpoints with the real head sizes, and transformers' forward pass as their reference."""

import functools

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, logging

logging.set_verbosity_error()  # It would list the draft layer's weights as unexpected.
logging.disable_progress_bar()

K = 128
LAYERS = 3
_HIDDEN = 256
_WEIGHT_STD = 0.05
_EMBEDDING_STD = 0.4  # Level with what attention adds, so that both decide the next token.
_DAMPING = 0.1

_SIZES = {
    "vocab_size": 512,
    "hidden_size": _HIDDEN,
    "intermediate_size": 256,
    "num_hidden_layers": LAYERS,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": LAYERS + 1,  # The engines' experts need their compiled kernels.
    "moe_layer_freq": 1,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "index_topk": K,
    "max_position_embeddings": 4096,
    "initializer_range": _WEIGHT_STD,
    "rms_norm_eps": 1e-6,
    "pad_token_id": None,  # Its embedding would be zero, and tie every score.
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
_FAMILIES = {
    "deepseek_v32": {
        "index_n_heads": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "rope_parameters": _YARN | {"original_max_position_embeddings": 1024},
    },
    "glm_moe_dsa": {
        "index_n_heads": 32,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "indexer_rope_interleave": True,
        "index_topk_pattern": "FSF",  # The second layer uses the first's selection.
        "index_share_for_mtp_iteration": True,
    },
}


def save_checkpoint(family, folder):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **_SIZES, **_FAMILIES[family])
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"] *= _EMBEDDING_STD / _WEIGHT_STD
    _add_draft_layer(weights)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def _add_draft_layer(weights):
    """The draft is the model's first layer. The others are damped, so it is often right."""
    first, draft = "model.layers.0.", f"model.layers.{LAYERS}."
    for name, weight in list(weights.items()):
        if name.startswith(first):
            weights[name.replace(first, draft)] = weight.clone()
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            weight *= _DAMPING
    for norm in "enorm", "hnorm", "shared_head.norm":
        weights[f"{draft}{norm}.weight"] = torch.ones(_HIDDEN)
    weights[f"{draft}eh_proj.weight"] = torch.eye(_HIDDEN, 2 * _HIDDEN) * _EMBEDDING_STD
    weights[f"{draft}embed_tokens.weight"] = weights["model.embed_tokens.weight"].clone()
    weights[f"{draft}shared_head.head.weight"] = weights["lm_head.weight"].clone()


def _round_to_fp8(x):
    scale = (x.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil().exp2()
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


@functools.cache
def _hadamard(size):
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5
    return pair if size == 2 else torch.kron(pair, _hadamard(size // 2))


class Reference:
    """transformers' model in fp32, with an indexer that rounds where the engine's does."""

    def __init__(self, folder, engine):
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
        self._interleaved = self._model.config.model_type == "glm_moe_dsa"
        self._hadamard = engine == "sglang" and not self._interleaved
        self._gate_dtype = torch.bfloat16 if engine == "sglang" else torch.float32
        for module in self._model.modules():
            if hasattr(module, "wq_b"):
                module.forward = functools.partial(self._select, module)

    @torch.no_grad()
    def log_probabilities(self, prompt, continuation, k):
        """[len(continuation), vocabulary]: what the model expects before each of those tokens."""
        self._k = k
        logits = self._model(torch.tensor([prompt + continuation[:-1]])).logits
        return logits[0, len(prompt) - 1 :].log_softmax(-1)

    def _codes(self, heads, cos, sin):
        """heads is [T, H, 128]. RoPE turns its first 64 numbers in place."""
        dims = torch.arange(64)
        first, second = dims.view(32, 2).T if self._interleaved else dims.view(2, 32)
        turned = heads.clone()
        turned[..., first] = heads[..., first] * cos - heads[..., second] * sin
        turned[..., second] = heads[..., second] * cos + heads[..., first] * sin
        return _round_to_fp8(turned @ _hadamard(128) if self._hadamard else turned)

    def _select(self, indexer, hidden_states, q_resid, position_embeddings, *_, **__):
        hidden, tokens = hidden_states[0], hidden_states.shape[1]
        angles = [table[0, :, None, :32] for table in position_embeddings]
        queries = self._codes(indexer.wq_b(q_resid[0]).view(tokens, -1, 128), *angles)
        keys = self._codes(indexer.k_norm(indexer.wk(hidden))[:, None], *angles)[:, 0]
        gates = hidden.to(self._gate_dtype) @ indexer.weights_proj.weight.to(self._gate_dtype).T
        scores = (gates.float()[:, None] @ (queries @ keys.T).relu())[:, 0]
        future = torch.arange(tokens) > torch.arange(tokens)[:, None]
        ranked = scores.masked_fill(future, -torch.inf).topk(min(self._k, tokens))
        return ranked.indices[None].int()
