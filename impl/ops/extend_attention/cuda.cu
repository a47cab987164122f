// extend_attention: plan, attend, finish. One kernel serves both prefill and decode, so the choice
// never depends on the batch.
#include <utility>

#include "impl/ops/extend_attention/cuda/aligned_copies.cuh"
#include "impl/ops/extend_attention/cuda/kernels.cuh"

namespace ixa::cuda::extend_attention {
namespace {

bool suits_mma(const Device& device, const ExtendAttentionParams& p) {
  // The tensor-core kernels' quick tanh errs by about 2e-7, which the cap multiplies.
  constexpr float kLargestCap = 256;
  return mma_extend_kernel(device, p) && p.cache_slots <= kInt32Max && p.logit_cap <= kLargestCap;
}

bool suits_wgmma(const Device& device, const ExtendAttentionParams& p) {
  return device.has_wgmma() && suits_mma(device, p) && has_aligned_out(p);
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

// A short prompt takes shorter tiles, which reach more multiprocessors.
ExtendKernel spread(ExtendKernel kernel, const ExtendAttentionParams& p) {
  for (Tiling& tiling = kernel.tiling; tiling.rows > kThinRows; tiling.rows -= kThinRows) {
    if (!fits_one_wave(p, {tiling.rows - kThinRows, tiling.keys, tiling.blocks})) break;
  }
  return kernel;
}

template <auto kDescribe>
void plan_and_attend(const Call& given_call, const ExtendAttentionParams& given) {
  Call call = given_call;
  ExtendAttentionParams p = given;
  const ExtendKernel kernel = spread(kDescribe(call.device, p), p);
  AlignedCopies aligned =
      AlignedCopies::redirect(p, call.workspace, plan_bytes(p, kernel.tiling).preferred);
  Call attention = call;
  if (p.needs_bit_mask()) attention.faults = {};
  const int rows = pass_rows(call, p, kernel.tiling);
  // A call with no rows still has one pass, whose plan reports the requests' faults.
  for (int first = 0; first == 0 || first < p.tokens; first += rows) {
    for (int column = 0; column < p.value_dim; column += kernel.columns) {
      const ExtendAttentionParams piece = columns_of(p, column, kernel.columns);
      const Plan plan =
          make_plan(call, piece, kernel.tiling, {first, first + rows}, std::exchange(aligned, {}));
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
  // The bit mask may take all that a workspace is allowed.
  if (!p.needs_bit_mask()) most.preferred += AlignedCopies::preferred_bytes(p);
  return most;
}

}  // namespace ixa::cuda::extend_attention
