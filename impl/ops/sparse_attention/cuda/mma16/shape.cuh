// The instances of the mma.sync products for 16 heads, and their shared memory.
#pragma once

#include "impl/ops/sparse_attention/cuda/heads16/staging.cuh"

namespace ixa::cuda::sparse_attention::mma16 {

using namespace heads16;

// For each of a tile's keys, the factors of a warp's steps of 16 dims, and the unit that they
// leave.
struct FineScales {
  uint4 by_key[kWarp];   // fp16 for each step.
  uint4 by_pair[kWarp];  // For keys 2j and 2j + 1, pairs of fp16 for steps 0 to 3, and 4 to 7.
  float units[kWarp];
};

template <typename S>
struct FloatAttention;
template <typename S>
struct CodeAttention;

// Codes are multiplied in fp16. A compact instance fits twice in 100 KiB, and the others three
// times in Hopper's shared memory, which is as many as its registers hold.
template <DType kType, FormatSet kFormats, Widening kWideningKind, bool kCompact>
struct Shape : StagedTiles<kType, kFormats, kFormats.bits != 0 ? 32 : 16, kCompact ? 2 : 3,
                           kCompact ? 512 : 1024> {
  using Products =
      std::conditional_t<Shape::kQuantised, CodeAttention<Shape>, FloatAttention<Shape>>;

  static constexpr DType kProduct = kType;
  static constexpr Widening kWidening = kWideningKind;
  static constexpr int kMostResident = 3;
  static constexpr int kMostBytes = (kCompact ? 49 : 75) * 1024;
  // A warp takes this many steps of 16 dims, and then a quarter of the tail.
  static constexpr int kSteps = Shape::kTailDim / (16 * kWarps);
  // The octets of keys whose partial logits cross between the warps at once.
  static constexpr int kTradedOctets = kCompact ? 2 : Shape::kKeys / 8;

  struct Shared {
    typename Shape::Ring ring;
    float4 logits[kWarps][kTradedOctets][kWarp];
    float4 peaks[kHeads];  // Of each warp's values.
    // Sixteen bytes stand in where there are none.
    uint4 fine[Shape::kFine ? kWarps * sizeof(FineScales) / 16 : 1];

    __device__ __forceinline__ FineScales& fine_scales(int warp) {
      return reinterpret_cast<FineScales*>(fine)[Shape::kFine ? warp : 0];
    }
  };
};

}  // namespace ixa::cuda::sparse_attention::mma16
