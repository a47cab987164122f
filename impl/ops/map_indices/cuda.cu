#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/map_indices/params.h"

namespace ixa::cuda::map_indices {
namespace {

constexpr int kThreads = 256;
constexpr int kPerThread = 4;  // Loads in flight.
constexpr int kTile = kThreads * kPerThread;

__global__ void __launch_bounds__(kThreads)
    map_rows(const __grid_constant__ MapIndicesParams p, const Faults faults) {
  release_dependents();
  wait_for_inputs();
  const int64_t row = blockIdx.x;
  const int64_t request = p.map.request(row);
  const int64_t columns = p.indices.columns;
  for (int64_t first = blockIdx.y * kTile + threadIdx.x; first < columns;
       first += gridDim.y * kTile) {
    int64_t indices[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      indices[i] = p.indices.row(row)[smaller(first + i * kThreads, columns - 1)];
    }
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int64_t column = first + i * kThreads;
      if (column < columns)
        p.slots.row(row).set(column, p.map.slot(row, request, indices[i], faults));
    }
  }
}

void enqueue_call(const Call& call, const MapIndicesParams& p) {
  const dim3 grid(p.rows, capped_outer_blocks(ceil_div(p.indices.columns, kTile)));
  launch<map_rows>(call, {grid, kThreads}, p, call.faults);
}

constexpr Kernel<MapIndicesParams> kKernels[] = {
    {"lookup", enqueue_call},
};

}  // namespace

KernelTable<MapIndicesParams> kernels() { return kKernels; }

WorkspaceSize workspace_size(const Device& /*device*/, const MapIndicesParams& /*p*/) { return {}; }

}  // namespace ixa::cuda::map_indices
