#include "impl/ops/topk/cuda/select/kernel.cuh"

namespace ixa::cuda::topk {
namespace {

constexpr int kSharingCodes = 2 * kTile;  // Leave room for two blocks on an SM.
constexpr int kAloneCodes = 3 * kTile;    // Leave room for a block of index_scores.

Plan plan_teams(const Device& device, const RankingParams& p) {
  if (device.tier != Tier::kSm90a) return {};
  const int64_t width = p.spans.max_length;
  // A cluster needs an SM for each block, all in one of the GPU's 8 groups. An H20's are too small
  // for the largest.
  constexpr int kSmGroups = 8;
  const bool fits_largest = device.multiprocessors >= kSmGroups * kMaxParts;
  const int most_bits = kMaxPartBits - (fits_largest ? 0 : 1);
  int bits = 0;
  while (bits < most_bits && p.rows << (bits + 1) <= device.multiprocessors) ++bits;
  Plan plan = {.team_bits = bits, .spare_bits = bits};
  // Twice as many blocks, two to an SM, pay once slices are long. The larger the clusters, the more
  // SMs are left over in each group.
  const int room = bits < 2 ? 2 * device.multiprocessors : 3 * device.multiprocessors / 2;
  const int long_slice = bits == 0 ? kTile : kSharingCodes;
  if (bits < most_bits && p.rows << (bits + 1) <= room && width >> bits > long_slice) {
    ++plan.team_bits;
  }
  plan.team_bits = part_bits_for(static_cast<int>(width), plan);
  plan.spare_bits = smaller(plan.spare_bits, plan.team_bits);
  return plan;
}

int plan_codes(const Device& device, const RankingParams& p, const Plan& plan) {
  if (p.k > kMaxListedK) return 0;
  const bool aligned =
      p.scores.aligned(sizeof(float4)) && !(p.spans.starts && p.starts_are_columns);
  const int64_t head = aligned ? 0 : kQuad;
  // The slices of a row that leaves some of its team idle, and of one that does not.
  const int partial = plan.spare_bits < plan.team_bits ? 1 << kLongSliceBits : kShortSlice;
  const int64_t longest = larger(smaller<int64_t>(p.spans.max_length, partial) + head,
                                 ceil_div(p.spans.max_length + head, 1 << plan.team_bits));
  int most = kSharingCodes;
  if (device.tier == Tier::kSm80) {
    if (shared_bytes(most, p.k) > kSm80SharedBytes) most = kTile;
  } else if (p.rows << plan.team_bits <= device.multiprocessors * 3 / 4) {
    most = kAloneCodes;
  }
  // Threads list runs of 1, 2 or 4 units.
  const int64_t codes = longest <= kTile / 4   ? kTile / 4
                        : longest <= kTile / 2 ? kTile / 2
                                               : round_up(longest, kTile);
  return smaller<int64_t>(codes, most);
}

Plan plan_of(const Device& device, const RankingParams& p) {
  Plan plan = plan_teams(device, p);
  plan.codes = plan_codes(device, p, plan);
  return plan;
}

bool suits_clusters(const Device& device, const RankingParams& p) {
  return plan_teams(device, p).team_bits > 0;
}

void enqueue_clusters(const Call& call, const RankingParams& p) {
  launch_clusters(call, p, plan_of(call.device, p));
}

void enqueue_blocks(const Call& call, const RankingParams& p) {
  launch_teams<SoloTeam>(call, p, plan_of(call.device, p));
}

constexpr Kernel<RankingParams> kKernels[] = {
    {"clusters", enqueue_clusters, suits_clusters},
    {"blocks", enqueue_blocks},
};

}  // namespace

KernelTable<RankingParams> kernels() { return kKernels; }

WorkspaceSize workspace_size(const Device& /*device*/, const RankingParams& /*p*/) { return {}; }

}  // namespace ixa::cuda::topk
