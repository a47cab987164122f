// Brings the general kernel's pieces into their stages as fp32, with zeros where there are no
// numbers. Rows of fp32 are copied asynchronously, and the others pass through registers.
#pragma once

#include "impl/cuda/attention/general/block.cuh"
#include "impl/cuda/attention/panels.cuh"
#include "impl/cuda/rows/stored_run.cuh"
#include "impl/cuda/runtime/launch.cuh"

namespace ixa::cuda::general {

// Starts copying kRows rows of kRowFloats, kUnit bytes at a time. find(row) looks a row up, and
// place(found, column) gives a NumberPlace in it.
template <int kUnit, int kRows, int kRowFloats, int kStride, typename Find, typename Place>
__device__ __forceinline__ void copy_floats(float* to, Find find, Place place) {
  constexpr int kUnitFloats = kUnit / sizeof(float);
  constexpr int kRowLanes = kRowFloats / 4;
  constexpr int kCount = kRows * kRowLanes / kThreads;  // Of a thread's rows.
  // A thread has pairs of adjacent rows, which spreads a warp's single floats over the banks.
  constexpr int kPair = smaller(kCount, 2);
  const auto later = [](int i) { return i / kPair * kPair * (kWarp / kRowLanes) + i % kPair; };
  const int lane = fresh_lane_id();
  const int first_row = threadIdx.x / kWarp * (kRows / kWarps) + lane / kRowLanes * kPair;
  const int first_column = lane % kRowLanes * kUnitFloats;
  const uint32_t first = shared_address(to + first_row * kStride + first_column);
  // The compiler would keep each look-up behind the copy before it.
  decltype(find(0)) found[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) found[i] = find(first_row + later(i));
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
#pragma unroll
    for (int column = 0; column < kRowFloats; column += kRowLanes * kUnitFloats) {
      const uint32_t at = first + (later(i) * kStride + column) * sizeof(float);
      const auto [from, exists] = place(found[i], first_column + column);
      kUnit == 16 ? copy16_async(at, from, exists) : copy4_async(at, from, exists);
    }
  }
}

struct NumberPlace {
  const std::byte* address;
  bool exists;
};

// Goes through the pieces of a sweep in order. The whole block calls it, and a barrier lies between
// any two calls of fill().
template <typename B, typename Problem>
class Loader {
 public:
  // The sweep is for the values' columns from `first_column`.
  __device__ __forceinline__ Loader(B& block, const Problem& problem, int first_column)
      : block_(block), problem_(problem), first_column_(first_column) {
    const int row = threadIdx.x % B::kRows;
    const QueryPieces query = row < problem.rows() ? problem.query(row) : QueryPieces{};
    if (threadIdx.x < B::kRows) block.queries[row] = query;
    has_aligned_queries_ =
        holds_in_block(all_aligned(16, query.first) && all_aligned(16, query.second) &&
                       (problem.dim() | problem.query_dim()) % 4 == 0);
  }

  __device__ __forceinline__ void fill(typename B::Stage& stage) {
    if (next_.kind == PieceKind::kKeys && next_.first_column == 0) find_tile();
    if (threadIdx.x == 0) stage.piece = next_;
    if (next_.kind == PieceKind::kEnd) return;
    if (next_.kind == PieceKind::kKeys) {
      if (lane_id() == 0) stage.present[threadIdx.x / kWarp] = present_;
      fill_queries(stage.queries);
    }
    fill_numbers(stage.numbers);
    advance();
  }

 private:
  // A barrier. The compiler knows what it returns to be the same in every lane.
  __device__ __forceinline__ static bool holds_in_block(bool condition) {
    return !barrier_any(0, kThreads, !condition);
  }

  __device__ __forceinline__ int next_tile() const {
    return warp_uniform(problem_.next_tile(next_.tile));
  }

  // Looks up the rows of the next tile that has any.
  __device__ __forceinline__ void find_tile() {
    for (; next_.tile < key_end_; next_.tile = next_tile()) {
      const int key = next_.tile + static_cast<int>(threadIdx.x);
      const KeyRows rows = key < key_end_ ? problem_.key_rows(key) : KeyRows{};
      if (holds_in_block(rows.key == nullptr)) continue;
      present_ = __ballot_sync(kAllLanes, rows.key != nullptr);
      block_.keys[threadIdx.x] = rows.key;
      block_.values[threadIdx.x] = rows.value;
      block_.scales[threadIdx.x] = rows.scales;
      has_aligned_rows_ = holds_in_block(are_aligned(rows, problem_.format(next_.tile)));
      return;
    }
    next_.kind = PieceKind::kEnd;
  }

