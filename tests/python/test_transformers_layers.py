"""Single layers made of the operators equal transformers' own, at the models' head and group sizes.

transformers' layer sees each request whole. Ours gets it as an engine would: in chunks, with drafts
that are rejected, and a token at a time.
"""

import pytest
from tiny_models import HALF_TURNED, V4_KINDS, cache_of, prompts, tiny_model, transformers
from torch_reference import relative_error, torch

from indexattn.integrations.transformers import patch

pytestmark = pytest.mark.usefixtures("torch_device")

TOKENS, PADDING = 420, 128
# The tokens that each step keeps, and the drafts after them that it takes back. Some of those
# close a group of 4 or of 128, and some steps keep nothing.
STEPS = [(130, 0), (123, 5), (1, 3), (0, 4), (1, 0), (1, 0), (2, 7), (150, 2), *[(1, 0)] * 12]

LATENT = {"kv_lora_rank": 512, "index_head_dim": 128, "index_topk": 64}
V4 = {
    "compress_rates": dict(zip(V4_KINDS[1:], (4, 128), strict=True)),
    "sliding_window": 128,
    "head_dim": 512,
    "index_head_dim": 128,
    "index_topk": 16,
}
# A family, the index of its layer, and the sizes that differ from the tiny model's.
LAYERS = {
    "v4-window": ("deepseek_v4", 0, V4),
    "v4-selected-entries": ("deepseek_v4", 1, V4),
    "v4-all-entries": ("deepseek_v4", 2, V4),
    "glm-5.3-flash": ("glm5_next", 1, LATENT),
    "glm-5.3-flash-no-tail": ("glm5_next", 1, {**LATENT, "index_kpool_always_select_tail": False}),
    "hy4": ("hy_v4", 0, {**LATENT, "qk_rope_head_dim": 64, "q_lora_rank": 1536}),
    "minimax-m3": (
        "minimax_m3_vl",
        1,
        {"head_dim": 128, "index_head_dim": 128, "index_block_size": 128, "index_topk_blocks": 2},
    ),
    "qwen": (
        "qwen4_exp",
        1,
        {
            "head_dim": 256,
            "indexer_head_dim": 128,
            "indexer_budget": 64,
            "rope_parameters": {**HALF_TURNED, "partial_rotary_factor": 0.25},
        },
    ),
}


def stock_call(model, layer, ids, mask):
    """The hidden states, RoPE tables and output of a layer within the stock model."""
    seen = {}

    def record(_, args, kwargs, results):
        seen.update(zip(("hidden_states", "position_embeddings"), args, strict=False), **kwargs)
        seen["output"] = results[0]

    with layer.register_forward_hook(record, with_kwargs=True):
        model(ids, attention_mask=mask, use_cache=False)
    return seen["hidden_states"], seen.get("position_embeddings"), seen["output"]


def columns_of(tables, columns):
    if isinstance(tables, dict):
        return {name: columns_of(pair, columns) for name, pair in tables.items()}
    return tables and tuple(table[:, columns] for table in tables)


@pytest.mark.parametrize("name", LAYERS)
def test_through_chunks_rejected_drafts_and_decode(name):
    family, index, sizes = LAYERS[name]
    model, mask = tiny_model(family, **sizes), torch.ones(2, TOKENS, dtype=torch.long)
    mask[1, :PADDING] = 0
    layer = model.get_decoder().layers[index].self_attn
    hidden, tables, expected = stock_call(model, layer, torch.randint(11, 200, mask.shape), mask)

    patch(layer)
    cache, outputs, start = transformers.DynamicCache(config=model.config), [], 0
    cache.activate_past_recording()
    for kept, rejected in STEPS:
        columns = slice(start, start + kept + rejected)
        states = hidden[:, columns].clone()
        states[:, kept:].normal_()
        output = layer(
            hidden_states=states,
            position_embeddings=columns_of(tables, columns),
            attention_mask=mask[:, : columns.stop],
            cache=cache,
        )[0]
        cache.layers[index].crop(-rejected)
        outputs.append(output[:, :kept])
        start += kept
    actual = torch.cat(outputs, dim=1)
    assert relative_error(actual[mask == 1], expected[mask == 1]) < 1e-5


def test_v4_caches_a_window_the_entries_and_the_open_groups():
    model = patch(tiny_model("deepseek_v4", **V4), fp8_cache=True)
    cache = cache_of(model(torch.randint(11, 200, (1, TOKENS))))
    rows = [{name: s.rows.shape[1] for name, s in layer.streams.items()} for layer in cache.layers]
    assert rows[0] == {"keys": 127}
    assert (rows[1]["entries"], rows[1]["index keys"], rows[1]["entry gates"]) == (106, 106, 7)
    assert rows[2] == {"keys": 127, "entries": 4, "entry values": 127, "entry gates": 127}
    with pytest.raises(RuntimeError, match="call activate_past_recording"):
        cache.crop(-1)


def test_qwen_turns_a_group_by_its_first_tokens_own_angles():
    """An image's tokens have three positions each, which do not follow from their order."""
    model, (ids, _) = tiny_model("qwen4"), prompts((0, 40))
    positions = torch.randint(50, (3, 1, 40))
    expected = model(ids, position_ids=positions).logits
    cache = cache_of(patch(model)(ids[:, :22], position_ids=positions[..., :22]))
    logits = model(ids[:, 22:], position_ids=positions[..., 22:], cache=cache).logits
    assert relative_error(logits, expected[:, 22:]) < 1e-5


@pytest.mark.parametrize("family", ["deepseek_v4", "glm5_next", "minimax_m3_vl", "qwen4"])
def test_families_that_count_groups_refuse_packed_sequences(family):
    model, (ids, _) = patch(tiny_model(family)), prompts((0, 40))
    packing = {
        "position_ids": torch.arange(40)[None] % 25,
        "cu_seq_lens_q": torch.tensor([0, 25, 40], dtype=torch.int32),
    }
    with pytest.raises(NotImplementedError, match="sequences packed by"):
        model(ids, use_cache=False, **packing)


def test_sizes_that_a_family_cannot_have_are_named():
    with pytest.raises(NotImplementedError, match="index_n_heads differs"):
        patch(tiny_model("minimax_m3_vl", index_n_heads=3))
    with pytest.raises(ValueError, match=r"head_dim that is a multiple of 64.*got 96"):
        patch(tiny_model("deepseek_v4", head_dim=96), fp8_cache=True)
