// How the gathering kernels divide a block's shared memory. It holds the panels of the queries,
// their weights, and each warp's stages of 32 keys. panels.cuh explains the words.
#pragma once

#include <bit>

#include "impl/ops/index_scores/cuda/panels.cuh"

namespace ixa::cuda::index_scores::gather {

inline constexpr int kPartColumns = 64;
inline constexpr int kPartOctets = kPartColumns / kOctet;
inline constexpr int kTileWarps = 4;

// Rows of codes in global memory, as copy_rows() needs to know them.
struct RowShape {
  int bytes = 0;
  int unit = 0;  // Every row starts and ends at a multiple of this: 16, 4 or 1.

  template <typename Aligned>
  static RowShape of(const Format& format, Aligned aligned) {
    const int bytes = format.code_bytes();
    const auto allows = [&](int unit) { return bytes % unit == 0 && aligned(unit); };
    return {bytes, allows(16) ? 16 : allows(4) ? 4 : 1};
  }
};

// Divides numbers below 2^31 with one product and no branch.
struct Reciprocal {
  uint32_t divisor = 1;
  uint32_t multiplier = 1U << 31;
  int shift = 0;

  static Reciprocal of(int64_t divisor) {
    const int shift = std::bit_width(static_cast<uint64_t>(divisor - 1));
    return {static_cast<uint32_t>(divisor),
            static_cast<uint32_t>(ceil_div(int64_t{1} << (31 + shift), divisor)), shift};
  }
  __device__ __forceinline__ uint32_t quotient(uint32_t x) const {
    return __umulhi(2 * x, multiplier) >> shift;
  }
};

// Where keys lie. Flat keys count as pages of one key each.
struct KeyPages {
  const std::byte* codes = nullptr;
  const std::byte* scales = nullptr;
  int64_t code_stride = 0;  // From page to page.
  int64_t scale_stride = 0;
  uint32_t count = 0;
  Reciprocal size = {};
  uint32_t scale_bytes = 0;       // Of a key.
  bool scales_are_words = false;  // They are whole and aligned words.
  // In the pages before this one, the words that hold a key's scales lie wholly in the cache.
  uint32_t loose_count = 0;
  uint32_t scale_selector =
      0;  // For __byte_perm: repeats a slab's first scale where it has no other.
};

// It is also the Tiling of a Schedule.
struct Layout {
  static constexpr int kTileKeys = kTileWarps * kWarp;
  static constexpr int kSetupCost = 16;  // Costs are in parts.
  static constexpr bool kGathers = true;

  RowShape query = {};
  RowShape key = {};
  KeyPages pages = {};
  Reciprocal block_size = {};  // Of candidates.
  bool has_fp8_conversion = false;
  int slabs = 0;
  int row_octets = 0;
  int most_rows = 0;   // Of a group. It is 0 when not even one row fits.
  int cheap_rows = 0;  // So many rows take no longer to multiply than their keys take to read.
  int copy_cost = 0;   // Of a tile, whatever its rows.
  int warpgroups = 0;
  int stages = 0;       // 1 or 2.
  int stage_bytes = 0;  // The panels of 32 keys, then slabs + 1 words of scales for each.
  int panel_bytes = 0;  // Of the queries.
  int weights_offset = 0;
  int stages_offset = 0;
  int section_costs_offset = 0;
  int bytes = 0;
  float floor = 0;      // Of products.
  float rectifier = 0;  // 1 with ReLU and 0 without.

  IXA_INLINE int group_rows() const { return most_rows; }
  IXA_INLINE int threads() const { return warpgroups * kTileKeys; }
  IXA_INLINE uint32_t tile_cost(uint32_t rows) const {
    return copy_cost + ceil_div(rows * row_octets, kPartOctets);
  }

  // `operand` is the code that queries are multiplied in. Whether a row fits does not depend on the
  // batch.
  static Layout of(const Device& device, const IndexScoresParams& p, Code operand,
                   int most_warpgroups);
};

}  // namespace ixa::cuda::index_scores::gather
