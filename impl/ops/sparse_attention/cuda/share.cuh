// A block's share of the work: some whole rows, with perhaps a part of a row at either end.
//
// The host divides the rows as if all were full. Where a batch may be padded, each block looks at
// one entry of every row. If some row is short, all blocks divide the rows again, in the same way,
// by estimates of their lengths. A row's last part always runs to its true end, so an estimate
// affects only the balance.
#pragma once

#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/sparse_attention/cuda/keys.cuh"

namespace ixa::cuda::sparse_attention {

inline constexpr int kDividingThreads = 128;  // A block's first.
inline constexpr int kMostDividedRows = 2 * kDividingThreads;
inline constexpr int kMostDividedParts = 16;  // Of one row. More would cost the merge another trip.
inline constexpr int kMostDividedTiles = 1024;  // So that positions stay below 2^19.

// Exact below 2^20, and several times as quick as the integer division.
__device__ __forceinline__ int small_quotient(int a, int b) {
  return __float2int_rz(__fdividef(static_cast<float>(a) + 0.5F, static_cast<float>(b)));
}

// A row on a Division's line.
struct PlacedRow {
  int start;  // The position of its first tile.
  int tiles;  // At least 1.
  int quota;
  bool streamed;
  int first_block;
  int last_block;

  __device__ __forceinline__ static PlacedRow of(const Division& d, int row) {
    const unsigned start = row * d.weight + d.lead;
    return {static_cast<int>(start),
            d.tiles,
            d.quota,
            d.streamed,
            static_cast<int>(start / d.quota),
            static_cast<int>((start + d.tiles - 1) / d.quota)};
  }

  // A row's parts are neighbours. In a streamed division a block may have two, so they lie apart.
  __device__ __forceinline__ int part_of(int block) const {
    return block + (streamed ? first_block : 0);
  }
  __device__ __forceinline__ int2 span() const {
    return {part_of(first_block), last_block - first_block + 1};
  }

  // Of a block from the first to the last.
  __device__ __forceinline__ Segment segment(const TiledAttention& task, int row, int block) const {
    const int first = max(block * quota - start, 0);
    const int end = (block + 1) * quota - start;
    return {task.first_row + row, first, end < tiles ? end : task.tiles,
            first == 0 && end >= tiles ? -1 : part_of(block)};
  }
};

// In shared memory.
struct Share {
  Segment first;
  Segment last;

  __device__ __forceinline__ bool empty() const { return first.row > last.row; }
  __device__ __forceinline__ Segment of_row(const TiledAttention& task, int row) const {
    if (row == first.row) return first;
    return row == last.row ? last : Segment{row, 0, task.tiles, -1};
  }

  // By one thread.
  __device__ __forceinline__ void take_planned(const TiledAttention& task) {
    const Division& d = task.division;
    const int block = static_cast<int>(blockIdx.y);
    if (d.quota == 1 && d.weight == 1 && block < task.rows) {
      const int later = d.row_step == 1 ? 0 : (task.rows - 1 - block) / d.row_step * d.row_step;
      first = {task.first_row + block, 0, task.tiles, -1};
      last = {first.row + later, 0, task.tiles, -1};
      return;
    }
    const unsigned weight = d.weight;
    const int begin = (block * d.quota + d.weight - d.lead - d.tiles) / weight;
    const int end =
        min(static_cast<int>(((block + 1) * d.quota + d.weight - d.lead - 1) / weight), task.rows);
    first = PlacedRow::of(d, begin).segment(task, begin, block);
    last = PlacedRow::of(d, end - 1).segment(task, end - 1, block);
  }
};

// Scratch in shared memory for dividing the rows.
struct RowEstimates {
  int tiles[kMostDividedRows];  // 0 for a row that seems to have no key.
  int unused[kDividingThreads];
};

// A row's length is estimated from its entries at the start of each quarter.
template <int kKeys>
struct RowProbe {
  static constexpr int kQuarters = 4;

  KeyTiles<kKeys> keys;

  __device__ __forceinline__ RowProbe(const TiledAttention& task, int row)
      : keys(task, {task.first_row + row, 0, task.tiles, -1}) {}

