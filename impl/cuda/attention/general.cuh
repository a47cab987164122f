// Attention for any size, alignment and dtype, with fp32 products and an online softmax.
//
// A block takes query rows that share their keys. A warp owns kWarpRows of the rows, and a lane 4
// keys of each in the first product, then 4 columns in the second.
//
//   for each tile of kKeys keys: find their rows
//     for each piece of 32 columns of Q and K:          S += Q K^T
//     P = softmax(S)
//     for each piece of 32 keys and 128 columns of V:   O += P V
//
// The pieces pass, as fp32, through a ring of kStages buffers. One barrier for each piece publishes
// it, and frees the buffer of the piece before.
//
// An operator describes one block's work as a Problem:
//   bool kMayBeQuantised
//   int rows(), dim(), value_dim()
//   int key_begin(), key_end()
//   int next_tile(first_key)          the next tile's first key; called by whole warps
//   Format format(first_key)          of the tile that starts there
//   DType query_dtype(); int query_dim(); QueryPieces query(row)
//   KeyRows key_rows(key)             null pointers mask the key
//   bool sees_all(first_key)          whether every row sees all of the tile's keys
//   bool visible(row, key)
//   float logit(product)              in units of log2
//   RowResult finish(row, max, sum)   called by a whole warp
#pragma once

#include "impl/core/call.h"
#include "impl/cuda/attention/panels.cuh"
#include "impl/cuda/attention/softmax.cuh"
#include "impl/cuda/ptx/copy.cuh"
#include "impl/formats/caches.h"

namespace ixa::cuda {

struct KeyRows {
  const std::byte* key = nullptr;
  const std::byte* value = nullptr;
  const std::byte* scales = nullptr;  // Of a quantised key, whose first numbers are the value.
};

// A query's numbers before query_dim(), and the rest.
struct QueryPieces {
  const std::byte* first = nullptr;
  const std::byte* second = nullptr;
};

// Where a row's weighted sum of values goes, if anywhere, and the factor on it.
struct RowResult {
  std::byte* out;
  DType dtype;
  float factor;
};

// If `leads`, it also stores the row's statistics.
__device__ __forceinline__ RowResult finish_row(const AttentionOutputs& outputs, int64_t row,
                                                int head, float largest, float sum, bool leads) {
  if (leads) outputs.store_statistics(row, head, largest, sum);
  return {outputs.out.row(row, head), outputs.out.dtype, outputs.normaliser(head, largest, sum)};
}

namespace general {

inline constexpr int kThreads = 128;
inline constexpr int kKeys = kThreads;
inline constexpr int kDepth = 32;              // Of a piece, along the axis that its product sums.
inline constexpr int kWidth = 4 * kWarp;       // Along the other axis: keys of K, or columns of V.
inline constexpr int kKeyStride = kDepth + 4;  // The padding spreads a column over the banks.
inline constexpr int kColumnRuns = 4;  // Of O, each kWidth wide. Wider values take several sweeps.
inline constexpr int kColumns = kColumnRuns * kWidth;
inline constexpr int kStages = 3;
inline constexpr float kHidden = -1;  // Stands for the weight of a key that its row does not see.

template <int kWarpRowCount>
struct alignas(16) Block {
  static constexpr int kWarpRows = kWarpRowCount;
  static constexpr int kRows = kWarpRows * kThreads / kWarp;
  static constexpr int kResident = kWarpRows == 4 ? 3 : 2;  // As far as the registers go.

  struct Stage {
    float queries[kRows][kDepth];
    float numbers[kKeys * kKeyStride];  // Of K, where lane l has rows l + 32j; or of V.
  } stages[kStages];
  float weights[kRows][kKeys];  // Lane l has keys 4l + j.
  float totals[kRows][kWarp];   // Each lane's share of the sum of a row's weights.
  const std::byte* keys[kKeys];
  const std::byte* values[kKeys];
  const std::byte* scales[kKeys];
  QueryPieces queries[kRows];
};

// The taller block does more for each read of a key. Both give a row the same bytes.
using Short = Block<4>;
using Tall = Block<8>;

__device__ __forceinline__ float4& four(float* at) { return *reinterpret_cast<float4*>(at); }

// The part of a tile's keys or values that goes into one stage.
struct Piece {
  bool of_values = false;
  int first_key = 0;  // Within the tile.
  int first_column = 0;

