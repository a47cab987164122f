// A block's share of the work: some whole rows, with perhaps a part of a row at either end.
//
// The host divides the rows as if all were full. Where a batch may be padded, each block looks at
// one entry of every row. If some row is short, all blocks divide the rows again, in the same way,
// by estimates of their lengths. A row's last part always runs to its true end, so an estimate
// affects only the balance. Rows at the end that seem to have no key go to the last blocks, which
// check that, and then only write zeros.
#pragma once

#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/sparse_attention/cuda/results.cuh"

namespace ixa::cuda::sparse_attention {

inline constexpr int kDividingThreads = 128;  // A block's first.
inline constexpr int kMostDividedRows = 2 * kDividingThreads;
inline constexpr int kMostDividedParts = 16;  // Of one row. More would cost the merge another trip.
inline constexpr int kMostDividedTiles = 1024;  // So that positions stay below 2^19.

inline constexpr int kRowQuarters = 4;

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
    const unsigned start = (row - d.whole_rows) * d.weight + d.lead;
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
    const auto whole = [&](int row) { return Segment{task.first_row + row, 0, task.tiles, -1}; };
    if (d.row_step == 1 && d.quota == 1 && d.weight == 1 && block < task.rows) {
      first = last = whole(block);
      return;
    }
    const unsigned weight = d.weight;
    const int begin = d.whole_rows + (block * d.quota + d.weight - d.lead - d.tiles) / weight;
    const int end = min(
        d.whole_rows + static_cast<int>(((block + 1) * d.quota + d.weight - d.lead - 1) / weight),
        task.rows);
    first = PlacedRow::of(d, begin).segment(task, begin, block);
    last = PlacedRow::of(d, end - 1).segment(task, end - 1, block);
    if (d.row_step > 1) {
      first = whole(block);
      if (begin >= end) last = whole(d.whole_rows - d.row_step + block);
    }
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
  KeyTiles<kKeys> keys;

  __device__ __forceinline__ RowProbe(const TiledAttention& task, int row)
      : keys(task, {task.first_row + row, 0, task.tiles, -1}) {}

  __device__ __forceinline__ int tile(int quarter) const {
    return quarter * keys.task.tiles / kRowQuarters;
  }
  __device__ __forceinline__ int estimate() {
    int signs[kRowQuarters];
#pragma unroll
    for (int i = 0; i < kRowQuarters; ++i) signs[i] = keys.fetch_sign(keys.column(tile(i)));
    keys.read_lengths();
    int tiles = 0;
#pragma unroll
    for (int i = 0; i < kRowQuarters; ++i) {
      if (signs[i] >= 0 && keys.counts(keys.column(tile(i)))) tiles = max(tile(i + 1), tile(i) + 1);
    }
    return min(tiles, ceil_div(keys.end, kKeys));
  }
};

// By one warp, of which each lane has adjacent rows. Either every row gets blocks of its own, or
// the rows are streamed, which balances better but starts and merges more. Returns whether the
// share is of the padding at the end of the batch.
__device__ __forceinline__ bool divide_by_estimates(const TiledAttention& task, const int* tiles,
                                                    Share& share) {
  const int each = ceil_div(task.rows, kWarp);
  const int first = lane_id() * each;
  int end = min(first + each, task.rows);
  // A row with no key still has to be looked at, and its zeros written.
  const int keyless_lead = 3 * task.start_tiles;
  const auto lead_of = [&](int row) { return tiles[row] > 0 ? task.start_tiles : keyless_lead; };
  const auto divided_up = [](int a, int b) { return small_quotient(a + b - 1, b); };
  int live = 0, longest = 0, total = 0, rows = 0;
#pragma unroll 1
  for (int row = first; row < end; ++row) {
    live += tiles[row] > 0;
    longest = max(longest, tiles[row]);
    total += lead_of(row) + max(tiles[row], 1);
    if (tiles[row] > 0) rows = row + 1;
  }
  live = __reduce_add_sync(kAllLanes, live);
  longest = max(__reduce_max_sync(kAllLanes, longest), 1);
  rows = task.shares > 1 ? __reduce_max_sync(kAllLanes, rows) : task.rows;
  const int padding = task.rows - rows;
  if (blockIdx.x == 0 && blockIdx.y == 0) {
#pragma unroll 1
    for (int row = rows + lane_id(); row < task.rows; row += kWarp) task.partials.spans[row] = {};
  }
  total -= max(end - max(first, rows), 0) * (keyless_lead + 1);
  end = min(end, rows);
  const int line = __reduce_add_sync(kAllLanes, total);
  // A block clears about two rows in the time of a tile, and four in that of its start.
  const int cleared = 2 * divided_up(line, task.shares) + 4;
  const int shares = max(task.shares - divided_up(padding, cleared), 1);
  const int least_quota = ceil_div(longest, kMostDividedParts);
  const int parts = small_quotient(max(shares - rows + live, 0), max(live, 1));
  const int own_quota = max(divided_up(longest, max(parts, 1)), least_quota);
  const int stream_quota = max(divided_up(line, shares), least_quota);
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
  const int used = divided_up(__reduce_add_sync(kAllLanes, total), quota);
  if (block >= used) {
    const int count = divided_up(padding, task.shares - used);
    const int begin = rows + (block - used) * count;
    if (lane_id() == 0) {
      share.first = {task.first_row + begin, 0, task.tiles, -1};
      share.last = {task.first_row + min(begin + count, task.rows) - 1, 0, task.tiles, -1};
    }
    return true;
  }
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
  return false;
}

