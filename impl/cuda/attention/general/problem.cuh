// How an operator describes one block's work to the general kernel, as a Problem:
//   bool kMayBeQuantised
//   int rows(), dim(), value_dim()
//   int key_begin(), key_end()
//   int next_tile(first_key)          the next tile's first key; called by whole warps
//   Format format(first_key)          of the tile that starts there
//   DType query_dtype(); int query_dim(); QueryPieces query(row)
//   KeyRows key_rows(key)             null pointers mask the key
//   bool sees_all(first_key)          whether every row sees all of the tile's keys
//   uint32_t visible(row, key, bits)  those of 8 `bits`, for the keys from `key`, that it sees
//   bool has_cap(); float cap(product)
//   float logit_factor()              from a product, once capped, to a logit in units of log2
//   RowResult finish(row, max, sum, leads)    see finish_row()
#pragma once

#include "impl/cuda/attention/softmax.cuh"

namespace ixa::cuda {

struct KeyRows {
  const std::byte* key = nullptr;
  const std::byte* value = nullptr;
  const std::byte* scales = nullptr;  // Of a quantised key, whose first numbers are the value.
};

// A query's numbers before query_dim(), and the rest.
struct alignas(16) QueryPieces {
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

}  // namespace ixa::cuda
