// A block's slice of the scores that its team ranks.
#pragma once

#include "impl/cuda/collectives/warp.cuh"
#include "impl/cuda/ptx/copy.cuh"
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/topk/cuda/select/plan.h"

namespace ixa::cuda::topk {

__device__ __forceinline__ int thread_id() { return static_cast<int>(threadIdx.x); }

template <DType kType>
using ScoreBits = std::conditional_t<kType == DType::kF32, uint32_t, uint16_t>;

template <DType kType>
__device__ __forceinline__ float score_of(uint32_t bits) {
  if constexpr (kType == DType::kF32) return __uint_as_float(bits);
  return kType == DType::kBF16 ? from_bf16(bits) : from_f16(bits);
}

template <DType kType>
using Quad = std::conditional_t<kType == DType::kF32, uint4, uint2>;

template <DType kType>
__device__ __forceinline__ float score_in(const Quad<kType>& quad, int i) {
  if constexpr (kType == DType::kBF16) {
    const uint32_t pair = i < 2 ? quad.x : quad.y;
    return __uint_as_float(i % 2 == 0 ? pair << 16 : pair & 0xffff0000);
  }
  return load_float(reinterpret_cast<const std::byte*>(&quad), kType, i);
}

// A place is an index plus `head`, so that places divisible by kQuad are aligned for vector loads.
template <DType kType>
struct Slice {
  static constexpr int kSize = size_of(kType);

  const std::byte* origin;  // Of place 0.
  int head;
  int length;  // Of the whole extent.
  int share;   // The places of each block but the last.
  int begin;   // The block's places. Those below `head` hold no score.
  int end;

  __device__ __forceinline__ static Slice of(const std::byte* first, int length, int rank,
                                             int part_bits) {
    const auto address = reinterpret_cast<uintptr_t>(first);
    const auto head = static_cast<int>(address / kSize % kQuad);
    const int places = head + length;
    const int share = (((places - 1) >> part_bits) + kGranule) & -kGranule;
    return {first - address % (kSize * kQuad), head, length, share, rank * share,
            min(rank * share + share, places)};
  }

  __device__ __forceinline__ float at(uint32_t place) const {
    return load_float(origin, kType, place);
  }
  // The whole lines of a slice of fp32 scratch.
  __device__ __forceinline__ void discard(int threads) const {
    if constexpr (kGranule * kSize == kLineBytes) {
#pragma unroll 1
      for (int place = begin + thread_id() * kGranule; place + kGranule <= end;
           place += threads * kGranule) {
        discard_line(origin + static_cast<uint32_t>(place) * kSize);
      }
    }
  }
  __device__ __forceinline__ int first_index() const { return max(begin - head, 0); }
  __device__ __forceinline__ int end_index() const { return end - head; }
};

}  // namespace ixa::cuda::topk
