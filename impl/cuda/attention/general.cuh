// Attention for any size, alignment and dtype, with fp32 products and an online softmax.
//
// A block takes kRows query rows that share their keys, and walks the keys kKeys at a time. A warp
// owns kWarpRows of the rows; its lanes are keys in the first product and columns in the second.
//
// An operator describes one block's work as a Problem:
//   bool kMayBeQuantised
//   int rows(), dim(), value_dim()
//   int key_begin(), key_end()
//   Format format(first_key)          of the tile that starts there
//   float query(row, i)
//   KeyRows key_rows(key)             null pointers mask the key
//   bool visible(row, key)
//   float logit(product)              in units of log2
//   RowResult finish(row, max, sum)   called by a whole warp
#pragma once

#include "impl/cuda/attention/softmax.cuh"
#include "impl/formats/caches.h"

namespace ixa::cuda {

struct KeyRows {
  const std::byte* key = nullptr;
  const std::byte* value = nullptr;
  const std::byte* scales = nullptr;  // Of a quantised key, whose first numbers are the value.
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
inline constexpr int kWarpRows = 4;  // More reuse each read of a key, and idle more in decode.
inline constexpr int kRows = kWarpRows * kThreads / kWarp;
inline constexpr int kKeys = kWarp;
inline constexpr int kColumns = kThreads;  // Of a row, staged at a time.

struct alignas(16) Tiles {
  float queries[kRows][kColumns];
  float keys[kKeys][kColumns + 4];  // Then values. The padding spreads a column over the banks.
  float weights[kKeys][kRows];
  const std::byte* key_rows[kKeys];
  const std::byte* value_rows[kKeys];
  const std::byte* scales[kKeys];
};

// The tiles, then the rows' sums of values.
inline int shared_bytes(int value_dim) {
  return static_cast<int>(sizeof(Tiles) + sizeof(float) * kRows * round_up(value_dim, kColumns));
}

__device__ __forceinline__ float4& four(float* at) { return *reinterpret_cast<float4*>(at); }

template <typename Read>
__device__ __forceinline__ void stage_column(Tiles& tiles, const std::byte* const* rows,
                                             bool inside, Read read) {
  constexpr int kInFlight = 16;
#pragma unroll 1
  for (int first = 0; first < kKeys; first += kInFlight) {
    float column[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      column[j] = inside && rows[first + j] != nullptr ? read(first + j) : 0;
    }
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) tiles.keys[first + j][threadIdx.x] = column[j];
  }
}

// Widens the columns from `first` of keys or values into the tile, with zeros where there are none.
template <bool kMayBeQuantised>
__device__ __forceinline__ void stage_rows(Tiles& tiles, const Format& format,
                                           const std::byte* const* rows, int first, int width) {
  const int i = first + static_cast<int>(threadIdx.x);
  const auto stage = [&](auto read) { stage_column(tiles, rows, i < width, read); };
  if (format.code == Code::kF32) {
    stage([&](int key) { return load_float(rows[key], DType::kF32, i); });
  } else if (format.code == Code::kBF16) {
    stage([&](int key) { return load_float(rows[key], DType::kBF16, i); });
  } else if (format.code == Code::kF16) {
    stage([&](int key) { return load_float(rows[key], DType::kF16, i); });
  } else if constexpr (kMayBeQuantised) {
    stage([&](int key) { return decode(format, {rows[key], tiles.scales[key]}, i); });
  }
}

template <typename Problem>
__device__ __forceinline__ void stage_queries(Tiles& tiles, const Problem& problem, int first) {
  const int i = first + static_cast<int>(threadIdx.x);
#pragma unroll 4
  for (int row = 0; row < kRows; ++row) {
    const bool inside = row < problem.rows() && i < problem.dim();
    tiles.queries[row][threadIdx.x] = inside ? problem.query(row, i) : 0;
  }
}

// Adds the staged columns' share of the warp's rows times this lane's key.
__device__ __forceinline__ void add_products(Tiles& tiles, int first_row, int columns,
                                             float (&products)[kWarpRows]) {
#pragma unroll 2
  for (int i = 0; i < columns; i += 4) {
    const float4 k = four(&tiles.keys[lane_id()][i]);
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
      const float4 q = four(&tiles.queries[first_row + r][i]);
      products[r] += fmaf(q.x, k.x, fmaf(q.y, k.y, fmaf(q.z, k.z, q.w * k.w)));
    }
  }
}

// A row's softmax so far.
struct RunningRow {
  float max = -kInfinity;
  float sum = 0;
  float decay = 0;    // What the latest keys did to the earlier ones' weights.
  unsigned seen = 0;  // A bit for each of the latest keys that is visible.

