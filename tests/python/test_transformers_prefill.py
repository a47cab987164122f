"""The three prefill paths give one result, and `patch` takes the one that the rule picks."""

import copy
import functools

import pytest
from tiny_models import (
    TOKENS,
    WITH_LATENT_ROWS,
    cache_of,
    first_with_an_indexer,
    prompts,
    tiny_model,
)
from torch_reference import relative_error, torch

import indexattn
from bench import patched_layer
from indexattn.integrations.transformers import attention, patch

pytestmark = pytest.mark.usefixtures("torch_device")

OPERATORS = {
    "dense": ["kv_load", "extend_attention"],
    "widened": ["kv_load", "sparse_attention"],
    "direct": ["sparse_attention"],
}


@pytest.fixture
def calls(monkeypatch):
    """The names of those operators, in the order of their calls."""
    names = []

    def noted(name, operator, *args, **kwargs):
        names.append(name)
        return operator(*args, **kwargs)

    for name in ("kv_load", "extend_attention", "sparse_attention"):
        monkeypatch.setattr(
            indexattn, name, functools.partial(noted, name, getattr(indexattn, name))
        )
    return names


def in_two_calls(model, ids, mask):
    first = model(ids[:, :23], attention_mask=mask[:, :23])
    second = model(ids[:, 23:], attention_mask=mask, past_key_values=cache_of(first))
    return torch.cat([first.logits, second.logits], dim=1)[mask == 1]


@pytest.mark.parametrize("rows", [10, 50], ids=["parts of requests", "pairs of requests"])
@pytest.mark.parametrize("family", WITH_LATENT_ROWS)
def test_every_path_gives_one_result(family, rows, monkeypatch):
    monkeypatch.setattr(attention, "_ROWS_PER_CHUNK", rows)
    model, (ids, mask) = tiny_model(family), prompts((0, TOKENS), (9, TOKENS), (0, 31))
    expected = model(ids, attention_mask=mask).logits[mask == 1]
    for path in ("dense", "direct"):
        assert relative_error(in_two_calls(patch(model, prefill=path), ids, mask), expected) < 1e-5
    # A later layer's rows could round to other codes, so over bytes one layer is compared.
    layer = first_with_an_indexer(model)
    outputs = {}
    for path in OPERATORS:
        outputs[path] = parts = []
        with layer.register_forward_hook(lambda _, __, result, to=parts: to.append(result[0])):
            in_two_calls(patch(model, fp8_cache=True, prefill=path), ids, mask)
    direct = torch.cat(outputs.pop("direct"), dim=1)[mask == 1]
    for parts in outputs.values():
        assert relative_error(torch.cat(parts, dim=1)[mask == 1], direct) < 1e-5


@pytest.mark.parametrize("path", OPERATORS)
def test_patch_follows_the_rule_and_decodes_directly(path, calls, device, monkeypatch):
    asked = []
    monkeypatch.setattr(indexattn, "prefill_path", lambda **sizes: asked.append(sizes) or path)
    model, (ids, _) = patch(tiny_model("deepseek_v32"), fp8_cache=True), prompts((0, TOKENS))
    cache = cache_of(model(ids[:, :10]))
    model(ids[:, 10:], past_key_values=cache)
    model(ids[:, :1], past_key_values=cache)
    assert calls == 6 * OPERATORS[path] + 3 * OPERATORS["direct"]
    sizes = {"heads": 4, "chunk": 30, "context": 40, "k": 12, "key_dim": 24, "value_dim": 12}
    assert asked[-1] == {**sizes, "byte_cache": True, "device": device}


def test_a_cache_outlives_a_change_of_path():
    model, (ids, _) = tiny_model("deepseek_v32"), prompts((0, TOKENS))
    cache = cache_of(patch(copy.deepcopy(model), prefill="dense")(ids[:, :20]))
    expected = model(ids).logits[:, 20:]
    logits = patch(model, prefill="direct")(ids[:, 20:], past_key_values=cache).logits
    assert relative_error(logits, expected) < 1e-5


def test_a_path_that_cannot_be_taken_is_refused():
    model = tiny_model("deepseek_v32")
    with pytest.raises(ValueError, match=r"prefill must be one of.*'sparse'"):
        patch(model, prefill="sparse")
    with pytest.raises(ValueError, match="needs fp8_cache"):
        patch(model, prefill="widened")
    with pytest.raises(ValueError, match="no dense prefill"):
        patch(tiny_model("qwen4"), prefill="dense")


def test_the_benchmark_runs_each_path_that_it_names(calls, device, monkeypatch, capsys):
    monkeypatch.setattr(patched_layer, "_PREFILLS", 2)
    monkeypatch.setattr(indexattn, "prefill_path", lambda **_: "direct")
    patched_layer.main(["--heads", "1", "--paths", "3/3", "--device", device])
    assert (calls.count("extend_attention"), calls.count("kv_load")) == (4, 4)
    assert "| 1 | 3 | 3 | fp8 |" in capsys.readouterr().out
