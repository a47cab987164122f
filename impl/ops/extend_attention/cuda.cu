// extend_attention: plan, attend, finish. One kernel serves both prefill and decode, so the choice
// never depends on the batch.
#include "impl/ops/extend_attention/cuda/kernels.cuh"

namespace ixa::cuda::extend_attention {
namespace {

bool suits_mma(const Device& device, const ExtendAttentionParams& p) {
  // The tensor-core kernels' quick tanh errs by about 2e-7, which the cap multiplies.
  constexpr float kLargestCap = 256;
  return mma_extend_kernel(device, p) && p.cache_slots <= kInt32Max && p.logit_cap <= kLargestCap;
}

bool suits_wgmma(const Device& device, const ExtendAttentionParams& p) {
  return device.has_wgmma() && suits_mma(device, p) && has_aligned_rows(p);
}

// The same call, for at most `count` of the values' columns from `first`.
ExtendAttentionParams columns_of(ExtendAttentionParams p, int first, int count) {
  const int64_t bytes = first * size_of(p.query.dtype);
  p.value.data = advance(p.value.data, bytes);
  p.value_cache.data = advance(p.value_cache.data, bytes);
  p.out.data += bytes;
  p.value_dim = smaller(p.value_dim - first, count);
  return p;
}

template <auto kDescribe>
void plan_and_attend(const Call& call, const ExtendAttentionParams& p) {
  const ExtendKernel kernel = kDescribe(call.device, p);
  Call attention = call;
  if (p.needs_bit_mask()) attention.faults = {};
  const int rows = pass_rows(call, p, kernel.tiling);
  // A call with no rows still has one pass, whose plan reports the requests' faults.
  for (int first = 0; first == 0 || first < p.tokens; first += rows) {
    for (int column = 0; column < p.value_dim; column += kernel.columns) {
      const ExtendAttentionParams piece = columns_of(p, column, kernel.columns);
      const Plan plan = make_plan(call, piece, kernel.tiling, {first, first + rows});
      kernel.enqueue(attention, piece, plan);
      finish_plan(call, piece, plan);
    }
  }
}

constexpr Kernel<ExtendAttentionParams> kKernels[] = {
    {"wgmma", plan_and_attend<wgmma_extend_kernel>, suits_wgmma},
    {"mma", plan_and_attend<mma_extend_kernel>, suits_mma},
    {"general", plan_and_attend<general_extend_kernel>},
};

}  // namespace

KernelTable<ExtendAttentionParams> kernels() { return kKernels; }

// For every kernel, since the addresses decide between them.
WorkspaceSize workspace_size(const Device& device, const ExtendAttentionParams& p) {
  const auto general = general_extend_kernels(device);
  WorkspaceSize most;
  for (const ExtendKernel& kernel :
       {general[0], general[1], mma_extend_kernel(device, p),
        device.has_wgmma() ? wgmma_extend_kernel(device, p) : ExtendKernel{}}) {
    const WorkspaceSize size = kernel ? plan_bytes(p, kernel.tiling) : WorkspaceSize{};
    most = {larger(most.minimum, size.minimum), larger(most.preferred, size.preferred)};
  }
  return most;
}

}  // namespace ixa::cuda::extend_attention
