// Divides a call's rows among the blocks of a tensor-core kernel, and launches it.
#include "impl/ops/sparse_attention/cuda/plan.cuh"

#include <algorithm>

#include "impl/ops/sparse_attention/cuda/share.cuh"

namespace ixa::cuda::sparse_attention {
namespace {

constexpr int kMostShares = 65535;
// A smaller batch is split so finely that padding wastes less than dividing on the device costs.
constexpr int kFewestDividedRows = 20;
// That costs about a microsecond, and two more in a call that would have had no merge. In a call
// shorter than these times it is not worth it.
constexpr float kShortestDivided[2] = {30, 60};
constexpr int kMostSplitTiles = 1 << 14;  // So that positions fit int32.
constexpr int kMostInterleavedRows = 1 << 30;
constexpr int kMostInvariantParts = 8;

int64_t workspace_bytes(int64_t results) {
  return Workspace::bytes_for<uint16_t>(results * kValueDims) +
         Workspace::bytes_for<float2>(results) + Workspace::bytes_for<float>(results) +
         Workspace::bytes_for<int2>(kMostDividedRows);
}

int64_t most_results(const Device& device, const SparseAttentionParams& p) {
  const int64_t filling = filling_results(device);
  const int64_t of_row = int64_t{p.heads} * smaller(kMostParts, ceil_div(p.k(), 16));
  if (p.batch_invariant) {
    const int64_t of_invariant_row = smaller<int64_t>(of_row, p.heads * kMostInvariantParts);
    return smaller(p.rows * of_invariant_row, larger(filling, of_invariant_row));
  }
  return p.rows >= kFewestDividedRows ? filling : smaller(2 * p.rows * of_row, filling);
}

class Planner {
 public:
  Planner(const Call& call, const SparseAttentionParams& p, const Candidate& candidate,
          int64_t rows)
      : device_(call.device),
        rows_(rows),
        p_(p),
        c_(candidate),
        tiles_(ceil_div(p.pools[0].k, c_.kernel.keys) + ceil_div(p.pools[1].k, c_.kernel.keys)),
        head_blocks_(ceil_div(p.heads, c_.kernel.heads)),
        resident_(larger(
            1, smaller(c_.kernel.most_resident, device_.blocks_that_fit(c_.kernel.shared_bytes)))),
        start_tiles_(static_cast<int>(c_.restart / (resident_ * c_.tile_shared) + 0.5F)) {
    constexpr int kResultBytes = 2 * kValueDims + sizeof(float2) + sizeof(float);
    int64_t results = smaller(most_results(device_, p), call.workspace.size / kResultBytes);
    while (results > 0 && workspace_bytes(results) > call.workspace.size) --results;
    most_parts_ = tiles_ <= kMostSplitTiles ? static_cast<int>(results / p.heads) : 0;
  }

  Plan best() const {
    if (p_.batch_invariant) return invariant();
    const bool divides = rows_ >= kFewestDividedRows && rows_ <= kMostDividedRows &&
                         capacity(resident_) > 1 && 2 * capacity(resident_) <= most_parts_ &&
                         tiles_ > start_tiles_ && tiles_ <= kMostDividedTiles;
    Plan best = aligned(tiles_);
    const auto consider = [&](const Plan& plan) {
      if (plan.parts <= most_parts_ && plan.time < best.time) best = plan;
    };
    const int64_t most_shares = divides ? capacity(resident_) : most_parts_;
    for (int parts = 2; parts <= smaller(kMostParts, tiles_) && rows_ * parts <= most_shares;
         ++parts) {
      consider(aligned(ceil_div(tiles_, parts)));
    }
    for (int depth = 1; depth <= resident_ && rows_ <= 2 * kMostDividedRows; ++depth) {
      if (capacity(depth) > 0) consider(streamed(capacity(depth)));
    }
    if (interleaves() && rows_ != even_rows()) {
      const int64_t parts = capacity(resident_) / (rows_ - even_rows());
      const auto most = static_cast<int>(smaller<int64_t>(parts, smaller(kMostParts, tiles_)));
      if (most > 1) consider(with_split_rest(ceil_div(tiles_, most)));
    }
    if (divides && best.time >= kShortestDivided[best.parts == 0]) return divided_on_device(best);
    return best.parts == 0 ? interleaved(best) : best;
  }

