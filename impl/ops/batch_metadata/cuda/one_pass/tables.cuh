// The two tables. A block reads a stretch of a request's entries once, and writes it to each of the
// request's rows.
#pragma once

#include "impl/ops/batch_metadata/cuda/one_pass/requests.cuh"

namespace ixa::cuda::batch_metadata {

inline constexpr int kInFlight = 4;  // A thread's loads.
inline constexpr int kQuad = sizeof(int4) / sizeof(int32_t);

// The grid is (column part, row part, group of requests). A column part covers the same share of
// both tables, so that pages are read where tokens just were.
struct TableJob {
  int groups = 0;
  int requests_each = 1;
  int row_parts = 1;
  int column_parts = 1;
  int token_columns_each = 0;
  int page_columns_each = 0;
  int page_shift = -1;  // Not negative when req_to_token is compact int32, and P a power of two.
  bool token_quads = false;
  bool whole_pages = false;  // Only a page table, which needs no lengths and meets no end of a row.

  static TableJob of(const Device& device, const BatchMetadataParams& p) {
    constexpr int kMaxGroups = 4096;  // In extend mode, each reads every request before its own.
    constexpr int kRowsEach = 8;      // Fewer would read the same entries more often.
    constexpr int kBlocksPerSm = 4;   // All resident at once.
    constexpr int kStreamingBlocksPerSm = 16;
    const int64_t tokens = p.token_table ? p.token_table.columns : 0;
    const int64_t pages = p.page_table ? p.page_table.columns : 0;
    TableJob job;
    if (tokens == 0 && pages == 0) return job;
    const int64_t owners = p.requests + 1;
    job.requests_each = ceil_div(owners, kMaxGroups);
    job.groups = ceil_div(owners, job.requests_each);
    const int room =
        (tokens > 0 ? kStreamingBlocksPerSm : kBlocksPerSm) * device.multiprocessors / job.groups;
    if (p.tables_per_row) job.row_parts = within(p.rows / owners / kRowsEach, room);
    const int64_t wanted =
        larger(ceil_div(pages, 2 * kThreads), ceil_div(tokens, kThreads * kInFlight * kQuad));
    job.column_parts = within(wanted, room / job.row_parts);
    job.token_columns_each = round_up(ceil_div(tokens, job.column_parts), kWarp);
    job.page_columns_each = round_up(ceil_div(pages, job.column_parts), kWarp);

    const IntTable& source = p.req_to_token;
    if (source.wide || source.column_stride != sizeof(int32_t)) return job;
    job.page_shift = p.page_size.shift;
    job.whole_pages = job.page_shift >= 0 && tokens == 0 && !p.trim_tables &&
                      job.requests_each == 1 && (pages - 1) << job.page_shift < source.columns;
    job.token_quads = p.token_table.column_stride == sizeof(int32_t) &&
                      all_aligned(sizeof(int4), source.data, source.row_stride) &&
                      all_aligned(sizeof(int4), p.token_table.data, p.token_table.row_stride);
    return job;
  }
};

// The first table row of request `b`.
__device__ __forceinline__ int64_t first_table_row(const BatchMetadataParams& p, int64_t b) {
  __shared__ int64_t warp_totals[kWarps];
  if (!p.tables_per_row) return b;
  if (!p.extend_lens) return b * larger<int64_t>(p.draft_tokens, 1);
  int64_t rows = 0;
#pragma unroll 1
  for (int64_t earlier = threadIdx.x; earlier < b; earlier += kThreads) rows += p.rows_of(earlier);
  return block_prefix_sum(rows, warp_totals).total;
}

// Of the table rows of one request.
struct OwnRows {
  uint32_t first;  // The block writes `count` of them, gridDim.y apart.
  int count;
  uint32_t end;  // Of all of them.

  __device__ __forceinline__ static OwnRows of(const BatchMetadataParams& p, int64_t first_row,
                                               int64_t request_rows) {
    const uint32_t table_rows = p.tables_per_row ? p.rows : p.requests;
    const uint32_t first = smaller<int64_t>(first_row, table_rows);
    const uint32_t rows =
        min(p.tables_per_row ? static_cast<uint32_t>(request_rows) : 1, table_rows - first);
    const uint32_t count = gridDim.y == 1 ? rows : (rows + gridDim.y - 1 - blockIdx.y) / gridDim.y;
    return {first + blockIdx.y, static_cast<int>(count), first + rows};
  }
};

// Writes finish(read(i)) to unit i of each row, for i in [begin, end). A unit is an entry or a quad
// of them. A thread finishes none until all of its reads are under way.
template <typename Read, typename Finish>
__device__ __forceinline__ void fill_units(const OutTable<int32_t>& table, OwnRows rows, int begin,
                                           int end, Read read, Finish finish) {
  using Unit = decltype(finish(read(0)));
  const int64_t stride = table.column_stride * static_cast<int>(sizeof(Unit) / sizeof(int32_t));
#pragma unroll 1
  for (int first = begin + threadIdx.x; first < end; first += kInFlight * kThreads) {
    decltype(read(0)) fetched[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (end - first > i * kThreads) fetched[i] = read(first + i * kThreads);
    }
    std::byte* to = table.data + rows.first * table.row_stride + first * stride;
#pragma unroll 1
    for (int row = 0; row < rows.count; ++row, to += gridDim.y * table.row_stride) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (end - first > i * kThreads) store(to + i * kThreads * stride, finish(fetched[i]));
      }
    }
  }
}

