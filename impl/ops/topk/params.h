#pragma once

#include "impl/core/row_spans.h"
#include "impl/core/slot_map.h"
#include "impl/ops/dispatch.h"

namespace ixa {

// The scores of a row no longer than k are not read, unless `values` or drop_neg_inf needs them.
struct TopkParams {
  static constexpr Tier kTopCpuTier = Tier::kAvx512;

  int64_t rows = 0;  // R
  int k = 0;
  Rows scores;
  RowSpans spans;
  bool starts_are_columns = true;   // False in index_select, whose starts count keys.
  bool scores_are_scratch = false;  // Rows start on 128 bytes, and may be destroyed once read.
  bool prefer_large = false;        // Among equal scores.
  bool drop_neg_inf = false;
  SlotMap map;

  OutTable<int32_t> indices;
  OutTable<int32_t> slots;
  OutRows values;  // The scores' own bits.

  bool empty() const { return rows == 0 || k == 0; }
  IXA_INLINE const std::byte* first_score(int64_t row, const RowSpan& span) const {
    return scores.row(row) + (starts_are_columns ? span.start * size_of(scores.dtype) : 0);
  }
};

// A score's place in the one order: 0 for NaN, then -inf up to +inf, with -0 as +0.
IXA_INLINE uint32_t rank_key(float score) {
  const uint32_t magnitude = magnitude_bits(score);
  if (magnitude > kF32InfinityBits) return 0;
  return bits_as<int32_t>(score) < 0 ? 0x80000000U - magnitude : 0x80000000U + magnitude;
}

inline constexpr uint32_t kNegInfinityKey = 0x80000000U - kF32InfinityBits;

IXA_DECLARE_KERNELS(topk, TopkParams)

}  // namespace ixa
