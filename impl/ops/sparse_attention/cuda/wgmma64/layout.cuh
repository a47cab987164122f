// The wgmma kernel's threads and shared memory.
#pragma once

#include "impl/cuda/ptx/hopper.cuh"
#include "impl/cuda/ptx/wgmma.cuh"
#include "impl/ops/sparse_attention/cuda/wide.cuh"

namespace ixa::cuda::sparse_attention::wide::hopper {

inline constexpr int kKeys = 64;
inline constexpr int kStages = 3;

// A tile is panels of 64 keys x 64 dims. Once it is scored, its weights replace its RoPE panel.
inline constexpr int kPanelBytes = 64 * 128;
inline constexpr int kLatentPanels = kLatentDim / 64;
inline constexpr int kHalfPanels = kLatentPanels / 2;
inline constexpr int kRopePanel = kLatentPanels * kPanelBytes;
inline constexpr int kTileBytes = kRopePanel + kPanelBytes;
// The queries pass through this stage on their way to registers.
inline constexpr int kQueryStage = kStages - 1;

enum Barrier { kScoreWarpsDone = 1, kValueWarpsDone };

struct Shared {
  std::byte tiles[kStages][kTileBytes];
  union {
    std::byte query_rope[kPanelBytes];
    float normalisers[kHeads];  // Once the last tile is scored.
  };
  std::byte query_tail[kHeads * 32];  // The last 16 latent dims, for which no registers are left.
  float2 decay[kStages][kHeads / 2];  // For the two heads of each four lanes.
  uint64_t present[kStages];
  Mbarrier keys_ready[kStages];
  Mbarrier weights_ready[kStages];
  Mbarrier queries_read;
  Mbarrier normalisers_ready;
  TileCount tile_count;
};

using Tiles = KeyTiles<kKeys>;

// A tile, its stage, and the phase of that stage's barriers.
struct Turn {
  int tile = 0;
  int stage = 0;
  int phase = 0;

  __device__ __forceinline__ int next_stage() const { return stage == kStages - 1 ? 0 : stage + 1; }
  __device__ __forceinline__ int last_stage() const { return stage == 0 ? kStages - 1 : stage - 1; }
  __device__ __forceinline__ int next_phase() const {
    return stage == kStages - 1 ? phase + 1 : phase;
  }
  __device__ __forceinline__ void advance() { *this = {tile + 1, next_stage(), next_phase()}; }
};

}  // namespace ixa::cuda::sparse_attention::wide::hopper
