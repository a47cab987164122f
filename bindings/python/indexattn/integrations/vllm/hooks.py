"""Every place where the plugin enters vLLM. register_backend is the one official hook."""

import functools
from typing import Any

from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.worker.worker_base import WorkerWrapperBase

import indexattn

from .._serving import refuse
from . import deepseek_v4, glm_flash, indexer, metadata
from .attention import Backend
from .options import DEEPSEEK_V4, GLM_FLASH_ARCHITECTURES, configure

_BACKEND_PATH = f"{Backend.__module__}.{Backend.__name__}"


def install() -> None:
    served = current_platform.is_cuda() or current_platform.is_cpu()
    refuse({f"vLLM's platform {type(current_platform).__name__}": not served})
    # A name of our own could not be unpickled in a new process, before its plugins are loaded.
    register_backend(AttentionBackendEnum.CUSTOM, _BACKEND_PATH)
    _follow(VllmConfig, "try_verify_and_update_config", configure)
    # Only a worker imports a model's code, and only that of its own model.
    _follow(WorkerWrapperBase, "init_device", _enter_model)
    if current_platform.is_cpu():
        _open_cpu_platform()


def _follow(owner: type, name: str, after: Any) -> None:
    """Has after(self) run at the end of a method."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def followed(self: Any, *arguments: Any, **more: Any) -> None:
        method(self, *arguments, **more)
        after(self)

    setattr(owner, name, followed)


def _build_with(builder: type, *backends: Any) -> None:
    """These back ends stay vLLM's, and so do the sizes and layouts of their pages."""
    for backend in backends:
        backend.get_builder_cls = staticmethod(lambda: builder)


def _enter_model(worker: WorkerWrapperBase) -> None:
    from vllm.model_executor.layers import sparse_attn_indexer
    from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend

    _build_with(metadata.Builder, DeepseekV32IndexerBackend)
    DeepseekV32IndexerBackend.supports_batch_invariance = staticmethod(lambda: True)
    # The indexer's constructor insists on DeepGEMM, which is then never called.
    sparse_attn_indexer.has_deep_gemm = lambda: True
    architecture = worker.vllm_config.model_config.architecture
    taken = "the stores, the indexer"
    if architecture == DEEPSEEK_V4:
        _enter_deepseek_v4()
    elif architecture in GLM_FLASH_ARCHITECTURES:
        _enter_glm_flash()
    elif current_platform.is_cuda():
        from vllm.models.deepseek_v32 import attention

        attention.fused_q = indexer.queries_for_cuda_model
        attention.sparse_attn_indexer = indexer.select_for_cuda_model
        taken = "index queries and scores"
    else:
        from vllm.model_executor.models import deepseek_v2

        deepseek_v2.Indexer.forward = indexer.forward
    metadata.logger.info_once(
        "indexattn %s has taken over metadata, %s, selection and attention.",
        indexattn.__version__,
        taken,
    )


def _enter_glm_flash() -> None:
    from vllm.models.glm5next.common import attention
    from vllm.models.glm5next.nvidia import sparse_indexer
    from vllm.v1.attention.backends.mla.indexer import KpoolTailBackend

    _build_with(metadata.Builder, KpoolTailBackend)
    sparse_indexer.has_deep_gemm = lambda: True
    attention.Indexer.forward = glm_flash.forward


def _enter_deepseek_v4() -> None:
    from vllm.models.deepseek_v4.compressor import CompressorBackend
    from vllm.v1.attention.backends.mla.sparse_swa import DeepseekSparseSWABackend

    if current_platform.is_cuda():
        from vllm.models.deepseek_v4.nvidia import model

        layer = model.DeepseekV4FlashMLAAttention
        model._select_dsv4_attn_cls = lambda _: layer
    else:
        from vllm.models.deepseek_v4.cpu import cpu_sparse

        layer = cpu_sparse.DeepseekV4CPUAttention
        _build_with(metadata.Builder, cpu_sparse.DeepseekV4CPUIndexerBackend)
    window_backend = layer.swa_backend_cls or DeepseekSparseSWABackend
    _build_with(metadata.Builder, CompressorBackend)
    _build_with(deepseek_v4.Builder, window_backend, layer.backend_cls)
    layer.get_padded_num_q_heads = staticmethod(lambda heads: heads)
    layer._prepare_and_attn = deepseek_v4.prepare_and_attend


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
