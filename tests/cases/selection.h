// What top-k, index_select and map_indices share: the range of a row, its winners and their slots.
#pragma once

#include "support/case.h"

namespace ixa_test {

struct Span {
  int64_t start = 0;
  int64_t request = 0;
  int64_t length = 0;
};

struct RowRanges {
  Tensor row_lens, row_starts, row_requests, page_table;

  // `extent` bounds start + length, and `longest` the length alone.
  Span span(int64_t row, int64_t extent, int64_t longest, ixa_operator op, Faults& faults) const;
};

struct Mapping {
  ixa_operator op;
  Tensor page_table;  // Absent: by offsets.
  int64_t page_size = 0;
  Tensor table_starts, offsets;
  int64_t pages = INT64_MAX;

  int64_t slot(int64_t row, int64_t request, int64_t index, Faults& faults) const;
};

struct Selection {
  int64_t k = 0;
  Tensor offsets;
  ixa_tie_break tie_break = IXA_TIE_BREAK_SMALL;
  bool drop_neg_inf = false;
  Tensor indices, slots, values;
  int64_t block_size = 0;
  int64_t keep_blocks = 0;
  Tensor candidates, blocks;

  // Lists `count` candidates for each row: blocks of `width` scores or just past them, and padding.
  void draw_candidates(Maker& make, int64_t rows, int64_t width, int64_t count);

  // Draws the options, blocks and candidates among them, and leaves some of the outputs out.
  void randomise(Maker& make, int64_t rows, int64_t width);
  // Checks the outputs, where row r ranks the columns spans[r] of `scores`.
  Faults verify_winners(const Outcome& outcome, const Tensor& scores,
                        const std::vector<Span>& spans, const Mapping& mapping) const;
};

}  // namespace ixa_test
