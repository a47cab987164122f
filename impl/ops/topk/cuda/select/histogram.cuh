// The histogram that both ways of selecting fill, and the search of it by a row's team of blocks.
//
// A team is parts() blocks, each with a slice and a histogram of its own. A round is: fill the
// histogram, locate(), any publish(), report(), end_round().
#pragma once

#include "impl/cuda/collectives/block.cuh"
#include "impl/ops/topk/cuda/select/output.cuh"

namespace ixa::cuda::topk {

inline constexpr int kBinBits = 11;
inline constexpr int kBins = 1 << kBinBits;
inline constexpr int kGroups = kBins / kWarp;  // Of adjacent bins.
inline constexpr int kMaxPartBits = 4;
inline constexpr int kMaxParts = 1 << kMaxPartBits;
// The scores of the threshold's bin are ranked pairwise, so more would cost more than radix select.
inline constexpr int kMaxCandidates = 512;

static_assert(kGroups == 4 * kWarps && kGroups == 2 * kWarp, "a warp adds up 4, a lane searches 2");

// The bin that holds the wanted score.
struct alignas(16) Located {
  int bin;
  int above;          // The row's scores in higher bins,
  int inside;         // in this one,
  int inside_before;  // and in this one in the slices before the block's.
};

// A score's bin is saturate(score * scale + offset) * (kBins - 1), rounded.
struct alignas(8) Binning {
  float scale;
  float offset;
};

// What the host settles from the shapes.
struct Plan {
  int team_bits = 0;   // A row has 2^team_bits blocks,
  int spare_bits = 0;  // of which 2^spare_bits could have an SM each.
  int codes = 0;       // That shared memory holds; 0 leaves only radix select.
};

struct alignas(128) Shared {
  int histogram[kBins];
  int4 group_totals[kMaxParts][kWarps];
  uint64_t candidates[kMaxCandidates];
  uint32_t losers[kMaxCandidates];
  int warp_totals[kWarps];
  int reports[kMaxParts];
  uint64_t mailboxes[2];
  Binning binning;
  Located located;
  RowOutput output;

  __device__ __forceinline__ int4& thread_bins() {
    return reinterpret_cast<int4*>(histogram)[threadIdx.x];
  }
};

// One block takes the whole row.
class SoloTeam {
 public:
  static constexpr int rank = 0;
  static constexpr int part_bits = 0;

  __device__ __forceinline__ SoloTeam(Shared& shared, const Plan& /*plan*/) : shared_(shared) {}

  __device__ __forceinline__ static int parts() { return 1; }
  // Whether this block has a slice of a row of this length.
  __device__ __forceinline__ bool join(int /*length*/, const Plan& /*plan*/) const { return true; }

  // When it returns, warp 0 can see the totals of every block.
  __device__ __forceinline__ void share_group_totals(int4 totals) const {
    if (lane_id() == 0) shared_.group_totals[0][threadIdx.x / kWarp] = totals;
    __syncthreads();
  }
  __device__ __forceinline__ int read_bin(int /*part*/, int bin) const {
    return shared_.histogram[bin];
  }
  // Gives the team the candidates that a warp has just written: [first, end) in each lane.
  __device__ __forceinline__ void publish(int /*first*/, int /*end*/) const {}
  // Gives the team a count, and leave to reuse or abandon their histograms.
  __device__ __forceinline__ void report(int /*count*/) const {}
  // A barrier, after which the reports and the other blocks' candidates are here.
  __device__ __forceinline__ void end_round(int /*foreign_candidates*/) const { __syncthreads(); }
  // A barrier over the whole team, which fences only within each block.
  __device__ __forceinline__ void meet() const { __syncthreads(); }
  // The halves of a barrier after the last round, so that no block ends while it is in use.
  __device__ __forceinline__ void start_leaving() const {}
  __device__ __forceinline__ void leave() const {}
  // The sum of the counts that the earlier blocks reported.
  __device__ __forceinline__ int reported_before() const { return 0; }

 private:
  Shared& shared_;
};

// By one warp, whose lanes run from the highest groups, and then bins, to the lowest.
template <int kParts, typename Team>
__device__ __forceinline__ void search_histograms(const Team& team, Shared& shared, int wanted) {
  const int from_top = kWarp - 1 - lane_id();
  int upper = 0;
  int lower = 0;
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    const int2 totals = reinterpret_cast<const int2*>(shared.group_totals[part])[from_top];
    lower += totals.x;
    upper += totals.y;
  }
  const int through_pair = warp_inclusive_sum(upper + lower);
  const bool upper_passed = through_pair - lower < wanted;
  const bool lower_passed = through_pair < wanted;
  const int bin = (kGroups - 1 - warp_total(upper_passed + lower_passed)) * kWarp + from_top;

  int counts[kParts];
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    counts[part] = kParts == 1 ? shared.histogram[bin] : team.read_bin(part, bin);
  }
  const int higher = warp_total((upper_passed ? upper : 0) + (lower_passed ? lower : 0));
  int inside = 0;
  int inside_before = 0;
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    if (part == team.rank) inside_before = inside;
    inside += counts[part];
  }
  const int above = higher + warp_inclusive_sum(inside) - inside;
  if (above < wanted && wanted <= above + inside) {
    shared.located = {bin, above, inside, inside_before};
  }
}

template <int kBits = 0, typename Team>
__device__ __forceinline__ void search_team(const Team& team, Shared& shared, int wanted) {
  if constexpr (kBits < kMaxPartBits) {
    if (team.part_bits > kBits) return search_team<kBits + 1>(team, shared, wanted);
  }
  search_histograms<1 << kBits>(team, shared, wanted);
}

// Finds the bin of the team's `wanted`-th highest score, which must exist. Blocks exchange only a
// total for each group of bins, and then read the one group that matters. While warp 0 searches,
// the others call meanwhile(warp).
template <typename Team, typename Meanwhile>
__device__ __forceinline__ Located locate(const Team& team, Shared& shared, int wanted, int warp,
                                          Meanwhile meanwhile) {
  const int* bins = shared.histogram + warp * 4 * kWarp + lane_id();
  __syncthreads();
  team.share_group_totals({warp_total(bins[0]), warp_total(bins[kWarp]),
                           warp_total(bins[2 * kWarp]), warp_total(bins[3 * kWarp])});
  if (warp == 0) {
    search_team(team, shared, wanted);
  } else {
    meanwhile(warp);
  }
  __syncthreads();
  return shared.located;
}

}  // namespace ixa::cuda::topk
