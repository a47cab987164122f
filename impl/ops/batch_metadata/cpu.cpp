// Lengths and sums in one serial pass, then the tables' rows in parallel.
#include "impl/cpu/runtime/scratch.h"
#include "impl/cpu/runtime/threads.h"
#include "impl/ops/batch_metadata/params.h"

namespace ixa::cpu::IXA_TIER::batch_metadata {
namespace {

// Notes each row's request in `row_requests`, unless that is null.
void write_lengths(const BatchMetadataParams& p, const Faults& faults, int32_t* row_requests) {
  int64_t cached = 0;
  int64_t selected = 0;
  int64_t row = 0;
  const auto write_sum = [&](const OutVector<int32_t>& out, int64_t i, int64_t sum) {
    BatchMetadataParams::write_sum(out, i, sum, faults);
  };
  const auto write_row = [&](int64_t b, const MetadataRequest& request, int64_t j) {
    p.write_row(row, b, request, j, faults);
    write_sum(p.row_starts, row, b >= 0 ? cached : 0);
    write_sum(p.cu_selected_lens, row, selected);
    selected += smaller(request.row_len(j), p.k);
    if (row_requests != nullptr) row_requests[row] = static_cast<int32_t>(b);
  };

  for (int64_t b = 0; b < p.requests; ++b) {
    const MetadataRequest request = p.request(b, faults);
    p.cache_lens.set(b, request.cache_len);
    for (int64_t j = 0; j < p.draft_context_lens.columns; ++j) {
      p.draft_context_lens.row(b).set(j, request.cache_len);
    }
    if (p.has_rows && request.rows > p.rows - row) faults.report(Fault::kRows, 0);
    for (int64_t j = 0; j < request.rows && row < p.rows; ++j, ++row) write_row(b, request, j);
    write_sum(p.cu_cache_lens, b, cached);
    cached += request.cache_len;
  }
  for (; row < p.rows; ++row) write_row(-1, {}, 0);
  write_sum(p.cu_cache_lens, p.requests, cached);
  write_sum(p.cu_selected_lens, p.rows, selected);
}

// `b` is -1 for a spare row.
void write_table_row(const BatchMetadataParams& p, const OutTable<int32_t>& table,
                     const Divisor step, int64_t row, int64_t b, const Faults faults) {
  if (!table) return;
  const MetadataRequest request = b >= 0 ? p.request(b, faults) : MetadataRequest{};
  const int64_t columns = p.written_columns(request, table.columns, step);
  const OutVector<int32_t> out = table.row(row);
  int64_t column = 0;
  if (request.table_row >= 0) {
    const IntVector slots = p.req_to_token.row(request.table_row);
    const int64_t known = smaller(columns, ceil_div(p.req_to_token.columns, step.value));
    for (; column < known; ++column) {
      out.set(column, BatchMetadataParams::entry_of(slots[column * step.value], b, step, faults));
    }
  }
  for (; column < columns; ++column) out.set(column, -1);
}

}  // namespace

void run(const Call& call, const BatchMetadataParams& p) {
  const Scratch<int32_t> row_requests(p.tables_per_row ? p.rows : 0);
  write_lengths(p, call.faults, p.tables_per_row ? row_requests.data() : nullptr);
  if (!p.token_table && !p.page_table) return;
  const int64_t rows = p.tables_per_row ? p.rows : p.requests;
  const double cycles = 2.0 * rows * (p.token_table.columns + p.page_table.columns);
  parallel_for(call.device, rows, cycles, [&](int64_t row) {
    const int64_t b = p.tables_per_row ? row_requests[row] : row;
    write_table_row(p, p.token_table, Divisor{}, row, b, call.faults);
    write_table_row(p, p.page_table, p.page_size, row, b, call.faults);
  });
}

}  // namespace ixa::cpu::IXA_TIER::batch_metadata
