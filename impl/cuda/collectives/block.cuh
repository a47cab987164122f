// Sums over a block. Every thread takes part.
#pragma once

#include "impl/cuda/collectives/warp.cuh"

namespace ixa::cuda {

__device__ __forceinline__ int warp_total(int value) { return __reduce_add_sync(kAllLanes, value); }
__device__ __forceinline__ uint32_t warp_total(uint32_t value) {
  return __reduce_add_sync(kAllLanes, value);
}
__device__ __forceinline__ int64_t warp_total(int64_t value) { return lanes_sum(value); }

template <typename T>
struct PrefixSum {
  T before;  // Over the earlier threads.
  T total;
};

// It holds one barrier. Another must pass before `warp_totals` is used again.
template <typename T, int kWarps>
__device__ __forceinline__ PrefixSum<T> block_prefix_sum(T value, T (&warp_totals)[kWarps]) {
  const int lane = lane_id();
  const int warp = static_cast<int>(threadIdx.x / kWarp);
  const T through_lane = warp_inclusive_sum(value);
  if (lane == kWarp - 1) warp_totals[warp] = through_lane;
  __syncthreads();
  const T of_warp = lane < kWarps ? warp_totals[lane] : T{0};
  return {warp_total(lane < warp ? of_warp : T{0}) + through_lane - value, warp_total(of_warp)};
}

}  // namespace ixa::cuda
