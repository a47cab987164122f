// The steps of blocks.h. A row has the thread blocks of one blockIdx.x.
#include "impl/ops/topk/blocks.h"

#include <cuda/std/bit>

#include "impl/cuda/collectives/block.cuh"
#include "impl/cuda/runtime/launch.cuh"

namespace ixa::cuda::topk {
namespace {

constexpr int kThreads = 256;
constexpr int kListThreads = 1024;
constexpr int kWordsEach = 4;  // Of the bitmap, for each thread.
constexpr int kWindow = kListThreads * kWordsEach * 32;

// The threads of a row stride over its items, so a short row in a wide matrix costs little.
dim3 row_grid(const Device& device, int64_t rows, int64_t items) {
  constexpr int kBlocksPerMultiprocessor = 8;
  const int64_t wanted = ceil_div(int64_t{kBlocksPerMultiprocessor} * device.multiprocessors, rows);
  return {static_cast<unsigned>(rows),
          capped_outer_blocks(larger<int64_t>(smaller(wanted, ceil_div(items, kThreads)), 1))};
}

__device__ __forceinline__ int64_t thread_in_row() {
  return int64_t{blockIdx.y} * kThreads + threadIdx.x;
}

__device__ __forceinline__ int64_t threads_in_row() { return int64_t{gridDim.y} * kThreads; }

// 2^lane_bits adjacent lanes share a block of scores. fmaxf passes over NaN.
__global__ void __launch_bounds__(kThreads)
    pool_blocks(const __grid_constant__ PoolBlocks step, int lane_bits, const Faults faults) {
  wait_for_inputs();
  release_dependents();
  const TopkParams& p = step.p;
  const int64_t row = blockIdx.x;
  const RowSpan span = p.spans.at(row, faults);
  const int blocks = blocks_in(span.length, p.block_size);
  if (thread_in_row() == 0) step.count(row, blocks);
  const int lanes = 1 << lane_bits;
  const int64_t threads = round_up(int64_t{blocks} << lane_bits, kWarp);
  for (int64_t thread = thread_in_row(); thread < threads; thread += threads_in_row()) {
    const int64_t block = thread >> lane_bits;
    const int64_t begin = block * p.block_size.value;
    const int64_t end = smaller<int64_t>(begin + p.block_size.value, span.length);
    const int lane = lane_id() & (lanes - 1);
    float best = bits_as<float>(kF32NanBits);
#pragma unroll 4
    for (int64_t i = begin + lane; i < end; i += lanes) {
      best = fmaxf(best, load_float(p.first_score(row, span), p.scores.dtype, i));
    }
    for (int distance = 1; distance < lanes; distance *= 2) {
      best = fmaxf(best, __shfl_xor_sync(kAllLanes, best, distance));
    }
    if (lane == 0 && block < blocks) store_float(step.best.row(row), DType::kF32, block, best);
  }
}

__global__ void __launch_bounds__(kWarp) append_kept(const __grid_constant__ AppendKept step) {
  wait_for_inputs();
  release_dependents();
  const int64_t row = blockIdx.x;
  const int winners = step.winners(row);
  __syncwarp();
  for (int i = lane_id(); winners + i < step.blocks.columns; i += kWarp) {
    step.blocks.row(row).set(winners + i, step.entry(row, i));
  }
}

// Sorts through a bitmap, which covers kWindow blocks at a time.
__global__ void __launch_bounds__(kListThreads)
    list_candidates(const __grid_constant__ ListCandidates step, const Faults faults) {
  __shared__ uint32_t bitmap[kListThreads * kWordsEach];
  __shared__ int warp_totals[kListThreads / kWarp];
  wait_for_inputs();
  release_dependents();
  const int64_t row = blockIdx.x;
  const int length = step.spans.at(row, faults).length;
  const int blocks = blocks_in(length, step.list.block_size);
  const IntVector candidates = step.candidates.row(row);
  int32_t* listed = step.list.blocks + row * step.list.columns;
  uint32_t* words = bitmap + threadIdx.x * kWordsEach;
  int count = 0;
  for (int first = 0; first < blocks; first += kWindow) {
    for (int i = 0; i < kWordsEach; ++i) words[i] = 0;
    __syncthreads();
    for (int64_t i = threadIdx.x; i < step.candidates.columns; i += kListThreads) {
      const int64_t block = candidates[i];
      if (block < first || block >= min(first + kWindow, blocks)) continue;
      atomicOr(&bitmap[(block - first) / 32], 1U << block % 32);
    }
    __syncthreads();
    int own = 0;
    for (int i = 0; i < kWordsEach; ++i) own += __popc(words[i]);
    const PrefixSum<int> prefix = block_prefix_sum(own, warp_totals);
    int at = count + prefix.before;
    for (int i = 0; i < kWordsEach; ++i) {
      const int base = first + (static_cast<int>(threadIdx.x) * kWordsEach + i) * 32;
      for (uint32_t bits = words[i]; bits != 0; bits &= bits - 1) {
        listed[at++] = base + __ffs(bits) - 1;
      }
    }
    count += prefix.total;
  }
  __syncthreads();
  if (threadIdx.x == 0) step.finish(row, length, count, count > 0 ? listed[count - 1] : 0);
}

__global__ void __launch_bounds__(kThreads)
    gather_candidates(const __grid_constant__ GatherCandidates step) {
  wait_for_inputs();
  release_dependents();
  const int64_t row = blockIdx.x;
  const int length = step.list.lens[row];
  const std::byte* scores = step.p.first_score(row, step.p.spans.at(row, Faults{}));
  for (int64_t i = thread_in_row(); i < length; i += threads_in_row()) step.copy(row, scores, i);
}

__global__ void __launch_bounds__(kThreads)
    place_winners(const __grid_constant__ PlaceWinners step, const Faults faults) {
  wait_for_inputs();
  release_dependents();
  const int64_t row = blockIdx.x;
  const int64_t request = step.p.spans.at(row, Faults{}).request;
  for (int64_t i = thread_in_row(); i < step.p.k; i += threads_in_row()) {
    step.place(row, request, i, faults);
  }
}

}  // namespace

void run_step(const Call& call, const PoolBlocks& step) {
  const TopkParams& p = step.p;
  // A lane reads about four scores, or more of a block that is longer than a warp's share.
  const int size_bits = ::cuda::std::bit_width(static_cast<uint64_t>(p.block_size.value)) - 1;
  const int lane_bits = larger(0, smaller(size_bits - 2, 5));
  const int64_t blocks = blocks_in(static_cast<int>(p.spans.max_length), p.block_size);
  launch<pool_blocks>(call, {row_grid(call.device, p.rows, blocks << lane_bits), kThreads}, step,
                      lane_bits, call.faults);
}

void run_step(const Call& call, const AppendKept& step) {
  launch<append_kept>(call, {static_cast<unsigned>(step.rows), kWarp}, step);
}

void run_step(const Call& call, const ListCandidates& step) {
  launch<list_candidates>(call, {static_cast<unsigned>(step.rows), kListThreads}, step,
                          call.faults);
}

void run_step(const Call& call, const GatherCandidates& step) {
  launch<gather_candidates>(call, {row_grid(call.device, step.p.rows, step.list.width), kThreads},
                            step);
}

void run_step(const Call& call, const PlaceWinners& step) {
  launch<place_winners>(call, {row_grid(call.device, step.p.rows, step.p.k), kThreads}, step,
                        call.faults);
}

}  // namespace ixa::cuda::topk
