// Deals the scoring of a batch evenly to the blocks of a grid, from lengths that only the GPU sees.
//
// Adjacent rows with the same keys form a group, which reads each tile of keys once. The tiles of
// all groups lie end to end on a line measured in cost, and each block takes an equal stretch of
// it. Every warp works out its block's tasks for itself, so warps need no messages to agree.
#pragma once

#include "impl/cuda/collectives/warp.cuh"
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/index_scores/params.h"

namespace ixa::cuda::index_scores {

// A warp looks at a window of rows at a time, one to a lane, and no group crosses a window's edge.
// Windows form at most kWarp sections, whose costs tell a block where to start looking.
struct Windows {
  int rows = 0;
  int count = 0;
  int per_section = 0;

  static Windows of(const IndexScoresParams& p, int group_rows) {
    // Windows hold whole groups, or whole requests when those probably have the same few rows each.
    const int64_t requests = p.page_table.rows;
    const bool even = requests > 0 && p.rows % requests == 0 && p.rows / requests < kWarp;
    const int64_t unit = even ? p.rows / requests : group_rows;
    const int rows = smaller(p.rows, kWarp / unit * unit);
    const int count = ceil_div(p.rows, rows);
    return {rows, count, ceil_div(count, kWarp)};
  }
};

// Working out the line takes microseconds, in which memory would lie idle. So the host guesses that
// the rows are requests in order, `rows` to each, and deals each request's first tiles in turn to
// `blocks` blocks. Rows that bear the guess out leave those tiles off the line.
struct HeadStart {
  int requests = 0;
  int first_request = 0;
  int rows = 0;    // 0 when there is no head start.
  int blocks = 1;  // Of each request.
  int tiles = 0;   // Of each request.
  uint64_t reciprocal =
      0;  // 2^32 / blocks, rounded up: exact enough for 2^24 tiles over 255 blocks.

  static HeadStart of(const IndexScoresParams& p, int grid, int group_rows, int tiles_per_block) {
    const int64_t requests = p.spans.requests ? p.page_table.rows : p.rows;
    const int64_t first = p.spans.requests ? 0 : p.spans.first_request;
    if (!p.cache || requests == 0 || requests > grid || first + requests > p.page_table.rows ||
        p.rows % requests != 0 || p.rows / requests > group_rows) {
      return {};
    }
    const int blocks = smaller<int>(grid / requests, 255);
    // Dealing in turn balances one request of any length.
    const int tiles = requests == 1 ? kMaxContext : blocks * tiles_per_block;
    return {static_cast<int>(requests),
            static_cast<int>(first),
            static_cast<int>(p.rows / requests),
            blocks,
            tiles,
            ceil_div(uint64_t{1} << 32, blocks)};
  }

  // A row of the only request either bears the guess out or has nothing to score.
  IXA_INLINE bool is_everything() const { return requests == 1; }

  IXA_INLINE bool covers(int64_t row, int origin) const {
    const int64_t first_row = int64_t{origin - first_request} * rows;
    return row >= first_row && row < first_row + rows;
  }
};

struct Plan {
  Windows windows;
  HeadStart head;
};

// Some tiles of one group, `tile_step` apart.
struct Task {
  int first_row = 0;
  int rows = 0;
  int origin = 0;  // The row of the page table, or the first flat key.
  int first_tile = 0;
  int tiles = 0;
  int tile_step = 1;
  int cost_left = 0;    // From its first tile to the end of the block's stretch; 0 in a head start.
  int lane_length = 0;  // That of row first_row + lane, or 0 past the rows.
  bool is_listed = false;  // Its one row's columns are candidates, rather than positions.

  __device__ __forceinline__ int tile(int i) const { return first_tile + i * tile_step; }
  // The whole warp calls these.
  __device__ __forceinline__ int length(int i) const {
    return __shfl_sync(kAllLanes, lane_length, i);
  }
  __device__ __forceinline__ int longest() const {
    return __reduce_max_sync(kAllLanes, lane_length);
  }
};

// What a row scores.
struct RowKeys {
  int length = 0;
  int origin = -1;

