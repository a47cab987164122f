// What is left after the items: merging split rows, and restoring scrubbed values.
//
// On tensor cores a masked key has weight 0, and 0 x NaN would reach the result. So an item whose
// sums are not finite is attended again, carefully: where the rows of a tile see different keys,
// each value that is not finite is replaced with 0. Here the rows that do see such a value get it
// back.
#include "impl/cuda/attention/merge.cuh"
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/extend_attention/cuda/plan.cuh"

namespace ixa::cuda::extend_attention {
namespace {

constexpr int kWarps = 4;
constexpr int kBlocksPerMultiprocessor = 4;

// One head of one token of request b.
__device__ void restore_values(const ExtendAttentionParams& p, const Plan& plan, int64_t b,
                               int token, int head) {
  const ExtendRequest request = plan.requests[b].request;
  const Interval seen = keys_seen(p, request, token, token);
  // Without a bit mask, uneven tiles lie this near to the ends of a row's range.
  const int margin = plan.tiling.rows + plan.tiling.keys;
  const int middle_begin = seen.begin + (p.window > 0 ? margin : 0);
  const int middle_end = (p.tree_mask ? 0 : token) - margin;
  std::byte* out = p.out.row(request.first_row + token, head);
  for (int key = seen.begin; key < seen.end; ++key) {
    if (key >= middle_begin && !plan.mask) key = max(key, middle_end);
    if (!sees(p, plan, request, b, token, key)) continue;
    const std::byte* values = find_key(p, request, b, head / plan.group, key, {}).value;
    if (values == nullptr) continue;
    for (int i = lane_id(); i < p.value_dim; i += kWarp) {
      const float value = load_float(values, p.out.dtype, i);
      if (isfinite(value)) continue;
      store_float(out, p.out.dtype, i, load_float(out, p.out.dtype, i) + value);
    }
  }
}

template <bool kVector>
__device__ void merge_splits(const ExtendAttentionParams& p, const Plan& plan, int64_t index) {
  const int64_t b = find_request(plan, p.requests, &PlannedRequest::first_merged, index);
  const PlannedRequest planned = plan.requests[b];
  const int within = static_cast<int>(index - planned.first_merged);
  const int token = plan.tokens_of(planned.request).begin + within / p.heads;
  const int head = within % p.heads;
  const int64_t first = planned.first_partial + int64_t{within} * planned.splits;
  const int64_t end = first + planned.splits;
  for (int dim = lane_id() * merge::kLaneDims; dim < p.value_dim; dim += merge::kChunkDims) {
    merge::Merged merged;
    for (int64_t base = first; base < end; base += merge::kBatch) {
      merge::add_batch<kVector>(merged, plan.partials.parts, DType::kF32, base, end, 0, 0, dim);
    }
    merge::store_merged<kVector>(merged, plan.outputs, p.value_dim,
                                 planned.request.first_row + token, head, dim);
  }
  __syncwarp();
  if (planned.scrubbed != 0) restore_values(p, plan, b, token, head);
}

// A warp for each head of each token.
__global__ void __launch_bounds__(kWarps* kWarp)
    finish_extend(const __grid_constant__ ExtendAttentionParams p,
                  const __grid_constant__ Plan plan) {
  // This kernel usually has nothing to do, so the next one should be ready to start as it ends.
  release_dependents();
  touch_parameters(p, plan);
  wait_for_inputs();
  const PlanTotals totals = *plan.totals;
  const int64_t first = int64_t{blockIdx.x} * kWarps + warp_id();
  const int64_t step = int64_t{gridDim.x} * kWarps;
  for (int64_t i = first; i < totals.merged; i += step) {
    if (p.value_dim % merge::kLaneDims == 0) {
      merge_splits<true>(p, plan, i);
    } else {
      merge_splits<false>(p, plan, i);
    }
  }
  if (totals.scrubbed == 0) return;
  for (int64_t b = 0; b < p.requests; ++b) {
    const PlannedRequest& planned = plan.requests[b];
    if (planned.scrubbed == 0 || planned.splits > 1) continue;
    const Interval tokens = plan.tokens_of(planned.request);
    for (int64_t i = first; i < int64_t{tokens.size()} * p.heads; i += step) {
      restore_values(p, plan, b, tokens.begin + static_cast<int>(i / p.heads),
                     static_cast<int>(i % p.heads));
    }
  }
}

}  // namespace

void finish_plan(const Call& call, const ExtendAttentionParams& p, const Plan& plan) {
  const int64_t blocks = smaller<int64_t>(p.tokens * p.heads / kWarps + 1,
                                          call.device.multiprocessors * kBlocksPerMultiprocessor);
  launch<finish_extend>(
      call, {.grid = capped_blocks(blocks), .threads = kWarps * kWarp, .most_shared = true}, p,
      plan);
}

}  // namespace ixa::cuda::extend_attention
