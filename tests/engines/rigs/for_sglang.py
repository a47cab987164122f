"""SGLang on an out-of-tree platform, which keeps it to torch and Triton."""

import os
from unittest import mock

from . import DEVICE

OPTIONS = {"sampling_backend": "pytorch", "grammar_backend": "none", "device": DEVICE}


def platform():
    """An entry point."""
    return "rigs.sglang_platform:Platform"


def hooks():
    """An entry point."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def replace(target, function, kind=HookType.REPLACE):
        HookRegistry.register(f"sglang.srt.{target}", function, kind)

    # The CPU's own RoPE needs the compiled extension, and so do the draft layer's experts.
    replace(
        "layers.rotary_embedding.factory.get_rope_wrapper",
        lambda get_rope, *arguments, **more: get_rope(*arguments, **more | {"device": None}),
        HookType.AROUND,
    )
    replace("models.deepseek_v2.DeepseekV2DecoderLayer._is_layer_sparse", lambda *_, **__: False)
    replace("utils.device.get_dispatch_device_backend", DEVICE.upper)
    # On a GPU, this would compile a kernel at the first token.
    replace("layers.sampler.sampler_argmax", lambda logits: logits.argmax(-1))

    # Speculation's bookkeeping has Triton kernels too, which only Intel's GPUs are given.
    from sglang.kernels.ops.speculative import cache_locs, spec_tree

    cache_locs._is_xpu = spec_tree._is_xpu = True


def install():
    import importlib.util
    from pathlib import Path

    import torch

    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    if DEVICE == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
        torch.cuda.synchronize = lambda *_: None
    # SGLang imports every model that it has, unless told not to.
    models = Path(importlib.util.find_spec("sglang").origin).parent / "srt/models"
    others = {path.stem for path in models.iterdir()} - {
        "deepseek_v2",
        "deepseek_nextn",
        "glm4_moe",
    }
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(others)
    if DEVICE == "cuda":
        # The radix tree in Rust does not start on a GPU under torch 2.11.
        os.environ["SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND"] = "python"
        # SGLang remembers its first answer. Were it yes, its layers would import sgl_kernel.
        with mock.patch.object(torch.version, "cuda", None):
            from sglang.srt.utils import is_cuda

            assert not is_cuda()
