// Mends the scores of the rare mxfp4 rows whose scales lie too far apart for Mxfp4AsE5m2.
#pragma once

#include "impl/ops/index_scores/cuda/kernels.cuh"
#include "impl/ops/index_scores/cuda/schedule.cuh"

namespace ixa::cuda::index_scores {

__device__ __forceinline__ float score_in_fp32(const IndexScoresParams& p, int row, StoredRow key) {
  float sum = 0;
#pragma unroll 1
  for (int head = 0; head < p.heads; ++head) {
    float product = 0;
#pragma unroll 1
    for (int dim = 0; dim < p.dim; ++dim) {
      product = fmaf(number(p.query_format, p.head(row, head), dim), number(p.key_format, key, dim),
                     product);
    }
    sum = fmaf(at_least(product, floor_of(p)), p.weights.row(row)[head], sum);
  }
  return sum;
}

// A lost key or head has left NaN in its scores. Once all of the task's scores are stored, the
// block's first `threads` threads work those out again, a thread to a score.
template <int kTileKeys>
__device__ __forceinline__ void rescore_lost(const IndexScoresParams& p, const Task& task,
                                             int threads) {
#pragma unroll 1
  for (int i = 0; i < task.rows; ++i) {
    const int row = task.first_row + i;
    const int length = task.length(i);
#pragma unroll 1
    for (int n = threadIdx.x; n < task.tiles * kTileKeys; n += threads) {
      const int column = task.tile(n / kTileKeys) * kTileKeys + n % kTileKeys;
      std::byte* score = score_address(p, task, i, column);
      if (column >= length || !isnan(load_float(score, p.scores.dtype))) continue;
      const int position = task.is_listed ? p.candidates.position(row, column) : column;
      const KeyPlace key =
          place_of(p, task.origin, position, page_of(p, task.origin, position).value());
      if (key.state != KeyState::kPresent) continue;
      store_float(score, p.scores.dtype, 0, score_in_fp32(p, row, {key.elements, key.scale}));
    }
    __syncwarp();
  }
}

}  // namespace ixa::cuda::index_scores
