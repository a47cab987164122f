#pragma once

#include "impl/core/row_spans.h"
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
  Rows query;         // fp8 or floats.
  FloatTable weights;
  RowSpans spans;  // Cut to the keys, and to the columns of `scores`.

  IndexCache cache;  // Paged keys, which are fp8 whatever the query is.
  IntTable page_table;
  Rows keys;  // Flat keys, of the query's dtype.
  int64_t key_count = 0;
  FloatVector key_scales;

  bool fill = false;
  bool absolute_columns = false;
  int64_t skip_up_to = 0;  // Rows no longer than this need not be scored; 0 when `fill` is set.
  OutRows scores;

  bool empty() const { return rows == 0; }
  IXA_INLINE int64_t first_column(const RowSpan& span) const {
    return absolute_columns ? span.start : 0;
  }
};

IXA_DECLARE_KERNELS(index_scores, IndexScoresParams)

}  // namespace ixa
