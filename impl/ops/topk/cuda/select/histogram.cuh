// The search of a team's histograms for the bin of the k-th highest score.
#pragma once

#include "impl/ops/topk/cuda/select/team.cuh"

namespace ixa::cuda::topk {

// The totals of the lower and the upper of two adjacent groups of kWarp bins.
__device__ __forceinline__ int2 total_pair(const int* histogram, uint32_t pair) {
  constexpr int kVectors = kWarp / 4;  // In a group.
  asm volatile("" : "+r"(pair));  // Hoisted from a loop of rounds, the addresses would be spilled.
  const int4* vectors = reinterpret_cast<const int4*>(histogram) + pair * 2 * kVectors;
  int totals[2] = {};
#pragma unroll
  for (int i = 0; i < 2 * kVectors; ++i) {
    const int4 bins = vectors[i ^ pair % kVectors];  // Adjacent lanes start in different banks.
    totals[i / kVectors] += bins.x + bins.y + bins.z + bins.w;
  }
  return {totals[0], totals[1]};
}

// warp_inclusive_sum for a warp that runs alone: more shuffles, but in three steps, not five.
__device__ __forceinline__ int quick_inclusive_sum(int value) {
#pragma unroll
  for (int step = 1; step < kWarp; step *= 4) {
    const int own = value;
#pragma unroll
    for (int distance = step; distance < min(4 * step, kWarp); distance += step) {
      const int earlier = __shfl_up_sync(kAllLanes, own, distance);
      value += lane_id() >= distance ? earlier : 0;
    }
  }
  return value;
}

// A count for each part, added up.
template <int kParts>
struct PartSums {
  int before[kParts];
  int total = 0;

  __device__ __forceinline__ void add(int part, int count) {
    before[part] = total;
    total += count;
  }

  // before[rank], by halving, so that the array stays in registers.
  template <int kFirst = 0, int kCount = kParts>
  __device__ __forceinline__ int before_part(int rank) const {
    if constexpr (kCount == 1) {
      return before[kFirst];
    } else {
      const int low = before_part<kFirst, kCount / 2>(rank);
      const int high = before_part<kFirst + kCount / 2, kCount / 2>(rank);
      return (rank & kCount / 2) != 0 ? high : low;
    }
  }
};

// By one warp, whose lanes run from the highest pair of groups, and then bin, to the lowest. The
// parts exchange only a total for each group, and then read the one group that matters.
template <int kBits = 0, int kThreads, typename HoldsOneValue>
__device__ __forceinline__ void search_histograms(const Team<kThreads>& team,
                                                  Shared<kThreads>& shared, int2 own_totals,
                                                  int wanted, int round,
                                                  HoldsOneValue holds_one_value) {
  if constexpr (kBits < Team<kThreads>::kMaxBits) {
    if (team.part_bits > kBits) {
      return search_histograms<kBits + 1>(team, shared, own_totals, wanted, round, holds_one_value);
    }
  }
  constexpr int kParts = 1 << kBits;
  if constexpr (kParts > 1) team.template share_totals<kParts>(own_totals, round);
  PartSums<kParts> lower;
  PartSums<kParts> upper;
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    const int2 totals = kParts == 1 ? own_totals : shared.group_totals[part][lane_id()];
    lower.add(part, totals.x);
    upper.add(part, totals.y);
  }
  const int through_pair = quick_inclusive_sum(lower.total + upper.total);
  const bool upper_passed = through_pair - lower.total < wanted;
  const bool lower_passed = through_pair < wanted;
  const int bin = kBins - 1 - warp_total(upper_passed + lower_passed) * kWarp - lane_id();

  int counts[kParts];
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    counts[part] = kParts == 1 ? shared.histogram[bin] : team.read(shared.histogram + bin, part);
  }
  const auto passed = [&](int of_lower, int of_upper) {
    return (lower_passed ? of_lower : 0) + (upper_passed ? of_upper : 0);
  };
  const int higher = warp_total(passed(lower.total, upper.total));
  const int higher_before = passed(lower.before_part(team.rank), upper.before_part(team.rank));
  const bool one_value = holds_one_value(bin);
  PartSums<kParts> inside;
#pragma unroll
  for (int part = 0; part < kParts; ++part) inside.add(part, counts[part]);
  const int through_bin = higher + quick_inclusive_sum(inside.total);
  const int inside_before = inside.before_part(team.rank);
  const int above_before =
      kParts == 1 ? 0 : warp_total(higher_before + (through_bin < wanted ? inside_before : 0));
  const int above = through_bin - inside.total;
  if (above < wanted && wanted <= through_bin) {
    shared.located = {bin, above, inside.total, one_value, above_before, inside_before};
  }
}

// Finds the bin of the team's `wanted`-th highest score, which must exist. Rounds count from 0.
template <int kThreads, typename HoldsOneValue>
__device__ __forceinline__ Located locate(const Team<kThreads>& team, Shared<kThreads>& shared,
                                          int wanted, int round, HoldsOneValue holds_one_value) {
  static_assert(kBins == 2 * kWarp * kWarp, "a lane searches two groups");
  const bool searches = __all_sync(kAllLanes, thread_id() < kWarp);
  __syncthreads();
  if (searches) {
    const int2 totals = total_pair(shared.histogram, kWarp - 1 - lane_id());
    search_histograms(team, shared, totals, wanted, round, holds_one_value);
  }
  __syncthreads();
  return shared.located;
}

}  // namespace ixa::cuda::topk