  IXA_INLINE constexpr int column_shift() const { return of_values ? 7 : 5; }
  IXA_INLINE constexpr int stride() const { return of_values ? kWidth : kKeyStride; }
  IXA_INLINE constexpr int key_of(unsigned row) const {
    return of_values ? first_key + row : row % kWarp * 4 + row / kWarp;
  }
};

// For aligned rows of fp32, whose width is a multiple of 4.
template <bool kOfValues>
__device__ __forceinline__ void copy_piece(float* to, int first_key, int first_column,
                                           const std::byte* const* rows, int width) {
  constexpr Piece kPiece = {kOfValues};
  constexpr int kRowThreads = (1 << kPiece.column_shift()) / 4;
  const unsigned row = threadIdx.x / kRowThreads;
  const int column = threadIdx.x % kRowThreads * 4;
  const uint32_t address = shared_address(to + row * kPiece.stride() + column);
  rows += first_key + kPiece.key_of(row);
#pragma unroll
  for (int i = 0; i < kDepth / 4; ++i) {
    const int later = i * kThreads / kRowThreads;
    const std::byte* source = rows[kPiece.key_of(later)];
    copy16_async(address + later * kPiece.stride() * sizeof(float),
                 source + (first_column + column) * sizeof(float),
                 source != nullptr && first_column + column < width);
  }
}

// For any rows. read(key, column) gives a number.
template <typename Read>
__device__ __forceinline__ void widen_piece(float* to, const Piece& piece,
                                            const std::byte* const* rows, int width, Read read) {
  constexpr int kInFlight = 8;
  const int column = threadIdx.x & ((1 << piece.column_shift()) - 1);
  const auto row = [&](int i) { return (threadIdx.x + i * kThreads) >> piece.column_shift(); };
#pragma unroll 1
  for (int first = 0; first < kDepth; first += kInFlight) {
    float numbers[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int key = piece.key_of(row(first + i));
      const bool inside = rows[key] != nullptr && piece.first_column + column < width;
      numbers[i] = inside ? read(key, piece.first_column + column) : 0;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) to[row(first + i) * piece.stride() + column] = numbers[i];
  }
}

// Where a number of a query lies, or null if there is none.
template <typename Problem>
__device__ __forceinline__ const std::byte* query_at(const QueryPieces& query,
                                                     const Problem& problem, int column,
                                                     int number_bytes) {
  if (query.first == nullptr || column >= problem.dim()) return nullptr;
  return column < problem.query_dim()
             ? query.first + column * number_bytes
             : query.second + (column - problem.query_dim()) * number_bytes;
}

// Starts filling a stage from aligned rows of fp32, with zeros where there are no numbers.
template <typename B, typename Problem>
__device__ __forceinline__ void copy_stage(B& block, typename B::Stage& stage,
                                           const Problem& problem, const Piece& piece) {
  if (piece.of_values) {
    return copy_piece<true>(stage.numbers, piece.first_key, piece.first_column, block.values,
                            problem.value_dim());
  }
  copy_piece<false>(stage.numbers, 0, piece.first_column, block.keys, problem.dim());
  constexpr int kRowThreads = kDepth / 4;
  const int column = threadIdx.x % kRowThreads * 4;
#pragma unroll
  for (int first = 0; first < B::kRows; first += kThreads / kRowThreads) {
    const int row = first + threadIdx.x / kRowThreads;
    const std::byte* source = query_at(block.queries[row], problem, piece.first_column + column, 4);
    copy16_async(shared_address(&stage.queries[row][column]), source, source != nullptr);
  }
}

// Fills a stage from any rows.
template <typename B, typename Problem>
__device__ __forceinline__ void widen_stage(B& block, typename B::Stage& stage,
                                            const Problem& problem, const Format& format,
                                            const Piece& piece) {
  const std::byte* const* rows = piece.of_values ? block.values : block.keys;
  const int width = piece.of_values ? problem.value_dim() : problem.dim();
  const auto widen = [&](auto read) { widen_piece(stage.numbers, piece, rows, width, read); };
  if (format.code == Code::kF32) {
    widen([&](int key, int i) { return load_float(rows[key], DType::kF32, i); });
  } else if (format.code == Code::kBF16) {
    widen([&](int key, int i) { return load_float(rows[key], DType::kBF16, i); });
  } else if (format.code == Code::kF16) {
    widen([&](int key, int i) { return load_float(rows[key], DType::kF16, i); });
  } else if constexpr (Problem::kMayBeQuantised) {
    widen([&](int key, int i) { return decode(format, {rows[key], block.scales[key]}, i); });
  }
  if (piece.of_values) return;
  const DType dtype = problem.query_dtype();
  uint32_t bits[B::kWarpRows];
  const int first_row = warp_id() * B::kWarpRows;
#pragma unroll
  for (int r = 0; r < B::kWarpRows; ++r) {
    const std::byte* at = query_at(block.queries[first_row + r], problem,
                                   piece.first_column + lane_id(), size_of(dtype));
    bits[r] = at == nullptr ? 0 : dtype == DType::kF32 ? load<uint32_t>(at) : load<uint16_t>(at);
  }
#pragma unroll
  for (int r = 0; r < B::kWarpRows; ++r) {
    stage.queries[first_row + r][lane_id()] = dtype == DType::kF32    ? bits_as<float>(bits[r])
                                              : dtype == DType::kBF16 ? from_bf16(bits[r])
                                                                      : from_f16(bits[r]);
  }
}

// Adds a piece's share of the warp's rows times this lane's keys.
template <typename Stage, int kWarpRows>
__device__ __forceinline__ void add_products(Stage& stage, int first_row,
                                             float (&products)[kWarpRows][4]) {
#pragma unroll 2
  for (int i = 0; i < kDepth; i += 4) {
    float4 k[4];
#pragma unroll
    for (int j = 0; j < 4; ++j)
      k[j] = four(&stage.numbers[(lane_id() + j * kWarp) * kKeyStride + i]);
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
      const float4 q = four(&stage.queries[first_row + r][i]);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float& s = products[r][j];
        s = fmaf(q.w, k[j].w, fmaf(q.z, k[j].z, fmaf(q.y, k[j].y, fmaf(q.x, k[j].x, s))));
      }
    }
  }
}