  __device__ __forceinline__ static RowKeys of(const IndexScoresParams& p, const RowSpan& span) {
    if (span.length <= p.skip_up_to) return {};
    return {span.length, static_cast<int>(p.cache ? span.request : span.start)};
  }
};

// Brings many rows' spans to L1 at once, which the schedule reads window by window.
__device__ __forceinline__ void fetch_spans(const IndexScoresParams& p, int thread, int threads) {
  constexpr int kSectorRows = 8;
  const auto touch = [](const IntVector& vector, int64_t row) {
    if (vector) asm volatile("prefetch.global.L1 [%0];" ::"l"(vector.from(row).data));
  };
#pragma unroll 1
  for (int64_t row = thread * kSectorRows; row < p.rows; row += threads * kSectorRows) {
    touch(p.spans.lens, row);
    touch(p.spans.requests, row);
    touch(p.spans.starts, row);
  }
}

// Where a score of the task's i-th row goes.
__device__ __forceinline__ std::byte* score_address(const IndexScoresParams& p, const Task& task,
                                                    int i, int column) {
  const int shift = p.scores.dtype == DType::kF32 ? 2 : 1;
  return p.scores.row(task.first_row + i) +
         ((p.first_column({.start = task.origin}) + column) << shift);
}

// A block's head start. All that needs no tensor is done on construction, before the wait for
// inputs.
template <int kTileKeys>
class FirstTask {
 public:
  __device__ __forceinline__ FirstTask(const IndexScoresParams& p, const HeadStart& head)
      : p_(p), head_(head) {
    const int request = blockIdx.x / head.blocks;
    if (request < head.requests) {
      guess_ = {.first_row = request * head.rows,
                .rows = head.rows,
                .origin = head.first_request + request,
                .first_tile = static_cast<int>(blockIdx.x) - request * head.blocks,
                .tile_step = head.blocks};
      guess_.tiles = tiles_within(p.spans.max_length);
    }
    spans_ = p.spans.from(lane_id() < guess_.rows ? guess_.first_row + lane_id() : 0);
    spans_.starts = {};
    settle(spans_.lens.data);
    settle(spans_.requests.data);
  }

  // The task if its rows were as long as they can be.
  __device__ __forceinline__ const Task& guess() const { return guess_; }

  // What the rows bear out. The whole warp calls this. It leaves their faults to the Schedule.
  __device__ __forceinline__ Task confirmed() const {
    Task task = guess_;
    if (task.rows == 0) return task;
    const RowKeys keys = RowKeys::of(p_, spans_.at(0, Faults{}));
    task.lane_length = lane_id() < task.rows && keys.origin == task.origin ? keys.length : 0;
    task.tiles = tiles_within(task.longest());
    return task;
  }

 private:
  __device__ __forceinline__ int tiles_within(uint32_t length) const {
    const uint32_t end = smaller<uint32_t>(ceil_div(length, kTileKeys), head_.tiles);
    return (end + guess_.tile_step - 1 - guess_.first_tile) * head_.reciprocal >> 32;
  }

  const IndexScoresParams& p_;
  const HeadStart& head_;
  Task guess_;
  RowSpans spans_;  // From the lane's row.
};

// Tiling gives kTileKeys, kSetupCost for starting a group, kGathers, group_rows(),
// threads(), and tile_cost(rows), which is at least 1.
template <typename Tiling>
class Schedule {
 public:
  // Whether costs and origins fit 32 bits.
  static bool fits(const IndexScoresParams& p, const Tiling& tiling) {
    return p.rows * row_cost_bound(p, tiling) <= kInt32Max &&
           larger(p.key_count, p.page_table.rows) <= kInt32Max - Tiling::kTileKeys;
  }

  static unsigned blocks(const Device& device, const IndexScoresParams& p) {
    const int64_t tiles = p.rows * ceil_div(p.spans.max_length, Tiling::kTileKeys);
    return smaller<int64_t>(larger<int64_t>(tiles, 1), device.multiprocessors);
  }

