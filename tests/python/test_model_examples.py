"""The examples that download a model, in small offline forms."""

import numpy as np
import pytest
from torch_reference import torch

transformers = pytest.importorskip("transformers")

import generate  # noqa: E402
import real_text  # noqa: E402
import real_text_v4  # noqa: E402

pytestmark = pytest.mark.usefixtures("torch_device")


@pytest.fixture
def real_text_flags(tmp_path, device):
    """States for the example's text: a random vector for each byte, plus its neighbour's."""
    text = np.frombuffer(real_text.default_text().encode()[:301], np.uint8)
    vectors = np.random.default_rng(0).standard_normal((256, 64))
    np.save(
        tmp_path / "states.npy", (0.8 * vectors[text[1:]] + 0.6 * vectors[text[:-1]]).astype("f2")
    )
    return ["--load", str(tmp_path / "states.npy"), "-k", "128", "--heads", "2", "--device", device]


def test_real_text_agrees_with_transformers(real_text_flags, tmp_path):
    assert real_text.main([*real_text_flags, "--selection", str(tmp_path / "selection")]) == 0
    with np.load(tmp_path / "selection") as selection:
        assert selection["scores"].shape == (64, 300)
        assert np.unpackbits(selection["picks"][-1]).sum() == 128


def test_real_text_fails_when_the_rope_pairing_is_swapped(real_text_flags, monkeypatch, capsys):
    class Swapped(real_text.Projections):
        def __init__(self, *args):
            super().__init__(*args)
            self.index_rope = "half" if self.index_rope == "interleaved" else "interleaved"

    monkeypatch.setattr(real_text, "Projections", Swapped)
    assert real_text.main(real_text_flags) == 1
    lines = [line for line in capsys.readouterr().out.splitlines() if "picks that agree" in line]
    assert [float(line.split()[3].rstrip("%")) < 90 for line in lines] == [True, True]


@pytest.mark.skipif(
    real_text.releases.FOUND < real_text.releases.NEWEST, reason="V4 needs a later transformers"
)
def test_real_text_fails_when_v4s_rings_cannot_take_back_the_drafts(real_text_flags, monkeypatch):
    monkeypatch.setattr(real_text, "LAYERS", {})
    assert real_text.main(real_text_flags) == 0
    monkeypatch.setattr(real_text_v4, "RING", 2 * real_text_v4.RATIO - 1)
    assert real_text.main(real_text_flags) == 1


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral"])
def test_generate_gives_transformers_tokens(family):
    sizes = {"vocab_size": 300, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    grouped = {"num_key_value_heads": 2, "intermediate_size": 64}
    extra = {"llama": grouped, "gpt2": {}, "mistral": {**grouped, "sliding_window": 20}}[family]
    config = transformers.AutoConfig.for_model(
        family, **sizes, **extra, initializer_range=0.3, bos_token_id=None, eos_token_id=None
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    prompts = [torch.randint(300, (length,)).tolist() for length in (5, 43)]
    with torch.no_grad():
        tokens = generate.generate(model, prompts, count=16, chunk=12)
        assert tokens == [generate.generate_with_transformers(model, p, 16) for p in prompts]
    assert len({*tokens[0], *tokens[1]}) > 8
