// The second stage of a store: RoPE and the Hadamard transform, on the runs of a team.
#pragma once

#include "impl/core/rotation.h"
#include "impl/cuda/ptx/prefetch.cuh"
#include "impl/cuda/rows/runs.cuh"
#include "impl/cuda/rows/teams.cuh"
#include "impl/cuda/runtime/launch.cuh"

namespace ixa::cuda {

// Whether a team within a warp can rotate an aligned head: one stretch must hold all of RoPE.
inline bool rotates_as_runs(const Rotation& rotation, int dim) {
  const int room = LaneTeam::kStretch - rotation.first_dim % LaneTeam::kStretch;
  return dim % LaneTeam::kCount == 0 && rotation.cos_sin.aligned(kRunAlignment) &&
         rotation.pairs % LaneTeam::kCount == 0 && 2 * rotation.pairs <= room;
}

// Fetches a row's position and its angles into L2.
__device__ __forceinline__ void prefetch_angles(const Rotation& rotation, int64_t row) {
  if (!rotation.cos_sin) return;
  const int32_t position = peek(rotation.positions, row);
  if (!rotation.admits(position, row, Faults{})) return;
  prefetch_lines(rotation.cos_sin.row(position),
                 2 * rotation.pairs * size_of(rotation.cos_sin.dtype));
}

// A thread's share of RoPE and the Hadamard transform for one row.
template <typename Team>
class RunRotation {
 public:
  // For the run that starts at dim `first`. It reads no input.
  __device__ __forceinline__ RunRotation(const Rotation& rotation, int64_t row, int first)
      : rotation_(rotation), place_(first - rotation.first_dim) {
    if constexpr (Team::kModel) {
      rotation_.pairs = kModelPairs;
      rotation_.inverse = false;
      rotation_.cos_sin.dtype = DType::kF32;
    }
    rotation_.positions = rotation.positions.from(row);
    settle(rotation_.positions.data);
    const int pair = rotation.interleaved ? place_ / 2 : place_ - (leads() ? 0 : rotation_.pairs);
    own_cos_ = rotation.cos_sin.data + pair * size_of(rotation_.cos_sin.dtype);
    settle(own_cos_);
  }

  __device__ __forceinline__ FetchedInt fetch_position() const {
    return rotation_.positions.fetch(0);
  }

  // Starts the loads, unless the position is padding or a fault, which the caller reports.
  __device__ __forceinline__ void load(int64_t position) {
    if (turns() && rotation_.admits(position, 0, Faults{})) {
      const DType dtype = rotation_.cos_sin.dtype;
      const std::byte* cos = own_cos_ + position * rotation_.cos_sin.stride[0];
      const std::byte* sin = cos + rotation_.pairs * size_of(dtype);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        if (part > 0 && rotation_.interleaved) break;  // A pair shares its angle.
        cos_[part].load(cos + part * kPartCount * size_of(dtype), dtype);
        sin_[part].load(sin + part * kPartCount * size_of(dtype), dtype);
      }
    }
  }

  __device__ __forceinline__ void apply(float (&x)[Team::kCount], int dim) const {
    if (has_rope()) rope(x);
    if (rotation_.hadamard) hadamard(x, dim);
  }

 private:
  static constexpr int kCount = Team::kCount;
  static constexpr int kParts = smaller(kCount, 2);  // Of the run's angles.
  static constexpr int kPartCount = kCount / kParts;

  __device__ __forceinline__ bool has_rope() const { return Team::kModel || rotation_.cos_sin; }
  __device__ __forceinline__ bool turns() const {
    return static_cast<unsigned>(place_) < 2U * rotation_.pairs;
  }
  // Whether the run holds the first numbers of its pairs, when the second are in another run.
  __device__ __forceinline__ bool leads() const {
    return rotation_.interleaved ? (place_ & 1) == 0 : place_ < rotation_.pairs;
  }

  __device__ __forceinline__ static float turned(float own, float other, float cos, float sin) {
    return fmaf(own, cos, __fmul_rn(other, sin));
  }

  __device__ __forceinline__ void rope(float (&x)[kCount]) const {
    float cos[kPartCount];
    float sin[kPartCount];
    const auto convert = [&](int part) {
      cos_[part].convert(rotation_.cos_sin.dtype, cos);
      sin_[part].convert(rotation_.cos_sin.dtype, sin);
#pragma unroll
      for (float& sine : sin) sine = rotation_.inverse ? -sine : sine;
    };
    if (kCount > 1 && rotation_.interleaved) {
      if (!turns()) return;
      convert(0);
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
      if (i % kPartCount == 0) convert(i / kPartCount);
      const float other =
          Team::kModel ? Team::across(kModelPairs / kCount, x[i]) : Team::from(partner, x[i]);
      if (turns()) x[i] = turned(x[i], other, cos[i % kPartCount], sign * sin[i % kPartCount]);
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
    for_each_distance<Team>(Team::size(), [&](int distance) {
      const float sign = (Team::member() & distance) != 0 ? -1 : 1;
#pragma unroll
      for (float& own : x) own = fmaf(sign, own, Team::across(distance, own));
    });
    const float norm = 1 / sqrtf(static_cast<float>(dim));
#pragma unroll
    for (float& own : x) own = __fmul_rn(own, norm);
  }

  Rotation rotation_;
  int place_;                 // Of the run, from the first dim that RoPE turns.
  const std::byte* own_cos_;  // For position 0.
  RawRun<kPartCount> cos_[kParts];
  RawRun<kPartCount> sin_[kParts];
};

}  // namespace ixa::cuda
