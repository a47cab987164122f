// All consumers of the bulk kernel bring a task's queries and weights to shared memory, with zeros
// for the heads and rows that its parts lack.
#pragma once

#include "impl/ops/index_scores/cuda/bulk/tiling.cuh"
#include "impl/ops/index_scores/cuda/decoders.cuh"

namespace ixa::cuda::index_scores::bulk {

template <typename T>
__device__ __forceinline__ int columns_of(const Task& task) {
  return round_up(task.rows * T::kHeads, T::kPartColumns);
}

// Where a chunk of a column's codes is copied to. Those of fp4 go to the start of their warp's 16
// lines, to be decoded in place.
template <typename T>
__device__ __forceinline__ int chunk_offset(int column, int chunk) {
  if constexpr (T::kCode == Code::kFp4) {
    return column / kWarpKeys * kWarpKeys * kPanelLine +
           panel_offset<line_bytes(T::kCode)>(column % kWarpKeys, chunk);
  } else {
    return chunk / 8 * T::kQueryPanelBytes + swizzled(column, chunk % 8);
  }
}

template <typename T>
__device__ __forceinline__ void request_queries(Shared<T>& shared, const IndexScoresParams& p,
                                                const Task& task) {
  constexpr int kChunks = slab_bytes(T::kCode) / 16;
  const int columns = columns_of<T>(task);
  const int chunk = threadIdx.x % kChunks;
#pragma unroll 2
  for (int column = threadIdx.x / kChunks; column < columns;
       column += T::kConsumerThreads / kChunks) {
    const auto [row, head] = T::head_of(column);
    copy16_async(shared_address(shared.queries) + chunk_offset<T>(column, chunk),
                 p.query.row(task.first_row + row, head) + 16 * chunk,
                 row < task.rows && head < p.heads);
  }
#pragma unroll 1
  for (int column = threadIdx.x; column < columns; column += T::kConsumerThreads) {
    const auto [row, head] = T::head_of(column);
    const bool exists = row < task.rows && head < p.heads;
    const FloatVector weights = p.weights.row(task.first_row + row);
    float& weight = shared.weights[weight_index(column)];
    if (exists && weights.dtype == DType::kF32) {
      copy4_async(shared_address(&weight), weights.data + head * weights.stride);
    } else {
      weight = exists ? weights[head] : 0;
    }
    if constexpr (T::kCode == Code::kFp4) {
      if (exists && p.query_scales) {
        copy4_async(shared_address(shared.query_scales + column),
                    p.query_scales.row(task.first_row + row, head));
      } else {
        shared.query_scales[column] = kUnitScales;
      }
    }
  }
  commit_copies();
}

// It also halves the weights of twice_relu(). Returns whether the lane found a head that is lost.
template <typename T>
__device__ __forceinline__ bool decode_queries(Shared<T>& shared, int columns) {
  bool is_lost = false;
#pragma unroll 1
  for (int first = warp_id() * kWarpKeys; first < columns;
       first += T::kConsumerThreads / kWarp * kWarpKeys) {
    const int own = first + dealt_key();
    const RowFactor factor = decode_in_place<Mxfp4AsE5m2, 1>(
        {shared_address(shared.queries) + first * kPanelLine}, shared.query_scales[own], false);
    const int at = weight_index(own);
    if (lane_id() % 4 < 2) shared.weights[at] *= (T::doubles(at) ? 0.5F : 1) * factor.value;
    is_lost |= factor.is_lost;
  }
  return is_lost;
}

// Waits for what request_queries() asked for, and makes it ready for every consumer. Returns
// whether the lane found a head that is lost.
template <typename T>
__device__ __forceinline__ bool receive_queries(Shared<T>& shared, const Task& task) {
  wait_for_copies<0>();
  bool is_lost = false;
  if constexpr (T::kCode == Code::kFp4) {
    barrier_sync(kConsumerBarrier, T::kConsumerThreads);
    is_lost = decode_queries(shared, columns_of<T>(task));
  }
  fence_async_proxy();
  barrier_sync(kConsumerBarrier, T::kConsumerThreads);
  return is_lost;
}

}  // namespace ixa::cuda::index_scores::bulk
