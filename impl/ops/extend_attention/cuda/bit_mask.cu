// Makes the bit mask, a block for each token. It marks a byte of shared memory for each position
// that the token sees, which needs no atomics and so costs the same however the picks cluster. Then
// it packs the bytes into bits.
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/extend_attention/cuda/plan.cuh"
#include "impl/ops/extend_attention/sight.h"

namespace ixa::cuda::extend_attention {
namespace {

constexpr int kThreads = BitMask::kSpanWords;  // Each packs one word of a span.
constexpr int kBlocksPerMultiprocessor = 9;
constexpr int kMarkedKeys = 4 * BitMask::kSpanKeys;  // At a time.
constexpr int kSpanChunks = BitMask::kSpanKeys / sizeof(uint4);

// Bytes that are 0 or 1, as bits.
__device__ __forceinline__ uint32_t pack_bytes(uint4 bytes) {
  const auto eight = [](uint32_t low, uint32_t high) {
    return (low + (high << 4)) * 0x01020408 >> 24;
  };
  return eight(bytes.x, bytes.y) | eight(bytes.z, bytes.w) << 8;
}

__device__ __forceinline__ void store_span(const BitMask& mask, int row, unsigned first,
                                           const uint4* marks) {
  const unsigned cell = threadIdx.x / BitMask::kCellWords;
  const uint32_t in_order =
      pack_bytes(marks[2 * threadIdx.x]) | pack_bytes(marks[2 * threadIdx.x + 1]) << 16;
  uint32_t word = 0;
#pragma unroll
  for (int i = 0; i < BitMask::kCellWords; ++i) {
    const uint32_t keys = __shfl_sync(kAllLanes, in_order, i, BitMask::kCellWords);
    word |= keys_of_lane(keys, lane_id()) << 8 * i;
  }
  mask.word(row, first + cell * BitMask::kCellKeys, threadIdx.x % BitMask::kCellWords) = word;
  // A warp has 8 cells, which are a byte of the summary.
  const uint32_t cells = __reduce_or_sync(kAllLanes, word != 0 ? 1U << cell % 8 : 0);
  if (lane_id() == 0) reinterpret_cast<uint8_t*>(&mask.summary_word(row, first))[cell / 8] = cells;
}

__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    mark_seen(const __grid_constant__ ExtendAttentionParams p, const __grid_constant__ Plan plan,
              const Faults faults) {
  __shared__ uint4 marks[kMarkedKeys / sizeof(uint4)];
  wait_for_inputs();
  release_dependents();
  const int64_t tokens = plan.totals->tokens;
  for (int64_t index = blockIdx.x; index < tokens; index += gridDim.x) {
    const int64_t b = find_request(plan, p.requests, &PlannedRequest::tokens_before, index);
    const ExtendRequest request = plan.requests[b].request;
    if (!request.has_new) continue;
    const int token =
        plan.tokens_of(request).begin + static_cast<int>(index - plan.requests[b].tokens_before);
    const int row = plan.mask_row(request, token);
    const Sight sight(p, request, b, token, faults);

    // An item reads this token's bits wherever one of its other tokens may have keys.
    const int near = plan.tiling.rows;
    const Interval read =
        keys_seen(p, request, max(token - near, 0), min(token + near, request.rows - 1));
    const unsigned begin = (request.prefix + read.begin) / BitMask::kSpanKeys * BitMask::kSpanKeys;
    const unsigned end = static_cast<unsigned>(request.prefix) + read.end;
    for (unsigned first = begin; first < end; first += kMarkedKeys) {
      const int spans = ceil_div(min(end - first, +kMarkedKeys), BitMask::kSpanKeys);
      __syncthreads();
      for (int i = threadIdx.x; i < spans * kSpanChunks; i += kThreads) marks[i] = {};
      __syncthreads();
      sight.for_each_seen<kThreads>(first, first + kMarkedKeys, threadIdx.x, [&](unsigned at) {
        reinterpret_cast<uint8_t*>(marks)[at - first] = 1;
      });
      __syncthreads();
      for (int span = 0; span < spans; ++span) {
        store_span(plan.mask, row, first + span * BitMask::kSpanKeys, marks + span * kSpanChunks);
      }
    }
  }
}

}  // namespace

void make_bit_mask(const Call& call, const ExtendAttentionParams& p, const Plan& plan) {
  launch<mark_seen>(
      call, {.grid = capped_blocks(plan.mask.rows), .threads = kThreads, .most_shared = true}, p,
      plan, call.faults);
}

}  // namespace ixa::cuda::extend_attention
