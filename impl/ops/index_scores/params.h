#pragma once

#include "impl/core/candidates.h"
#include "impl/core/row_spans.h"
#include "impl/core/shortlist.h"
#include "impl/formats/caches.h"
#include "impl/ops/dispatch.h"

namespace ixa {

// A page that a row needs and the cache lacks is Fault::kPage at that row; its keys score -inf.
struct IndexScoresParams {
  static constexpr Tier kTopCpuTier = Tier::kAmx;

  int64_t rows = 0;   // R
  int heads = 0;      // Hi
  int dim = 0;        // D
  int64_t width = 0;  // W
  // In these two formats, scales that were left out are Scale::kNone.
  Format query_format;
  Format key_format;  // Its codes are the query's, or fp8 in a cache.
  Rows query;
  Rows query_scales;
  FloatTable weights;
  RowSpans spans;  // Cut to the keys, and to the columns of `scores`.

  IndexCache cache;  // Paged keys.
  IntTable page_table;
  Rows keys;  // Flat keys.
  int64_t key_count = 0;
  Rows key_scales;
  // In index_select among candidates, the spans and scores are those of compact rows.
  Candidates candidates;

  bool relu = true;
  bool full_precision = false;
  bool fill = false;
  bool absolute_columns = false;
  int64_t skip_up_to = 0;  // Rows no longer than this need not be scored; 0 when `fill` is set.
  OutRows scores;          // fp32 or bf16.

  // For index_select's shortlists. With sample_bits, the gathering kernels' column c is the score
  // of one of the keys whose position >> sample_bits is c. With `shortlists`, the bulk kernel
  // appends to them in place of writing `scores`.
  int sample_bits = 0;
  Shortlist* shortlists = nullptr;  // [R]
  // If it points to 0, no row has a key, and a large call does not look at them.
  const int32_t* has_keys = nullptr;

  bool empty() const { return rows == 0; }
  // A guess from the shapes: that the requests have many rows each.
  bool is_prefill() const { return rows >= 16 * page_table.rows; }
  // Whether some numbers are codes times the scale of their group of 32, or are fp4.
  IXA_INLINE bool is_mx() const {
    return key_format.code == Code::kFp4 || key_format.scale == Scale::kE8m0 || query_scales;
  }
  IXA_INLINE StoredRow head(int64_t row, int head) const {
    return {query.row(row, head), query_scales.row(row, head)};
  }
  // An fp32 scale is the whole key's and multiplies the score, so it is no part of the numbers.
  IXA_INLINE bool has_score_scales() const { return key_format.scale == Scale::kF32; }
  IXA_INLINE int64_t first_column(const RowSpan& span) const {
    return absolute_columns ? span.start : 0;
  }
};

IXA_DECLARE_KERNELS(index_scores, IndexScoresParams)

}  // namespace ixa
