// The shared memory of the mma.sync kernel for 64 heads.
#pragma once

#include "impl/ops/sparse_attention/cuda/heads64.cuh"

namespace ixa::cuda::sparse_attention::mma64 {

using namespace heads64;

inline constexpr int kKeys = 16;
inline constexpr int kPitch = 2 * kTileDims + 16;  // An odd number of chunks avoids bank conflicts.
inline constexpr int kSlotTiles = 4;
inline constexpr int kStagedBytes = kAllStagedFormats.most_staged_bytes();
// The 656-byte row has an instance to itself, whose steps need not look at a tile's pool.
inline constexpr int kLoneFormat = 0;

// Scoring warps work in pairs, which halves their reads of keys: each scores the heads of both over
// half of the dims. Of each panel of 64 dims, a lane takes 8 adjacent ones, so that it can load
// them plainly. The queries of the last two panels wait in shared memory, for want of registers.
inline constexpr int kPanels = kTileDims / 64;
inline constexpr int kHeldPanels = kPanels - 2;

template <Decoder kDecoder>
struct Shared {
  static constexpr bool kDecodes = kDecoder != Decoder::kCopy;
  static constexpr int kStages = kDecodes ? 3 : 4;

  union {
    alignas(128) std::byte tiles[kStages][kKeys][kPitch];
    RowEstimates estimates;
    PartPeaks<kValueWarps> peaks;
  };
  alignas(16) std::byte staged[2][kKeys][kDecoder == Decoder::kStaged ? kStagedBytes : 16];
  uint4 last_queries[4 * (kPanels - kHeldPanels)][kScoreThreads];
  // As operands. Before that, these and `traded` carry the partial products for a warp's heads.
  uint4 weights[2][kScoreWarps][kWarp];
  uint4 traded[kScoreWarps][kWarp];
  float2 decay[2][kScoreWarps][8];
  alignas(4) uint8_t decayed[2][kScoreWarps];
  alignas(8) int slots[kSlotTiles][kKeys];
  float normalisers[kHeads];
  TileCount tile_count;
  Share share;

  __device__ __forceinline__ static int after(int stage) {
    return stage == kStages - 1 ? 0 : stage + 1;
  }
  // The first tile is under way before the count is known.
  __device__ __forceinline__ int tiles_to_do() const { return max(tile_count.get(), 1); }
};

using Tiles = KeyTiles<kKeys>;

enum Barrier { kKeysRead = 1, kTraded };

// racecheck loses sight of warps that wait here while another barrier completes. So with decoding,
// when any may come first, every barrier is the whole block's, and the normalisers get a spare one.
__device__ __forceinline__ void end_step() { barrier_of_block(); }

}  // namespace ixa::cuda::sparse_attention::mma64
