// The key source: from a row's lists of slots to the copies that bring in a tile.
#pragma once

#include "impl/ops/sparse_attention/cuda/task.cuh"

namespace ixa::cuda::sparse_attention {

// Tiles [first_tile, end_tile) of a row.
struct Segment {
  int row;
  int first_tile;
  int end_tile;
  int part;  // Among the PartialRows, or -1 for a whole row.
};

// The compiler uses uniform registers only where it knows that the whole warp takes the same path.
// Otherwise each wgmma waits for its descriptor to move there, and each lane looks up its pool.
__device__ __forceinline__ Segment uniform(const Segment& s) {
  return {uniform(s.row), uniform(s.first_tile), uniform(s.end_tile), uniform(s.part)};
}

// An entry of a list as it was loaded. A thread waits for the load only when it looks at it.
struct Entry {
  int low = 0;
  int high = 0;  // 0 for int32.
};

// A segment's keys, in tiles of kKeys that count from its first.
template <int kKeys>
struct KeyTiles {
  const TiledAttention& task;
  int row = 0;
  int first_column = 0;
  int end = 0;        // The column after the last that counts, once the lengths are read.
  int first_end = 0;  // The same within pool 0.

  __device__ __forceinline__ KeyTiles(const TiledAttention& task, const Segment& segment)
      : task(task) {
    open(segment);
  }
  __device__ __forceinline__ void open(const Segment& segment) {
    row = segment.row;
    first_column = segment.first_tile * kKeys;
    end = segment.end_tile * kKeys;
  }

  __device__ __forceinline__ int column(int tile, int key = 0) const {
    return first_column + tile * kKeys + key;
  }
  __device__ __forceinline__ const TiledPool& pool_at(int column) const {
    return task.pools[task.pool_of(column)];
  }

  // A column that has no entry reads its pool's last.
  __device__ __forceinline__ const std::byte* entry_at(int column) const {
    const TiledPool& pool = pool_at(column);
    return offset_by(offset_by(pool.list, row, pool.list_stride), min(column, pool.last_column),
                     pool.entry_stride);
  }
  __device__ __forceinline__ Entry fetch(const std::byte* at, int column) const {
    return {load<int>(at), pool_at(column).high_word != 0 ? load<int>(at + 4) : 0};
  }
  __device__ __forceinline__ Entry fetch(int column) const {
    return fetch(entry_at(column), column);
  }
  // Of the word that is negative for padding.
  __device__ __forceinline__ const std::byte* sign_at(int column) const {
    return entry_at(column) + pool_at(column).high_word;
  }
  __device__ __forceinline__ int fetch_sign(int column) const { return load<int>(sign_at(column)); }

  // Before counts() and slot(); the fetches do not wait for it.
  __device__ __forceinline__ void read_lengths() {
    int lengths[2] = {task.entries[0], task.entries[1]};
    if (task.has_lengths[0]) lengths[0] = task.p.pools[0].selected(row, task.faults);
    if (task.has_lengths[1]) lengths[1] = task.p.pools[1].selected(row, task.faults);
    end = min(end, lengths[1] > 0 ? task.second_column + lengths[1] : lengths[0]);
    first_end = min(lengths[0], end);
  }
  __device__ __forceinline__ bool counts(int column) const {
    return column < (task.pool_of(column) == 0 ? first_end : end);
  }

  // -1 where the entry names no key. One that is past its cache sets `beyond`, for report().
  __device__ __forceinline__ int slot(Entry entry, int column, bool& beyond) const {
    const TiledPool& pool = pool_at(column);
    // Plain operators, since branches would cost more.
    const bool counted = counts(column);
    const bool sound =
        (entry.high == 0) & (static_cast<unsigned>(entry.low) < static_cast<unsigned>(pool.slots));
    beyond |= counted & !sound & ((pool.high_word != 0 ? entry.high : entry.low) >= 0);
    return counted & sound ? entry.low : -1;
  }
  __device__ __forceinline__ void report(bool beyond) const {
    if (beyond) [[unlikely]]
      task.p.holds(task.p.pools[0], INT64_MAX, row, task.faults);
  }
  __device__ __forceinline__ int slot(Entry entry, int column) const {
    bool beyond = false;
    const int found = slot(entry, column, beyond);
    report(beyond);
    return found;
  }
};

// The 16-byte chunks between a row and the start of the 128-byte line that it begins in.
__device__ __forceinline__ int line_shift(const std::byte* row) {
  return static_cast<unsigned>(reinterpret_cast<uintptr_t>(row)) / 16 % 8;
}

// A lane's share of the copy of a row of kFewest to kMost chunks, which eight lanes make. With
// kByLines, each step of theirs asks L2 for one whole line.
template <int kFewest, int kMost, bool kByLines>
struct RowCopy {
  static constexpr int kSteps = ceil_div(kMost + (kByLines ? 7 : 0), 8);

