// A team is the threads that hold one head in registers, each a run of Team::kCount numbers.
//
// Every team adds in the same tree and rounds at the same steps, so a result does not depend on
// which of them an input's size or alignment led to.
#pragma once

#include <bit>

#include "impl/core/call.h"
#include "impl/cuda/collectives/warp.cuh"

namespace ixa::cuda {

inline constexpr int kModelHeadDim = 128;
inline constexpr int kModelPairs = 32;

// What the teams that lie within a warp have in common. Their runs are aligned.
template <typename Team, int kRunCount>
struct WithinWarp {
  static constexpr int kCount = kRunCount;
  static constexpr bool kAligned = true;
  static constexpr int kMaxThreads = 256;

  // Small blocks spread a few heads over more SMs, but too many of them start slowly.
  static int teams_in_block(const Device& device, int64_t heads, int dim) {
    const int most = kMaxThreads / Team::size_for(dim);
    return heads <= most / 2 * device.multiprocessors ? most / 2 : most;
  }

  template <typename T>
  __device__ __forceinline__ static T from(int other, T value) {
    return __shfl_sync(kAllLanes, value, other, Team::size());
  }
  template <typename T>
  __device__ __forceinline__ static T across(int distance, T value) {
    return __shfl_xor_sync(kAllLanes, value, distance);
  }
};

// Holds an index head in the models' own formats, which are compiled in: kModelHeadDim bf16,
// kModelPairs RoPE pairs, and fp32 side inputs.
template <int kRunCount>
struct ModelTeam : WithinWarp<ModelTeam<kRunCount>, kRunCount> {
  static constexpr bool kModel = true;

  static int size_for(int /*dim*/) { return size(); }
  static dim3 block_threads(int teams, int /*dim*/) { return teams * size(); }
  __host__ __device__ static constexpr int size() { return kModelHeadDim / kRunCount; }
  __device__ static int member() { return threadIdx.x % size(); }
  // Of the team, among those of blocks 0 to `block`.
  __device__ static uint32_t number(uint32_t block) {
    return block * (blockDim.x / size()) + threadIdx.x / size();
  }
};

// Holds an aligned head in any format, or a stretch of a longer one.
struct LaneTeam : WithinWarp<LaneTeam, 8> {
  static constexpr bool kModel = false;
  static constexpr int kStretch = kCount * kWarp;

  static int size_for(int dim) {
    return smaller<int>(std::bit_ceil(static_cast<unsigned>(dim / kCount)), kWarp);
  }
  static dim3 block_threads(int teams, int dim) { return dim3(size_for(dim), teams); }
  __device__ static int size() { return blockDim.x; }
  __device__ static int member() { return threadIdx.x; }
  __device__ static uint32_t number(uint32_t block) { return block * blockDim.y + threadIdx.y; }
};

// A LaneTeam that is known to be a whole warp.
struct WarpTeam : WithinWarp<WarpTeam, LaneTeam::kCount> {
  static constexpr bool kModel = false;

  static int size_for(int /*dim*/) { return kWarp; }
  static dim3 block_threads(int teams, int /*dim*/) { return dim3(kWarp, teams); }
  __device__ static constexpr int size() { return kWarp; }
  __device__ static int member() { return LaneTeam::member(); }
  __device__ static uint32_t number(uint32_t block) { return LaneTeam::number(block); }
};

// A block holds a head of any size and alignment, one number in each thread.
struct BlockTeam {
  static constexpr int kCount = 1;
  static constexpr bool kModel = false;
  static constexpr bool kAligned = false;
  static constexpr int kMaxThreads = kMaxHeadDim;

  static int teams_in_block(const Device& /*device*/, int64_t /*heads*/, int /*dim*/) { return 1; }
  static dim3 block_threads(int /*teams*/, int dim) {
    return std::bit_ceil(static_cast<unsigned>(dim));
  }
  __device__ static int size() { return blockDim.x; }
  __device__ static int member() { return threadIdx.x; }
  __device__ static uint32_t number(uint32_t block) { return block; }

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

// Calls step(distance) for 1, 2, 4 and so on below `members`, which is at most the team's size.
template <typename Team, typename Step>
__device__ __forceinline__ void for_each_distance(int members, Step step) {
  if constexpr (Team::kCount == 1) {
    for (int distance = 1; distance < members; distance *= 2) step(distance);
  } else {
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      if (distance < members) step(distance);
    }
  }
}

// Adds neighbours, then neighbouring sums, and so on.
template <int kCount>
__device__ __forceinline__ float tree_sum(float (&terms)[kCount]) {
#pragma unroll
  for (int distance = 1; distance < kCount; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2 * distance) terms[i] += terms[i + distance];
  }
  return terms[0];
}

// The sum of term(i) over one run of each member. A run past the head's end is not `held`.
template <typename Team, typename Term>
__device__ __forceinline__ float team_sum(bool held, Term term) {
  float terms[Team::kCount];
#pragma unroll
  for (int i = 0; i < Team::kCount; ++i) terms[i] = term(i);
  float sum = held ? tree_sum(terms) : 0;
  for_each_distance<Team>(Team::size(), [&](int distance) { sum += Team::across(distance, sum); });
  return sum;
}

}  // namespace ixa::cuda
