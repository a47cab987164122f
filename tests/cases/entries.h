// compress and expand_indices: from tokens to entries, and from entries back to tokens.
#pragma once

#include "support/case.h"

namespace ixa_test {

struct CompressShape {
  Ints starts;  // The position of each request's first row.
  Ints counts;  // Its rows.
  int64_t dim = 512;
  int64_t ratio = 4;
  bool overlap = true;
  bool gate = true;
  bool bias = true;
  int64_t state_rows = 8;
  int64_t state_span = 0;
  Type type = kF32;  // Of every float.
};

struct Compress : Case {
  Tensor value, gate, bias;
  int64_t ratio = 0;
  Tensor positions, row_requests, state_table;
  int64_t state_span = 0;
  bool overlap = false;
  Tensor out, value_state, gate_state;

  Compress() = default;
  // The states start out full of earlier tokens.
  Compress(Maker& make, const CompressShape& shape);
  static Compress random(Maker& make);
  void bind(Call& call) const override;
  Faults verify(const Outcome& outcome) const override;
};

struct ExpandShape {
  Ints row_lens;
  int64_t window = 0;  // 0: blocks.
  int64_t blocks = 512;
  int64_t block_size = 4;
  bool tail = true;
  int64_t page_size = 64;
};

struct ExpandIndices : Case {
  Tensor row_lens, blocks, page_table, row_requests;
  int64_t window = 0, block_size = 0, page_size = 0;
  bool tail = false;
  Tensor indices, slots, selected_lens;

  ExpandIndices() = default;
  // With every output, just wide enough.
  ExpandIndices(Maker& make, const ExpandShape& shape);
  static ExpandIndices random(Maker& make);
  void bind(Call& call) const override;
  Faults verify(const Outcome& outcome) const override;
};

}  // namespace ixa_test
