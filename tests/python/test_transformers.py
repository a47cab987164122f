"""What `patch` does alike for every family: its cache, its options and its refusals."""

import copy

import pytest
from tiny_models import (
    IN_EVERY_RELEASE,
    TOKENS,
    K,
    cache_of,
    prompts,
    tiny_model,
    transformers,
    typical_error,
)
from torch_reference import relative_error, torch

from indexattn.integrations.transformers import Projections, patch, releases, unpatch

pytestmark = pytest.mark.usefixtures("torch_device")

RELEASES = f"found transformers {transformers.__version__}; served: 5.17 to 5.27"


@pytest.fixture(params=IN_EVERY_RELEASE)
def models(request, torch_device):
    """A tiny seeded model, and a patched copy. GLM's middle layer shares the first's selection."""
    model = tiny_model(request.param)
    return model, patch(copy.deepcopy(model))


def test_packed_sequences_do_not_see_each_other(models):
    ids, _ = prompts((0, TOKENS))
    positions = torch.cat([torch.arange(25), torch.arange(15)])[None]
    bounds = torch.tensor([0, 25, TOKENS], dtype=torch.int32)
    for packing in ({}, {"cu_seq_lens_q": bounds}):
        plain, patched = (
            model(ids, position_ids=positions, use_cache=False, **packing).logits
            for model in models
        )
        assert relative_error(patched, plain) < 1e-5
    assert relative_error(patched[:, 25:], models[0](ids[:, 25:]).logits) < 1e-5


def test_a_wrapped_projection_is_absorbed_too(models):
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    for model in models:
        model.model.layers[0].self_attn.kv_b_proj.__class__ = Doubled
    ids, _ = prompts((0, TOKENS))
    assert relative_error(models[1](ids).logits, models[0](ids).logits) < 1e-5


def test_one_module_decodes_with_its_cache_passed_in_any_way(models):
    model, hidden = models[1].model, torch.randn(2, TOKENS, 48)
    layer, tables = model.layers[0].self_attn, model.rotary_emb(hidden, torch.arange(TOKENS)[None])
    expected = layer(hidden, tables, None)[0]
    for name in (None, *layer.forward.signature.cache_names):
        cache, outputs = transformers.DynamicCache(), []
        args, kwargs = ((), {name: cache}) if name else ((cache,), {})
        for part in (slice(0, 39), slice(39, 40)):
            cos_sin = tuple(table[:, part] for table in tables)
            outputs.append(layer(hidden[:, part], cos_sin, None, *args, **kwargs)[0])
        assert relative_error(torch.cat(outputs, 1), expected) < 1e-5


def test_one_patched_module_reads_the_stock_decoders_mask_or_refuses_it(models):
    plain, (ids, mask) = models[0], prompts((0, TOKENS), (9, TOKENS))
    expected = plain(ids, mask).logits
    patch(plain.model.layers[0].self_attn)
    if releases.MASKS_ARE_TOKEN_COUNTS:
        assert relative_error(plain(ids, mask).logits[mask == 1], expected[mask == 1]) < 1e-5
    else:
        with pytest.raises(NotImplementedError, match="4-D"):
            plain(ids, mask)


def test_the_cache_follows_what_is_done_to_its_batch(models):
    patched, (ids, _) = models[1], prompts((0, TOKENS), (0, TOKENS))
    expected, cache = models[0](ids).logits, cache_of(patched(ids[:, :35]))
    assert cache.layers[0].keys.shape == (2, 1, 35, 136)
    cache.crop(-5)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0]))
    cache.layers[0].offload()
    logits = patched(ids[[1, 0], 30:], past_key_values=copy.deepcopy(cache)).logits
    assert relative_error(logits, expected[[1, 0], 30:]) < 1e-5
    cache.reset()
    assert relative_error(patched(ids, past_key_values=cache).logits, expected) < 1e-5