// Adds a piece's values, weighted. With kMasked it passes over hidden ones, which may hold NaN.
template <bool kMasked, int kWarpRows>
__device__ __forceinline__ void add_values(float* values, float (*weights)[kKeys], int first_key,
                                           float (&added)[kWarpRows][4]) {
#pragma unroll(kMasked ? 1 : 2)
  for (int key = 0; key < kDepth; key += 4) {
    float4 v[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) v[j] = four(&values[(key + j) * kWidth + 4 * lane_id()]);
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
      const float4 of_keys = four(&weights[r][first_key + key]);
      const float w[4] = {of_keys.x, of_keys.y, of_keys.z, of_keys.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (kMasked && w[j] == kHidden) continue;
        added[r][0] = fmaf(w[j], v[j].x, added[r][0]);
        added[r][1] = fmaf(w[j], v[j].y, added[r][1]);
        added[r][2] = fmaf(w[j], v[j].z, added[r][2]);
        added[r][3] = fmaf(w[j], v[j].w, added[r][3]);
      }
    }
  }
}

// lanes_max() in one step. Flipping a negative number's other bits gives an integer of its order.
__device__ __forceinline__ float warp_max(float x) {
  const auto flip = [](int bits) { return bits ^ (bits >> 31 & INT32_MAX); };
  return __int_as_float(
      flip(__reduce_max_sync(kAllLanes, flip(__float_as_int(fmaxf(x, -kInfinity))))));
}

// The softmax so far of the warp's row r, in lane r.
struct RunningRows {
  float max = -kInfinity;
  float decay = 0;  // What the latest tile did to the earlier ones' weights.

