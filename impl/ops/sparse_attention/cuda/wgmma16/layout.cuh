// The shared memory and the barriers of the wgmma kernel for 16 heads.
#pragma once

#include "impl/cuda/ptx/hopper.cuh"
#include "impl/ops/sparse_attention/cuda/heads16/staging.cuh"

namespace ixa::cuda::sparse_attention::wgmma16 {

using namespace heads16;

inline constexpr int kKeys = 64;
inline constexpr int kStages = 2;
inline constexpr int kPanelDims = 64;
// 16 heads by 64 dims of Q, or by a tile's keys of P.
inline constexpr int kPanelBytes = kHeads * 2 * kPanelDims;

// kernel.cu has the table.
enum Barrier { kAttending = 1, kWeighed, kRaised };

inline constexpr int kNoRow = INT32_MAX;  // In the label that follows the last tile.

struct alignas(16) TileLabel {
  uint16_t present[kWarps];  // A bit for each key.
  int row;
};

template <int kFormatIndex>
struct Shape : StagedRow<DType::kF16, FormatSet{1U << kFormatIndex}> {
  static constexpr int kCodedPanels = Shape::kTailDim / kPanelDims;
  static constexpr int kGroups = Shape::kFirst.groups();
  static constexpr int kGroupPanels = kCodedPanels / kGroups;

  struct Shared {
    std::byte queries[kCodedPanels + Shape::kHasTail][kPanelBytes];
    union {
      std::byte weights[kGroups + Shape::kSumsTail][kPanelBytes];
      float4 totals[kWarps][kHeads];  // Of the weights, the largest logit, and the largest value.
      RowEstimates estimates;
    };
    std::byte tiles[kStages][kKeys * Shape::kPitch];
    const std::byte* sources[kKeys];  // On their way to the lane that starts the copies.
    TileLabel labels[kStages];
    float origins[kWarps][kHeads];
    float query_units[kHeads];
    Mbarrier landed[kStages];
    Mbarrier freed[kStages];
    Share share;
  };
};

}  // namespace ixa::cuda::sparse_attention::wgmma16