  // The rows that fill whole waves of blocks.
  int64_t even_rows() const { return rows_ - rows_ % larger(capacity(resident_), 1); }

 private:
  // The shares that put `depth` blocks on every multiprocessor.
  int capacity(int depth) const { return depth * device_.multiprocessors / head_blocks_; }

  // Each block takes `length` tiles, or their cost.
  float time(int64_t shares, int length, int64_t merged_parts) const {
    constexpr float kBytesPerMicrosecond = 2.5e6F;  // Of scattered rows.
    constexpr float kSharedStart = 0.4F;            // For each block that starts beside another.
    constexpr float kMergeStart = 1.0F;
    constexpr float kResultsPerMicrosecond = 1700;  // Written and read again.
    const int64_t depth = ceil_div(shares * head_blocks_, device_.multiprocessors);
    const auto waves = static_cast<float>(ceil_div(depth, resident_));
    float row_bytes = 0;
    for (const KeyPool& pool : p_.pools) row_bytes += 1.0F * pool.k * pool.cache.format.bytes();
    const float gather = is_streaming(p_) ? rows_ * row_bytes / kBytesPerMicrosecond : 0;
    const float work = length * larger(waves * c_.tile_alone, depth * c_.tile_shared);
    const float merge =
        merged_parts > 0 ? kMergeStart + merged_parts * p_.heads / kResultsPerMicrosecond : 0;
    // Memory is at its fastest only when every multiprocessor has enough bytes in flight.
    const float unevenness = 0.9F * depth * device_.multiprocessors / (shares * head_blocks_);
    const float lone = device_.memory_rate / (device_.multiprocessors * c_.lone_rate);
    const float slowness = resident_ == 1 ? 1 : std::max({1.0F, unevenness, depth == 1 ? lone : 0});
    const float start = c_.start + kSharedStart * (smaller<int64_t>(depth, resident_) - 1);
    return start + (waves - 1) * c_.restart + larger(work, gather * slowness) + merge;
  }

  Plan plan(const Division& division, int64_t shares, int usual_parts, int64_t parts) const {
    const auto launch_rows = static_cast<int>(smaller<int64_t>(rows_, kMostShares / usual_parts));
    return {.kernel = c_.kernel,
            .division = division,
            .rows = rows_,
            .tiles = tiles_,
            .start_tiles = start_tiles_,
            .launch_rows = launch_rows,
            .shares = static_cast<int>(smaller<int64_t>(shares, kMostShares)),
            .usual_parts = usual_parts,
            .parts = parts};
  }

  // Every row has blocks of its own, which take `quota` tiles each.
  Plan aligned(int quota) const {
    const int parts = ceil_div(tiles_, quota);
    const int64_t shares = rows_ * parts;
    Plan result = parts == 1 ? plan({}, shares, 1, 0)
                             : plan({tiles_, 0, parts * quota, quota}, shares, parts, shares);
    result.time = time(shares, quota, result.parts);
    return result;
  }

  Plan streamed(int shares) const {
    const int weight = start_tiles_ + tiles_;
    const int quota = larger(static_cast<int>(ceil_div(rows_ * weight, shares)),
                             ceil_div(tiles_, kMostParts - 1));
    Plan result = plan({tiles_, start_tiles_, weight, quota, true}, shares,
                       ceil_div(tiles_, quota) + 1, 2 * shares);
    result.time = time(shares, quota, smaller<int64_t>(shares + rows_, 2 * shares));
    return result;
  }

