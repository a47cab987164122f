// The general kernel's shared memory. attend.cuh has the schedule.
#pragma once

#include "impl/core/call.h"
#include "impl/cuda/attention/general/problem.cuh"

namespace ixa::cuda::general {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * kWarp;
inline constexpr int kKeys = kThreads;   // Of a tile.
inline constexpr int kDepth = 32;        // Of a piece, along the axis that its product sums.
inline constexpr int kWidth = kThreads;  // Along the other axis: keys of K, or columns of V.
inline constexpr int kColumnRuns = 4;  // Of O, each kWidth wide. Wider values take several sweeps.
inline constexpr int kColumns = kColumnRuns * kWidth;
inline constexpr int kStages = 3;

// The padding spreads the numbers of an operand's fragment over the banks.
inline constexpr int kKeyStride = kDepth + 4;
inline constexpr int kValueStride = kWidth + 8;
inline constexpr int kWeightStride = kKeys + 4;

// The weight of a key that its row does not see is -0. No other weight has a sign.
inline constexpr uint32_t kHiddenBits = 0x80000000;

enum class PieceKind : int { kKeys, kValues, kEnd };

// The part of a tile's keys or values that goes into one stage.
struct alignas(16) Piece {
  PieceKind kind;
  int tile;       // Its first key.
  int first_key;  // Within the tile.
  int first_column;
};

template <int kSlabCount>
struct alignas(16) Block {
  static constexpr int kSlabs = kSlabCount;  // Of 16 query rows.
  static constexpr int kRows = 16 * kSlabs;
  static constexpr int kResident = kSlabs == 1 ? 3 : 2;  // As far as the registers go.

  struct Stage {
    Piece piece;
    uint32_t present[kWarps];  // With a piece of K, a bit for each key.
    float queries[kRows * kKeyStride];
    float numbers[larger(kKeys * kKeyStride, kDepth* kValueStride)];  // Of K or V.
  } stages[kStages];
  float weights[kRows][kWeightStride];
  float decays[kRows];  // What the latest tile did to the earlier ones' weights.
  // The rows of the tile that is being loaded.
  const std::byte* keys[kKeys];
  const std::byte* values[kKeys];
  const std::byte* scales[kKeys];
  QueryPieces queries[kRows];
};

// The taller block does more for each read of a key. Both give a row the same bytes.
using Short = Block<1>;
using Tall = Block<2>;

// The blocks that a GPU runs at once.
template <typename B>
int resident_blocks(const Device& device) {
  return device.multiprocessors * smaller(+B::kResident, device.blocks_that_fit(sizeof(B)));
}

}  // namespace ixa::cuda::general