  __device__ __forceinline__ int tile(int quarter) const {
    return quarter * keys.task.tiles / kQuarters;
  }
  __device__ __forceinline__ int last_column() const { return keys.column(tile(kQuarters - 1)); }
  __device__ __forceinline__ int estimate() {
    int signs[kQuarters];
#pragma unroll
    for (int i = 0; i < kQuarters; ++i) signs[i] = keys.fetch_sign(keys.column(tile(i)));
    keys.read_lengths();
    int tiles = 0;
#pragma unroll
    for (int i = 0; i < kQuarters; ++i) {
      if (signs[i] >= 0 && keys.counts(keys.column(tile(i)))) tiles = max(tile(i + 1), tile(i) + 1);
    }
    return min(tiles, ceil_div(keys.end, kKeys));
  }
};

// By one warp, of which each lane has adjacent rows. Either every row gets blocks of its own, or
// the rows are streamed, which balances better but starts and merges more.
__device__ __forceinline__ void divide_by_estimates(const TiledAttention& task, const int* tiles,
                                                    Share& share) {
  const int each = ceil_div(task.rows, kWarp);
  const int first = lane_id() * each;
  const int end = min(first + each, task.rows);
  // A row with no key still has to be looked at, and its zeros written.
  const auto lead_of = [&](int row) { return task.start_tiles * (tiles[row] > 0 ? 1 : 3); };
  const auto divided_up = [](int a, int b) { return small_quotient(a + b - 1, b); };
  int live = 0, longest = 0, total = 0;
#pragma unroll 1
  for (int row = first; row < end; ++row) {
    live += tiles[row] > 0;
    longest = max(longest, tiles[row]);
    total += lead_of(row) + max(tiles[row], 1);
  }
  live = __reduce_add_sync(kAllLanes, live);
  longest = max(__reduce_max_sync(kAllLanes, longest), 1);
  const int least_quota = ceil_div(longest, kMostDividedParts);
  const int parts = small_quotient(max(task.shares - task.rows + live, 0), max(live, 1));
  const int own_quota = max(divided_up(longest, max(parts, 1)), least_quota);
  const int stream_quota =
      max(divided_up(__reduce_add_sync(kAllLanes, total), task.shares), least_quota);
  const bool streamed = parts < 1 || own_quota > stream_quota + (parts == 1 ? task.start_tiles : 0);
  const int quota = streamed ? stream_quota : own_quota;

  const auto weight_of = [&](int row) {
    return streamed ? lead_of(row) + max(tiles[row], 1)
                    : divided_up(max(tiles[row], 1), quota) * quota;
  };
  if (!streamed) {
    total = 0;
#pragma unroll 1
    for (int row = first; row < end; ++row) total += weight_of(row);
  }
  int position = warp_inclusive_sum(total) - total;
  const int block = static_cast<int>(blockIdx.y);
  Segment ends[2] = {{INT32_MAX}, {-1}};
#pragma unroll 1
  for (int row = first; row < end; position += weight_of(row++)) {
    const int start = position + (streamed ? lead_of(row) : 0);
    const int length = max(tiles[row], 1);
    const PlacedRow placed = {start,
                              length,
                              quota,
                              streamed,
                              small_quotient(start, quota),
                              small_quotient(start + length - 1, quota)};
    if (blockIdx.x == 0 && block == 0) task.partials.spans[row] = placed.span();
    if (block < placed.first_block || block > placed.last_block) continue;
    ends[1] = placed.segment(task, row, block);
    if (ends[0].row == INT32_MAX) ends[0] = ends[1];
  }
  const uint32_t met = __ballot_sync(kAllLanes, ends[1].row >= 0);
  if (lane_id() == max(__ffs(met) - 1, 0)) share.first = ends[0];
  if (lane_id() == max(31 - __clz(met), 0)) share.last = ends[1];
}

// Whether any row lacks a key in its last quarter. It waits for the inputs, and is a barrier of the
// whole block. All that can be is worked out before that wait.
template <int kKeys>
__device__ __forceinline__ bool any_row_is_short(const TiledAttention& task, const Share& planned,
                                                 RowEstimates& estimates) {
  const int thread = thread_id() % kDividingThreads;
  const bool looks = thread_id() < kDividingThreads;
  RowProbe<kKeys> probes[2] = {{task, min(thread, task.rows - 1)},
                               {task, min(thread + kDividingThreads, task.rows - 1)}};
  const int column = probes[0].last_column();
  const KeyTiles<kKeys> own(task, planned.empty() ? Segment{task.first_row, 0, 1} : planned.first);
  // The last of these loads brings the planned share's first entries into L1.
  const std::byte* signs[3] = {probes[0].keys.sign_at(column), probes[1].keys.sign_at(column),
                               own.sign_at(min(own.column(0, 8 * thread), own.end - 1))};
  for (const std::byte*& at : signs) settle_firmly(at);
  const int row = static_cast<int>(thread_id() * gridDim.y + blockIdx.y);
  int2 span = PlacedRow::of(task.division, min(row, task.rows)).span();
  asm volatile("" : "+r"(span.x), "+r"(span.y));
  wait_for_inputs();

  bool is_short = false;
  if (looks) {
    const int sign = load<int>(signs[0]) | load<int>(signs[1]);
    estimates.unused[thread] = load<int>(signs[2]);
    for (RowProbe<kKeys>& probe : probes) probe.keys.read_lengths();
    is_short = (sign < 0) | !probes[0].keys.counts(column) | !probes[1].keys.counts(column);
  }
  if (__syncthreads_or(is_short) != 0) return true;
  if (blockIdx.x == 0 && row < task.rows) task.partials.spans[row] = span;
  return false;
}

// Sets `share`, and is a barrier of the whole block. It waits for the inputs only if it needs them.
template <int kKeys>
__device__ __forceinline__ void take_share(const TiledAttention& task, Share& share,
                                           RowEstimates& estimates) {
  if (thread_id() == 0) share.take_planned(task);
  __syncthreads();
  if (task.partials.spans == nullptr || !any_row_is_short<kKeys>(task, share, estimates)) return;

  const int first = thread_id() < kDividingThreads ? thread_id() : task.rows;
#pragma unroll 1
  for (int row = first; row < task.rows; row += kDividingThreads) {
    estimates.tiles[row] = RowProbe<kKeys>(task, row).estimate();
  }
  __syncthreads();
  if (warp_id() == 0) divide_by_estimates(task, estimates.tiles, share);
  __syncthreads();
}

}  // namespace ixa::cuda::sparse_attention
