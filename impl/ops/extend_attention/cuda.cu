// extend_attention: plan, attend, finish. One kernel serves both prefill and decode, so the choice
// never depends on the batch.
#include "impl/ops/extend_attention/cuda/kernels.cuh"

namespace ixa::cuda::extend_attention {
namespace {

ExtendKernel tensor_core_kernel(const Device& device, const ExtendAttentionParams& p) {
  return device.tier == Tier::kSm90a ? sm90_extend_kernel(device, p) : mma_extend_kernel(device, p);
}

bool fits_tensor_cores(const ExtendAttentionParams& p) {
  constexpr int kChunk = 16;
  // Their quick tanh errs by about 2e-7, which the cap multiplies.
  constexpr float kLargestCap = 256;
  return p.query.aligned(kChunk) && p.key.aligned(kChunk) && p.value.aligned(kChunk) &&
         p.key_cache.aligned(kChunk) && p.value_cache.aligned(kChunk) && p.out.aligned(kChunk) &&
         p.cache_slots <= kInt32Max && p.logit_cap <= kLargestCap && !p.needs_bit_mask();
}

bool suits_wgmma(const Device& device, const ExtendAttentionParams& p) {
  return device.tier == Tier::kSm90a && sm90_extend_kernel(device, p) && fits_tensor_cores(p);
}

bool suits_mma(const Device& device, const ExtendAttentionParams& p) {
  return device.tier != Tier::kSm90a && mma_extend_kernel(device, p) && fits_tensor_cores(p);
}

template <auto kDescribe>
void plan_and_attend(const Call& call, const ExtendAttentionParams& p) {
  const ExtendKernel kernel = kDescribe(call.device, p);
  Call attention = call;
  if (p.needs_bit_mask()) attention.faults = {};
  // A call with no rows still has one pass, whose plan reports the requests' faults.
  const int rows = pass_rows(call, p, kernel.tiling);
  for (int first = 0; first == 0 || first < p.tokens; first += rows) {
    const Plan plan = make_plan(call, p, kernel.tiling, {first, first + rows});
    kernel.enqueue(attention, p, plan);
    finish_plan(call, p, plan);
  }
}

constexpr Kernel<ExtendAttentionParams> kKernels[] = {
    {"wgmma", plan_and_attend<sm90_extend_kernel>, suits_wgmma},
    {"mma", plan_and_attend<mma_extend_kernel>, suits_mma},
    {"general", plan_and_attend<general_extend_kernel>},
};

}  // namespace

KernelTable<ExtendAttentionParams> kernels() { return kKernels; }

// For either kernel, since the addresses decide between them.
WorkspaceSize workspace_size(const Device& device, const ExtendAttentionParams& p) {
  const WorkspaceSize general = plan_bytes(p, general_extend_kernel(device, p).tiling);
  const ExtendKernel kernel = tensor_core_kernel(device, p);
  const WorkspaceSize tuned = kernel ? plan_bytes(p, kernel.tiling) : WorkspaceSize{};
  return {larger(general.minimum, tuned.minimum), larger(general.preferred, tuned.preferred)};
}

}  // namespace ixa::cuda::extend_attention
