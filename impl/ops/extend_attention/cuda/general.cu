// extend_attention for any size, alignment and dtype.
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/extend_attention/cuda/kernels.cuh"

namespace ixa::cuda::extend_attention {
namespace {

constexpr int kBlocksPerMultiprocessor = 4;

// An item as a Problem of attention/general.cuh.
struct ExtendProblem {
  static constexpr bool kMayBeQuantised = false;

  const ExtendAttentionParams& p;
  const Plan& plan;
  const Faults& faults;
  const Item& item;

  __device__ int rows() const { return item.rows; }
  __device__ int dim() const { return p.dim; }
  __device__ int value_dim() const { return p.value_dim; }
  __device__ int key_begin() const { return item.first_tile_key; }
  __device__ int key_end() const { return item.keys.end; }
  __device__ Format format(int /*first_key*/) const { return Format::of(p.query.dtype, p.dim); }

  __device__ float query(int r, int i) const {
    const auto [token, head] = item.row(plan, r);
    return load_float(p.query.row(item.request.first_row + token, head), p.query.dtype, i);
  }
  __device__ KeyRows key_rows(int key) const {
    if (key < item.keys.begin) return {};
    return find_key(p, item.request, item.b, item.kv_head, key, faults);
  }
  __device__ bool visible(int r, int key) const {
    return sees(p, plan, item.request, item.b, item.row(plan, r).token, key);
  }
  __device__ float logit(float product) const {
    const float scaled = product * p.scale;
    return (p.logit_cap > 0 ? p.logit_cap * tanhf(scaled / p.logit_cap) : scaled) * kLog2E;
  }
  __device__ RowResult finish(int r, float max, float sum) const {
    return finish_row(p, plan, item, r, max, sum, lane_id() == 0);
  }
};

__global__ void __launch_bounds__(general::kThreads, kBlocksPerMultiprocessor)
    extend_general(const __grid_constant__ ExtendAttentionParams p,
                   const __grid_constant__ Plan plan, const Faults faults) {
  __shared__ Item item;
  wait_for_inputs();
  release_dependents();
  const int64_t items = plan.totals->items;
  for (int64_t index = blockIdx.x; index < items; index = claim_item_together(plan)) {
    if (warp_id() == 0) publish_item(p, plan, index, item);
    __syncthreads();
    general::attend(ExtendProblem{p, plan, faults, item});
  }
}

void enqueue_general(const Call& call, const ExtendAttentionParams& p, const Plan& plan) {
  launch<extend_general>(
      call, {plan_blocks(p, plan.tiling), general::kThreads, general::shared_bytes(p.value_dim)}, p,
      plan, call.faults);
}

}  // namespace

ExtendKernel general_extend_kernel(const Device& device, const ExtendAttentionParams& /*p*/) {
  return {{general::kRows, general::kKeys, device.multiprocessors * kBlocksPerMultiprocessor},
          enqueue_general};
}

}  // namespace ixa::cuda::extend_attention
