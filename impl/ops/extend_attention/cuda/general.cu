// extend_attention for any size, alignment and dtype.
#include "impl/cuda/attention/general/attend.cuh"
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/extend_attention/cuda/kernels.cuh"

namespace ixa::cuda::extend_attention {
namespace {

using general::Short;
using general::Tall;

// An item as a Problem of the general kernel.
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

  __device__ DType query_dtype() const { return p.query.dtype; }
  __device__ int query_dim() const { return p.dim; }

  __device__ int next_tile(int first_key) const {
    const int tile = (first_key - item.first_tile_key) / general::kKeys;
    const int next = TileWalk<general::kKeys>(plan, item, tile).after(tile);
    return next < item.key_tiles ? first_key + (next - tile) * general::kKeys : item.keys.end;
  }
  __device__ QueryPieces query(int r) const {
    const auto [token, head] = item.row(plan, r);
    return {p.query.row(item.request.first_row + token, head)};
  }
  __device__ KeyRows key_rows(int key) const {
    if (key < item.keys.begin) return {};
    return find_key(p, item.request, item.b, item.kv_head, key, faults);
  }
  __device__ bool sees_all(int first_key) const {
    return item.even.covers(first_key, general::kKeys);
  }
  __device__ uint32_t visible(int r, int key, uint32_t bits) const {
    const int token = item.row(plan, r).token;
    if (!plan.mask && !p.tree_mask) {
      const Interval seen = keys_seen(p, item.request, token, token);
      const auto before = [&](int end) { return (1U << (min(max(end, key), key + 8) - key)) - 1; };
      return bits & before(seen.end) & ~before(seen.begin);
    }
#pragma unroll 1
    for (uint32_t left = bits; left != 0; left &= left - 1) {
      const int i = __ffs(static_cast<int>(left)) - 1;
      if (!sees(p, plan, item.request, item.b, token, key + i)) bits ^= 1U << i;
    }
    return bits;
  }
  __device__ bool has_cap() const { return p.logit_cap > 0; }
  __device__ float cap(float product) const {
    return p.logit_cap * tanhf(product * p.scale / p.logit_cap);
  }
  __device__ float logit_factor() const { return has_cap() ? kLog2E : p.scale * kLog2E; }
  __device__ RowResult finish(int r, float max, float sum, bool leads) const {
    const auto [row, head] = result_place(p, plan, item, r);
    return finish_row(item.splits > 1 ? plan.partials.outputs : plan.outputs, row, head, max, sum,
                      leads);
  }
};

template <typename Block>
__global__ void __launch_bounds__(general::kThreads, Block::kResident)
    extend_general(const __grid_constant__ ExtendAttentionParams p,
                   const __grid_constant__ Plan plan, const Faults faults) {
  __shared__ Item item;
  touch_parameters(p, plan);
  wait_for_inputs();
  release_dependents();
  for (int64_t index = blockIdx.x; __any_sync(kAllLanes, index < plan.totals->items);
       index = claim_item_together(plan)) {
    if (warp_id() == 0) publish_item(p, plan, index, item);
    __syncthreads();
    general::attend<Block>(ExtendProblem{p, plan, faults, item});
  }
}

template <typename Block>
void enqueue_general(const Call& call, const ExtendAttentionParams& p, const Plan& plan) {
  launch<extend_general<Block>>(
      call, {plan_blocks(p, plan.tiling), general::kThreads, sizeof(Block)}, p, plan, call.faults);
}

template <typename Block>
ExtendKernel kernel_of(const Device& device) {
  return {{Block::kRows, general::kKeys, general::resident_blocks<Block>(device)},
          kMaxHeadDim,
          enqueue_general<Block>};
}

}  // namespace

std::array<ExtendKernel, 2> general_extend_kernels(const Device& device) {
  return {kernel_of<Short>(device), kernel_of<Tall>(device)};
}

ExtendKernel general_extend_kernel(const Device& device, const ExtendAttentionParams& p) {
  const bool many_rows = p.tokens * (p.heads / p.kv_heads) > p.requests * Short::kRows;
  const ExtendKernel short_kernel = kernel_of<Short>(device);
  return many_rows && !fits_one_wave(p, short_kernel.tiling) ? kernel_of<Tall>(device)
                                                             : short_kernel;
}

}  // namespace ixa::cuda::extend_attention
