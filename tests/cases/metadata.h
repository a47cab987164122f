#pragma once

#include "support/case.h"

namespace ixa_test {

struct MetadataShape {
  Ints seq_lens;
  Ints extend_lens;  // Empty: decode or verify.
  int64_t draft_tokens = 0;
  int64_t page_size = 64;
  int64_t k = 2048;
  int64_t width = 0;  // Of the token table; 0: the longest request.
  int64_t spare_rows = 0;
  bool tables_per_row = false;
  bool trim_tables = false;
};

struct Metadata : Case {
  Tensor seq_lens, request_ids, req_to_token, extend_lens;
  int64_t k = 0, page_size = 0, draft_tokens = 0;
  bool tables_per_row = false, trim_tables = false;
  Tensor cache_lens, row_lens, selected_lens, cu_cache_lens, cu_selected_lens, row_requests,
      row_starts, draft_context_lens, token_table, page_table;
  Tensor cu_extend_lens;
  int64_t ratio = 0;
  Tensor positions, slots, entry_lens, entry_ids, entry_positions;

  Metadata() = default;
  // With every output that the mode has, but those that add_store_outputs() adds.
  Metadata(Maker& make, const MetadataShape& shape);
  void add_store_outputs(Maker& make, int64_t tokens_in_entry);
  static Metadata random(Maker& make);
  void bind(Call& call) const override;
  Faults verify(const Outcome& outcome) const override;
};

struct Gather : Case {
  Tensor indices;
  std::vector<Tensor> sources, outputs;

  // Adds a source of random bits, and its output.
  void add(Maker& make, Type type, const Ints& source_shape);
  static Gather random(Maker& make);
  void bind(Call& call) const override;
  Faults verify(const Outcome& outcome) const override;
};

}  // namespace ixa_test
