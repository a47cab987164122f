// How a ranking is shared among blocks, and how a block divides its shared memory.
#include "impl/cuda/collectives/warp.cuh"
#include "impl/ops/topk/blocks.h"
#include "impl/ops/topk/cuda/select/plan.h"

namespace ixa::cuda::topk {
namespace {

constexpr int kWideTile = tile_of(kWideThreads);
constexpr int kSharingCodes = 2 * kWideTile;  // Leave room for another block on the SM.
constexpr int kMostCodes = 4 * kWideTile;

// Whether the rows are likely as long as the matrix is wide, as those of one request's prefill are.
bool rows_are_full(const RankingParams& p) {
  const bool one_flat_request =
      !p.starts_are_columns && !p.spans.starts && p.spans.request_count == RowSpans::kNoTable;
  return !p.spans.lens || p.spans.request_count == 1 || one_flat_request;
}

// Shares the SMs among the rows, in clusters of at most 2^most_bits blocks.
Plan plan_teams(const Device& device, const RankingParams& p, int most_bits) {
  const int64_t width = p.spans.max_length;
  int bits = 0;
  while (bits < most_bits && p.rows << (bits + 1) <= device.multiprocessors) ++bits;
  Plan plan = {.team_bits = bits, .spare_bits = bits};
  if (p.scores.dtype != DType::kF32) plan.solo_length = kShortSlice;
  // Large clusters leave some SMs over in each of the GPU's groups, so they cannot use them all.
  if (bits > 2 && p.rows << bits > 3 * device.multiprocessors / 4) --plan.spare_bits;
  // Twice as many blocks, two to an SM, pay once slices are long.
  const int room = bits < 2 ? 2 * device.multiprocessors : 3 * device.multiprocessors / 2;
  const int long_slice = bits == 0 ? kWideTile : bits == 1 ? kMostCodes : kSharingCodes;
  if (bits < most_bits && p.rows << (bits + 1) <= room && width >> bits > long_slice) {
    ++plan.team_bits;
  }
  // Many long rows are read once if their codes fit. Were they short, the idle blocks would cost
  // more.
  if (p.rows > device.multiprocessors && rows_are_full(p)) {
    while (plan.team_bits < smaller(most_bits, 2) && width >> plan.team_bits > kSharingCodes) {
      ++plan.team_bits;
    }
  }
  plan.team_bits = plan.part_bits(static_cast<int>(width));
  plan.spare_bits = smaller(plan.spare_bits, plan.team_bits);
  return plan;
}

// No block's slice has more places than this, but for the rounding to granules.
int longest_slice(const RankingParams& p, const Plan& plan) {
  const bool aligned = p.scores.aligned(kQuad * size_of(p.scores.dtype)) &&
                       !(p.spans.starts && p.starts_are_columns);
  const int head = aligned ? 0 : kQuad;
  const auto width = static_cast<int>(p.spans.max_length);
  if (plan.segment_bits > 0) return plan.segment_length(width, p.k) + head;
  // The slices of a row that leaves some of its team idle, and of one that does not.
  const int partial = plan.spare_bits < plan.team_bits ? 1 << kLongSliceBits : kShortSlice;
  return larger(smaller(width, partial) + head, ceil_div(width + head, 1 << plan.team_bits));
}

void plan_mapping(const RankingParams& p, Plan& plan) {
  const SlotMap& map = p.map;
  plan.numbers[0] = p.spans.lens;
  plan.numbers[1] = p.spans.starts;
  plan.numbers[2] = p.spans.requests;
  plan.numbers[3] = map.table ? map.table_starts : map.offsets;
  const OutTable<int32_t>& output = p.slots ? p.slots : p.indices;
  if (!(p.slots && p.indices) && !p.values && output.column_stride == sizeof(int32_t)) {
    plan.only_output = output;
  }
  const int shift = map.page_size.shift;
  const bool contiguous = map.table.column_stride == sizeof(int32_t) && !map.table.wide;
  if (!p.slots || !contiguous || shift < 0) return;
  plan.page_shift = shift;
  plan.page_limit = static_cast<uint32_t>(smaller(map.page_count, (kInt32Max + 1) >> shift));
}

int resident_blocks(const Device& device, const Plan& plan) {
  return smaller(device.blocks_that_fit(shared_bytes(plan)), kResidentThreads / plan.threads);
}

// The list comes first, since without one a row takes several rounds, while codes that do not fit
// cost only a second reading.
void plan_memory(const Device& device, const RankingParams& p, Plan& plan) {
  const int tile = tile_of(plan.threads);
  const int longest = longest_slice(p, plan);
  // Threads list runs of 1, 2 or 4 units.
  const int all_codes = longest <= tile / 4   ? tile / 4
                        : longest <= tile / 2 ? tile / 2
                                              : round_up(longest, tile);
  const int entries = round_up(smaller(p.k + plan.threads, longest + kGranule), kWarp);
  plan.codes = smaller(all_codes, tile);
  if (entries <= (device.shared_bytes - shared_bytes(plan)) / static_cast<int>(sizeof(int))) {
    plan.list = entries;
  }
  const Plan fewest_codes = plan;

  const int64_t blocks = p.rows << (plan.team_bits + plan.segment_bits);
  const bool shares = blocks > device.multiprocessors;
  // In index_select, a few blocks gain more from starting beside the scorer's.
  const bool beside_scorer = p.scores_are_scratch && blocks <= device.multiprocessors * 3 / 4;
  plan.codes = smaller(all_codes, shares || beside_scorer ? kSharingCodes : kMostCodes);
  while (shared_bytes(plan) > device.shared_bytes) plan.codes -= tile;
  // A second block on the SM is worth a second reading.
  if (shares && resident_blocks(device, plan) < 2 && resident_blocks(device, fewest_codes) >= 2) {
    plan = fewest_codes;
  }
}

// Adds all else to a plan that says how the rows are shared.
Plan completed(const Device& device, const RankingParams& p, Plan plan) {
  plan_mapping(p, plan);
  plan_memory(device, p, plan);
  plan.releases_late = p.scores_are_scratch;
  const int resident = device.multiprocessors * resident_blocks(device, plan);
  const bool slices_are_alike = plan.team_bits == 0 || rows_are_full(p);
  if (slices_are_alike && p.rows << plan.team_bits > resident) {
    plan.rows_ahead = resident / 2 >> plan.team_bits;
  }
  // Most of a large matrix has been written back already.
  const int64_t bytes = p.rows * p.spans.max_length * size_of(p.scores.dtype);
  plan.discards = p.scores_are_scratch && !(rows_are_full(p) && bytes > 2 * device.l2_bytes);
  return plan;
}

bool suits_clusters(const Device& device, const RankingParams& p) {
  return device.has_clusters() && plan_teams(device, p, kMaxPartBits).team_bits > 0;
}

// A stream may run on a part of the GPU, such as a green context, so each call asks the driver.
void enqueue_clusters(const Call& call, const RankingParams& p) {
  Plan plan = completed(call.device, p, plan_teams(call.device, p, kMaxPartBits));
  while (plan.team_bits > 0 && !team_fits(call, p, plan)) {
    plan = completed(call.device, p, plan_teams(call.device, p, plan.team_bits - 1));
  }
  launch_wide(call, p, plan);
}

void enqueue_blocks(const Call& call, const RankingParams& p) {
  launch_wide(call, p, completed(call.device, p, plan_teams(call.device, p, 0)));
}

Plan plan_narrow(const Device& device, const RankingParams& p) {
  return completed(device, p, {.threads = kNarrowThreads});
}

// Narrow blocks pay when the rows take turns on the SMs, and more of them fit than of wide ones.
bool suits_narrow(const Device& device, const RankingParams& p) {
  return p.rows > 2 * device.multiprocessors && p.spans.max_length <= kWideTile &&
         resident_blocks(device, plan_narrow(device, p)) > 2;
}

void enqueue_narrow(const Call& call, const RankingParams& p) {
  launch_narrow(call, p, plan_narrow(call.device, p));
}

// Without clusters, few long rows are ranked in segments, and then the segments' winners are.
constexpr int kMaxSegmentBits = 5;
constexpr int kMaxSegmentedK = 8192;
// Short rows in a wide matrix pay for the two extra launches too, so long ones must gain much.
constexpr int kShortestSegmented = 1 << 18;

bool may_segment(const Device& device, const RankingParams& p) {
  return !device.has_clusters() && p.spans.max_length >= kShortestSegmented;
}

// The two rankings take about as long when the count of segments is the root of width / k.
int segment_bits(const Device& device, const RankingParams& p) {
  int bits = 0;
  while (bits < kMaxSegmentBits && p.rows << (bits + 1) <= device.multiprocessors &&
         int64_t{p.k} << (2 * bits + 1) <= p.spans.max_length) {
    ++bits;
  }
  return bits;
}

bool suits_segments(const Device& device, const RankingParams& p) {
  return may_segment(device, p) && p.k <= kMaxSegmentedK && segment_bits(device, p) >= 2;
}

// The winners' positions and scores, and the rows' counts of them. It bounds what any call with no
// larger shapes takes.
int64_t segment_bytes(const Device& device, const RankingParams& p) {
  const int64_t segments = smaller<int64_t>(p.rows << kMaxSegmentBits, device.multiprocessors);
  return 2 * Workspace::bytes_for<int32_t>(segments * smaller(p.k, kMaxSegmentedK)) +
         Workspace::bytes_for<int32_t>(segments);
}

void enqueue_segments(const Call& whole_call, const RankingParams& p) {
  if (whole_call.workspace.size < segment_bytes(whole_call.device, p)) {
    return enqueue_blocks(whole_call, p);
  }
  Call call = whole_call;
  Plan plan = {.segment_bits = segment_bits(call.device, p)};
  CandidateList list = {{.columns = int64_t{p.k} << plan.segment_bits}};
  list.width = list.columns;
  list.blocks = call.workspace.take<int32_t>(p.rows * list.columns);
  list.lens = plan.compact_lens = call.workspace.take<int32_t>(p.rows);
  const int64_t score_bytes = size_of(p.scores.dtype);
  auto* scores = call.workspace.take<std::byte>(p.rows * list.columns * score_bytes);

  RankingParams first = p;
  first.drop_neg_inf = first.scores_are_scratch = false;
  first.map = {};
  first.indices = {};
  first.slots = {reinterpret_cast<std::byte*>(list.blocks), p.k, p.k * int64_t{4}, 4};
  first.values = {scores, {p.k * score_bytes}, p.scores.dtype};
  launch_wide(call, first, completed(call.device, first, plan));

  call.workspace = {};
  select_from_compact(call, p, list, {scores, {list.columns * score_bytes}, p.scores.dtype});
}

constexpr Kernel<RankingParams> kKernels[] = {
    {"narrow", enqueue_narrow, suits_narrow},
    {"clusters", enqueue_clusters, suits_clusters},
    {"segments", enqueue_segments, suits_segments},
    {"blocks", enqueue_blocks},
};

}  // namespace

KernelTable<RankingParams> kernels() { return kKernels; }

WorkspaceSize workspace_size(const Device& device, const RankingParams& p) {
  return {0, may_segment(device, p) ? segment_bytes(device, p) : 0};
}

}  // namespace ixa::cuda::topk
