// The first stage of a store: LayerNorm or an RMS norm, on the runs of a team.
#pragma once

#include "impl/core/norm.h"
#include "impl/cuda/rows/runs.cuh"
#include "impl/cuda/rows/teams.cuh"
#include "impl/cuda/runtime/launch.cuh"

namespace ixa::cuda {

inline bool loads_as_runs(const Norm& norm) {
  const auto suits = [](const FloatVector& side) {
    return !side || (side.stride == size_of(side.dtype) && all_aligned(kRunAlignment, side.data));
  };
  return suits(norm.gamma) && suits(norm.beta);
}

// A thread's run of gamma or beta, from dim `first`.
template <typename Team>
class SideRun {
 public:
  SideRun() = default;
  // It reads no input.
  __device__ __forceinline__ SideRun(const FloatVector& vector, int first, bool held)
      : from_(vector.data + first * vector.stride),
        dtype_(Team::kModel ? DType::kF32 : vector.dtype),
        present_(Team::kModel || (vector && held)) {
    settle(from_);
  }

  __device__ __forceinline__ void load() {
    if (present_) run_.load(from_, dtype_);
  }
  __device__ __forceinline__ void convert(float (&x)[Team::kCount], float if_absent) const {
#pragma unroll
    for (float& number : x) number = if_absent;
    if (present_) run_.convert(dtype_, x);
  }

 private:
  const std::byte* from_;
  DType dtype_;
  bool present_;
  RawRun<Team::kCount> run_;
};

// LayerNorm is this, and then an RMS norm with a bias.
template <typename Team>
__device__ __forceinline__ void subtract_mean(float (&x)[Team::kCount], bool held, int dim) {
  const float sum = team_sum<Team>(held, [&](int i) { return x[i]; });
  const float mean = __fmul_rn(sum, 1 / static_cast<float>(dim));
#pragma unroll
  for (float& number : x) number -= mean;
}

template <typename Team>
__device__ __forceinline__ float sum_of_squares(const float (&x)[Team::kCount], bool held) {
  return team_sum<Team>(held, [&](int i) { return __fmul_rn(x[i], x[i]); });
}

__device__ __forceinline__ float inverse_rms(float squares, int dim, float eps) {
  return rsqrtf(fmaf(squares, 1 / static_cast<float>(dim), eps));
}

}  // namespace ixa::cuda
