// One index key or query head, spread over a team of threads, and its rotation.
//
// Every team adds in the same tree and rounds at the same steps, so a result does not depend on
// which of them an input's size or alignment led to.
#pragma once

#include <bit>

#include "impl/core/rotation.h"
#include "impl/cuda/collectives/warp.cuh"
#include "impl/cuda/rows/runs.cuh"
#include "impl/cuda/runtime/launch.cuh"

namespace ixa::cuda {

inline constexpr int kModelHeadDim = 128;
inline constexpr int kModelPairs = 32;

// Part of a warp holds an aligned head of kModelHeadDim, as a run of kCount in each thread. With
// kModel the formats are the models' own, and are compiled in: a bf16 head, fp32 side inputs.
template <int kRunCount, bool kModelFormats>
struct WarpTeam {
  static constexpr int kCount = kRunCount;
  static constexpr bool kModel = kModelFormats;
  static constexpr bool kAligned = true;
  static constexpr int kMaxThreads = 256;

  // Small blocks spread a few heads over more SMs, but too many of them start slowly.
  static int teams_in_block(const Device& device, int64_t heads) {
    const int most = kMaxThreads / size();
    return heads <= most / 2 * device.multiprocessors ? most / 2 : most;
  }
  static unsigned block_threads(int teams, int /*dim*/) { return teams * size(); }
  __host__ __device__ static constexpr int size() { return kModelHeadDim / kCount; }
  __device__ static int member() { return threadIdx.x % size(); }
  // Of the team, among those of blocks 0 to `block`.
  __device__ static uint32_t number(uint32_t block) {
    return block * (blockDim.x / size()) + threadIdx.x / size();
  }
  __device__ static bool holds_run(int /*dim*/) { return true; }

  template <typename T>
  __device__ __forceinline__ static T from(int other, T value) {
    return __shfl_sync(kAllLanes, value, other, size());
  }
  template <typename T>
  __device__ __forceinline__ static T across(int distance, T value) {
    return __shfl_xor_sync(kAllLanes, value, distance);
  }
};

// A block holds a head of any size and alignment, one number in each thread.
struct BlockTeam {
  static constexpr int kCount = 1;
  static constexpr bool kModel = false;
  static constexpr bool kAligned = false;
  static constexpr int kMaxThreads = kMaxHeadDim;

  static int teams_in_block(const Device& /*device*/, int64_t /*heads*/) { return 1; }
  static unsigned block_threads(int /*teams*/, int dim) {
    return std::bit_ceil(static_cast<unsigned>(dim));
  }
  __device__ static int size() { return blockDim.x; }
  __device__ static int member() { return threadIdx.x; }
  __device__ static uint32_t number(uint32_t block) { return block; }
  __device__ static bool holds_run(int dim) { return member() < dim; }

  template <typename T>
  __device__ __forceinline__ static T from(int other, T value) {
    __shared__ T values[kMaxThreads];
    __syncthreads();
    values[member()] = value;
    __syncthreads();
    return values[other];
  }
  template <typename T>
  __device__ __forceinline__ static T across(int distance, T value) {
    return from(member() ^ distance, value);
  }
};

// What a call's own tensors allow, apart from its rotation.
struct HeadFormats {
  int dim;
  bool aligned;
  bool model;
};

// Whether a part of a warp can hold the head. If not, a block does.
inline bool fits_warp(HeadFormats formats, const Rotation& rotation) {
  return formats.dim == kModelHeadDim && formats.aligned &&
         rotation.cos_sin.aligned(kRunAlignment) &&
         rotation.pairs % WarpTeam<8, false>::kCount == 0;
}

// Calls launch_with(team) for the fastest team that fits.
template <int kLongRun, typename Launch>
void choose_team(const Call& call, int64_t heads, HeadFormats formats, const Rotation& rotation,
                 Launch launch_with) {
  // Short runs answer soonest; long ones spend the fewest instructions on a head.
  using Quick = WarpTeam<4, true>;
  using Thrifty = WarpTeam<kLongRun, true>;
  using AnyFormat = WarpTeam<8, false>;
  constexpr int kQuickHeadsPerSm = 32;
  if (!fits_warp(formats, rotation)) {
    launch_with(BlockTeam());
  } else if (!formats.model || rotation.pairs != kModelPairs ||
             rotation.cos_sin.dtype != DType::kF32) {
    launch_with(AnyFormat());
  } else if (heads <= kQuickHeadsPerSm * call.device.multiprocessors) {
    launch_with(Quick());
  } else {
    launch_with(Thrifty());
  }
}

template <typename Team, typename T, typename Combine>
__device__ __forceinline__ T team_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < Team::size(); distance *= 2) {
    value = combine(value, Team::across(distance, value));
  }
  return value;
}

// The sum of term(i) over every run of the head.
template <typename Team, typename Term>
__device__ __forceinline__ float head_sum(int dim, Term term) {
  float sums[Team::kCount];
#pragma unroll
  for (int i = 0; i < Team::kCount; ++i) sums[i] = Team::holds_run(dim) ? term(i) : 0;
#pragma unroll
  for (int distance = 1; distance < Team::kCount; distance *= 2) {
#pragma unroll
    for (int i = 0; i < Team::kCount; i += 2 * distance) sums[i] += sums[i + distance];
  }
  return team_reduce<Team>(sums[0], [](float a, float b) { return a + b; });
}

