// A block copies one tile of one row of one source, in the widest units that its alignment allows.
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/gather_rows/params.h"

namespace ixa::cuda::gather_rows {
namespace {

constexpr int kThreads = 256;
constexpr int kPerThread = 4;  // Loads in flight.
constexpr int kTile = kThreads * kPerThread;
// A row of more tiles is walked in steps, so that all pairs fit along one axis of the grid.
constexpr int kMaxTiles = 1024;

struct PairPlan {
  int64_t run_units = 0;
  int64_t row_units = 0;
  int unit_bytes = 0;
  int first_tile = INT32_MAX;
  int tiles = 0;
};

struct Plan {
  PairPlan pairs[GatherRowsParams::kMaxPairs];
};

// `source` is null for a row of zeros.
template <typename Unit>
__device__ __forceinline__ void copy_tiles(const GatherPair& pair, const PairPlan& plan,
                                           const std::byte* source, std::byte* output) {
  const int64_t first = (blockIdx.y - plan.first_tile) * kTile + threadIdx.x;
#pragma unroll 1
  for (int64_t unit = first; unit < plan.row_units; unit += plan.tiles * kTile) {
    if (pair.dims == 0) {
      Unit units[kPerThread] = {};
      const int count = smaller<int64_t>(plan.row_units - unit, kTile);
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        if (i * kThreads >= count || source == nullptr) break;
        units[i] = reinterpret_cast<const Unit*>(source)[unit + i * kThreads];
      }
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        if (i * kThreads < count) reinterpret_cast<Unit*>(output)[unit + i * kThreads] = units[i];
      }
      continue;
    }
#pragma unroll 1
    for (int64_t at = unit; at < smaller(unit + kTile, plan.row_units); at += kThreads) {
      const GatherPair::Offsets run = pair.piece(at / plan.run_units);
      const int64_t within = at % plan.run_units * sizeof(Unit);
      store(output + run.output + within,
            source != nullptr ? load<Unit>(source + run.source + within) : Unit{});
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    gather(const __grid_constant__ GatherRowsParams p, const __grid_constant__ Plan plans,
           const Faults faults) {
  int number = 0;
#pragma unroll
  for (int i = 1; i < GatherRowsParams::kMaxPairs; ++i) {
    number += static_cast<int>(blockIdx.y) >= plans.pairs[i].first_tile;
  }
  const GatherPair& pair = p.pairs[number];
  const PairPlan& plan = plans.pairs[number];
  const int64_t row = blockIdx.x;
  std::byte* output = pair.output + row * pair.output_row_stride;
  release_dependents();
  wait_for_inputs();

  const int64_t index = p.indices[row];
  const std::byte* source = faults.in_range(index, pair.source_rows, Fault::kPosition, row)
                                ? pair.source + index * pair.source_row_stride
                                : nullptr;
  switch (plan.unit_bytes) {
    case sizeof(uint4):
      return copy_tiles<uint4>(pair, plan, source, output);
    case sizeof(uint32_t):
      return copy_tiles<uint32_t>(pair, plan, source, output);
    default:
      return copy_tiles<uint8_t>(pair, plan, source, output);
  }
}

int unit_bytes(const GatherPair& pair) {
  int64_t sizes = pair.run_bytes | pair.source_row_stride | pair.output_row_stride;
  for (int d = 0; d < pair.dims; ++d) sizes |= pair.source_stride[d] | pair.output_stride[d];
  for (const int bytes : {sizeof(uint4), sizeof(uint32_t)}) {
    if (all_aligned(bytes, pair.source, sizes) && all_aligned(bytes, pair.output)) return bytes;
  }
  return 1;
}

void enqueue_call(const Call& call, const GatherRowsParams& p) {
  Plan plans;
  int tiles = 0;
  for (int i = 0; i < p.pair_count; ++i) {
    PairPlan& plan = plans.pairs[i];
    plan.unit_bytes = unit_bytes(p.pairs[i]);
    plan.run_units = p.pairs[i].run_bytes / plan.unit_bytes;
    plan.row_units = plan.run_units * p.pairs[i].pieces();
    plan.first_tile = tiles;
    plan.tiles = smaller<int64_t>(ceil_div(plan.row_units, kTile), kMaxTiles);
    tiles += plan.tiles;
  }
  launch<gather>(call, {dim3(p.rows, tiles), kThreads}, p, plans, call.faults);
}

constexpr Kernel<GatherRowsParams> kKernels[] = {
    {"copy", enqueue_call},
};

}  // namespace

KernelTable<GatherRowsParams> kernels() { return kKernels; }

WorkspaceSize workspace_size(const Device& /*device*/, const GatherRowsParams& /*p*/) { return {}; }

}  // namespace ixa::cuda::gather_rows