  // Whether fp32 rows are whole, aligned vectors; or others whole runs, aligned to words, of a
  // kind that widen_in_runs() has.
  __device__ __forceinline__ bool are_aligned(const KeyRows& rows, const Format& format) const {
    const int sizes = problem_.dim() | problem_.value_dim() | format.coded_dims;
    if (format.code == Code::kF32) {
      return all_aligned(16, rows.key) && all_aligned(16, rows.value) && sizes % 4 == 0;
    }
    return all_aligned(4, rows.key) && all_aligned(4, rows.value) && sizes % kStoredRun == 0 &&
           (format.scale != Scale::kF32 || all_aligned(4, rows.scales)) &&
           (format.code == Code::kFp4) == (format.scale == Scale::kFp8);
  }

  // The last columns of V go first: where the values are the keys, L2 is likeliest to hold those.
  __device__ __forceinline__ void advance() {
    if (next_.kind == PieceKind::kKeys) {
      next_.first_column += kDepth;
      if (next_.first_column < problem_.dim()) return;
      next_.kind = PieceKind::kValues;
      next_.first_column = min(round_up(problem_.value_dim(), kWidth), first_column_ + kColumns);
    } else {
      next_.first_key += kDepth;
      if (next_.first_key < min(key_end_ - next_.tile, kKeys)) return;
      next_.first_key = 0;
    }
    next_.first_column -= kWidth;
    if (next_.first_column < first_column_) {
      next_ = {PieceKind::kKeys, next_tile(), 0, 0};
    }
  }

  __device__ __forceinline__ NumberPlace query_at(const QueryPieces& query, int column,
                                                  int number_bytes) const {
    column += next_.first_column;
    const bool is_first = column < problem_.query_dim();
    const std::byte* piece = is_first ? query.first : query.second;
    return {piece + (is_first ? column : column - problem_.query_dim()) * number_bytes,
            piece != nullptr && column < problem_.dim()};
  }

  __device__ __forceinline__ void fill_queries(float* to) const {
    const DType dtype = problem_.query_dtype();
    if (dtype == DType::kF32) {
      const auto find = [&](int row) { return block_.queries[row]; };
      const auto place = [&](QueryPieces query, int column) { return query_at(query, column, 4); };
      return has_aligned_queries_ ? copy_floats<16, B::kRows, kDepth, kKeyStride>(to, find, place)
                                  : copy_floats<4, B::kRows, kDepth, kKeyStride>(to, find, place);
    }
    const int lane = fresh_lane_id();
    const int warp = warp_id();
    uint16_t bits[B::kRows / kWarps];
#pragma unroll
    for (int i = 0; i < B::kRows / kWarps; ++i) {
      const auto [at, exists] = query_at(block_.queries[warp + i * kWarps], lane, 2);
      bits[i] = exists ? load<uint16_t>(at) : 0;
    }
#pragma unroll
    for (int i = 0; i < B::kRows / kWarps; ++i) {
      to[(warp + i * kWarps) * kKeyStride + lane] =
          dtype == DType::kBF16 ? from_bf16(bits[i]) : from_f16(bits[i]);
    }
  }

  // These describe the next piece.
  __device__ __forceinline__ bool of_values() const { return next_.kind == PieceKind::kValues; }
  __device__ __forceinline__ int row_shift() const { return of_values() ? 7 : 5; }  // Of its width.
  __device__ __forceinline__ int stride() const { return of_values() ? kValueStride : kKeyStride; }
  __device__ __forceinline__ int end_column() const {
    return of_values() ? problem_.value_dim() : problem_.dim();
  }
  __device__ __forceinline__ StoredRow stored_row(int row) const {
    const int key = next_.first_key + row;
    return {(of_values() ? block_.values : block_.keys)[key], block_.scales[key]};
  }

  __device__ __forceinline__ void fill_numbers(float* to) const {
    const Format& format = problem_.format(next_.tile);
    if (format.code == Code::kF32) return has_aligned_rows_ ? copy<16>(to) : copy<4>(to);
    if (has_aligned_rows_) return widen_in_runs(to, format);
    if constexpr (Problem::kMayBeQuantised) {
      if (format.quantised()) {
        return widen_numbers(to, [&](StoredRow row, int i) { return decode(format, row, i); });
      }
    }
    widen_numbers(to, [&](StoredRow row, int i) {
      const auto bits = load<uint16_t>(row.data + 2 * i);
      return format.code == Code::kBF16 ? from_bf16(bits) : from_f16(bits);
    });
  }

