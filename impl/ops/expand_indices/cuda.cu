// The grid is (row, part of the columns). Each block scans the lengths of the row's ranges, a tile
// at a time, and then gives a thread to each of its columns that the tile covers.
#include "impl/cuda/collectives/block.cuh"
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/expand_indices/params.h"

namespace ixa::cuda::expand_indices {
namespace {

constexpr int kColumnsEach = 8;  // For a thread, before the columns are divided among more blocks.

template <int kThreads>
struct Tile {
  int64_t before[kThreads];  // The positions that the tile's earlier ranges list.
  int first[kThreads];

  // The position that the tile lists as its number `i`.
  __device__ __forceinline__ int position(int64_t i, const Divisor& block_size) const {
    // Unless an earlier range is short, the owner is known.
    int owner = smaller<int64_t>(block_size.quotient(i), kThreads - 1);
    if (owner + 1 < kThreads && before[owner + 1] <= i) {
      owner = 0;
#pragma unroll
      for (int step = kThreads / 2; step > 0; step /= 2) {
        if (before[owner + step] <= i) owner += step;
      }
    }
    return first[owner] + static_cast<int>(i - before[owner]);
  }
};

template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    expand_rows(const __grid_constant__ ExpandIndicesParams p, const Faults faults) {
  __shared__ Tile<kThreads> tile;
  __shared__ int64_t warp_totals[kThreads / kWarp];
  const int64_t row = blockIdx.x;
  const int64_t own = blockIdx.y * kThreads + threadIdx.x;
  const int64_t step = gridDim.y * kThreads;
  release_dependents();
  wait_for_inputs();
  const auto fetch_block = [&](int64_t j) {
    return j < p.blocks.columns ? p.blocks.row(row).fetch(j) : FetchedInt{-1};
  };
  FetchedInt block = fetch_block(threadIdx.x);
  const int64_t request = p.map.request(row);
  const int length = p.length(row, faults);

  int64_t count = 0;
  for (int64_t done = 0; done < p.blocks.columns; done += kThreads) {
    const PositionRange range = p.block_range(block.value(), length);
    block = fetch_block(done + kThreads + threadIdx.x);
    const PrefixSum<int64_t> sum = block_prefix_sum(int64_t{range.count}, warp_totals);
    tile.before[threadIdx.x] = sum.before;
    tile.first[threadIdx.x] = range.first;
    __syncthreads();
    for (int64_t i = own; i < smaller(sum.total, p.k - count); i += step) {
      p.write(row, request, count + i, tile.position(i, p.block_size), faults);
    }
    count += sum.total;
  }
  const PositionRange last = p.last_range(length);
  for (int64_t i = own; i < p.k - count; i += step) {
    p.write(row, request, count + i, i < last.count ? last.first + static_cast<int>(i) : -1,
            faults);
  }
  if (own == 0) p.write_count(row, count + last.count, faults);
}

template <int kThreads>
void enqueue_blocks(const Call& call, const ExpandIndicesParams& p) {
  const unsigned parts = capped_outer_blocks(ceil_div(larger(p.k, 1), kThreads * kColumnsEach));
  launch<expand_rows<kThreads>>(call, {dim3(p.rows, parts), kThreads}, p, call.faults);
}

void enqueue_call(const Call& call, const ExpandIndicesParams& p) {
  constexpr int kFew = 128;
  constexpr int kMany = 512;
  const bool short_rows = larger<int64_t>(p.k, p.blocks.columns) <= 2 * kFew;
  short_rows ? enqueue_blocks<kFew>(call, p) : enqueue_blocks<kMany>(call, p);
}

constexpr Kernel<ExpandIndicesParams> kKernels[] = {
    {"scan", enqueue_call},
};

}  // namespace

KernelTable<ExpandIndicesParams> kernels() { return kKernels; }

WorkspaceSize workspace_size(const Device& /*device*/, const ExpandIndicesParams& /*p*/) {
  return {};
}

}  // namespace ixa::cuda::expand_indices
