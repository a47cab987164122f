"""Every family's patched model gives the stock model's results."""

import copy

import pytest
from tiny_models import (
    FAMILIES,
    TOKENS,
    WITH_LATENT_ROWS,
    cache_of,
    first_with_an_indexer,
    prompts,
    tiny_model,
    transformers,
    typical_error,
)
from torch_reference import relative_error, torch

from indexattn.integrations.transformers import attention, patch, unpatch

pytestmark = pytest.mark.usefixtures("torch_device")

GREEDY = {"max_new_tokens": 10, "do_sample": False}


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def models(family, torch_device):
    """A tiny seeded model, and a patched copy."""
    model = tiny_model(family)
    return model, patch(copy.deepcopy(model))


def streams_of(cache):
    return [stream for layer in cache.layers for stream in getattr(layer, "streams", {}).values()]


def left_padded(family):
    """transformers counts MiniMax-M3's blocks from the padding, so there it is whole blocks."""
    pads = (0, 16, 36) if family == "minimax_m3_vl" else (0, 17, 37)
    return prompts(*((pad, TOKENS) for pad in pads))


@pytest.mark.parametrize(
    "options", [{}, {"use_cache": False}, {"num_beams": 3}, {"prefill_chunk_size": 15}], ids=str
)
def test_generates_the_same_tokens_from_a_left_padded_batch(family, models, options):
    ids, mask = left_padded(family)
    plain, patched = (m.generate(ids, attention_mask=mask, **GREEDY, **options) for m in models)
    assert plain[:, TOKENS:].unique().numel() > 10
    assert torch.equal(patched, plain)


def test_generates_the_same_tokens_without_padding_and_with_rejected_drafts(models):
    ids = torch.randint(11, 200, (1, 13))
    # The last token has come before, so the lookup drafts what followed it.
    ids = torch.cat([ids, ids, ids], dim=1)
    expected = models[0].generate(ids, **GREEDY)
    assert torch.equal(models[1].generate(ids, **GREEDY), expected)
    assert torch.equal(models[1].generate(ids, prompt_lookup_num_tokens=5, **GREEDY), expected)


def test_padding_of_any_length_changes_nothing(models):
    ids, mask = prompts((7, TOKENS))
    padded = models[1](ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    assert relative_error(padded.logits[:, 7:], models[0](ids[:, 7:]).logits) < 1e-5


def test_logits_agree_across_chunks_and_padding(models, monkeypatch):
    monkeypatch.setattr(attention, "_ROWS_PER_CHUNK", 27)
    ids, mask = prompts((0, TOKENS), (8, TOKENS), (0, 27), (0, 0))
    plain, patched = (model(ids, attention_mask=mask).logits for model in models)
    assert relative_error(patched[mask == 1], plain[mask == 1]) < 1e-5
    assert patched.isfinite().all()
    cache, pieces = None, []
    for start, end in ((0, 2), (2, 14), (14, 15), (15, 31), (31, TOKENS)):
        result = models[1](ids[:, start:end], attention_mask=mask[:, :end], past_key_values=cache)
        cache = cache_of(result)
        pieces.append(result.logits)
    assert relative_error(torch.cat(pieces, 1)[mask == 1], plain[mask == 1]) < 1e-5


@pytest.mark.parametrize("form", ["bfloat16", "float16", "autocast"])
def test_narrow_floats(models, device, form):
    # Rounding flips a pick for a third of the tokens, so their median needs many of them.
    ids, _ = prompts(*[(0, TOKENS)] * 16)
    if form != "autocast":
        models = [model.to(getattr(torch, form)) for model in models]
    with torch.autocast(device, torch.bfloat16, enabled=form == "autocast"):
        expected = models[0](ids, output_hidden_states=True).hidden_states[2]
        cache = cache_of(models[1](ids[:, :30]))
        result = models[1](ids[:, 30:], past_key_values=cache, output_hidden_states=True)
    assert typical_error(result.hidden_states[2], expected[:, 30:]) < 0.05


@pytest.mark.parametrize("option", ["fp8_index", "fp8_cache"])
def test_fp8_options_shrink_the_cache_and_stay_close(family, models, option):
    if option == "fp8_cache" and family not in (*WITH_LATENT_ROWS, "deepseek_v4"):
        with pytest.raises(ValueError, match="has no fp8_cache"):
            patch(models[0], fp8_cache=True)
        return
    ids, mask = left_padded(family)
    results, outputs = [], []
    for model in (models[1], patch(models[0], **{option: True})):
        cache = cache_of(model(ids[:, :30], attention_mask=mask[:, :30]))
        with first_with_an_indexer(model).register_forward_hook(lambda *c: outputs.append(c[2][0])):
            model(ids[:, 30:], attention_mask=mask, past_key_values=cache)
        results.append(sum(stream.rows.nbytes for stream in streams_of(cache)))
    (exact, rounded), (float_bytes, fp8_bytes) = outputs, results
    assert typical_error(rounded[:2], exact[:2]) < 0.1
    assert fp8_bytes < float_bytes


@pytest.mark.parametrize("patch_first", [False, True])
def test_offloaded_weights(models, device, patch_first):
    accelerate = pytest.importorskip("accelerate")
    ids, _ = prompts((0, TOKENS))
    expected = models[0](ids).logits
    model = accelerate.cpu_offload(models[patch_first], torch.device(device))
    result = (model if patch_first else patch(model))(ids)
    assert "CompactLayer" in repr(cache_of(result))
    assert relative_error(result.logits, expected) < 1e-5
    assert torch.equal(unpatch(model)(ids).logits, expected)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=str)
def test_an_offloaded_cache(family, models, device, options):
    if device == "cpu":
        pytest.skip("transformers offloads only from a GPU")
    ids, mask = left_padded(family)
    options = {"attention_mask": mask, **GREEDY, **options}
    cache = transformers.DynamicCache(config=models[1].config, offloading=True)
    expected = models[0].generate(ids, **options)
    assert torch.equal(models[1].generate(ids, past_key_values=cache, **options), expected)
    assert {stream.rows.device.type for stream in streams_of(cache)} == {"cpu"}
    assert torch.equal(
        models[1].generate(ids, cache_implementation="offloaded", **options), expected
    )


def test_unpatch_restores_the_model_and_the_weights_never_changed(models):
    ids, _ = prompts((0, TOKENS))
    assert models[1].state_dict().keys() == models[0].state_dict().keys()
    assert torch.equal(unpatch(models[1])(ids).logits, models[0](ids).logits)
