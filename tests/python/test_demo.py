import functools
import subprocess
import sys

import pytest

import indexattn
from indexattn._demo.cli import main

SMALL = ["--context", "2500", "--batch", "2", "--heads", "3"]


def test_it_runs_with_numpy_alone(device):
    hide = "import sys, runpy; sys.modules.update(torch=None, ml_dtypes=None, cupy=None)"
    script = f"{hide}; runpy.run_module('indexattn', run_name='__main__')"
    command = [sys.executable, "-c", script, *SMALL, "--device", device]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"tier {indexattn.info(device).tier}" in result.stdout


@pytest.mark.parametrize("context", ["6", "2307"])
@pytest.mark.parametrize("model", ["glm-5", "glm-5.3-flash", "v4", "v4.1"])
def test_each_model_from_the_shortest_context(device, model, context):
    assert main(["--model", model, "--batch", "2", "--context", context, "--device", device]) == 0


def test_v41_with_more_blocks_than_it_keeps(device):
    flags = ["--batch", "1", "--context", "20000", "--chunk", "2", "--device", device]
    assert main(["--model", "v4.1", *flags]) == 0


@pytest.mark.parametrize("model", ["v3.2", "glm-5.3-flash"])
@pytest.mark.parametrize(
    ("path", "stages"),
    [("dense", {"kv_load", "extend_attention"}), ("widened", {"kv_load", "sparse_attention"})],
)
def test_it_takes_the_path_that_the_rule_picks(device, model, path, stages, monkeypatch, capsys):
    monkeypatch.setattr(indexattn, "prefill_path", lambda **_: path)
    assert main([*SMALL, "--model", model, "--device", device]) == 0
    words = set(capsys.readouterr().out.split())
    assert words & {"kv_load", "extend_attention", "sparse_attention"} == stages


@pytest.mark.parametrize(
    ("model", "stage", "wrong"),
    [
        ("v3.2", "index_key", {"rope": "interleaved"}),
        ("v3.2", "index_query", {"hadamard": False}),
        ("v3.2", "topk", {"row_requests": None, "page_table": None, "page_size": 0}),
        ("v3.2", "sparse_attention", {"scale": 0.14}),
        ("glm-5.3-flash", "compress", {"bias": None}),
        ("glm-5.3-flash", "expand_indices", {"tail": False}),
        ("v4", "norm_rope", {"inverse": False}),
        ("v4", "sparse_attention", {"sinks": None}),
        ("v4.1", "index_scores", {"query_scales": None}),
    ],
)
def test_it_fails_when_a_stage_is_wrong(model, stage, wrong, monkeypatch, capsys):
    right = getattr(indexattn, stage)

    @functools.wraps(right)
    def spoiled(first, **arguments):
        if stage == "topk":  # Positions where slots belong.
            arguments["indices"] = arguments.pop("slots")
        return right(first, **arguments | wrong)

    monkeypatch.setattr(indexattn, stage, spoiled)
    assert main([*SMALL, "--model", model]) == 1
    assert f"FAILED: {stage}" in capsys.readouterr().out


def test_bad_flags_are_named(capsys):
    with pytest.raises(SystemExit):
        main(["--context", "2"])
    assert "--context must be at least 6" in capsys.readouterr().err
    assert main(["--device", "tpu"]) == 1
    assert "'tpu'" in capsys.readouterr().err


def test_it_accepts_a_kernel_that_rounds_each_row_to_bfloat16(monkeypatch):
    """AMX and the GPUs' kernels for 64 heads do, and the accuracy table allows it."""
    torch = pytest.importorskip("torch")
    exact = indexattn.sparse_attention

    @functools.wraps(exact)
    def rounding(query, *, cache, **arguments):
        codes, scales, rope = torch.from_dlpack(cache).tensor_split([512, 528], dim=1)
        scales = scales.view(torch.float32).repeat_interleave(128, dim=1)
        latent = (codes.view(torch.float8_e4m3fn).float() * scales).bfloat16()
        return exact(query, cache=torch.cat([latent, rope.view(torch.bfloat16)], 1), **arguments)

    monkeypatch.setattr(indexattn, "sparse_attention", rounding)
    assert main(SMALL) == 0
