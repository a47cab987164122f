"""vLLM's own platforms and model runner. On the CPU, Triton's interpreter runs its kernels."""

import os

import torch

from . import DEVICE, stand_in

# Options that keep vLLM to torch and Triton.
OPTIONS = {
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {
        "enable_jit_warmup": False,
        "ir_op_priority": {"rms_norm": ["native"], "fused_add_rms_norm": ["native"]},
    },
}


def _rig_cpu():
    os.environ.update(VLLM_TARGET_DEVICE="cpu", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    torch.ops._C.init_cpu_memory_env = lambda nodes: None


def _rig_cuda():
    os.environ.update(VLLM_USE_LAYERNAME="0", VLLM_USE_FLASHINFER_SAMPLER="0")
    stand_in("vllm._C_stable_libtorch")
    stand_in("vllm.vllm_flash_attn._vllm_fa2_C")
    stand_in("vllm.model_executor.warmup.kernel_warmup", kernel_warmup=lambda *_, **__: None)
    stand_in(
        "vllm.models.deepseek_v32.nvidia.ops.fused_q_cutedsl",
        fused_q_cutedsl=None,
        is_fused_q_cutedsl_supported=lambda *_, **__: False,
    )
    extension = torch.ops._C
    extension.weak_ref_tensor = lambda tensor: tensor
    extension.silu_and_mul = None
    for kernels in "fp8", "block_fp8", "fp4":
        setattr(extension, f"cutlass_scaled_mm_supports_{kernels}", lambda capability: False)
    extension.cutlass_group_gemm_supported = lambda capability: False

    from vllm.config.kernel import IrOpPriorityConfig
    from vllm.platforms.cuda import CudaPlatform
    from vllm.v1.worker.gpu import buffer_utils

    CudaPlatform.get_default_ir_op_priority = classmethod(
        lambda *_: IrOpPriorityConfig.with_default(["native"])
    )
    buffer_utils.is_uva_available = lambda: False


def install():
    _rig_cuda() if DEVICE == "cuda" else _rig_cpu()
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # A new process would have no rig.
