// The wgmma kernel's threads and shared memory.
#pragma once

#include "impl/cuda/ptx/hopper.cuh"
#include "impl/cuda/ptx/wgmma.cuh"
#include "impl/ops/sparse_attention/cuda/heads64.cuh"

namespace ixa::cuda::sparse_attention::wgmma64 {

using namespace heads64;

inline constexpr int kKeys = 64;
inline constexpr int kStages = 3;

// A tile is panels of 64 keys x 64 dims. Once it is scored, P replaces its tail's panel.
inline constexpr int kPanelDims = 64;
inline constexpr int kPanelBytes = kKeys * 2 * kPanelDims;
inline constexpr int kValuePanels = kValueDims / kPanelDims;
inline constexpr int kTailPanel = kValuePanels * kPanelBytes;
inline constexpr int kTileBytes = kTailPanel + kPanelBytes;

// With Decoder::kAny, the tiles of a call whose rows are this narrow end at kNarrowDims. The later
// panels are neither filled nor read, and the second value warpgroup has nothing to sum.
inline constexpr int kHalfDims = kValueDims / 2;
inline constexpr int kNarrowDims = kHalfDims + kTailDims;

template <typename S>
__device__ __forceinline__ bool is_narrow(const TiledAttention& task) {
  return S::kDecoder == Decoder::kAny && task.p.dim <= kNarrowDims && task.p.value_dim <= kHalfDims;
}

enum Barrier { kScoreWarpsDone = 1, kValueWarpsDone };

// An instance of the kernel. Without kHasTail, rows end at kValueDims.
template <DType kQueryType, Decoder kDecoderKind, bool kTail>
struct Shape {
  static constexpr DType kType = kQueryType;
  static constexpr Decoder kDecoder = kDecoderKind;
  static constexpr bool kHasTail = kTail;
  static constexpr bool kDecodes = kDecoder != Decoder::kCopy;
  static constexpr bool kMayHavePlanes = kDecodes && !kTail;
  static constexpr int kDims = kTail ? kTileDims : kValueDims;
  static constexpr FormatSet kFormats =
      FormatSet::where([](const Format& format) { return format.dims() == kDims; });
  using Copy = RowCopy<kDecodes ? kFormats.fewest_chunks() : kDims / 8,
                       kDecodes ? kFormats.most_chunks() : kDims / 8, kDecodes>;
};

struct Shared {
  union {
    std::byte tiles[kStages][kTileBytes];
    RowEstimates estimates;
  };
  std::byte query_tail[kPanelBytes];
  std::byte
      query_step[kHeads * 32];  // The 16 dims before the tail, for which no registers are left.
  // In a tile's turn, the decay of the two heads of each four lanes. In the turn after a segment's
  // last tile, its normalisers.
  union {
    float2 decay[kHeads / 2];
    float normalisers[kHeads];
  } factors[kStages];
  uint64_t present[kStages];
  Mbarrier filled[kStages];
  Mbarrier scored[kStages];
  // The last segment has the second. It may have no tile, and then the scoring warps can finish it
  // before the value warps have seen the end of the one before.
  Mbarrier normalised[2];
  TileCount tile_count;
  Share share;

  // The turns of tiles in a segment, once tile_count is set. The first two tiles were
  // started before that, and the next segment's turns come after them.
  __device__ __forceinline__ int tile_turns(bool has_next) const {
    return max(tile_count.get(), has_next ? 2 : 0);
  }
};

// A lane's address for ldmatrix or stmatrix of columns 16 * step.. of its warp's 16 rows of a
// panel.
__device__ __forceinline__ uint32_t operand_row(uint32_t panel, int step) {
  return panel + swizzled(thread_id() % kWarpgroup / kWarp * 16 + lane_id() % 16,
                          2 * step + lane_id() / 16);
}

using Tiles = KeyTiles<kKeys>;

// A use of a stage: for each segment one for Q, and then one for each tile. Turns go round the
// stages, and each ends one phase of its stage's barriers.
struct Turn {
  int stage = 0;
  int phase = 0;

  __device__ __forceinline__ int last_stage() const { return stage == 0 ? kStages - 1 : stage - 1; }
  __device__ __forceinline__ Turn next() const {
    return stage == kStages - 1 ? Turn{0, phase + 1} : Turn{stage + 1, phase};
  }
};

}  // namespace ixa::cuda::sparse_attention::wgmma64
