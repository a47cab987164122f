"""The drop-ins against the signatures in their peers' wheels, which are parsed and never run."""

import ast
import functools
import importlib.metadata
import inspect
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
from torch_reference import torch

from indexattn.compat import _releases, deep_gemm, flash_mla, flashinfer, sglang

OPS, LAYERS = "sglang/kernels/ops", "sglang/srt/layers/attention"
LOGITS = "fp8_fp4_mqa_logits fp8_fp4_paged_mqa_logits"
MLA = "flash_mla_with_kvcache flash_mla_sparse_fwd"
BACKEND = "resolve should_use_topk_v2 topk_func topk_transform"

# Our module, the distribution, its file, and the functions there. These have our own signatures.
PRINCIPALS = [
    (deep_gemm, "vllm", "vllm/third_party/deep_gemm/_C.py", LOGITS),
    (
        deep_gemm,
        "sgl-deep-gemm",
        "deep_gemm/__init__.py",
        "get_mqa_logits_metadata get_paged_mqa_logits_metadata",
    ),
    (
        flash_mla,
        "sgl-flash-mla",
        "flash_mla/flash_mla_interface.py",
        f"{MLA} get_mla_metadata get_mla_decoding_metadata",
    ),
    (
        flashinfer,
        "flashinfer-python",
        "flashinfer/topk.py",
        "top_k top_k_page_table_transform top_k_ragged_transform",
    ),
    (sglang, "sglang", f"{OPS}/attention/flash_mla_interface.py", f"{MLA} get_mla_metadata"),
    (
        sglang,
        "sglang",
        f"{OPS}/attention/dsa/metadata.py",
        "fused_dsa_decode_metadata fused_dsa_target_verify_metadata "
        "fused_dsa_draft_extend_metadata",
    ),
    (
        sglang,
        "sglang",
        f"{OPS}/attention/dsa/indexer_k.py",
        "fused_k_indexer_norm_rope fused_k_indexer_norm_rope_store",
    ),
    (sglang, "sglang", f"{OPS}/attention/dsa/indexer_q.py", "fused_q_indexer_rope_first_quant"),
    (
        sglang,
        "sglang",
        f"{OPS}/attention/dsv4/topk.py",
        "plan_topk_v2 topk_v2_plan_is_written topk_transform_paged topk_transform_paged_v2 "
        "topk_transform_ragged_v2 topk_transform_packed_v2",
    ),
    (sglang, "sglang", f"{OPS}/speculative/gather_spec_extras.py", "gather_spec_extras"),
    (sglang.DSATopKBackend, "sglang", f"{LAYERS}/dsa/dsa_topk_backend.py", BACKEND),
    (
        sglang,
        "sglang-kernel",
        "sgl_kernel/top_k.py",
        "fast_topk_v2 fast_topk_transform_fused fast_topk_transform_ragged_fused",
    ),
    (sglang, "sglang-kernel", "sgl_kernel/flash_mla.py", f"{MLA} get_mla_metadata"),
]
# These have one of the other forms in _releases.
OTHERS = [
    (deep_gemm, "sgl-deep-gemm", "deep_gemm/__init__.py", LOGITS),
    (deep_gemm, "vllm", "vllm/utils/deep_gemm.py", f"{LOGITS} get_paged_mqa_logits_metadata"),
    (flash_mla, "vllm", "vllm/third_party/flashmla/flash_mla_interface.py", MLA),
]
CPU_BACKEND = f"{LAYERS}/intel_amx_backend.py"


def cases(table):
    return [
        pytest.param(owner, distribution, path, name, id=f"{path}:{name}")
        for owner, distribution, path, names in table
        for name in names.split()
    ]


@functools.cache
def sources(distribution):
    """The parsed files that are wanted of the pinned release."""
    paths = {path for _, owner, path, _ in PRINCIPALS + OTHERS if owner == distribution}
    paths |= {CPU_BACKEND} if distribution == "sglang" else set()
    platforms = [f"--platform=manylinux{tag}_x86_64" for tag in ("2014", "_2_28", "_2_34")]
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
        pinned = f"{distribution}=={_releases.RELEASES[distribution]}"
        subprocess.run(
            [*pip, "--python-version=3.12", *platforms, "-d", folder, pinned], check=True
        )
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            return {path: ast.parse(wheel.read(path)) for path in paths}


def peer_parameters(distribution, path, name):
    nodes = ast.walk(sources(distribution)[path])
    (found,) = (node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == name)
    return found.args


def names(parameters):
    return [parameter.arg for parameter in parameters if parameter.arg != "cls"]


