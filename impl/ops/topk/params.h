#pragma once

#include "impl/core/row_spans.h"
#include "impl/core/slot_map.h"
#include "impl/ops/dispatch.h"

namespace ixa {

// The k best scores of each row. Those of a row no longer than k are not read, unless `values` or
// drop_neg_inf needs them.
struct RankingParams {
  static constexpr Tier kTopCpuTier = Tier::kAvx512;

  int64_t rows = 0;  // R
  int k = 0;
  Rows scores;
  RowSpans spans;
  bool starts_are_columns = true;   // False in index_select, whose starts count keys.
  bool scores_are_scratch = false;  // Rows start on 128 bytes, and may be destroyed once read.
  bool prefer_large = false;        // Among equal scores.
  bool drop_neg_inf = false;
  bool skips_negative_lens = false;  // On CUDA: such a row's outputs are left as they are.
  SlotMap map;

  OutTable<int32_t> indices;
  OutTable<int32_t> slots;
  OutRows values;  // The scores' own bits.

  bool empty() const { return rows == 0 || k == 0; }
  IXA_INLINE const std::byte* first_score(int64_t row, const RowSpan& span) const {
    return scores.row(row) + (starts_are_columns ? span.start * size_of(scores.dtype) : 0);
  }
};

// The operator: a ranking of all scores or of the candidates', and a ranking of blocks.
struct TopkParams : RankingParams {
  Divisor block_size;
  int keep_blocks = 0;
  IntTable candidates;
  OutTable<int32_t> blocks;

  bool ranks_scores() const { return !RankingParams::empty() && (indices || slots || values); }
  bool ranks_blocks() const { return rows > 0 && blocks.columns > 0; }
  bool empty() const { return !ranks_scores() && !ranks_blocks(); }

  // The rows' outputs, slot map and candidates from `row` on. The scores and spans are unchanged.
  TopkParams from(int64_t row) const;
};

// A score's place in the one order: 0 for NaN, then -inf up to +inf, with -0 as +0.
IXA_INLINE uint32_t rank_key(float score) {
  const uint32_t magnitude = magnitude_bits(score);
  if (magnitude > kF32InfinityBits) return 0;
  return bits_as<int32_t>(score) < 0 ? 0x80000000U - magnitude : 0x80000000U + magnitude;
}

// The score that has this rank_key.
IXA_INLINE float score_of_rank_key(uint32_t key) {
  return bits_as<float>(key >= 0x80000000U ? key - 0x80000000U : 0U - key);
}

inline constexpr uint32_t kNegInfinityKey = 0x80000000U - kF32InfinityBits;

IXA_DECLARE_KERNELS(topk, RankingParams)

WorkspaceSize workspace_size(const Device& device, const TopkParams& p);
const char* kernel_name(const Call& call, const TopkParams& p);
void run(const Call& call, const TopkParams& p);

}  // namespace ixa