@pytest.mark.parametrize(("fp8_index", "fp8_cache"), [(True, False), (False, True), (True, True)])
def test_fp8_caches_are_smaller_and_close(models, fp8_index, fp8_cache):
    plain, patched = models[0], patch(models[1], fp8_index=fp8_index, fp8_cache=fp8_cache)
    ids, _ = prompts((0, TOKENS), (0, TOKENS))
    cache = cache_of(patched(ids[:, :30]))
    logits = patched(ids[:, 30:], past_key_values=cache).logits
    assert relative_error(logits, patched(ids).logits[:, 30:]) < 1e-3
    assert cache.layers[0].keys[0, 0, 0].nbytes == (128 + 4 + 16 if fp8_cache else 4 * 136)
    assert cache.layers[0].indexer_keys.element_size() == (1 if fp8_index else 4)
    ours, theirs = (
        m(ids, output_hidden_states=True).hidden_states[1][:, K:] for m in (patched, plain)
    )
    assert typical_error(ours, theirs) < 0.1


def test_what_it_cannot_serve_is_refused_by_name_with_the_releases(models):
    class OtherLayer(transformers.DynamicLayer):
        pass

    class Shifted(transformers.DynamicCache):
        def get_query_offset(self, layer_idx=0):
            return 1

    (plain, patched), (ids, mask) = models, prompts((0, TOKENS))
    foreign = transformers.DynamicCache(config=plain.config)
    foreign.layers[0] = OtherLayer()
    refusals = {
        "output_attentions": {"output_attentions": True},
        "is_causal": {"is_causal": False},
        "argument kv_pages": {"kv_pages": 3},
        "padding between": {"attention_mask": mask.index_fill(1, torch.tensor([5]), 0)},
        "4-D": {"attention_mask": torch.zeros(1, 1, TOKENS, TOKENS)},
        "dict": {"attention_mask": {releases.INDEXED_LAYER: mask}},
        "StaticCache": {"past_key_values": transformers.StaticCache(plain.config, 64)},
        "OtherLayer": {"past_key_values": foreign},
        "Shifted": {"past_key_values": Shifted()},
    }
    for message, arguments in refusals.items():
        with pytest.raises(NotImplementedError, match=f"{message}.*{RELEASES}"):
            patched(ids, **arguments)
    layer = patched.model.layers[0].self_attn
    with pytest.raises(NotImplementedError, match=f"argument state of .*Attention.*{RELEASES}"):
        layer(torch.zeros(1, 1, 48), None, None, state=foreign)
    with pytest.raises(NotImplementedError, match="no gradients"):
        patched.requires_grad_()(ids).logits.sum().backward()
    with pytest.raises(NotImplementedError, match="training"):
        patched.train()(ids)


def test_a_cache_stays_with_the_kind_of_model_that_filled_it(models):
    (plain, patched), (ids, _) = models, prompts((0, TOKENS))
    with pytest.raises(ValueError, match="filled by an unpatched model"):
        patched(ids, past_key_values=cache_of(plain(ids)))
    cache = cache_of(patched(ids))
    with pytest.raises(ValueError, match="other fp8 options"):
        patch(patched, fp8_index=True)(ids, past_key_values=cache)
    with pytest.raises(ValueError, match="filled by a patched model"):
        unpatch(patched)(ids, past_key_values=cache)
    assert cache.get_seq_length() == TOKENS


def test_patch_refuses_modules_that_it_does_not_know(models):
    with pytest.raises(TypeError, match=f"Linear has no.*{RELEASES}"):
        patch(torch.nn.Linear(2, 2))
    with pytest.raises(NotImplementedError, match="Linear through Projections"):
        Projections(torch.nn.Linear(2, 2), torch.zeros(1, 1, 2), None)
    layer = models[0].model.layers[0].self_attn
    layer.config.layer_types[0] = "chunked_attention"
    with pytest.raises(NotImplementedError, match=f"layer type chunked_attention.*{RELEASES}"):
        patch(models[0])
    layer.__class__ = type("Derived", (type(layer),), {"forward": lambda self: None})
    with pytest.raises(NotImplementedError, match="Derived, which has a forward of its own"):
        patch(models[0])


def test_an_earlier_release_is_refused_and_a_later_one_is_warned_of(models, monkeypatch):
    monkeypatch.setattr(releases, "FOUND", (5, 16))
    with pytest.raises(NotImplementedError, match="upgrade transformers"):
        patch(models[0])
    monkeypatch.setattr(releases, "FOUND", (6, 0))
    with pytest.warns(UserWarning, match="has not been checked"):
        patch(models[0])