  template <int kUnit>
  __device__ __forceinline__ void copy(float* to) const {
    const auto find = [&](int row) { return stored_row(row).data; };
    const auto place = [&](const std::byte* data, int column) -> NumberPlace {
      column += next_.first_column;
      return {data + column * sizeof(float), data != nullptr && column < end_column()};
    };
    if (of_values()) return copy_floats<kUnit, kDepth, kWidth, kValueStride>(to, find, place);
    copy_floats<kUnit, kKeys, kDepth, kKeyStride>(to, find, place);
  }

  // A thread takes the same run of several rows. Each kind of numbers is compiled in, since
  // branches would keep the rows' loads from overlapping.
  __device__ __forceinline__ void widen_in_runs(float* to, const Format& format) const {
    const int number = (threadIdx.x / kWarp * kWarp + fresh_lane_id()) * kStoredRun;
    const int first = next_.first_column + (number & ((1 << row_shift()) - 1));
    const bool is_plain = format.plain_dims > 0 && first >= format.coded_dims;
    const auto is = [&](Code code, Scale scale) {
      return format.code == code && format.scale == scale;
    };
    if (is_plain || format.code == Code::kBF16) {
      const int skipped = is_plain ? format.plain_offset() - 2 * format.coded_dims : 0;
      widen_runs<Code::kBF16>(to, number, format, skipped);
    } else if (format.code == Code::kF16) {
      widen_runs<Code::kF16>(to, number, format);
    } else if (Problem::kMayBeQuantised && is(Code::kFp8, Scale::kF32)) {
      widen_runs<Code::kFp8, Scale::kF32>(to, number, format);
    } else if (Problem::kMayBeQuantised && is(Code::kFp8, Scale::kE8m0)) {
      widen_runs<Code::kFp8, Scale::kE8m0>(to, number, format);
    } else if (Problem::kMayBeQuantised && is(Code::kFp8, Scale::kNone)) {
      widen_runs<Code::kFp8>(to, number, format);
    } else if (Problem::kMayBeQuantised) {
      widen_runs<Code::kFp4, Scale::kFp8>(to, number, format);
    }
  }

  // The thread's first run starts at `number` of the piece. A row's codes start `skipped` bytes on.
  template <Code kCode, Scale kScale = Scale::kNone>
  __device__ __forceinline__ void widen_runs(float* to, int number, const Format& format,
                                             int skipped = 0) const {
    constexpr int kRuns = kDepth / kStoredRun;
    const Format known = {kCode, INT32_MAX, kScale, format.group};
    const int column = number & ((1 << row_shift()) - 1);
    const int first = next_.first_column + column;
    __builtin_assume(first < INT32_MAX);
    const auto row = [&](int i) { return (number + i * kThreads * kStoredRun) >> row_shift(); };
    StoredRow rows[kRuns];
#pragma unroll
    for (int i = 0; i < kRuns; ++i) rows[i] = stored_row(row(i));
    StoredRun<kCode, 4> runs[kRuns];
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const bool exists = rows[i].data != nullptr && first < end_column();
      rows[i].data += skipped;
      settle(rows[i].data);  // It tells the compiler that these are global addresses.
      if (kScale != Scale::kNone) settle(rows[i].scales);
      if (exists) runs[i].load(known, 0, rows[i], first);
    }
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      float x[kStoredRun];
      runs[i].convert(known, first, x);
      round_and_store(x, DType::kF32,
                      reinterpret_cast<std::byte*>(to + row(i) * stride() + column));
    }
  }

  // For any rows. read(row, column) gives a number.
  template <typename Read>
  __device__ __forceinline__ void widen_numbers(float* to, Read read) const {
    constexpr int kInFlight = 4;
    const int thread = threadIdx.x / kWarp * kWarp + fresh_lane_id();
    const int column = thread & ((1 << row_shift()) - 1);
    const auto row = [&](int i) { return (thread + i * kThreads) >> row_shift(); };
#pragma unroll 1
    for (int first = 0; first < kDepth; first += kInFlight) {
      float numbers[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const StoredRow stored = stored_row(row(first + i));
        const bool exists = stored.data != nullptr && next_.first_column + column < end_column();
        numbers[i] = exists ? read(stored, next_.first_column + column) : 0;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) to[row(first + i) * stride() + column] = numbers[i];
    }
  }

  B& block_;
  const Problem& problem_;
  int first_column_;
  Piece next_ = {PieceKind::kKeys, warp_uniform(problem_.key_begin()), 0, 0};
  int key_end_ = warp_uniform(problem_.key_end());
  uint32_t present_ = 0;  // A bit for each of the warp's keys of the tile.
  bool has_aligned_queries_;
  bool has_aligned_rows_ = false;  // Of the tile.
};

}  // namespace ixa::cuda::general