  // Takes each lane's logit, and returns its weight.
  __device__ __forceinline__ float add(float logit, bool visible) {
    if (!visible) logit = -kInfinity;
    seen = __ballot_sync(kAllLanes, visible);
    const float raised = fmaxf(max, lanes_max(logit));
    const float base = softmax_origin(raised);
    const float weight = exp2f(logit - base);
    decay = exp2f(max - base);
    sum = fmaf(sum, decay, lanes_sum(weight));
    max = raised;
    return weight;
  }
};

// Adds the staged values, weighted, to `sums`. A masked one is skipped, since it may hold NaN.
__device__ __forceinline__ void add_values(Tiles& tiles, int first_row,
                                           const RunningRow (&rows)[kWarpRows], float* sums,
                                           int sums_stride) {
  float4 added[kWarpRows] = {};
#pragma unroll 4
  for (int key = 0; key < kKeys; ++key) {
    const float4 v = four(&tiles.keys[key][4 * lane_id()]);
    const float4 weights = four(&tiles.weights[key][first_row]);
    const float w[kWarpRows] = {weights.x, weights.y, weights.z, weights.w};
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
      if ((rows[r].seen >> key & 1) == 0) continue;
      float4& a = added[r];
      a = {fmaf(w[r], v.x, a.x), fmaf(w[r], v.y, a.y), fmaf(w[r], v.z, a.z), fmaf(w[r], v.w, a.w)};
    }
  }
#pragma unroll
  for (int r = 0; r < kWarpRows; ++r) {
    float4& s = four(sums + r * sums_stride + 4 * lane_id());
    const float4 a = added[r];
    const float d = rows[r].decay;
    s = {fmaf(s.x, d, a.x), fmaf(s.y, d, a.y), fmaf(s.z, d, a.z), fmaf(s.w, d, a.w)};
  }
}

// Called by a whole block of kThreads with shared_bytes(), any number of times.
template <typename Problem>
__device__ __forceinline__ void attend(const Problem& problem) {
  extern __shared__ Tiles general_tiles[];
  Tiles& tiles = general_tiles[0];
  const int first_row = warp_id() * kWarpRows;
  const bool warp_has_rows = first_row < problem.rows();
  const int sums_stride = round_up(problem.value_dim(), kColumns);
  float* sums = reinterpret_cast<float*>(general_tiles + 1) + first_row * sums_stride;
  __syncwarp();
  for (int i = lane_id(); i < kWarpRows * sums_stride; i += kWarp) sums[i] = 0;
  RunningRow rows[kWarpRows];

  for (int first_key = problem.key_begin(); first_key < problem.key_end(); first_key += kKeys) {
    const int key = first_key + lane_id();
    __syncthreads();
    if (threadIdx.x < kKeys) {
      const KeyRows found = key < problem.key_end() ? problem.key_rows(key) : KeyRows{};
      tiles.key_rows[lane_id()] = found.key;
      tiles.value_rows[lane_id()] = found.value;
      tiles.scales[lane_id()] = found.scales;
    }

    float products[kWarpRows] = {};
    for (int first = 0; first < problem.dim(); first += kColumns) {
      __syncthreads();
      if (problem.dim() > kColumns || first_key == problem.key_begin()) {
        stage_queries(tiles, problem, first);
      }
      stage_rows<Problem::kMayBeQuantised>(tiles, problem.format(first_key), tiles.key_rows, first,
                                           problem.dim());
      __syncthreads();
      if (!warp_has_rows) continue;
      add_products(tiles, first_row, smaller(problem.dim() - first, +kColumns), products);
    }

    const bool present = tiles.key_rows[lane_id()] != nullptr;
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
      const int row = first_row + r;
      const bool visible = present && row < problem.rows() && problem.visible(row, key);
      tiles.weights[lane_id()][row] = rows[r].add(problem.logit(products[r]), visible);
    }

    for (int first = 0; first < problem.value_dim(); first += kColumns) {
      __syncthreads();
      stage_rows<Problem::kMayBeQuantised>(tiles, problem.format(first_key), tiles.value_rows,
                                           first, problem.value_dim());
      __syncthreads();
      if (warp_has_rows) add_values(tiles, first_row, rows, sums + first, sums_stride);
    }
  }

  __syncwarp();
#pragma unroll
  for (int r = 0; r < kWarpRows; ++r) {
    if (first_row + r >= problem.rows()) break;
    const RowResult result = problem.finish(first_row + r, rows[r].max, rows[r].sum);
    for (int i = lane_id(); result.out != nullptr && i < problem.value_dim(); i += kWarp) {
      store_float(result.out, result.dtype, i, sums[r * sums_stride + i] * result.factor);
    }
  }
}

}  // namespace general
}  // namespace ixa::cuda