  // The parts follow from k alone. The rows go in as many launches as the workspace needs.
  Plan invariant() const {
    const int parts = smaller(ceil_div(p_.k(), c_.invariant_keys), kMostInvariantParts);
    Plan result = aligned(parts <= most_parts_ ? ceil_div(tiles_, parts) : tiles_);
    if (result.parts == 0) return interleaved(result);
    result.launch_rows = smaller(result.launch_rows, most_parts_ / result.usual_parts);
    result.parts = int64_t{result.launch_rows} * result.usual_parts;
    return result;
  }

  bool interleaves() const {
    return c_.kernel.overlaps_rows && capacity(resident_) > 1 && rows_ > capacity(resident_) &&
           rows_ <= kMostInterleavedRows;
  }

  // Whole rows in one wave of blocks, if the kernel gains by it.
  Plan interleaved(Plan plan) const {
    if (!interleaves()) return plan;
    plan.shares = plan.division.row_step = capacity(resident_);
    plan.division.whole_rows = static_cast<int>(even_rows());
    plan.launch_rows = static_cast<int>(rows_);
    return plan;
  }

  // Blocks take `quota` tiles of the rows past the last full wave, after their whole rows.
  Plan with_split_rest(int quota) const {
    const int parts = ceil_div(tiles_, quota);
    Plan result = interleaved(
        plan({tiles_, 0, parts * quota, quota}, 0, parts, (rows_ - even_rows()) * parts));
    result.time = time(even_rows(), tiles_, result.parts) + c_.restart + quota * c_.tile_shared;
    return result;
  }

  // The same plan in one wave of blocks, which the device may divide otherwise.
  Plan divided_on_device(Plan plan) const {
    // Neighbouring rows, which may be drafts with many keys in common, then run at the same time.
    if (plan.parts == 0) plan = interleaved(plan);
    if (plan.shares > capacity(resident_)) {
      plan.division.quota = ceil_div(plan.shares, capacity(resident_));
    }
    int depth = 1;
    while (depth < resident_ && capacity(depth) < plan.shares) ++depth;
    plan.shares = capacity(depth);
    plan.parts = 2 * plan.shares;
    plan.on_device = true;
    return plan;
  }

