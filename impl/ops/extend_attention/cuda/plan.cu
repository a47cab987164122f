// Makes the plan: checks each request, chooses its splits and numbers its items.
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/extend_attention/cuda/plan.cuh"

namespace ixa::cuda::extend_attention {
namespace {

constexpr int kThreads = 256;

// A split's length trades balance against the cost of starting an item and merging it.
constexpr int kLeastSplitKeys = 128;
constexpr int kCheapSplitKeys = 1024;  // From here on that cost is small.
constexpr int kSplitsPerBlock = 2;
constexpr int kThinness = 4;  // A request under 1 / 4 of a tile splits 4 times finer, as cheaply.

// Items of one KV head that run together share its keys through L2, so a long request takes its
// heads in sections. A section has this many items for each block, which evens out its end.
constexpr int kSectionItemsPerBlock = 3;
// Kernels write a partial result 8 columns at a time.
constexpr int kPartialColumns = 8;

// With room for the C boundary to align it, a workspace with a bit mask stays within 256 MiB.
constexpr int64_t kMostBytes = (int64_t{256} << 20) - kWorkspaceAlignment;
// The least workspace holds the bits of this many rows, unless they pass this many bytes.
constexpr int64_t kLeastMaskRows = 128;
constexpr int64_t kLeastMaskBytes = int64_t{4} << 20;

// Sums over the requests in order, kThreads of them a round.
template <typename T>
class RunningSum {
 public:
  // Returns the sum of everything before this thread's value.
  __device__ T add(T value) {
    __shared__ T warp_sums[kThreads / kWarp];
    const int own_warp = warp_id();
    const T inclusive = warp_inclusive_sum(value);
    __syncthreads();
    if (lane_id() == kWarp - 1) warp_sums[own_warp] = inclusive;
    __syncthreads();
    T before = inclusive - value;
    for (int warp = 0; warp < kThreads / kWarp; ++warp) {
      if (warp == own_warp) before += total_;
      total_ += warp_sums[warp];
    }
    return before;
  }
  __device__ T total() const { return total_; }

