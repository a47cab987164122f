"""vLLM's own platforms and model runner. On the CPU, Triton's interpreter runs its kernels."""

import os

import torch

from . import DEVICE, stand_in

_TORCH_ONLY = {"rms_norm": ["native"], "fused_add_rms_norm": ["native"]}
OPTIONS = {"kernel_config": {"enable_jit_warmup": False}}
if DEVICE == "cpu":
    OPTIONS["kernel_config"]["ir_op_priority"] = _TORCH_ONLY
    OPTIONS["compilation_config"] = {"custom_ops": ["none"]}


def _rig_cpu():
    os.environ.update(VLLM_TARGET_DEVICE="cpu", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    torch.ops._C.init_cpu_memory_env = lambda nodes: None

    from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator

    # The interpreter cannot run the search for n-grams. This is what it drafts when it finds none.
    def repeat_last_token(self, input_batch, *more, **_):
        last = self.req_states.last_sampled_tokens
        return last.view(-1, 1)[input_batch.idx_mapping].repeat(1, self.num_speculative_steps)

    NgramGPUSpeculator.propose = repeat_last_token


def _rig_cuda():
    """The wheel's own extensions load here. FlashInfer and the CuTe DSL are not installed."""
    os.environ.update(VLLM_USE_LAYERNAME="0", VLLM_USE_FLASHINFER_SAMPLER="0")
    vars(torch.accelerator).setdefault("empty_host_cache", lambda: None)  # torch 2.11 has none.
    stand_in("vllm.model_executor.warmup.kernel_warmup", kernel_warmup=lambda *_, **__: None)
    stand_in(
        "vllm.models.deepseek_v32.nvidia.ops.fused_q_cutedsl",
        fused_q_cutedsl=None,
        is_fused_q_cutedsl_supported=lambda *_, **__: False,
    )

    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    # Warming up would compile every sampler, and the tests are greedy.
    GPUModelRunner._dummy_sampler_run = lambda *_, **__: None


def install(family):
    _rig_cuda() if DEVICE == "cuda" else _rig_cpu()
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # A new process would have no rig.
    if family in ("deepseek_v4", "glm5_next_text"):
        from . import vllm_layers

        vllm_layers.install(family)
