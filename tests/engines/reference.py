"""transformers' forward pass, made to round where an engine's index and caches do."""

import functools
from unittest import mock

import models
import torch
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek_v4
from transformers.models.glm5_next import modeling_glm5_next as glm_flash

DENSE = 4096  # A k past every length.
# fp32's noise now and then moves one fp8 code, and with it a score by this share of their spread.
_ONE_CODE = 1.5e-3


def _round_to_fp8(x):
    scale = (x.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil().exp2()
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


@functools.cache
def _hadamard(size):
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5
    return pair if size == 2 else torch.kron(pair, _hadamard(size // 2))


def _scores(queries, keys, head_weights):
    products = _round_to_fp8(queries) @ _round_to_fp8(keys).T
    return (head_weights.float()[:, None] @ products.relu())[:, 0]


def _select_tokens(engine, indexer, hidden_states, q_resid, position_embeddings, *_, **__):
    """DeepSeek-V3.2's and GLM-5's indexer."""
    hidden, tokens = hidden_states[0], hidden_states.shape[1]
    interleaved = indexer.config.model_type == "glm_moe_dsa"
    cos, sin = (table[0, :, None, :32] for table in position_embeddings)
    first, second = torch.arange(64).view(32, 2).T if interleaved else torch.arange(64).view(2, 32)

    def turn(heads):
        heads, turned = heads.float(), heads.float().clone()
        turned[..., first] = heads[..., first] * cos - heads[..., second] * sin
        turned[..., second] = heads[..., second] * cos + heads[..., first] * sin
        return turned @ _hadamard(128) if engine == "sglang" and not interleaved else turned

    queries = turn(indexer.wq_b(q_resid[0]).view(tokens, -1, 128))
    keys = turn(indexer.k_norm(indexer.wk(hidden))[:, None])[:, 0]
    dtype = torch.bfloat16 if engine == "sglang" else torch.float32
    scores = _scores(queries, keys, hidden.to(dtype) @ indexer.weights_proj.weight.to(dtype).T)
    future = torch.arange(tokens) > torch.arange(tokens)[:, None]
    ranked, k = scores.masked_fill(future, -torch.inf).sort(descending=True), indexer.index_topk
    gaps = -ranked.values[:, k - 1 : k + 1].diff()
    indexer.close_calls = (gaps < _ONE_CODE * scores.std(1, keepdim=True)).any(1)
    return ranked.indices.masked_fill(ranked.values.isinf(), -1)[None, :, :k].int()


def _select_groups(indexer, hidden_states, q_resid, attention_mask, **_):
    """GLM-5.3-Flash's indexer. vLLM keeps the open group's keys and gates in bf16."""
    hidden, group = hidden_states[0], indexer.index_kpool
    keys, gates = (
        torch.nn.functional.pad(x.bfloat16().float(), (0, 0, 0, -len(x) % group)).view(
            -1, group, 128
        )
        for x in (indexer.k_norm(indexer.wk(hidden)), hidden @ indexer.index_kpool_compress_gate.T)
    )
    entries = (keys * (gates + indexer.index_kpool_compress_ape).softmax(1)).sum(1)
    queries = indexer.wq_b(q_resid[0]).view(len(hidden), -1, 128)
    hadamard = _hadamard(128)
    scores = _scores(queries.float() @ hadamard, entries @ hadamard, indexer.weights_proj(hidden))
    return glm_flash.select_compression_indices(
        scores[None], attention_mask, indexer.index_topk, group
    )


def _score_entries(scorer, queries, keys, hidden_states):
    """DeepSeek-V4's index scores."""
    return _scores(queries[0], keys[0], scorer.weights_proj(hidden_states[0]))[None]


def _attend_to_fp8_planes(module, query, key, value, *rest, _attend, **more):
    coded = _round_to_fp8(key[..., :448].unflatten(-1, (7, 64))).flatten(-2)
    rows = torch.cat([coded, key[..., 448:].bfloat16().float()], dim=-1).to(key.dtype)
    return _attend(module, query, rows, rows, *rest, **more)


class Reference:
    def __init__(self, family, engine, dense=False, dtype=torch.float32):
        self._model = models.build(family)
        for weight in self._model.parameters():  # RoPE's frequencies stay fp32.
            weight.data = weight.data.to(dtype)
        for module in self._model.modules():
            if dense and hasattr(module, "index_topk"):
                module.index_topk = DENSE
            if isinstance(module, deepseek_v4.DeepseekV4IndexerScorer):
                module.forward = functools.partial(_score_entries, module)
            elif isinstance(module, glm_flash.Glm5NextTextIndexer):
                module.forward = functools.partial(_select_groups, module)
            elif hasattr(module, "wq_b"):
                module.forward = functools.partial(_select_tokens, engine, module)

    @torch.no_grad()
    def log_probabilities(self, prompt, continuation):
        """[len(continuation), vocabulary]: what the model expects before each of those tokens."""
        attend = functools.partial(
            _attend_to_fp8_planes, _attend=deepseek_v4.eager_attention_forward
        )
        with mock.patch.object(deepseek_v4, "eager_attention_forward", attend):
            ids = torch.tensor([prompt + continuation[:-1]])
            hidden = self._model.model(ids, use_cache=False).last_hidden_state
        return self._model.lm_head(hidden[0, len(prompt) - 1 :]).float().log_softmax(-1)

    def close_calls(self, tokens):
        """Of that call's last rows, those whose last pick in the first layer is within a code."""
        indexer = getattr(self._model.model.layers[0].self_attn, "indexer", None)
        return getattr(indexer, "close_calls", torch.zeros(tokens, dtype=torch.bool))[-tokens:]
