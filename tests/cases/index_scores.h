// index_scores and index_select.
#pragma once

#include "cases/caches.h"
#include "cases/selection.h"

namespace ixa_test {

struct ScoringShape {
  Ints contexts;  // The keys of each request.
  // Its rows are its last tokens, and see the keys up to their own. One number serves all requests.
  Ints rows_each = {1};
  int64_t heads = 64;
  int64_t dim = 128;
  int64_t page_size = 64;  // 0: flat keys.
  Type type = kFp8;
  int cache_rank = 2;
  int64_t spare_width = 0;  // Keys that the table or the flat tensor has room for beyond need.
  ixa_index_format format = IXA_INDEX_FORMAT_FP8;  // An mx format goes with a type of kFp8.
  bool float_cache = false;                        // Pages hold numbers of `type`.
};

// The inputs that the two operators share. What no row needs is poison.
struct Scoring : RowRanges {
  Tensor query, weights, cache, keys, key_scales, query_scales;
  ixa_index_format index_format = IXA_INDEX_FORMAT_FP8;
  bool no_relu = false, full_precision = false;

  Scoring() = default;
  Scoring(Maker& make, const ScoringShape& shape);
  static Scoring random(Maker& make);
  bool is_mx() const { return index_format != IXA_INDEX_FORMAT_FP8; }
  int64_t dim() const { return query.width() * (index_format == IXA_INDEX_FORMAT_MXFP4 ? 2 : 1); }
  int64_t page_size() const;
  // Where a slot of the cache lies.
  uint8_t* codes_at(int64_t slot) const;
  uint8_t* scales_at(int64_t slot) const;
  int64_t longest_row() const;
  // The keys that one row can reach.
  int64_t extent() const;
  // Rows [first, first + count) as a batch of their own.
  Scoring rows(int64_t first, int64_t count) const;
};

struct IndexScores : Case, Scoring {
  bool fill = false, absolute_columns = false;
  Tensor scores;

  IndexScores(Maker& make, const Scoring& scoring, int64_t width, Type type = kF32);
  IndexScores(Maker& make, const Scoring& scoring)
      : IndexScores(make, scoring, scoring.longest_row()) {}
  static IndexScores random(Maker& make);
  void bind(Call& call) const override;
  Faults verify(const Outcome& outcome) const override;
};

// Its reference is top-k of what index_scores gives on the same device.
struct IndexSelect : Case, Scoring, Selection {
  int64_t max_row_len = 0;

  // With indices and slots.
  IndexSelect(Maker& make, const Scoring& scoring, int64_t k);
  static IndexSelect random(Maker& make);
  void bind(Call& call) const override;
  Faults verify(const Outcome& outcome) const override;
};

}  // namespace ixa_test
