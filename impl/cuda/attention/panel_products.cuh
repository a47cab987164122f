// A warp's two products of attention on mma.sync, from PanelTiles: Q K^T, then P V.
//
// A shape S names the tiles Queries, Keys and Values. The warp has S::kSlabs slabs of 16 query rows
// of S::kDim numbers, and takes S::kKeys keys and S::kColumns columns of their values.
#pragma once

#include "impl/cuda/attention/panels.cuh"
#include "impl/cuda/ptx/mma.cuh"

namespace ixa::cuda::panels {

// The address of a lane's row for load_matrices, `step` times 16 columns after `first`'s.
template <typename T>
__device__ __forceinline__ uint32_t step_right(uint32_t first, int step) {
  return (first ^ step % 4 * 32) + step / 4 * T::kPanelBytes;
}

constexpr int kSlabBytes = 16 * kPanelRowBytes;

// Adds a * b to columns 16i..16i + 15 of a slab.
template <DType kType, int kCount>
__device__ __forceinline__ void mma_pair(float (&slab)[kCount], int i, const uint32_t (&a)[4],
                                         const uint32_t (&b)[4]) {
  mma<kType>(reinterpret_cast<float(&)[4]>(slab[8 * i]), a, b[0], b[1]);
  mma<kType>(reinterpret_cast<float(&)[4]>(slab[8 * i + 4]), a, b[2], b[3]);
}

template <DType kType, typename S>
__device__ __forceinline__ void multiply_keys(uint32_t queries, uint32_t keys,
                                              float (&products)[S::kSlabs][S::kKeys / 2]) {
  memset(products, 0, sizeof products);
  const int lane = fresh_lane_id();
  queries += swizzled(lane % 16, lane / 16);
  keys += swizzled(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
  for (int step = 0; step < S::kDim / 16; ++step) {
    uint32_t q[S::kSlabs][4];
#pragma unroll
    for (int slab = 0; slab < S::kSlabs; ++slab) {
      load_matrices(q[slab], step_right<typename S::Queries>(queries, step) + slab * kSlabBytes);
    }
#pragma unroll
    for (int i = 0; i < S::kKeys / 16; ++i) {
      uint32_t k[4];
      load_matrices(k, step_right<typename S::Keys>(keys, step) + i * kSlabBytes);
#pragma unroll
      for (int slab = 0; slab < S::kSlabs; ++slab) mma_pair<kType>(products[slab], i, q[slab], k);
    }
  }
}

template <typename S>
using Weights = uint32_t[S::kKeys / 16][S::kSlabs][4];

template <DType kType, typename S>
__device__ __forceinline__ void multiply_values(const Weights<S>& weights, uint32_t values,
                                                float (&sums)[S::kSlabs][S::kColumns / 2]) {
  const int lane = fresh_lane_id();
  values += swizzled(lane % 16, lane / 16);
#pragma unroll
  for (int i = 0; i < S::kKeys / 16; ++i) {
#pragma unroll
    for (int step = 0; step < S::kColumns / 16; ++step) {
      uint32_t v[4];
      load_matrices_transposed(v, step_right<typename S::Values>(values, step) + i * kSlabBytes);
#pragma unroll
      for (int slab = 0; slab < S::kSlabs; ++slab) {
        mma_pair<kType>(sums[slab], step, weights[i][slab], v);
      }
    }
  }
}

}  // namespace ixa::cuda::panels