  // It is empty until start().
  __device__ __forceinline__ Schedule(const IndexScoresParams& p, const Faults& faults,
                                      const Plan& plan, const Tiling& tiling)
      : p_(p), faults_(faults), windows_(plan.windows), head_(plan.head), tiling_(tiling) {}

  // With several windows the whole block calls this. `section_costs` is shared memory for kWarp
  // numbers.
  __device__ __forceinline__ void start(uint32_t* section_costs) {
    if (windows_.count > 1) {
      if (p_.has_keys != nullptr && __all_sync(kAllLanes, *p_.has_keys == 0)) return;
      find_first_window(section_costs);
    }
    const uint32_t cost = look_at(window_);
    if (windows_.count == 1) take_stretch(cost);
    find_pending();
  }

  // The whole warp calls this. False when the block has no more to do.
  __device__ __forceinline__ bool next(Task& task) {
    while (pending_ == 0) {
      if (window_end_ >= end_ || window_ + 1 >= windows_.count) return false;
      look_at(++window_);
      find_pending();
    }
    const int leader = __ffs(pending_) - 1;
    pending_ &= pending_ - 1;
    const int rows = from_lane(group_rows_, leader);
    const int length = from_lane(keys_.length, leader + lane_id());
    task = {.first_row = window_ * windows_.rows + leader,
            .rows = rows,
            .origin = from_lane(keys_.origin, leader),
            .first_tile = from_lane(tiles_done_ + tiles_before(begin_), leader),
            .tiles = from_lane(tiles_before(end_) - tiles_before(begin_), leader),
            .cost_left = static_cast<int>(end_ - larger(begin_, from_lane(tiles_start_, leader))),
            .lane_length = lane_id() < rows ? length : 0,
            .is_listed = (listed_ >> leader & 1) != 0};
    return true;
  }

 private:
  static int64_t row_cost_bound(const IndexScoresParams& p, const Tiling& tiling) {
    const int64_t tiles = ceil_div(p.spans.max_length, Tiling::kTileKeys);
    return Tiling::kSetupCost + tiles * tiling.tile_cost(tiling.group_rows());
  }

  static __device__ __forceinline__ uint32_t tiles_of(uint32_t length) {
    return ceil_div(length, Tiling::kTileKeys);
  }

  template <typename T>
  static __device__ __forceinline__ T from_lane(T value, int lane) {
    return __shfl_sync(kAllLanes, value, lane);
  }

  // Right for the first `lanes` lanes.
  static __device__ __forceinline__ uint32_t sum_of_earlier_lanes(uint32_t value, int lanes) {
    uint32_t sum = value;
#pragma unroll
    for (int step = 1; step < kWarp && step < lanes; step *= 2) {
      const uint32_t earlier = __shfl_up_sync(kAllLanes, sum, step);
      if (lane_id() >= step) sum += earlier;
    }
    return sum - value;
  }

  // Reads a window's rows and forms its groups. Returns the window's cost.
  __device__ __forceinline__ uint32_t look_at(int window) {
    const int lane = lane_id();
    const int64_t row = int64_t{window} * windows_.rows + lane;
    keys_ = lane < windows_.rows && row < p_.rows ? RowKeys::of(p_, p_.spans.at(row, faults_))
                                                  : RowKeys{};
    if constexpr (Tiling::kGathers) {
      keys_.length >>= p_.sample_bits;
      listed_ = __ballot_sync(kAllLanes, p_.candidates.has_gaps(row, keys_.length));
    }
    tiles_done_ = head_.covers(row, keys_.origin) ? head_.tiles : 0;
    tiles_ = tiles_of(keys_.length) - smaller<uint32_t>(tiles_of(keys_.length), tiles_done_);
    group_rows_ = 1;
    if (tiling_.group_rows() > 1 && windows_.rows > 1) form_groups();
    return __reduce_add_sync(kAllLanes, group_cost());
  }

