// Exchanges within a warp. Every lane takes part.
#pragma once

#include "impl/core/base.h"

namespace ixa::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffff;

__device__ __forceinline__ int lane_id() { return static_cast<int>(threadIdx.x % kWarp); }

// Through a shuffle, so that the compiler knows it to be the same in every lane.
__device__ __forceinline__ int warp_id() {
  return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarp), 0);
}

// Combines the lanes whose numbers differ only in the bits of [kLow, kHigh); all get the result.
template <int kLow, int kHigh, typename T, typename Combine>
__device__ __forceinline__ T lanes_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = kLow; distance < kHigh; distance *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

template <int kLow = 1, int kHigh = kWarp, typename T>
__device__ __forceinline__ T lanes_sum(T value) {
  return lanes_reduce<kLow, kHigh>(value, [](T a, T b) { return a + b; });
}

// Of floats, it passes over NaN.
template <int kLow = 1, int kHigh = kWarp, typename T>
__device__ __forceinline__ T lanes_max(T value) {
  return lanes_reduce<kLow, kHigh>(value, [](T a, T b) { return max(a, b); });
}

// The sum over this lane and those before it.
template <typename T>
__device__ __forceinline__ T warp_inclusive_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_id() >= distance) value += earlier;
  }
  return value;
}

// A barrier among some warps of a block; number 0 is __syncthreads'.
__device__ __forceinline__ void barrier_sync(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// __syncthreads() for warps that reach it from different code.
__device__ __forceinline__ void barrier_of_block() { asm volatile("bar.sync 0;" ::: "memory"); }

// barrier_sync(), returning whether any thread's `vote` was true.
__device__ __forceinline__ bool barrier_any(int number, int threads, bool vote) {
  int any;
  asm volatile(
      "{\n.reg .pred vote;\nsetp.ne.b32 vote, %3, 0;\nbar.red.or.pred vote, %1, %2, vote;\n"
      "selp.b32 %0, 1, 0, vote;\n}"
      : "=r"(any)
      : "r"(number), "r"(threads), "r"(int{vote})
      : "memory");
  return __any_sync(kAllLanes, any != 0);  // So that the compiler knows it to be uniform.
}

// Counts toward that barrier without waiting at it.
__device__ __forceinline__ void barrier_arrive(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

}  // namespace ixa::cuda
