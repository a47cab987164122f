// A thread lists one part of a range: a few positions, which usually share a page. A scan of the
// parts' lengths gives each its column. The grid is (row, share of the parts), and each share scans
// all of them.
#include <bit>

#include "impl/cuda/collectives/block.cuh"
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/expand_indices/params.h"

namespace ixa::cuda::expand_indices {
namespace {

constexpr int kPart = 4;  // Positions, unless a block of them would then fill more than a tile.

template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    expand_rows(const __grid_constant__ ExpandIndicesParams p, const Faults faults,
                const int part_shift, const int part_size) {
  __shared__ int64_t warp_totals[2][kThreads / kWarp];
  const int64_t row = blockIdx.x;
  const auto fetch_block = [&](int64_t tile) {
    const int64_t j = (tile * kThreads + threadIdx.x) >> part_shift;
    return j < p.blocks.columns ? p.blocks.row(row).fetch(j) : FetchedInt{-1};
  };
  release_dependents();
  wait_for_inputs();
  FetchedInt block = fetch_block(0);
  const int64_t request = p.map.request(row);
  const int length = p.length(row, faults);

  int64_t count = 0;
  for (int64_t tile = 0, turn = 0; tile * kThreads < p.blocks.columns << part_shift; ++tile) {
    const PositionRange part =
        p.block_range(block.value(), length).part(threadIdx.x & ((1 << part_shift) - 1), part_size);
    block = fetch_block(tile + 1);
    const PrefixSum<int64_t> sum = block_prefix_sum(int64_t{part.count}, warp_totals[tile % 2]);
    if (turn == blockIdx.y) p.write_range(row, request, count + sum.before, part, faults);
    if (++turn == gridDim.y) turn = 0;
    count += sum.total;
  }
  const int own = blockIdx.y * kThreads + threadIdx.x;
  const int step = gridDim.y * kThreads;
  const PositionRange last = p.last_range(length);
  for (int i = own; int64_t{i} * kPart < smaller<int64_t>(last.count, p.k); i += step) {
    p.write_range(row, request, count + i * kPart, last.part(i, kPart), faults);
  }
  count += last.count;
  for (int64_t column = count + own; column < p.k; column += step) p.write_padding(row, column);
  if (own == 0) p.write_count(row, count, faults);
}

template <int kThreads>
void enqueue_blocks(const Call& call, const ExpandIndicesParams& p) {
  constexpr int kPartsEach = 2;  // For a thread, before a row has more shares.
  const auto parts = static_cast<unsigned>(ceil_div(p.block_size.value, kPart));
  const int part_shift = std::bit_width(smaller<unsigned>(parts, kThreads) - 1);
  const int part_size = ceil_div(p.block_size.value, 1 << part_shift);
  const unsigned shares =
      capped_outer_blocks(ceil_div(larger(p.k, 1), kThreads * kPart * kPartsEach));
  launch<expand_rows<kThreads>>(call, {dim3(p.rows, shares), kThreads}, p, call.faults, part_shift,
                                part_size);
}

void enqueue_call(const Call& call, const ExpandIndicesParams& p) {
  constexpr int kFew = 128;
  constexpr int kMany = 512;
  p.k <= kFew* kPart ? enqueue_blocks<kFew>(call, p) : enqueue_blocks<kMany>(call, p);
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
