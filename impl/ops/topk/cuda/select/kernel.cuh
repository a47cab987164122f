// The top-k kernel. A team of blocks ranks one row, and each block takes a slice of it.
// docs/internals/kernels/topk.md has the design.
//
//   guess the row's extent                  while the kernel before this one still runs
//   wait for the inputs
//   warp 0: sample the row, and choose a binning     | every warp:
//   warp 1: confirm the guess, or start again        |   loads of the slice
//   warp 2: prepare the output                       |
//   repeat: bin and count the slice, and locate the threshold's bin with the team
//   until that bin holds one value, or few scores
//   list the slice's winners in order, and write them
//
//   barrier           arrives                    waits     guards
//   cluster, first    every block                all       the two below are initialised
//   totals_landed     each part's group totals   warp 0    the parts' histograms are complete
//   finalists_landed  the others' finalists      warp 0    Shared::finalists is complete
//   cluster, meet()   every part                 all       pivots and histograms between rounds
//   cluster, last     every part                 all       no block's shared memory is still in use
#pragma once

#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/topk/cuda/select/rounds.cuh"

namespace ixa::cuda::topk {

// Through a shuffle, so that the address stays in a register. Otherwise each use on sm_90 derives
// it again from a special register, which is slow to read.
template <int kThreads>
__device__ __forceinline__ Shared<kThreads>& block_shared() {
  extern __shared__ __align__(128) std::byte block_memory[];
  const uint32_t address = __shfl_sync(kAllLanes, shared_address(block_memory), 0);
  return *static_cast<Shared<kThreads>*>(__cvta_shared_to_generic(address));
}

// A row no longer than k wins whole.
template <DType kType, int kThreads>
__device__ __forceinline__ void write_every_index(const Block<kType, kThreads>& block) {
  const Slice<kType>& slice = block.slice;
  wait_for_copies<0>();
  __syncthreads();
  const RowWriter<kType> writer = block.writer();
#pragma unroll 1
  for (int index = slice.first_index() + thread_id(); index < slice.end_index();
       index += kThreads) {
    writer.winner(index, index);
  }
  writer.padding(slice.length, block.p.k, block.team.rank * kThreads,
                 block.team.parts() * kThreads);
}

template <DType kType, int kThreads>
__global__ void __launch_bounds__(kThreads, kResidentThreads / kThreads)
    select_rows(const __grid_constant__ Plan plan, const __grid_constant__ RankingParams p,
                const __grid_constant__ Faults faults) {
  Shared<kThreads>& shared = block_shared<kThreads>();
  const int warp = warp_id();
  const uint32_t team_number = blockIdx.x >> plan.team_bits;
  if (p.skips_negative_lens) [[unlikely]] {
    wait_for_inputs();
    if (p.spans.lens[team_number] < 0) return;
  }
  ExtentReader extents(p, plan, team_number);
  if (warp == 1) extents.aim();
  const int32_t guessed_word = extents.fetch();
  Team<kThreads> team(shared, plan);
  shared.clear_histogram();
  shared.finalists[threadIdx.x] = {};
  bool sound = true;
  if (warp == 1) {
    Extent guess;
    sound = extents.guess(guessed_word, guess);
    if (lane_id() == 0) shared.extent = guess;
  }
  __syncthreads();

  Slice<kType> slice;
  Reading<kType, kThreads, kQuickBatch> reading;
  bool joined;
#pragma unroll 1
  for (bool guessing = true;; guessing = false) {
    const int length = shared.extent.length;
    const std::byte* row = p.scores.row(team_number >> plan.segment_bits);
    joined = team.join(length, plan);
    slice = Slice<kType>::of(row + int64_t{shared.extent.column} * size_of(kType), length,
                             team.rank, team.part_bits);
    const bool samples = joined && length > p.k;
    reading.aim(slice, slice.begin, samples ? slice.end : slice.begin);
    Sample<kType> sample(slice);
    if (guessing) {
      team.finish_forming(plan);
      wait_for_inputs();
    }

    if (warp == 0 && samples) sample.draw();
    const int32_t word = extents.fetch();
    __syncthreads();  // Loads return in order, so those above must go first.
    reading.start_loads(slice);
    if (!plan.releases_late) release_dependents();
    if (warp == 0) {
      const LinearBinning opening = samples ? sample.opening(p.k) : LinearBinning{};
      if (lane_id() == 0) shared.opening = opening;
    } else if (warp == 1) {
      const bool wrong = __any_sync(kAllLanes, word != guessed_word) || !sound;
      if (lane_id() == 0) shared.guess_was_wrong = guessing && wrong;
    } else if (warp == 2 && joined && length > 0) {
      shared.output.prepare(p, plan, team_number, shared.extent, slice);
    }
    __syncthreads();
    if (!shared.guess_was_wrong) [[likely]] {
      break;
    }
    wait_for_copies<0>();
    if (thread_id() == 0) shared.extent = extents.read(faults);
    __syncthreads();
  }
  if (plan.segment_bits > 0) [[unlikely]] {
    if (thread_id() == 0 && team_number % (1 << plan.segment_bits) == 0) {
      plan.compact_lens[team_number >> plan.segment_bits] = shared.extent.compact_length;
    }
    if (slice.length == 0) return;
  }
  if (!joined) return;

  const Block<kType, kThreads> block = {p, plan, faults, shared, team, slice};
  if (slice.length <= (p.drop_neg_inf ? 0 : p.k)) return write_every_index(block);
  Rounds(block).run(reading, shared.opening);
  team.leave();
}

inline LaunchShape launch_shape(const RankingParams& p, const Plan& plan) {
  return {static_cast<unsigned>(p.rows << (plan.team_bits + plan.segment_bits)),
          static_cast<unsigned>(plan.threads), shared_bytes(plan), 1 << plan.team_bits};
}

namespace {  // As launch() is.

template <int kThreads>
void launch_blocks(const Call& call, const RankingParams& p, const Plan& plan) {
  const LaunchShape shape = launch_shape(p, plan);
  switch (p.scores.dtype) {
    case DType::kF16:
      return launch<select_rows<DType::kF16, kThreads>>(call, shape, plan, p, call.faults);
    case DType::kBF16:
      return launch<select_rows<DType::kBF16, kThreads>>(call, shape, plan, p, call.faults);
    default:
      return launch<select_rows<DType::kF32, kThreads>>(call, shape, plan, p, call.faults);
  }
}

}  // namespace
}  // namespace ixa::cuda::topk