template <typename Team>
__device__ __forceinline__ float head_scale(const float (&x)[Team::kCount], int dim,
                                            ScaleFormat format) {
  const uint32_t own = Team::holds_run(dim) ? largest_magnitude(x) : 0;
  if constexpr (Team::kCount * kWarp == kModelHeadDim) {
    return group_scale(__reduce_max_sync(kAllLanes, own), format);
  }
  return group_scale(team_reduce<Team>(own, [](uint32_t a, uint32_t b) { return max(a, b); }),
                     format);
}

// A thread's share of RoPE and the Hadamard transform for one row.
template <typename Team>
class RunRotation {
 public:
  // It reads no input.
  __device__ __forceinline__ RunRotation(const Rotation& rotation, int64_t row)
      : rotation_(rotation) {
    if constexpr (Team::kModel) {
      rotation_.pairs = kModelPairs;
      rotation_.cos_sin.dtype = DType::kF32;
    }
    rotation_.positions = rotation.positions.from(row);
    settle(rotation_.positions.data);
    const int pair = rotation.interleaved ? first() / 2 : first() - (leads() ? 0 : rotation_.pairs);
    own_cos_ = rotation.cos_sin.data + pair * size_of(rotation_.cos_sin.dtype);
    settle(own_cos_);
  }

  __device__ __forceinline__ FetchedInt fetch_position() const {
    return rotation_.positions.fetch(0);
  }

  // Starts the loads. Returns false for padding or a fault, which it does not report.
  __device__ __forceinline__ bool load(int64_t position) {
    if (!has_rope()) return position >= 0;
    const bool known = static_cast<uint64_t>(position) < rotation_.max_position;
    if (known && turns()) {
      const DType dtype = rotation_.cos_sin.dtype;
      const std::byte* cos = own_cos_ + position * rotation_.cos_sin.stride[0];
      const std::byte* sin = cos + rotation_.pairs * size_of(dtype);
      if (kCount > 1 && rotation_.interleaved) {
        cos_.template load<ceil_div(kCount, 2)>(cos, dtype);
        sin_.template load<ceil_div(kCount, 2)>(sin, dtype);
      } else {
        cos_.load(cos, dtype);
        sin_.load(sin, dtype);
      }
    }
    return known;
  }

  __device__ __forceinline__ void apply(float (&x)[Team::kCount], int dim) const {
    if (has_rope()) rope(x);
    if (rotation_.hadamard) hadamard(x, dim);
  }

 private:
  static constexpr int kCount = Team::kCount;

  __device__ __forceinline__ static int first() { return Team::member() * kCount; }
  __device__ __forceinline__ bool has_rope() const { return Team::kModel || rotation_.cos_sin; }
  __device__ __forceinline__ bool turns() const { return first() < 2 * rotation_.pairs; }
  // Whether the run holds the first numbers of its pairs, when the second are in another run.
  __device__ __forceinline__ bool leads() const {
    return rotation_.interleaved ? Team::member() % 2 == 0 : first() < rotation_.pairs;
  }

  __device__ __forceinline__ static float turned(float own, float other, float cos, float sin) {
    return fmaf(own, cos, __fmul_rn(other, sin));
  }

  __device__ __forceinline__ void rope(float (&x)[kCount]) const {
    float cos[kCount];
    float sin[kCount];
    cos_.convert(rotation_.cos_sin.dtype, cos);
    sin_.convert(rotation_.cos_sin.dtype, sin);
    if (kCount > 1 && rotation_.interleaved) {
      if (!turns()) return;
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        const float a = x[2 * i];
        x[2 * i] = turned(a, x[2 * i + 1], cos[i], -sin[i]);
        x[2 * i + 1] = turned(x[2 * i + 1], a, cos[i], sin[i]);
      }
      return;
    }
    const int distance = rotation_.interleaved ? 1 : rotation_.pairs / kCount;
    const int partner = Team::member() + (!turns() ? 0 : leads() ? distance : -distance);
    const float sign = leads() ? -1 : 1;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float other =
          Team::kModel ? Team::across(kModelPairs / kCount, x[i]) : Team::from(partner, x[i]);
      if (turns()) x[i] = turned(x[i], other, cos[i], sign * sin[i]);
    }
  }

  __device__ __forceinline__ static void hadamard(float (&x)[kCount], int dim) {
#pragma unroll
    for (int distance = 1; distance < kCount; distance *= 2) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if ((i & distance) != 0) continue;
        const float a = x[i];
        x[i] = __fadd_rn(a, x[i + distance]);
        x[i + distance] = __fsub_rn(a, x[i + distance]);
      }
    }
#pragma unroll
    for (int distance = 1; distance < Team::size(); distance *= 2) {
      const float sign = (Team::member() & distance) != 0 ? -1 : 1;
#pragma unroll
      for (float& own : x) own = fmaf(sign, own, Team::across(distance, own));
    }
    const float norm = 1 / sqrtf(static_cast<float>(dim));
#pragma unroll
    for (float& own : x) own = __fmul_rn(own, norm);
  }

  Rotation rotation_;
  const std::byte* own_cos_;  // For position 0.
  RawRun<kCount> cos_;
  RawRun<kCount> sin_;
};

}  // namespace ixa::cuda