// The block's stretch of one table, whose entries are `step` positions apart.
template <bool kTokens>
__device__ __forceinline__ void fill_stretch(const BatchMetadataParams& p, const TableJob& job,
                                             int64_t b, const MetadataRequest& request,
                                             OwnRows rows, const Faults& faults) {
  const OutTable<int32_t>& table = kTokens ? p.token_table : p.page_table;
  const Divisor step = kTokens ? Divisor{} : p.page_size;
  const int each = kTokens ? job.token_columns_each : job.page_columns_each;
  if (each == 0) return;
  int begin = blockIdx.x * each;
  const int end =
      min(begin + each, static_cast<int>(p.written_columns(request, table.columns, step)));

  if (job.page_shift >= 0 && request.table_row >= 0) {
    const int shift = kTokens ? 0 : job.page_shift;
    const int known = smaller<int64_t>(end, ((p.req_to_token.columns - 1) >> shift) + 1);
    const std::byte* slots = p.req_to_token.row(request.table_row).data;
    const auto entry = [&](int slot) { return max(slot >> shift, -1); };
    if (kTokens && job.token_quads) {
      fill_units(
          table, rows, begin / kQuad, known / kQuad,
          [&](uint32_t i) { return reinterpret_cast<const int4*>(slots)[i]; },
          [&](int4 v) {
            return int4{entry(v.x), entry(v.y), entry(v.z), entry(v.w)};
          });
      begin = max(begin, known / kQuad * kQuad);
    }
    fill_units(
        table, rows, begin, known,
        [&](uint64_t i) { return reinterpret_cast<const int32_t*>(slots)[i << shift]; }, entry);
    begin = max(begin, known);
  }
  fill_units(
      table, rows, begin, end, [&](int i) { return p.table_entry(request, b, i, step, faults); },
      [](int32_t entry) { return entry; });
}

// The usual decode step, whose time is the way to its first load: only the request's id is on it.
__device__ __forceinline__ void write_whole_pages(const BatchMetadataParams& p, const TableJob& job,
                                                  uint32_t b) {
  const bool spare = b == p.requests;
  IntVector ids = spare ? IntVector{} : p.request_ids.from(b);
  settle(ids.data);
  wait_for_inputs();
  const FetchedInt fetched_id = ids.fetch(0, spare ? -1 : static_cast<int32_t>(b));
  const OwnRows rows = OwnRows::of(p, first_table_row(p, b), spare ? kSaturated : p.rows_of(b));
  if (rows.count == 0) return;
  const int begin = blockIdx.x * job.page_columns_each;
  const int end = min(begin + job.page_columns_each, static_cast<int>(p.page_table.columns));
  const int64_t id = fetched_id.value();
  __builtin_assume(p.req_to_token.data != nullptr);
  const bool admitted = p.admits(id, b, Faults{});  // The blocks that write vectors report it.
  const auto* slots =
      reinterpret_cast<const int32_t*>(p.req_to_token.data + id * p.req_to_token.row_stride);
  fill_units(
      p.page_table, rows, begin, end,
      [&](uint64_t i) { return admitted ? slots[i << job.page_shift] : -1; },
      [&](int slot) { return max(slot >> job.page_shift, -1); });
}

__device__ __forceinline__ void write_tables(const BatchMetadataParams& p, const TableJob& job,
                                             uint32_t group, const Faults& faults) {
  if (job.whole_pages) return write_whole_pages(p, job, group);
  uint32_t b = group * job.requests_each;
  const uint32_t end = min(b + job.requests_each, static_cast<uint32_t>(p.requests) + 1);
  wait_for_inputs();
  MetadataRequest request = request_or_spare(p, b, Faults{});
  int64_t first_row = first_table_row(p, b);
#pragma unroll 1
  while (true) {
    const OwnRows rows = OwnRows::of(p, first_row, request.rows);
    if (rows.count > 0) {
      fill_stretch<true>(p, job, b, request, rows, faults);
      fill_stretch<false>(p, job, b, request, rows, faults);
    }
    if (++b == end) return;
    first_row = rows.end;
    request = request_or_spare(p, b, Faults{});
  }
}

}  // namespace ixa::cuda::batch_metadata