 private:
  T total_ = 0;
};

// Of one KV head's rows.
__device__ int64_t tiles_of(const Plan& plan, const ExtendRequest& request) {
  return ceil_div(int64_t{plan.tokens_of(request).size()} * plan.group, plan.tiling.rows);
}

// The keys that all of a request's tiles walk, roughly.
__device__ float work_of(const ExtendAttentionParams& p, const Plan& plan,
                         const ExtendRequest& request) {
  const Interval tokens = plan.tokens_of(request);
  const int middle = tokens.begin + tokens.size() / 2;
  const Interval seen = keys_seen(p, request, middle, middle);
  return static_cast<float>(tiles_of(plan, request) * p.kv_heads) *
         static_cast<float>(seen.end - seen.begin);
}

// `share` is one block's part of the batch's work.
__device__ int splits_of(const ExtendAttentionParams& p, const Plan& plan,
                         const ExtendRequest& request, float share) {
  const bool thin = int64_t{request.rows} * plan.group * kThinness <= plan.tiling.rows;
  const float balanced = share / (thin ? kSplitsPerBlock * kThinness : kSplitsPerBlock);
  const float length = share < 2 * kCheapSplitKeys ? fmaxf(share, kLeastSplitKeys)
                                                   : fmaxf(balanced, kCheapSplitKeys);
  const int prefix = -keys_seen(p, request, 0, 0).begin;
  return max(static_cast<int>(static_cast<float>(prefix) / length), 1);
}

__global__ void __launch_bounds__(kThreads)
    plan_extend(const ExtendAttentionParams p, const Plan plan, const Faults faults) {
  wait_for_inputs();
  release_dependents();
  const int64_t rounds_end = round_up(p.requests, kThreads);

  const bool may_split = plan.partials.parts.count > 0;
  RunningSum<int64_t> packed;
  RunningSum<float> work;
  ExtendRequest request;
  for (int64_t b = threadIdx.x; b < rounds_end; b += kThreads) {
    const int64_t start = packed.add(b < p.requests ? p.packed_rows(b) : 0);
    request = b < p.requests ? p.request(b, start, faults) : ExtendRequest{};
    if (b < p.requests) plan.requests[b].request = request;
    if (may_split) work.add(work_of(p, plan, request));
  }

  RunningSum<int64_t> partials, merged, items, tokens;
  for (int64_t b = threadIdx.x; b < rounds_end; b += kThreads) {
    if (rounds_end > kThreads) {
      request = b < p.requests ? plan.requests[b].request : ExtendRequest{};
    }
    const int own_tokens = plan.tokens_of(request).size();
    const int64_t heads = int64_t{own_tokens} * p.heads;
    int splits = 1;
    int64_t first_partial = 0;
    int64_t first_merged = 0;
    if (may_split) {
      splits = splits_of(p, plan, request, work.total() / static_cast<float>(plan.tiling.blocks));
      if (heads * splits > plan.partials.parts.count) splits = 1;
      first_partial = partials.add(splits > 1 ? heads * splits : 0);
      if (first_partial + heads * splits > plan.partials.parts.count) splits = 1;
      first_merged = merged.add(splits > 1 ? heads : 0);
    }
    const int64_t tiles = tiles_of(plan, request);
    const int64_t first_item = items.add(tiles * p.kv_heads * splits);
    int section_heads = p.kv_heads;
    while (section_heads % 2 == 0 &&
           section_heads / 2 * tiles >= kSectionItemsPerBlock * plan.tiling.blocks) {
      section_heads /= 2;
    }
    const int64_t tokens_before = plan.mask ? tokens.add(own_tokens) : 0;
    if (b < p.requests) {
      plan.requests[b] = {request,
                          tokens_before,
                          first_item,
                          first_merged,
                          first_partial,
                          tiles,
                          Reciprocal::of(larger<int64_t>(tiles, 1)),
                          Reciprocal::of(splits * section_heads),
                          section_heads,
                          splits,
                          0};
    }
  }
  if (threadIdx.x == 0) *plan.totals = {tokens.total(), items.total(), merged.total(), 0, 0};
}

int64_t most_splits(const ExtendAttentionParams& p, const Tiling& tiling) {
  if (p.batch_invariant || !p.req_to_token) return 1;
  const int64_t by_work = int64_t{tiling.blocks} * kSplitsPerBlock * kThinness;
  return larger<int64_t>(smaller(p.req_to_token.columns / kLeastSplitKeys, by_work), 1);
}

// Rows of partial results. A request that would pass it is not split.
int64_t partial_capacity(const ExtendAttentionParams& p, const Tiling& tiling) {
  const int64_t splits = most_splits(p, tiling);
  if (splits == 1) return 0;
  return smaller(p.tokens * p.heads * splits,
                 int64_t{tiling.rows} * tiling.blocks * kSplitsPerBlock);
}

// A bound on a request's prefix and new tokens.
int64_t most_positions(const ExtendAttentionParams& p) {
  return smaller(p.req_to_token.columns, kMaxContext) + larger<int64_t>(p.tokens, 1);
}

int64_t bytes_beside_mask_rows(const ExtendAttentionParams& p, const Tiling& tiling) {
  return Workspace::bytes_for<PlanTotals>(1) + Workspace::bytes_for<PlannedRequest>(p.requests) +
         Partials::bytes(partial_capacity(p, tiling), round_up(p.value_dim, kPartialColumns)) +
         (p.needs_bit_mask() ? BitMask::kSlackBytes : 0);
}

}  // namespace

bool has_aligned_rows(const ExtendAttentionParams& p) {
  constexpr int kChunk = 16;
  return p.query.aligned(kChunk) && p.key.aligned(kChunk) && p.value.aligned(kChunk) &&
         p.key_cache.aligned(kChunk) && p.value_cache.aligned(kChunk) && p.out.aligned(kChunk) &&
         (p.dim | p.value_dim) * size_of(p.query.dtype) % kChunk == 0;
}

WorkspaceSize plan_bytes(const ExtendAttentionParams& p, const Tiling& tiling) {
  const int64_t beside = bytes_beside_mask_rows(p, tiling);
  if (!p.needs_bit_mask()) return WorkspaceSize::exactly(beside);
  const int64_t row = BitMask::row_bytes(most_positions(p));
  const int64_t minimum =
      beside + larger(row, smaller(smaller(p.tokens, kLeastMaskRows) * row, kLeastMaskBytes));
  return {minimum, larger(minimum, smaller(beside + p.tokens * row, kMostBytes))};
}

int pass_rows(const Call& call, const ExtendAttentionParams& p, const Tiling& tiling) {
  const int64_t tokens = larger<int64_t>(p.tokens, 1);
  if (!p.needs_bit_mask()) return static_cast<int>(tokens);
  const int64_t room = smaller(call.workspace.size - bytes_beside_mask_rows(p, tiling), kMostBytes);
  const int64_t most = larger<int64_t>(room / BitMask::row_bytes(most_positions(p)), 1);
  return static_cast<int>(ceil_div(tokens, ceil_div(tokens, most)));
}

Plan make_plan(const Call& call, const ExtendAttentionParams& p, const Tiling& tiling,
               Interval pass) {
  Workspace workspace = call.workspace;
  const int group = p.heads / p.kv_heads;
  const Plan plan = {
      tiling,
      group,
      static_cast<uint32_t>(ceil_div(int64_t{1} << 31, group)),
      Reciprocal::of(group),
      pass,
      has_aligned_rows(p),
      has_aligned_rows(p),
      workspace.take<PlanTotals>(1),
      workspace.take<PlannedRequest>(p.requests),
      Partials::take(workspace, partial_capacity(p, tiling), 1, 1,
                     round_up(p.value_dim, kPartialColumns)),
      {p.out, p.lse, {}, p.sinks},
      p.needs_bit_mask() ? BitMask::take(workspace, pass.size(), most_positions(p)) : BitMask{}};
  launch<plan_extend>(call, {.grid = 1, .threads = kThreads, .most_shared = true}, p, plan,
                      call.faults);
  if (plan.mask) make_bit_mask(call, p, plan);
  return plan;
}

unsigned plan_blocks(const ExtendAttentionParams& p, const Tiling& tiling) {
  const int64_t tiles = p.tokens * p.heads / tiling.rows + p.requests * p.kv_heads;
  return capped_blocks(smaller<int64_t>(tiles * most_splits(p, tiling), tiling.blocks));
}

}  // namespace ixa::cuda::extend_attention