  // Turns the warp's products into weights, in place. Returns whether any is kHidden.
  template <typename B, typename Problem>
  __device__ __forceinline__ bool weigh(B& block, const Problem& problem, int first_row,
                                        int first_key) {
    unsigned present = 0;
#pragma unroll
    for (int j = 0; j < 4; ++j) present |= block.keys[4 * lane_id() + j] != nullptr ? 1U << j : 0;
    unsigned hidden = 0;  // 4 bits for each row.
    const int rows = min(problem.rows() - first_row, +B::kWarpRows);
#pragma unroll 1
    for (int r = 0; r < rows && !problem.sees_all(first_key); ++r) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int key = first_key + 4 * lane_id() + j;
        if ((present >> j & 1) != 0 && !problem.visible(first_row + r, key))
          hidden |= 1U << 4 * r + j;
      }
    }

#pragma unroll 2
    for (int r = 0; r < B::kWarpRows; ++r) {
      float4& place = four(&block.weights[first_row + r][4 * lane_id()]);
      float x[4] = {place.x, place.y, place.z, place.w};
      const unsigned own_hidden = hidden >> 4 * r;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float logit = problem.logit(x[j]);
        x[j] = ((present & ~own_hidden) >> j & 1) != 0 ? logit : -kInfinity;
      }
      const float before = __shfl_sync(kAllLanes, max, r);
      const float raised = fmaxf(before, warp_max(fmaxf(fmaxf(x[0], x[1]), fmaxf(x[2], x[3]))));
      const float origin = softmax_origin(raised);
      for (float& weight : x) weight = exp2f(weight - origin);
      const auto stored = [&](int j) { return (own_hidden >> j & 1) != 0 ? kHidden : x[j]; };
      place = {stored(0), stored(1), stored(2), stored(3)};
      const float own_decay = exp2f(before - origin);
      float& total = block.totals[first_row + r][lane_id()];
      total = fmaf(total, own_decay, x[0] + x[1] + (x[2] + x[3]));
      if (lane_id() != r) continue;
      decay = own_decay;
      max = raised;
    }
    return __any_sync(kAllLanes, hidden != 0);
  }
};

// One tile of keys, for the values' columns from `first_column`.
template <typename B, typename Problem>
__device__ __forceinline__ void attend_tile(B& block, const Problem& problem, int first_key,
                                            int first_column, RunningRows& running,
                                            float (&sums)[kColumnRuns][B::kWarpRows][4]) {
  const int key = first_key + static_cast<int>(threadIdx.x);
  const KeyRows found = key < problem.key_end() ? problem.key_rows(key) : KeyRows{};
  if (__syncthreads_or(found.key != nullptr) == 0) return;
  block.keys[threadIdx.x] = found.key;
  block.values[threadIdx.x] = found.value;
  block.scales[threadIdx.x] = found.scales;
  const QueryPieces& query = block.queries[threadIdx.x % B::kRows];
  const bool quick =
      __syncthreads_and(problem.format(first_key).code == Code::kF32 &&
                        all_aligned(16, found.key) && all_aligned(16, found.value) &&
                        all_aligned(16, query.first) && all_aligned(16, query.second) &&
                        (problem.dim() | problem.query_dim() | problem.value_dim()) % 4 == 0);

  const int keys = min(problem.key_end() - first_key, kKeys);
  const int runs = ceil_div(min(problem.value_dim() - first_column, kColumns), kWidth);
  // The last columns of V go first: where the values are the keys, L2 is likeliest to hold those.
  const auto after = [&](const Piece& piece) -> Piece {
    if (!piece.of_values) {
      if (piece.first_column + kDepth < problem.dim())
        return {false, 0, piece.first_column + kDepth};
      return {true, 0, first_column + (runs - 1) * kWidth};
    }
    if (piece.first_key + kDepth < keys)
      return {true, piece.first_key + kDepth, piece.first_column};
    return {true, 0, piece.first_column - kWidth};
  };
  const auto exists = [&](const Piece& piece) {
    return !piece.of_values || piece.first_column >= first_column;
  };

  const int first_row = warp_id() * B::kWarpRows;
  float partial[B::kWarpRows][4] = {};  // A run of S, or this tile's share of a run of O.
  bool masked = false;
  Piece ahead;
  Piece next;
#pragma unroll 1
  for (int number = 1 - kStages; exists(next); ++number) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    if (exists(ahead)) {
      auto& stage = block.stages[static_cast<unsigned>(number + kStages - 1) % kStages];
      if (quick) {
        copy_stage(block, stage, problem, ahead);
      } else {
        widen_stage(block, stage, problem, problem.format(first_key), ahead);
      }
      ahead = after(ahead);
    }
    commit_copies();
    if (number < 0) continue;
    const Piece piece = next;
    next = after(piece);
    if (first_row >= problem.rows()) continue;

    auto& stage = block.stages[static_cast<unsigned>(number) % kStages];
    if (!piece.of_values) {
      add_products(stage, first_row, partial);
      // A long product is summed in runs, which keeps its rounding error small.
      if (!next.of_values && next.first_column % kWidth != 0) continue;
#pragma unroll
      for (int r = 0; r < B::kWarpRows; ++r) {
        float4& place = four(&block.weights[first_row + r][4 * lane_id()]);
        const float4 before = piece.first_column >= kWidth ? place : float4{};
        place = {before.x + partial[r][0], before.y + partial[r][1], before.z + partial[r][2],
                 before.w + partial[r][3]};
      }
      if (next.of_values) masked = running.weigh(block, problem, first_row, first_key);
    } else {
      if (masked) {
        add_values<true>(stage.numbers, block.weights + first_row, piece.first_key, partial);
      } else {
        add_values<false>(stage.numbers, block.weights + first_row, piece.first_key, partial);
      }
      if (next.first_key > 0) continue;
#pragma unroll
      for (int run = 0; run < kColumnRuns; ++run) {
        if (first_column + run * kWidth != piece.first_column) continue;
#pragma unroll
        for (int r = 0; r < B::kWarpRows; ++r) {
          const float decay = __shfl_sync(kAllLanes, running.decay, r);
#pragma unroll
          for (int j = 0; j < 4; ++j) sums[run][r][j] = fmaf(sums[run][r][j], decay, partial[r][j]);
        }
      }
    }
    memset(partial, 0, sizeof partial);
  }
}