  // Cuts each run of rows with the same tiles into groups. Only a group's first lane keeps tiles_.
  __device__ __forceinline__ void form_groups() {
    const int lane = lane_id();
    const int run = tiles_done_ != 0 ? -2 - keys_.origin : keys_.origin;
    const uint32_t run_starts = __ballot_sync(kAllLanes, __shfl_up_sync(kAllLanes, run, 1) != run) |
                                1 | listed_ | listed_ << 1;
    const int place_in_run = __clz(run_starts << (kWarp - 1 - lane));
    const bool leads = place_in_run % tiling_.group_rows() == 0;
    const uint32_t later_leaders = __ballot_sync(kAllLanes, leads) >> lane >> 1;
    group_rows_ = later_leaders != 0 ? __ffs(later_leaders) : kWarp - lane;
#pragma unroll
    for (int step = 1; step < kWarp && step < tiling_.group_rows(); step *= 2) {
      const uint32_t later = __shfl_down_sync(kAllLanes, tiles_, step);
      if (step < group_rows_) tiles_ = larger(tiles_, later);
    }
    if (!leads) tiles_ = 0;
  }

  __device__ __forceinline__ uint32_t group_cost() const {
    return tiles_ == 0 ? 0 : Tiling::kSetupCost + tiles_ * tiling_.tile_cost(group_rows_);
  }

  __device__ __forceinline__ void take_stretch(uint32_t total_cost) {
    const uint32_t share = ceil_div(total_cost, gridDim.x);
    begin_ = share * blockIdx.x;
    end_ = smaller(begin_ + share, total_cost);
  }

  __device__ __forceinline__ void find_first_window(uint32_t* section_costs) {
    const int per_section = windows_.per_section;
    for (int section = threadIdx.x / kWarp; section * per_section < windows_.count;
         section += tiling_.threads() / kWarp) {
      uint32_t cost = 0;
#pragma unroll 1
      for (int i = 0; i < per_section; ++i) cost += look_at(section * per_section + i);
      if (lane_id() == 0) section_costs[section] = cost;
    }
    barrier_sync(0, tiling_.threads());
    const bool exists = lane_id() * per_section < windows_.count;
    const uint32_t cost = exists ? section_costs[lane_id()] : 0;
    take_stretch(__reduce_add_sync(kAllLanes, cost));
    const uint32_t start = sum_of_earlier_lanes(cost, windows_.count);
    const int section = __popc(__ballot_sync(kAllLanes, exists && start <= begin_)) - 1;
    window_ = section * per_section;
    window_end_ = from_lane(start, section);
  }

  // How many of the lane's group's tiles start before `point` on the line.
  __device__ __forceinline__ int tiles_before(uint32_t point) const {
    const uint32_t passed = point - smaller(point, tiles_start_);
    return smaller(ceil_div(passed, tiling_.tile_cost(larger(group_rows_, 1))), tiles_);
  }

  // Places the window just read on the line, and notes which groups have tiles in the stretch.
  __device__ __forceinline__ void find_pending() {
    const uint32_t cost = group_cost();
    tiles_start_ = window_end_ + sum_of_earlier_lanes(cost, windows_.rows) + Tiling::kSetupCost;
    window_end_ += __reduce_add_sync(kAllLanes, cost);
    pending_ = __ballot_sync(kAllLanes, tiles_before(begin_) < tiles_before(end_));
  }

  const IndexScoresParams& p_;
  const Faults& faults_;
  const Windows& windows_;
  const HeadStart& head_;
  const Tiling& tiling_;

  // The same in every lane.
  uint32_t begin_ = 0;  // The block's stretch.
  uint32_t end_ = 0;
  int window_ = 0;
  uint32_t window_end_ = 0;  // Where the last window placed ends.
  uint32_t pending_ = 0;     // The lanes that lead a task yet to be handed out.
  uint32_t listed_ = 0;  // The lanes whose rows have candidates of their own, and so stay alone.

  // The lane's row, and the group that it leads.
  RowKeys keys_;
  int group_rows_ = 0;
  int tiles_done_ = 0;  // In the head start.
  uint32_t tiles_ = 0;  // On the line.
  uint32_t tiles_start_ = 0;
};

}  // namespace ixa::cuda::index_scores