// By the whole block. If no row of the share has a key, it writes their results and empties it.
template <int kKeys>
__device__ __forceinline__ void clear_if_keyless(const TiledAttention& task, Share& share) {
  const int first = share.first.row;
  const int last = share.last.row;
  const int warps = static_cast<int>(blockDim.x / kWarp);
  const int warp = static_cast<int>(thread_id() / kWarp);
  // The warps take turns at runs of columns.
  constexpr int kInFlight = 16;
  constexpr int kRun = kInFlight * kWarp;
  const int runs = ceil_div(task.tiles * kKeys, kRun);
  bool found = false;
#pragma unroll 1
  for (int i = warp; i < (last + 1 - first) * runs; i += warps) {
    KeyTiles<kKeys> keys(task, {first + small_quotient(i, runs), 0, task.tiles, -1});
    const int column = (i - (keys.row - first) * runs) * kRun + lane_id();
    int signs[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) signs[j] = keys.fetch_sign(column + j * kWarp);
    keys.read_lengths();
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) found |= (signs[j] >= 0) & keys.counts(column + j * kWarp);
  }
  if (__syncthreads_or(found) != 0) return;

  if (thread_id() == 0) share.first.row = INT32_MAX;
  const int each = ceil_div(task.p.heads, task.head_blocks);
  const int end = min(static_cast<int>(blockIdx.x + 1) * each, task.p.heads);
#pragma unroll 1
  for (int row = first; row <= last; ++row) {
    const Results results(task, {row, 0, task.tiles, -1});
#pragma unroll 1
    for (int head = blockIdx.x * each + thread_id(); head < end; head += blockDim.x) {
      results.store_statistics(head, 0, 0, -kInfinity);
    }
    if (!task.outputs.out) continue;
#pragma unroll 1
    for (int head = blockIdx.x * each + warp; head < end; head += warps) {
#pragma unroll
      for (int dim = 0; dim < kValueDims; dim += 8 * kWarp) {
        store_octet(results.out(head), dim + 8 * lane_id(), {}, task.p.value_dim, task.aligned_out);
      }
    }
  }
  __syncthreads();
}

// Whether any row lacks a key in its last quarter. It waits for the inputs, and is a barrier of the
// whole block. All that can be is worked out before that wait.
template <int kKeys>
__device__ __forceinline__ bool any_row_is_short(const TiledAttention& task, const Share& planned,
                                                 RowEstimates& estimates) {
  const int thread = thread_id() % kDividingThreads;
  const bool looks = thread_id() < kDividingThreads;
  const ShortRowTest& test = task.short_rows;
  const int rows[2] = {min(thread, task.rows - 1), min(thread + kDividingThreads, task.rows - 1)};
  const KeyTiles<kKeys> own(task, planned.empty() ? Segment{task.first_row, 0, 1} : planned.first);
  // The last of these loads brings the planned share's first entries into L1.
  const std::byte* signs[3] = {test.sign_at(rows[0]), test.sign_at(rows[1]),
                               own.sign_at(min(own.column(0, 8 * thread), own.end - 1))};
  for (const std::byte*& at : signs) settle_firmly(at);
  wait_for_inputs();

  bool is_short = false;
  if (looks) {
    const int words[3] = {load<int>(signs[0]), load<int>(signs[1]), load<int>(signs[2])};
    is_short = test.is_short(rows[0], words[0]) | test.is_short(rows[1], words[1]);
    estimates.unused[thread] = words[2];
  }
  return __syncthreads_or(is_short) != 0;
}

// Sets `share`, and returns the step between its whole rows. It is a barrier of the whole block,
// and waits for the inputs only if it needs them.
template <int kKeys>
__device__ __forceinline__ int take_share(const TiledAttention& task, Share& share,
                                          RowEstimates& estimates) {
  if (thread_id() == 0) share.take_planned(task);
  __syncthreads();
  if (task.partials.spans == nullptr || !any_row_is_short<kKeys>(task, share, estimates)) {
    return task.division.row_step;
  }

  const int first = thread_id() < kDividingThreads ? thread_id() : task.rows;
#pragma unroll 1
  for (int row = first; row < task.rows; row += kDividingThreads) {
    estimates.tiles[row] = RowProbe<kKeys>(task, row).estimate();
  }
  __syncthreads();
  const bool is_padding = warp_id() == 0 && divide_by_estimates(task, estimates.tiles, share);
  if (__syncthreads_or(is_padding) != 0) clear_if_keyless<kKeys>(task, share);
  return 1;
}

}  // namespace ixa::cuda::sparse_attention
