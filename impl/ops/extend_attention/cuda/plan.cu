// Makes the plan: checks each request, chooses its splits and numbers its items.
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/extend_attention/cuda/aligned_copies.cuh"
#include "impl/ops/extend_attention/cuda/plan.cuh"

namespace ixa::cuda::extend_attention {
namespace {

constexpr int kMostThreads = 256;
constexpr int kChunk = 16;  // Bytes of a row that move at once.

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
template <typename T, int kThreads>
class RunningSum {
 public:
  __device__ explicit RunningSum(int64_t /*requests*/) {}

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

// One warp has one round, with no barrier, and only as many steps as the requests need.
template <typename T>
class RunningSum<T, kWarp> {
 public:
  __device__ explicit RunningSum(int64_t requests) : requests_(static_cast<int>(requests)) {}

  __device__ T add(T value) {
    sum_ = value;
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      if (distance >= requests_) break;
      const T earlier = __shfl_up_sync(kAllLanes, sum_, distance);
      if (lane_id() >= distance) sum_ += earlier;
    }
    return sum_ - value;
  }
  __device__ T total() const { return __shfl_sync(kAllLanes, sum_, requests_ - 1); }

 private:
  int requests_;
  T sum_ = 0;
};

// Of one KV head's rows.
__device__ int64_t tiles_of(const Plan& plan, const ExtendRequest& request) {
  const int64_t rows = int64_t{plan.tokens_of(request).size()} * plan.group;
  return plan.by_tile_rows.quotient(rows + plan.tiling.rows - 1);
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
  const float balanced = share * (thin ? 1.0F / kThinness : 1) / kSplitsPerBlock;
  const float length = share < 2 * kCheapSplitKeys ? fmaxf(share, kLeastSplitKeys)
                                                   : fmaxf(balanced, kCheapSplitKeys);
  const int prefix = -keys_seen(p, request, 0, 0).begin;
  // With blocks to spare, what is left over gets a split of its own.
  if (2 * share <= kLeastSplitKeys) return max(ceil_div(prefix, kLeastSplitKeys), 1);
  return max(static_cast<int>(__fdividef(static_cast<float>(prefix), length)), 1);
}

// The first block's first kThreads plan. Any blocks after it along x make the copy that y numbers.
template <int kThreads>
__global__ void __launch_bounds__(kMostThreads)
    plan_extend(const __grid_constant__ ExtendAttentionParams p, const __grid_constant__ Plan plan,
                const __grid_constant__ AlignedCopies aligned, const Faults faults) {
  touch_parameters(p, plan);
  wait_for_inputs();
  release_dependents();
  if (blockIdx.x > 0) {
    return aligned.copies[blockIdx.y].copy_run((blockIdx.x - 1) * kMostThreads + threadIdx.x);
  }
  if (blockIdx.y > 0 || warp_id() >= kThreads / kWarp) return;
  const int64_t rounds_end = kThreads == kWarp ? kWarp : round_up(p.requests, kThreads);

  const bool may_split = plan.partials.parts.count > 0;
  using Sum = RunningSum<int64_t, kThreads>;
  Sum packed(p.requests);
  RunningSum<float, kThreads> work(p.requests);
  ExtendRequest request;
  for (int64_t round = 0; round < rounds_end; round += kThreads) {
    const int64_t b = round + threadIdx.x;
    const int64_t start = packed.add(b < p.requests ? p.packed_rows(b) : 0);
    request = b < p.requests ? p.request(b, start, faults) : ExtendRequest{};
    if (b < p.requests) plan.requests[b].request = request;
    if (may_split) work.add(work_of(p, plan, request));
  }

  const float share = __fdividef(work.total(), static_cast<float>(plan.tiling.blocks));
  Sum partials(p.requests), merged(p.requests), items(p.requests), tokens(p.requests);
  for (int64_t round = 0; round < rounds_end; round += kThreads) {
    const int64_t b = round + threadIdx.x;
    if (rounds_end > kThreads) {
      request = b < p.requests ? plan.requests[b].request : ExtendRequest{};
    }
    const int own_tokens = plan.tokens_of(request).size();
    const int64_t heads = int64_t{own_tokens} * p.heads;
    int splits = 1;
    int64_t first_partial = 0;
    int64_t first_merged = 0;
    if (may_split) {
      splits = splits_of(p, plan, request, share);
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
  const PlanTotals totals = {tokens.total(), items.total(), merged.total(), 0, 0};
  if (threadIdx.x == 0) *plan.totals = totals;
}

template <int kThreads>
void launch_plan(const Call& call, const ExtendAttentionParams& p, const Plan& plan,
                 const AlignedCopies& aligned) {
  const LaunchShape shape = {
      .grid = dim3(1 + ceil_div(aligned.most_runs(), kMostThreads), larger(aligned.count, 1)),
      .threads = dim3(aligned.count > 0 ? kMostThreads : kThreads),
      .most_shared = true};
  launch<plan_extend<kThreads>>(call, shape, p, plan, aligned, call.faults);
}

// A bound on the tiles of query rows.
int64_t most_tiles(const ExtendAttentionParams& p, const Tiling& tiling) {
  return p.tokens * p.heads / tiling.rows + p.requests * p.kv_heads;
}

int64_t most_splits(const ExtendAttentionParams& p, const Tiling& tiling) {
  if (p.batch_invariant || !p.req_to_token) return 1;
  const int64_t by_work = int64_t{tiling.blocks} * kSplitsPerBlock * kThinness;
  return larger<int64_t>(smaller(ceil_div(p.req_to_token.columns, kLeastSplitKeys), by_work), 1);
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

bool has_aligned_out(const ExtendAttentionParams& p) {
  return p.out.aligned(kChunk) && p.value_dim * size_of(p.query.dtype) % kChunk == 0;
}

bool has_aligned_rows(const ExtendAttentionParams& p) {
  return p.query.aligned(kChunk) && p.key.aligned(kChunk) && p.value.aligned(kChunk) &&
         p.key_cache.aligned(kChunk) && p.value_cache.aligned(kChunk) && has_aligned_out(p) &&
         p.dim * size_of(p.query.dtype) % kChunk == 0;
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
               Interval pass, const AlignedCopies& aligned) {
  Workspace workspace = call.workspace;
  const int group = p.heads / p.kv_heads;
  const Plan plan = {
      tiling,
      group,
      static_cast<uint32_t>(ceil_div(int64_t{1} << 31, group)),
      Reciprocal::of(group),
      Reciprocal::of(tiling.rows),
      pass,

      has_aligned_rows(p),
      has_aligned_rows(p),
      workspace.take<PlanTotals>(1),
      workspace.take<PlannedRequest>(p.requests),
      Partials::take(workspace, partial_capacity(p, tiling), 1, 1,
                     round_up(p.value_dim, kPartialColumns)),
      {p.out, p.lse, {}, p.sinks},
      p.needs_bit_mask() ? BitMask::take(workspace, pass.size(), most_positions(p)) : BitMask{}};
  if (p.requests <= kWarp) {
    launch_plan<kWarp>(call, p, plan, aligned);
  } else {
    launch_plan<kMostThreads>(call, p, plan, aligned);
  }
  if (plan.mask) make_bit_mask(call, p, plan);
  return plan;
}

bool fits_one_wave(const ExtendAttentionParams& p, const Tiling& tiling) {
  return !p.req_to_token && most_tiles(p, tiling) <= tiling.blocks;
}

unsigned plan_blocks(const ExtendAttentionParams& p, const Tiling& tiling) {
  return capped_blocks(
      smaller<int64_t>(most_tiles(p, tiling) * most_splits(p, tiling), tiling.blocks));
}

}  // namespace ixa::cuda::extend_attention