// Called by a whole block of kThreads with sizeof(B) of shared memory, any number of times.
template <typename B, typename Problem>
__device__ __forceinline__ void attend(const Problem& problem) {
  extern __shared__ float4 general_shared[];
  B& block = *reinterpret_cast<B*>(general_shared);
  if (const int row = threadIdx.x; row < B::kRows) {
    block.queries[row] = row < problem.rows() ? problem.query(row) : QueryPieces{};
  }
  for (int column = 0; column == 0 || column < problem.value_dim(); column += kColumns) {
    RunningRows running;
    for (int r = 0; r < B::kWarpRows; ++r)
      block.totals[warp_id() * B::kWarpRows + r][lane_id()] = 0;
    float sums[kColumnRuns][B::kWarpRows][4] = {};
    for (int key = problem.key_begin(); key < problem.key_end(); key = problem.next_tile(key)) {
      attend_tile(block, problem, key, column, running, sums);
    }

    const int first_row = warp_id() * B::kWarpRows;
    const int lane = fresh_lane_id();
    // The warp's rows of O pass through its rows of the weights, so that one loop can write them.
#pragma unroll
    for (int run = 0; run < kColumnRuns; ++run) {
      const int first = column + run * kWidth;
      if (run > 0 && first >= problem.value_dim()) break;
      __syncwarp();
#pragma unroll
      for (int r = 0; r < B::kWarpRows; ++r) {
        const float(&s)[4] = sums[run][r];
        four(&block.weights[first_row + r][4 * lane]) = {s[0], s[1], s[2], s[3]};
      }
      __syncwarp();
#pragma unroll 1
      for (int r = 0; r < min(problem.rows() - first_row, +B::kWarpRows); ++r) {
        const RowResult result =
            problem.finish(first_row + r, __shfl_sync(kAllLanes, running.max, r),
                           lanes_sum(block.totals[first_row + r][lane]));
#pragma unroll 1
        for (int i = lane; i < min(problem.value_dim() - first, kWidth); i += kWarp) {
          store_float(result.out, result.dtype, first + i,
                      block.weights[first_row + r][i] * result.factor);
        }
      }
    }
  }
  __syncthreads();
}

// The blocks that a GPU runs at once.
template <typename B>
int resident_blocks(const Device& device) {
  return device.multiprocessors * smaller(+B::kResident, device.blocks_that_fit(sizeof(B)));
}

}  // namespace general
}  // namespace ixa::cuda
