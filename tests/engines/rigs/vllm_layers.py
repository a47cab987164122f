"""In torch, the layers around attention for which vLLM has only compiled kernels."""

import torch
from vllm.model_executor.kernels.mhc.torch import mhc_post_torch, mhc_pre_delayed_torch
from vllm.model_executor.layers import mhc

from . import DEVICE


def _normed(x, eps):
    return torch.nn.functional.rms_norm(x.float(), x.shape[-1:], eps=eps)


def _mix_in(_, residual, *weights, norm_weight=None, norm_eps=0.0, **named):
    named.pop("n_splits", None), named.pop("tile_n", None)
    post, comb, _, shares = mhc_pre_delayed_torch(residual, *weights, **named)
    mixed = (shares[..., None] * residual).sum(1)
    if norm_weight is not None:
        mixed = _normed(mixed, norm_eps) * norm_weight
    return post, comb, mixed.to(residual.dtype)


def _mix_out_and_in(op, x, residual, post_layer_mix, comb_res_mix, *weights, **named):
    residual = mhc_post_torch(x, residual, post_layer_mix, comb_res_mix)
    return residual, *_mix_in(op, residual, *weights, **named)


def _mix_for_head(_, streams, weight, scale, base, norm_eps, eps):
    shares = torch.sigmoid(_normed(streams.flatten(1), norm_eps) @ weight.T * scale + base) + eps
    return (shares[..., None] * streams).sum(1).to(streams.dtype)


def _project_output(layer, heads, positions):
    cos, sin = layer.rotary_emb.cos_sin_cache[positions, None].chunk(2, dim=-1)
    pairs = torch.view_as_complex(heads[..., -64:].float().unflatten(-1, (32, 2)).contiguous())
    turned = torch.view_as_real(pairs * torch.complex(cos, -sin)).flatten(-2).to(heads.dtype)
    groups = torch.cat([heads[..., :-64], turned], -1).view(len(heads), layer.n_local_groups, -1)
    weight = layer.wo_a.weight.view(layer.n_local_groups, layer.o_lora_rank, -1)
    return layer.wo_b(torch.einsum("tgi,goi->tgo", groups, weight).flatten(1))


def _rig_deepseek_v4():
    from vllm.models.deepseek_v4.cpu import cpu_sparse, model

    class SharedExpert(torch.nn.Module):
        is_fused_shared_expert_enabled = False

        def __init__(self, vllm_config, prefix):
            super().__init__()
            config = vllm_config.model_config.hf_config
            sizes = config.hidden_size, config.moe_intermediate_size
            self.shared_experts = model.DeepseekV4MLP(*sizes, "silu", config.swiglu_limit)

        def forward(self, hidden_states, input_ids):
            return self.shared_experts(hidden_states)

    model.DeepseekV4MoE = SharedExpert
    if DEVICE == "cuda":
        # The GPU's model calls TileLang directly. The CPU's runs there too, around its attention.
        from vllm.models.deepseek_v4.nvidia import model as for_gpus

        def attention(config, **more):
            return for_gpus._select_dsv4_attn_cls(config)(config, **more)

        model.DeepseekV4CPUAttention = attention
        for_gpus.DeepseekV4ForCausalLM = model.DeepseekV4ForCausalLM
        return
    layer = cpu_sparse.DeepseekV4CPUAttention
    layer._o_proj = _project_output
    layer._wrap_wo_a_process_weights_after_loading = lambda self: setattr(
        self.wo_a, "_cpu_skip_gemm_dispatch", True
    )


def _rig_glm_flash():
    """Its linear attention keeps its state among the other caches' pages, but adds nothing."""
    from vllm.models.glm5next.common.kda import Glm5NextLinearAttention

    Glm5NextLinearAttention.forward = lambda _, hidden_states, positions: hidden_states * 0


def install(family):
    mhc.MHCPreOp.forward = _mix_in
    mhc.MHCPostOp.forward = lambda _, *tensors: mhc_post_torch(*tensors)
    mhc.MHCFusedPostPreOp.forward = _mix_out_and_in
    mhc.HCHeadOp.forward = _mix_for_head
    _rig_deepseek_v4() if family == "deepseek_v4" else _rig_glm_flash()
