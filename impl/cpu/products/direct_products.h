// Attention's two products for so few query rows that packing would cost more than it saves, as in
// decode with grouped heads. They read keys and values where they lie, with dims along the lanes.
#pragma once

#include "impl/cpu/products/products.h"

namespace ixa::cpu::IXA_TIER {

// They take fp32 queries and weights, which the products of pairs do not keep.
inline constexpr bool kHasDirectProducts = kOperandType == DType::kF32;
// Both compute rows in multiples of this, reading the tile again for each.
inline constexpr int kDirectRows = 4;
// Beyond this, packing is cheaper.
inline constexpr int kMaxDirectRows = 2 * kDirectRows;

// The keys or the values of a tile. As a line of rows[j] is read, the same line of upcoming[j] is
// prefetched: memory is fastest when it is asked steadily, in the order of use.
struct StoredRows {
  const std::byte* const* rows = nullptr;
  const std::byte* const* upcoming = nullptr;
  Range range;  // Covers whole panels.
  DType dtype = DType::kF32;
  int dim = 0;
};

// logits[r][j] = queries[r] . keys[j]
void multiply_keys(const Matrix& queries, int rows, const StoredRows& keys, const Matrix& logits);

// sums[r] += weights[r][j] * values[j] over j. The sums are padded to kRegisterColumns.
void add_values(const Matrix& weights, int rows, const StoredRows& values, const Matrix& sums);

}  // namespace ixa::cpu::IXA_TIER
