// What the kernels for 16 heads know of a tile in shared memory. They keep rows as they are stored,
// and widen codes in registers.
#pragma once

#include <bit>

#include "impl/ops/sparse_attention/cuda/share.cuh"

namespace ixa::cuda::sparse_attention::heads16 {

inline constexpr int kHeads = 16;
inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * kWarp;

// Formats share an instance of a kernel if the same dims are codes, and if their scales apply in
// the same way. Fine scales are those of which a quarter of a row has several.
struct Family {
  int coded_values = 0;
  bool fine = false;
  int coded_tail = 0;
  int plain_tail = 0;

  static constexpr Family of(const Format& format) {
    return {smaller(format.coded_dims, kValueDims), format.group < kValueDims / kWarps,
            larger(format.coded_dims - kValueDims, 0), format.plain_dims};
  }
  constexpr FormatSet formats() const {
    return FormatSet::where([this](const Format& format) { return of(format) == *this; });
  }
  constexpr bool operator==(const Family& other) const = default;
};

inline constexpr uint32_t kAbsent = UINT32_MAX;  // In place of a row's place.

// An absent row gets an address that must not be read.
__device__ __forceinline__ const std::byte* row_at(const TiledPool& pool, uint32_t place) {
  return pool.data + uint64_t{place} * 16;
}

// A row of a tile. kFormats is empty for floats of kType.
template <DType kType, FormatSet kFormats>
struct StagedRow {
  static constexpr FormatSet kSet = kFormats;
  static constexpr bool kQuantised = kFormats.bits != 0;
  // The others of the set agree with it on where things lie.
  static constexpr Format kFirst =
      kQuantised ? staged_format(std::countr_zero(kFormats.bits)) : Format::of(kType, kTileDims);
  static constexpr Family kFamily = Family::of(kFirst);
  static constexpr int kScalesOffset = StagedOffsets::of(kFirst).scales;
  static constexpr int kTailOffset = StagedOffsets::of(kFirst).plain;
  static constexpr bool kFine = kFamily.fine;
  // A row's last kTailDims may be codes or bf16, and may be among the values.
  static constexpr int kTailDim = kFamily.coded_values;  // The first.
  static constexpr bool kCodedTail = kFamily.coded_tail > 0;
  static constexpr bool kHasTail = kCodedTail || kFamily.plain_tail > 0;
  static constexpr bool kSumsTail = kTailDim < kValueDims;
  // An odd number of 16-byte chunks keeps ldmatrix clear of bank conflicts.
  static constexpr int kPitch = (kQuantised ? kFormats.most_staged_bytes() : 2 * kTileDims) | 16;

  using Copy = RowCopy<kQuantised ? kFormats.fewest_chunks() : kValueDims / 8,
                       kQuantised ? kFormats.most_chunks() : kTileDims / 8, kQuantised>;
};

// A ring of kStageCount tiles of kTileKeys rows.
template <DType kType, FormatSet kFormats, int kTileKeys, int kStageCount, int kWindowKeys>
struct StagedTiles : StagedRow<kType, kFormats> {
  static constexpr int kStages = kStageCount;
  static constexpr int kKeys = kTileKeys;
  static constexpr int kRuns = kKeys / 16;
  // Slots are read this many at a time, into shared memory. A load from global memory inside the
  // loop would return only after the copies before it, and so leave just one tile in flight.
  static constexpr int kWindow = kWindowKeys;

  using Mask = std::conditional_t<kKeys == 16, uint16_t,
                                  std::conditional_t<kKeys == 32, uint32_t, uint64_t>>;

  struct Ring {
    alignas(128) std::byte tiles[kStages][kKeys * StagedTiles::kPitch];
    union {
      alignas(16) uint32_t places[kWindow];  // Of the rows, in chunks from their cache's first.
      RowEstimates estimates;
    };
    uint16_t in_page[StagedTiles::kFine ? kWindow : 4];
    alignas(8) uint32_t present[kWindow / 32];
    Share share;
    uint64_t barriers[kStages];  // For the loader.
  };
};

// Over codes, a weight exp2(logit - origin) times its key's scale has to fit fp16. So the origin
// follows the largest such product rather than the largest logit, and moves only when one would
// overflow. A new origin gives the largest 2^kLog2PeakWeight: later ones may be 100 times larger
// before it has to move, and ones 2^23 times smaller keep all of fp16's precision.
inline constexpr float kLog2PeakWeight = 9;
inline constexpr float kMaxWeight = 60000;
inline constexpr float kSmallestScale = 0x1p-80F;  // Bounds the softmax's sum.

// What to add to a key's logit to get the origin that it asks for.
__device__ __forceinline__ float origin_offset(float scale) {
  return __log2f(fmaxf(fabsf(scale), kSmallestScale)) - kLog2PeakWeight;
}

// Whether the largest scaled weight and the largest sum of weights call for a new origin. NaN does
// not, and reaches the result.
__device__ __forceinline__ bool overflows(float scaled_weight, float sum) {
  return scaled_weight > kMaxWeight || sum > kMaxWeight / kSmallestScale;
}

}  // namespace ixa::cuda::sparse_attention::heads16