  const Device& device_;
  int64_t rows_;
  const SparseAttentionParams& p_;
  const Candidate& c_;
  int tiles_;
  int head_blocks_;
  int resident_;
  int start_tiles_;
  int most_parts_;
};

TiledPool narrowed(const KeyPool& pool, int first_column, int format) {
  const KvCache& cache = pool.cache;
  // 2^(31 + shift) / page_size, rounded up, gives exact quotients below 2^31.
  const auto page_size = static_cast<uint64_t>(cache.page_size.value);
  const int shift = page_size == 1 ? 0 : 64 - __builtin_clzll(page_size - 1);
  return {
      .list = pool.slots.data - first_column * pool.slots.column_stride,
      .list_stride = static_cast<int>(pool.slots.row_stride),
      .entry_stride = static_cast<int>(pool.slots.column_stride),
      .last_column = first_column + pool.k - 1,
      .high_word = pool.slots.wide ? 4 : 0,
      .data = cache.data,
      .row_stride = static_cast<int>(cache.row_stride),
      .page_gap = static_cast<int>(cache.page_gap),
      .page_multiplier = static_cast<uint32_t>(ceil_div(uint64_t{1} << (31 + shift), page_size)),
      .page_shift = shift,
      .slots = static_cast<int>(cache.slots),
      .page_size = static_cast<int>(page_size),
      .chunks = cache.format.data_bytes() / 16,
      .staged_first = cache.format.quantised() ? StagedOffsets::of(cache.format).first : 0,
      .format = format,
      .plane_bytes = cache.format.planes ? cache.format.scale_bytes() : 0,
      .first_scales = static_cast<int>(cache.scale_data - cache.data),
      .scales_drift = static_cast<int>(cache.scale_stride - cache.row_stride),
      .data_bytes = cache.format.data_bytes()};
}

Rows query_from(const SparseAttentionParams& p, int dim) {
  Rows rows = dim < p.query_dim ? p.query : p.query_rope;
  rows.data = p.query_at(0, 0, dim);
  return rows;
}

PartialRows take_partials(Workspace workspace, const Plan& plan, int heads) {
  if (plan.parts == 0) return {};
  const int64_t results = plan.parts * heads;
  return {reinterpret_cast<std::byte*>(workspace.take<uint16_t>(results * kValueDims)),
          workspace.take<float2>(results), workspace.take<float>(results),
          plan.on_device ? workspace.take<int2>(kMostDividedRows) : nullptr};
}

ShortRowTest short_row_test(const TiledAttention& task, int keys) {
  const int column = (kRowQuarters - 1) * task.tiles / kRowQuarters * keys;
  const int pool = column >= task.second_column;
  const TiledPool& tiled = task.pools[pool];
  return {tiled.list + int64_t{task.first_row} * tiled.list_stride +
              int64_t{column} * tiled.entry_stride + tiled.high_word,
          tiled.list_stride, pool == 0 ? column : column - task.second_column,
          task.p.pools[pool].lens.from(task.first_row)};
}

}  // namespace

int64_t preferred_partial_bytes(const Device& device, const SparseAttentionParams& p) {
  return p.k() > 16 ? workspace_bytes(most_results(device, p)) : 0;
}

Plans best_plans(const Call& call, const SparseAttentionParams& p, const Candidate& candidate) {
  const Planner all(call, p, candidate, p.rows);
  const Plans together = {all.best()};
  const int64_t even = all.even_rows();
  if (p.batch_invariant || even == 0 || even == p.rows) return together;
  const Plans apart = {Planner(call, p, candidate, even).best(),
                       Planner(call, p, candidate, p.rows - even).best()};
  return apart.time() < together.time() ? apart : together;
}

namespace {

void launch_plan(const Call& call, const SparseAttentionParams& p, const TileContents& contents,
                 const Plan& plan, int64_t first_row) {
  const int second_column = round_up(p.pools[0].k, plan.kernel.keys);
  TiledAttention task = {
      .pools = {narrowed(p.pools[0], 0, contents.formats[0]),
                narrowed(p.pools[1], second_column, contents.formats[1])},
      .second_column = p.pools[1].k > 0 ? second_column : INT32_MAX,
      .entries = {p.pools[0].k, p.pools[1].k},
      .has_lengths = {static_cast<bool>(p.pools[0].lens), static_cast<bool>(p.pools[1].lens)},
      .tiles = plan.tiles,
      .shares = plan.shares,
      .head_blocks = ceil_div(p.heads, plan.kernel.heads),
      .division = plan.division,
      .start_tiles = plan.start_tiles,
      .streaming = is_streaming(p),
      .fp8_conversion = call.device.has_fp8_conversion(),
      .aligned_query = has_aligned_query(p),
      .aligned_out = has_aligned_out(p),
      .aligned_keys = has_aligned_keys(p, 16),
      .query_tail = query_from(p, kValueDims),
      .partials = take_partials(call.workspace, plan, p.heads),
      .short_rows = {},
      .outputs = {p.out, p.lse, p.max_logits, p.sinks},
      .faults = call.faults,
      .p = p};
  for (int64_t first = 0; first < plan.rows; first += plan.launch_rows) {
    task.first_row = static_cast<int>(first_row + first);
    task.rows = static_cast<int>(smaller<int64_t>(plan.rows - first, plan.launch_rows));
    if (plan.division.row_step == 1 && !plan.on_device && !plan.division.streamed) {
      task.shares = task.rows * plan.usual_parts;
    }
    if (plan.on_device) task.short_rows = short_row_test(task, plan.kernel.keys);
    plan.kernel.launch(call, task);
    if (plan.parts > 0) merge_partial_rows(call, task);
  }
}

}  // namespace

void launch_plans(const Call& call, const SparseAttentionParams& p, const TileContents& contents,
                  const Plans& plans) {
  launch_plan(call, p, contents, plans.most, 0);
  if (plans.rest.rows > 0) launch_plan(call, p, contents, plans.rest, plans.most.rows);
}

}  // namespace ixa::cuda::sparse_attention
