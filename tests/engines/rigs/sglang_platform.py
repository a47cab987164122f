from sglang.srt.platforms.cpu import CpuSRTPlatform
from sglang.srt.platforms.cuda import CudaSRTPlatform
from sglang.srt.platforms.device_mixin import PlatformEnum

from . import DEVICE


class Platform(CudaSRTPlatform if DEVICE == "cuda" else CpuSRTPlatform):
    _enum = PlatformEnum.OOT

    def get_default_attention_backend(self):
        return "torch_native"

    def supports_speculative_algorithm(self, algorithm):
        return True

    def get_graph_runner_cls(self):
        from sglang.srt.model_executor.runner import DecodeCudaGraphRunner

        return DecodeCudaGraphRunner

    def get_speculative_graph_runner_cls(self, algorithm, phase):
        from sglang.srt.speculative import eagle_worker_v2 as worker

        if phase == "draft_decode":
            return worker.EAGLEDraftCudaGraphRunner
        return worker.EAGLEDraftExtendCudaGraphRunner
