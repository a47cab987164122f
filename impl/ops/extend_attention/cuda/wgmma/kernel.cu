// extend_attention on wgmma. One block stays on each multiprocessor. Its first warpgroup loads, and
// each of the other groups takes 64 query rows. While one of those is at its softmax, the others
// keep the tensor cores busy.
//
//   loaders, for each item claimed:      groups, for each item:
//     describe it, and copy Q
//     for each tile of keys:               for each tile of keys:
//       copy K, with notes                   in turn: S = Q K^T; then P = softmax(S)
//       copy V                               O += P V
//                                          write O, and mark the item if O is not finite
//
// The loaders see that mark when they next need the item's stage, and send the item again. The copy
// engine brings whole tiles of new tokens, and cp.async gathers the others.
//
//   Barrier     Guards             Arrives                      Waits
//   item_ring   an item and its Q  filled: loaders and copies   groups
//                                  drained: groups' threads     loaders
//   key_ring    K and its notes    filled: loaders and copies   groups
//   value_ring  V                  drained: groups' warps       loaders
//   loader      a new item         loaders                      loaders
//   turn g      the order of QK^T  group g - 1                  group g
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/extend_attention/cuda/kernels.cuh"
#include "impl/ops/extend_attention/cuda/wgmma/groups.cuh"
#include "impl/ops/extend_attention/cuda/wgmma/loaders.cuh"

namespace ixa::cuda::extend_attention {
namespace {

template <DType kType, typename S>
__global__ void __launch_bounds__(S::kThreads, 1)
    extend_wgmma(const __grid_constant__ ExtendAttentionParams p, const __grid_constant__ Plan plan,
                 const __grid_constant__ NewTokenMaps maps, const LogitRule rule,
                 const Faults faults) {
  __shared__ Pipeline<S> pipe;
  static_assert(S::kSharedBytes + sizeof pipe <= kSm90SharedBytes);
  if (threadIdx.x == 0) {
    pipe.item_ring.init(kWarpgroup * S::kGroups);
    pipe.key_ring.init(4 * S::kGroups);
    pipe.value_ring.init(4 * S::kGroups);
    if (plan.copies_plainly) {
      prefetch_tensor_map(maps.keys);
      prefetch_tensor_map(maps.values);
    }
    for (int i = 0; i < S::kItemStages; ++i) {
      pipe.items[i].rows = kIdleRows;
      pipe.spoilt[i] = 0;
    }
  }
  touch_parameters(p, plan);
  __syncthreads();
  wait_for_inputs();
  release_dependents();
  if (warp_id() < kLoadWarps) {
    shrink_registers<S::kLoaderRegisters>();
    plan.aligned ? load_items<kType, true>(p, plan, maps, faults, pipe)
                 : load_items<kType, false>(p, plan, maps, faults, pipe);
  } else {
    grow_registers<S::kGroupRegisters>();
    Group<kType, S>{p, plan, rule, pipe}.attend_items();
  }
}

bool fits_map(const ExtendAttentionParams& p, const Rows& rows) {
  return rows && fits_tensor_map({p.tokens, rows.stride[0]}) &&
         fits_tensor_map({p.kv_heads, rows.stride[1]});
}

CUtensorMap map_of(const ExtendAttentionParams& p, const Rows& rows, int dim, int keys) {
  return swizzled_rows_map(rows.data, {p.tokens, rows.stride[0]}, {p.kv_heads, rows.stride[1]},
                           keys, dim * kNumberBytes);
}

template <DType kType, typename S>
struct Kernel {
  static constexpr int kSharedBytes = S::kSharedBytes;

  static void enqueue(const Call& call, const ExtendAttentionParams& p, const Plan& given) {
    Plan plan = given;
    plan.copies_plainly =
        plan.aligned && p.tokens >= S::kKeys && fits_map(p, p.key) && fits_map(p, p.value);
    NewTokenMaps maps = {};
    if (plan.copies_plainly) {
      maps = {map_of(p, p.key, p.dim, S::kKeys), map_of(p, p.value, p.value_dim, S::kKeys)};
    }
    launch<extend_wgmma<kType, S>>(call, {plan_blocks(p, plan.tiling), S::kThreads, kSharedBytes},
                                   p, plan, maps, LogitRule::of(p), call.faults);
  }
};

}  // namespace

ExtendKernel wgmma_extend_kernel(const Device& device, const ExtendAttentionParams& p) {
  return kernel_among<Kernel, 1, GroupShape<64, 64, 128, 3, 4, 2>,
                      GroupShape<128, 128, 128, 3, 2, 2>, GroupShape<192, 128, 64, 3, 2, 2>,
                      GroupShape<256, 256, 64, 2, 2, 1>, GroupShape<320, 256, 64, 2, 2, 1>,
                      GroupShape<576, 512, 32, 2, 2, 1, 2>>(device, p);
}

}  // namespace ixa::cuda::extend_attention
