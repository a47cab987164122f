#pragma once

#include "impl/core/views.h"
#include "impl/ops/dispatch.h"

namespace ixa {

// One request's share of the metadata.
struct MetadataRequest {
  int64_t table_row = -1;  // Of req_to_token; -1 for a bad id.
  int64_t rows = 0;        // At most kInt32Max + 1, so that sums cannot overflow.
  int64_t first_len = 0;   // row_lens of its row 0, before clamping at 0.
  int32_t cache_len = 0;

  IXA_INLINE int32_t row_len(int64_t j) const {
    return static_cast<int32_t>(larger<int64_t>(0, smaller<int64_t>(first_len + j, cache_len)));
  }
};

// The faults that no one request causes (too few rows, a sum past int32) name row 0, and are
// reported only when an output that was passed suffers from them. Such a sum saturates.
struct BatchMetadataParams {
  static constexpr Tier kTopCpuTier = Tier::kPortable;

  int64_t requests = 0;   // B
  int64_t rows = 0;       // R; 0 without has_rows.
  bool has_rows = false;  // Some output is sized by R.
  IntVector seq_lens;
  IntVector request_ids;
  IntTable req_to_token;
  IntVector extend_lens;
  int64_t draft_tokens = 0;
  int32_t k = 0;
  Divisor page_size;
  bool tables_per_row = false;
  bool trim_tables = false;
  bool extend_lens_are_sums = false;  // They are then cu_extend_lens.
  bool has_store_outputs = false;     // One of the last five outputs was passed.

  OutVector<int32_t> cache_lens;
  OutVector<int32_t> row_lens;
  OutVector<int32_t> selected_lens;
  OutVector<int32_t> cu_cache_lens;
  OutVector<int32_t> cu_selected_lens;
  OutVector<int32_t> row_requests;
  OutVector<int32_t> row_starts;
  OutTable<int32_t> draft_context_lens;
  OutTable<int32_t> token_table;
  OutTable<int32_t> page_table;
  Divisor ratio;
  OutVector<int32_t> positions;
  OutVector<int32_t> slots;
  OutVector<int32_t> entry_lens;
  OutVector<int32_t> entry_ids;
  OutVector<int32_t> entry_positions;

  // Even with no request, the prefix sums start with a 0.
  static bool empty() { return false; }

  IXA_INLINE int64_t rows_of(int64_t b) const {
    if (!extend_lens) return larger<int64_t>(draft_tokens, 1);
    int64_t wanted = extend_lens[b];
    if (extend_lens_are_sums) [[unlikely]] {
      wanted = larger<int64_t>(extend_lens[b + 1], 0) - larger<int64_t>(wanted, 0);
    }
    return larger<int64_t>(0, smaller(wanted, kInt32Max + 1));
  }

  // Whether the id of request `b` is neither padding nor a fault.
  IXA_INLINE bool admits(int64_t id, int64_t b, const Faults& faults) const {
    if (static_cast<uint64_t>(id) < static_cast<uint64_t>(req_to_token.rows)) return true;
    if (id >= 0 && req_to_token) faults.report(Fault::kRequest, b);
    return id >= 0 && !req_to_token;
  }

  IXA_INLINE MetadataRequest request(int64_t b, const Faults& faults) const {
    const FetchedInt fetched[] = {seq_lens.fetch(b), request_ids.fetch(b, static_cast<int32_t>(b))};
    MetadataRequest result;
    result.rows = rows_of(b);
    const int64_t seq = larger<int64_t>(fetched[0].value(), 0);
    const int64_t id = fetched[1].value();
    if (!admits(id, b, faults)) return result;
    result.table_row = id;
    if (!faults.in_range(seq, kInt32Max - draft_tokens + 1, Fault::kOverflow, b)) return result;
    result.cache_len = static_cast<int32_t>(seq + draft_tokens);
    result.first_len = result.cache_len - result.rows + 1;
    return result;
  }

  // The outputs of the request's row `j` that need no sum. A spare row has b = -1 and no request.
  IXA_INLINE void write_row(int64_t row, int64_t b, const MetadataRequest& request, int64_t j,
                            const Faults& faults) const {
    const int32_t length = request.row_len(j);
    row_lens.set(row, length);
    selected_lens.set(row, smaller(length, k));
    row_requests.set(row, static_cast<int32_t>(b));
    if (!has_store_outputs) return;
    const auto entries = static_cast<int32_t>(ratio.quotient(length));
    const bool closes = length > 0 && entries * ratio.value == length;
    positions.set(row, length - 1);
    entry_lens.set(row, entries);
    entry_ids.set(row, closes ? entries - 1 : -1);
    entry_positions.set(row, closes ? static_cast<int32_t>(length - ratio.value) : -1);
    if (!slots) return;
    const bool listed = faults.in_range(length - 1, req_to_token.columns, Fault::kPosition, b);
    slots.set(row, listed ? table_entry(request, b, length - 1, Divisor{}, faults) : -1);
  }

  // A prefix sum saturates, and that is a fault where an output shows it.
  IXA_INLINE static void write_sum(const OutVector<int32_t>& out, int64_t i, int64_t sum,
                                   const Faults& faults) {
    if (out && sum > kInt32Max) faults.report(Fault::kOverflow, 0);
    out.set(i, static_cast<int32_t>(smaller(sum, kInt32Max)));
  }

  // The columns to write in a table whose entries are `step` positions apart: 1 or page_size.
  IXA_INLINE int64_t written_columns(const MetadataRequest& request, int64_t width,
                                     const Divisor& step) const {
    return trim_tables ? smaller(width, step.quotient(request.cache_len + step.value - 1)) : width;
  }

  IXA_INLINE int32_t table_entry(const MetadataRequest& request, int64_t b, int64_t column,
                                 const Divisor& step, const Faults& faults) const {
    const int64_t position = column * step.value;
    if (request.table_row < 0 || position >= req_to_token.columns) return -1;
    return entry_of(req_to_token.row(request.table_row)[position], b, step, faults);
  }

  // The last step of table_entry(), for a kernel that has fetched the slot itself.
  IXA_INLINE static int32_t entry_of(int64_t slot, int64_t b, const Divisor& step,
                                     const Faults& faults) {
    if (slot < 0) return -1;
    const int64_t entry = step.quotient(slot);
    return faults.in_range(entry, kInt32Max + 1, Fault::kOverflow, b) ? static_cast<int32_t>(entry)
                                                                      : -1;
  }
};

IXA_DECLARE_KERNELS(batch_metadata, BatchMetadataParams)

}  // namespace ixa