  int first;  // The lane's first chunk: negative where the line starts before the row.
  const std::byte* from;
  bool present;  // An absent key becomes zeros.

  __device__ __forceinline__ static RowCopy of(const std::byte* row, bool present) {
    const int first = lane_id() % 8 - (kByLines ? line_shift(row) : 0);
    return {first, offset_by(row, first, 16), present};
  }

  // A constant where there is no choice.
  __device__ __forceinline__ static int chunks_of(int chunks) {
    return kFewest == kMost ? kMost : chunks;
  }

  // Steps land `pitch` apart. There is one policy or none.
  template <typename... Policy>
  __device__ __forceinline__ void start(uint32_t to, int pitch, int chunks,
                                        Policy... policy) const {
    if constexpr (sizeof...(policy) > 0) to = unsplittable(to);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (has_step(step, chunks))
        copy16_async(to + step * pitch, from + 128 * step, present, policy...);
    }
  }

  // The same for a row that starts at a multiple of only 8 bytes.
  __device__ __forceinline__ void start_in_halves(uint32_t to, int pitch, int chunks) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (!has_step(step, chunks)) continue;
      copy8_async(to + step * pitch, from + 128 * step, present);
      copy8_async(to + step * pitch + 8, from + 128 * step + 8, present);
    }
  }

  __device__ __forceinline__ bool has_step(int step, int chunks) const {
    if (kByLines && step == 0) return first >= 0;
    return 8 * step + 8 <= kFewest || 8 * step < chunks_of(chunks) - first;
  }
};

// Copies 8-byte `piece` of a row's scales from their plane, if there is one.
__device__ __forceinline__ void copy_scales(const TiledPool& pool, const std::byte* scales,
                                            int piece, uint32_t to, bool present) {
  if (8 * piece < pool.plane_bytes) copy8_async(to, scales + 8 * piece, present);
}

// SparseAttentionParams::query_at for 16-bit numbers.
__device__ __forceinline__ const std::byte* query_at(const SparseAttentionParams& p, int row,
                                                     int head, int dim) {
  return dim < p.query_dim ? p.query.row(row, head) + 2 * dim
                           : p.query_rope.row(row, head) + 2 * (dim - p.query_dim);
}

// The octet of a query from `dim`, with zeros past its end.
__device__ __forceinline__ uint4 load_query_octet(const TiledAttention& task, int row, int head,
                                                  int dim) {
  const SparseAttentionParams& p = task.p;
  if (task.aligned_query) return dim < p.dim ? load<uint4>(query_at(p, row, head, dim)) : uint4{};
  uint16_t numbers[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    numbers[i] = dim + i < p.dim ? load<uint16_t>(query_at(p, row, head, dim + i)) : 0;
  }
  uint4 octet;
  memcpy(&octet, numbers, sizeof octet);
  return octet;
}

// Masks the logits of one accumulator fragment whose key's bit is clear.
template <int kCount, typename Bits>
__device__ __forceinline__ void mask_logits(float (&logits)[kCount], Bits present) {
  static_assert(8 * sizeof(Bits) == 2 * kCount);
  if (present == static_cast<Bits>(~Bits{0})) return;
  present >>= lane_id() % 4 * 2;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if ((present >> (i / 4 * 8 + i % 2) & 1) == 0) logits[i] = -kInfinity;
  }
}

}  // namespace ixa::cuda::sparse_attention
