// A bit for each token of a pass and each position, in the workspace.
//
// A cell is one token's bits for 128 positions, as four words. Word c holds the positions that lane
// c of every four has in an accumulator: bit 2i + j is position 8i + 2c + j. A summary has a bit
// for each cell, set if the cell holds any.
#pragma once

#include "impl/core/call.h"

namespace ixa::cuda::extend_attention {

// From a bit for each of 32 keys, the 8 bits of those that a lane has in an accumulator.
__device__ __forceinline__ uint32_t keys_of_lane(uint32_t keys, int lane) {
  constexpr uint32_t kPairs = 0x03030303;
  constexpr uint32_t kJoinPairs = 0x01041040;  // A factor that joins them in the top byte.
  return (keys >> 2 * (lane % 4) & kPairs) * kJoinPairs >> 24;
}

struct BitMask {
  static constexpr int kCellKeys = 128;
  static constexpr int kCellWords = 4;
  static constexpr int kSpanCells = 32;  // Those of one word of the summary.
  static constexpr int kSpanKeys = kSpanCells * kCellKeys;
  static constexpr int kSpanWords = kSpanCells * kCellWords;

  uint32_t* cells = nullptr;    // [position / kCellKeys][row][kCellWords]
  uint32_t* summary = nullptr;  // [position / kSpanKeys][row]
  int rows = 0;                 // Those of the pass.

  // With the alignment of the two arrays, a mask takes up to kSlackBytes more than its rows.
  static constexpr int64_t kSlackBytes = 2 * kWorkspaceAlignment;
  static int64_t row_bytes(int64_t positions) {
    return ceil_div(positions, kSpanKeys) * (kSpanWords + 1) * 4;
  }
  static BitMask take(Workspace& workspace, int64_t rows, int64_t positions) {
    const int64_t spans = rows * ceil_div(positions, kSpanKeys);
    return {workspace.take<uint32_t>(spans * kSpanWords), workspace.take<uint32_t>(spans),
            static_cast<int>(rows)};
  }

  IXA_INLINE explicit operator bool() const { return cells != nullptr; }

  // A mask is at most 2^28 bytes, so its offsets fit 32 bits.
  __device__ __forceinline__ uint32_t& word(int row, unsigned position, int c) const {
    return cells[(position / kCellKeys * rows + row) * kCellWords + c];
  }
  __device__ __forceinline__ uint32_t& summary_word(int row, unsigned position) const {
    return summary[position / kSpanKeys * rows + row];
  }
  __device__ __forceinline__ bool has(int row, unsigned position) const {
    return (word(row, position, position / 2 % 4) >> (position / 8 % 16 * 2 + position % 2) & 1) !=
           0;
  }
};

}  // namespace ixa::cuda::extend_attention
