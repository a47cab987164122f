"""Every place where the plugin enters vLLM. register_backend is the one official hook."""

from typing import Any

from vllm.config import VllmConfig
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.model_executor.models import deepseek_v2
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from .._serving import refuse
from . import indexer
from .attention import Backend
from .options import configure

_BACKEND_PATH = f"{Backend.__module__}.{Backend.__name__}"


def install() -> None:
    served = current_platform.is_cuda() or current_platform.is_cpu()
    refuse({f"vLLM's platform {type(current_platform).__name__}": not served})
    # A name of our own could not be unpickled in a new process, before its plugins are loaded.
    register_backend(AttentionBackendEnum.CUSTOM, _BACKEND_PATH)
    _check_configurations()
    deepseek_v2.DeepseekV32IndexerCache.get_attn_backend = lambda _: indexer.Backend
    if current_platform.is_cuda():
        _enter_cuda_model()
    else:
        deepseek_v2.Indexer.forward = indexer.forward
        _open_cpu_platform()


def _check_configurations() -> None:
    verify = VllmConfig.try_verify_and_update_config

    def verify_and_configure(config: VllmConfig) -> None:
        verify(config)
        configure(config)

    VllmConfig.try_verify_and_update_config = verify_and_configure


def _enter_cuda_model() -> None:
    from vllm.models.deepseek_v32 import attention

    attention.sparse_attn_indexer = indexer.select_for_cuda_model
    # The indexer's constructor insists on DeepGEMM, which is then never called.
    sparse_attn_indexer.has_deep_gemm = lambda: True


def _open_cpu_platform() -> None:
    """It refuses sparse attention, and fits the scheduler to the limits of its own MLA kernels."""
    from vllm.platforms.cpu import CpuPlatform

    choose_backend = CpuPlatform.get_attn_backend_cls.__func__
    update_config = CpuPlatform.check_and_update_config.__func__

    def choose(platform: type, selected: Any, attn_selector_config: Any, **more: Any) -> str:
        if attn_selector_config.use_sparse:
            return _BACKEND_PATH
        return choose_backend(platform, selected, attn_selector_config, **more)

    def update_as_for_no_model(platform: type, config: VllmConfig) -> None:
        model, config.model_config = config.model_config, None
        try:
            update_config(platform, config)
        finally:
            config.model_config = model

    CpuPlatform.get_attn_backend_cls = classmethod(choose)
    CpuPlatform.check_and_update_config = classmethod(update_as_for_no_model)
