// ChooseCutoffs. A warp takes a row, and each lane keeps the best few of its share of the sample.
// A score that a lane drops can only lower the cutoff.
#include "impl/cuda/collectives/block.cuh"
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/index_select/shortlists.h"

namespace ixa::cuda::index_select {
namespace {

constexpr int kWarps = 8;
constexpr int kKept = 5;
constexpr int kInFlight = 16;  // A lane's loads.

// The rank_key of each of the lane's best scores, from the highest.
struct Bests {
  uint32_t keys[kKept] = {};

  __device__ __forceinline__ void add(uint32_t key) {
#pragma unroll
    for (uint32_t& kept : keys) {
      const uint32_t lower = min(kept, key);
      kept = max(kept, key);
      key = lower;
    }
  }

  // Over the warp.
  __device__ __forceinline__ int reaching(uint32_t key) const {
    int count = 0;
#pragma unroll
    for (const uint32_t kept : keys) count += kept >= key;
    return warp_total(count);
  }

  // Of the lanes' finite bests, so that no one outlier stretches the range up to it.
  __device__ __forceinline__ uint32_t second_highest() const {
    const uint32_t own = keys[0] < rank_key(kInfinity) ? keys[0] : 0;
    return __reduce_max_sync(kAllLanes, own < __reduce_max_sync(kAllLanes, own) ? own : 0);
  }

  // The lowest of the warp's best `rank`.
  __device__ __forceinline__ uint32_t of_rank(int rank) const {
    uint32_t cut = 0;
#pragma unroll 1
    for (uint32_t bit = 1U << 31; bit != 0; bit >>= 1) {
      const int count = reaching(cut | bit);
      if (count >= rank) cut |= bit;
      if (count == rank) break;
    }
    uint32_t lowest = UINT32_MAX;
#pragma unroll
    for (const uint32_t kept : keys) lowest = kept >= cut ? kept : lowest;
    return __reduce_min_sync(kAllLanes, lowest);
  }
};

__global__ void __launch_bounds__(kWarps* kWarp)
    choose_cutoffs(const __grid_constant__ ChooseCutoffs step, const Faults faults) {
  wait_for_inputs();
  release_dependents();
  const int64_t row = int64_t{blockIdx.x} * kWarps + warp_id();
  if (row >= step.rows) return;
  const int length = step.spans.at(row, faults).length;
  const int samples = length >= kShortestListed ? length >> kSampleBits : 0;
  const auto* sample = reinterpret_cast<const float*>(step.sample.row(row));
  Bests bests;
#pragma unroll 1
  for (int first = lane_id(); first < samples; first += kInFlight * kWarp) {
    float scores[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) scores[i] = sample[min(first + i * kWarp, samples - 1)];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      bests.add(first + i * kWarp < samples ? rank_key(scores[i]) : 0);
    }
  }
  const uint32_t cutoff = samples > 0 ? bests.of_rank(step.rank) : 0;
  const bool floods = bests.reaching(cutoff) > Shortlist::kCapacity / kSampleStep;
  const uint32_t high = bests.second_highest();
  if (lane_id() > 0) return;
  if (row == 0 && step.any_left != nullptr) *step.any_left = 0;
  step.lists[row].count = 0;
  step.lists[row].cutoff = score_of_rank_key(cutoff);
  step.lists[row].high = score_of_rank_key(high);
  const bool has_range = cutoff > kNegInfinityKey && cutoff < high;
  step.listed_lens[row] = has_range && !floods ? length : 0;
  step.left_lens[row] = length;
}

}  // namespace

void run_step(const Call& call, const ChooseCutoffs& step) {
  const auto blocks = static_cast<unsigned>(ceil_div(step.rows, kWarps));
  launch<choose_cutoffs>(call, {blocks, kWarps * kWarp, spreading_bytes(call.device, blocks, 0)},
                         step, call.faults);
}

}  // namespace ixa::cuda::index_select
