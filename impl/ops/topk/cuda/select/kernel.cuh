// The top-k kernel, for a team of one block or of a cluster. docs/internals/kernels/topk.md has the
// design.
#pragma once

#include <cuda/std/bit>

#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/topk/cuda/select/binned.cuh"
#include "impl/ops/topk/cuda/select/radix.cuh"

namespace ixa::cuda::topk {

// Blocks that must share SMs split a row only until its slices are this short.
inline constexpr int kLongSliceBits = 14;
// With SMs to spare, a row that leaves some of its team idle has slices up to this long.
inline constexpr int kShortSlice = 8192;

// A row of this length uses the first 2^result blocks of its team. Exchanges grow dearer with each
// block, so the best number goes as the length's square root: 2 at 4K, and 16 at 128K.
IXA_INLINE int part_bits_for(int length, const Plan& plan) {
  constexpr int kSoloLength = 2048;
  if (length <= kSoloLength) return 0;
  const int bits = ::cuda::std::bit_width(static_cast<uint32_t>(length - 1));
  return larger(smaller((bits - 9) >> 1, plan.spare_bits),
                smaller(bits - kLongSliceBits, plan.team_bits));
}

// Through a shuffle, so that the address stays in a register. Otherwise each use on sm_90 derives
// it again from a special register, which is slow to read.
__device__ __forceinline__ Shared& block_shared() {
  extern __shared__ Shared block_memory[];
  const uint32_t address = __shfl_sync(kAllLanes, shared_address(block_memory), 0);
  return *static_cast<Shared*>(__cvta_shared_to_generic(address));
}

template <DType kType, typename Team>
__global__ void __launch_bounds__(kThreads, 2)
    select_rows(const __grid_constant__ Plan plan, const __grid_constant__ RankingParams p,
                const __grid_constant__ Faults faults) {
  Shared& shared = block_shared();
  const int64_t row = blockIdx.x >> plan.team_bits;
  const SpanReader span_reader(p.spans, row);
  const std::byte* scores = p.scores.row(row);
  settle(scores);
  shared.thread_bins() = {};
  shared.candidates[threadIdx.x] = 0;
  Team team(shared, plan);
  wait_for_inputs();
  release_dependents();  // A kernel that starts any earlier than this runs slower.

  const RowSpan span = span_reader.read(faults, row);
  if (!team.join(span.length, plan)) return;
  const Slice<kType> slice(scores + (p.starts_are_columns ? span.start * size_of(kType) : 0),
                           span.length, team.rank, team.part_bits);
  const auto prepare_output = [&](int warp) {
    shared.output.prepare(p, row, span.request, slice, warp);
  };

  if (span.length > p.k && plan.codes > 0) {
    if (BinnedSelection(p, plan, team, shared, slice).run(faults, prepare_output)) return;
    wait_for_copies<0>();
  }
  prepare_output(warp_id());
  wait_for_copies<0>();
  __syncthreads();
  const RowWriter writer(shared.output, slice, faults);
  if (span.length > (p.drop_neg_inf ? 0 : p.k)) {
    return RadixSelection(p, team, shared, slice).run(writer);
  }
#pragma unroll 1
  for (int index = slice.first_index() + thread_id(); index < slice.end_index();
       index += kThreads) {
    writer.winner(index, index);
  }
  writer.padding(span.length, p.k, team.rank, team.parts());
}

namespace {  // As launch() is.

template <typename Team>
void launch_teams(const Call& call, const RankingParams& p, const Plan& plan) {
  const LaunchShape shape = {static_cast<unsigned>(p.rows << plan.team_bits), kThreads,
                             shared_bytes(plan.codes, p.k), 1 << plan.team_bits};
  switch (p.scores.dtype) {
    case DType::kF16:
      return launch<select_rows<DType::kF16, Team>>(call, shape, plan, p, call.faults);
    case DType::kBF16:
      return launch<select_rows<DType::kBF16, Team>>(call, shape, plan, p, call.faults);
    default:
      return launch<select_rows<DType::kF32, Team>>(call, shape, plan, p, call.faults);
  }
}

}  // namespace

// sm_90a: a cluster for each row.
void launch_clusters(const Call& call, const RankingParams& p, const Plan& plan);

}  // namespace ixa::cuda::topk