def spy_on(function):
    """A drop-in with the forms of `function`, which returns its arguments by parameter."""

    @functools.wraps(inspect.unwrap(function))
    def spy(*args, **kwargs):
        return inspect.signature(function).bind(*args, **kwargs).arguments

    return _releases.drop_in(spy)


@pytest.mark.packages
@pytest.mark.parametrize(("owner", "distribution", "path", "name"), cases(PRINCIPALS))
def test_parameters_have_the_peers_names_and_order(owner, distribution, path, name):
    theirs = peer_parameters(distribution, path, name)
    ours = inspect.signature(getattr(owner, name)).parameters.values()
    assert [p.name for p in ours if p.kind is p.POSITIONAL_OR_KEYWORD] == names(theirs.args)
    assert {p.name for p in ours} >= set(names(theirs.kwonlyargs))
    required = names(theirs.args[: len(theirs.args) - len(theirs.defaults)] + theirs.kwonlyargs)
    assert {p.name for p in ours if p.default is p.empty} - {"args", "kwargs"} <= set(required)


@pytest.mark.packages
@pytest.mark.parametrize(("owner", "distribution", "path", "name"), cases(OTHERS))
def test_each_argument_of_another_form_reaches_its_parameter(owner, distribution, path, name):
    theirs = peer_parameters(distribution, path, name)
    scalars = {"max_seqlen_k": 256, "logits_dtype": torch.bfloat16, "enable_batch_invariant": True}
    values = {key: scalars.get(key, torch.empty(0)) for key in names(theirs.args)}
    aliases = _releases.ALIASES.get(f"{owner.__name__.rpartition('.')[2]}.{name}", {})
    spy = spy_on(getattr(owner, name))
    assert not theirs.kwonlyargs
    for received in (spy(*values.values()), spy(**values)):
        for key, value in values.items():
            assert received[aliases.get(key, key)] is value, key


@pytest.mark.packages
def test_extend_attention_takes_what_sglang_passes():
    """No wheel holds this function, so its parameters are read from SGLang's one call of it."""
    nodes = ast.walk(sources("sglang")[CPU_BACKEND])
    calls = (node for node in nodes if isinstance(node, ast.Call))
    (call,) = (node for node in calls if ast.unparse(node.func) == "self.extend_attention_fwd")
    passed = [ast.unparse(argument) for argument in call.args]
    numbers = {"key_scale": 2.0, "value_scale": 3.0}
    received = spy_on(sglang.extend_attention_cpu)(*(numbers.get(text, text) for text in passed))
    assert (received.pop("k_buf_scale"), received.pop("v_buf_scale")) == (2.0, 3.0)
    renamed = {"k_extend": "k", "v_extend": "v", "k_buffer": "key_buffer"}
    renamed |= {"v_buffer": "value_buffer", "q_extend": "q.view", "o_extend": "o.view"}
    renamed |= {"max_len_extend": "max_extend_len", "sm_scale": "scaling"}
    renamed |= {"is_cross_attn": "is_cross_attention"}
    assert len(received) + len(numbers) == len(passed)
    for parameter, text in received.items():
        assert renamed.get(parameter, parameter) in text


def test_every_drop_in_is_compared_with_a_peer():
    compared = {(case.values[0], case.values[3]) for case in cases(PRINCIPALS)}
    functions = {
        (module, name)
        for module in (deep_gemm, flash_mla, flashinfer, sglang)
        for name in module.__all__
        if inspect.isfunction(getattr(module, name))
    }
    in_no_wheel = {"extend_attention_cpu", "get_num_sms", "topk_transform_512_v2"}
    in_no_wheel |= {"fp8_mqa_logits", "fp8_paged_mqa_logits"}
    assert {name for _, name in functions - compared} == in_no_wheel


def test_refusals_name_the_argument_and_the_releases(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "9.9")
    x = torch.zeros(1, 1)
    with pytest.raises(
        TypeError, match=r"top_k: unknown argument mode.* 0\.7\.8 \(installed: 9\.9"
    ):
        flashinfer.top_k(x, 1, mode="fast")
    with pytest.raises(TypeError, match=r"at most 8 positional arguments, got 9.*vllm 0\.36\.0"):
        flash_mla.flash_mla_sparse_fwd(*[x] * 9)
    with pytest.raises(
        NotImplementedError, match=r"descale_k is not served.*sgl-flash-mla 1\.0\.0"
    ):
        flash_mla.flash_mla_with_kvcache(*[x] * 6, descale_k=x)
    with pytest.raises(TypeError, match="multiple values"):
        deep_gemm.fp8_fp4_mqa_logits(*[x] * 5, 256, max_seqlen_k=256)
