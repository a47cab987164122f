// The division of a batch into items of work, made on the device, where the lengths are.
//
// A request's query rows for one KV head are numbered token by token, a group's heads side by side,
// and cut into tiles. An item is one tile against its keys, or against one split of them.
// Keys are numbered from the first new token, so those of the prefix are negative.
//
// A plan is for a pass, a run of the query's rows. A call is one pass unless its bit mask would not
// fit the workspace.
#pragma once

#include "impl/cuda/attention/general/problem.cuh"
#include "impl/cuda/attention/partials.cuh"
#include "impl/ops/extend_attention/cuda/bit_mask.cuh"
#include "impl/ops/extend_attention/params.h"

namespace ixa::cuda::extend_attention {

struct AlignedCopies;

// What a kernel takes at a time.
struct Tiling {
  int rows;
  int keys;    // A power of two. Tiles of keys start at positions that are multiples of it.
  int blocks;  // That the GPU runs at once.
};

// The tensor-core kernels spare the work on an item's absent rows in steps of this many.
inline constexpr int kThinRows = 64;

// Divides numbers from 0 to 2^50, exactly, with far fewer steps and registers than `/` takes.
struct Reciprocal {
  double value;

  IXA_INLINE static Reciprocal of(int64_t divisor) { return {1 / static_cast<double>(divisor)}; }
  __device__ __forceinline__ int64_t quotient(int64_t x) const {
    return static_cast<int64_t>((static_cast<double>(x) + 0.5) * value);
  }
};

struct PlannedRequest {
  ExtendRequest request;
  int64_t tokens_before;  // Those that the earlier requests have in the pass.
  int64_t first_item;
  int64_t first_merged;   // Among the heads of the rows that are split.
  int64_t first_partial;  // Its partial results are [token][head][split].
  int64_t tiles;          // Of one KV head's rows.
  Reciprocal by_tiles;
  Reciprocal by_siblings;  // splits * section_heads: the items of one tile in one section.
  int section_heads;
  int splits;
  int scrubbed;  // Set when a kernel replaces a value that is not finite with 0.
};

struct PlanTotals {
  int64_t tokens;
  int64_t items;
  int64_t merged;
  unsigned long long claimed;  // Items taken, beyond each block's first.
  int scrubbed;
};

// Numbers begin..end - 1.
struct Interval {
  int begin;
  int end;

  IXA_INLINE int size() const { return end - begin; }
  IXA_INLINE bool holds(int number) const { return number >= begin && number < end; }
  IXA_INLINE bool covers(int first, int count) const {
    return first >= begin && first + count <= end;
  }
};

struct Plan {
  Tiling tiling;
  int group;               // H / Hkv
  uint32_t group_inverse;  // 2^31 / group, rounded up.
  Reciprocal by_group;
  Reciprocal by_tile_rows;
  Interval pass;
  bool aligned;         // has_aligned_rows()
  bool copies_plainly;  // Whether the kernel can copy runs of the new keys and values as they lie.
  PlanTotals* totals;
  PlannedRequest* requests;
  Partials partials;  // Parts of one row and one head.
  AttentionOutputs outputs;
  BitMask mask;  // Absent unless the call needs one.

  // Those of a request's tokens that lie in the pass.
  __device__ __forceinline__ Interval tokens_of(const ExtendRequest& request) const {
    const auto within = [&](int row) {
      return min(max(row - static_cast<int>(request.first_row), 0), request.rows);
    };
    return {within(pass.begin), within(pass.end)};
  }
  __device__ __forceinline__ int mask_row(const ExtendRequest& request, int token) const {
    return static_cast<int>(request.first_row) + token - pass.begin;
  }
};

// Brings a kernel's parameters into the constant cache, ahead of wait_for_inputs(). A short call
// would otherwise meet their misses one after another.
__device__ __forceinline__ void touch_parameters(const ExtendAttentionParams& p, const Plan& plan) {
  constexpr int kLineWords = 16;
  uint32_t bits = 1;
  const auto touch = [&](const auto& parameter) {
    constexpr int kWords = sizeof parameter / sizeof(uint32_t);
#pragma unroll
    for (int i = 0; i < kWords + kLineWords - 1; i += kLineWords) {
      bits |= reinterpret_cast<const uint32_t*>(&parameter)[min(i, kWords - 1)];
    }
  };
  touch(p);
  touch(plan);
  // A store that never happens keeps the loads, and keeps them before the wait.
  asm volatile(
      "{\n.reg .pred never;\nsetp.eq.u32 never, %0, %1;\n@never st.global.u8 [%2], 0;\n}" ::"r"(
          bits),
      "r"(blockDim.z - 1), "l"(__cvta_generic_to_global(plan.totals))
      : "memory");
}

// What the tokens first..last of a request see between them, if no mask hides anything.
__device__ __forceinline__ Interval keys_seen(const ExtendAttentionParams& p,
                                              const ExtendRequest& request, int first, int last) {
  if (!request.has_new) return {-request.prefix, 0};
  return {p.first_key_seen(request, first), p.tree_mask ? request.rows : last + 1};
}

// The slot of a key of the prefix, or -1 if it is masked.
__device__ __forceinline__ int64_t checked_slot(const ExtendAttentionParams& p, int64_t slot,
                                                int64_t b, const Faults& faults) {
  return faults.in_range(slot, p.cache_slots, Fault::kSlot, b) ? slot : -1;
}

__device__ __forceinline__ KeyRows find_key(const ExtendAttentionParams& p,
                                            const ExtendRequest& request, int64_t b, int kv_head,
                                            int key, const Faults& faults) {
  if (key >= 0) {
    const int64_t row = request.first_row + key;
    return {p.key.row(row, kv_head), p.value.row(row, kv_head)};
  }
  const int64_t slot = checked_slot(p, request.slots[request.prefix + key], b, faults);
  if (slot < 0) return {};
  return {p.key_cache.row(slot, kv_head), p.value_cache.row(slot, kv_head)};
}

// Whether a token sees a key that some token of its request does.
__device__ __forceinline__ bool sees(const ExtendAttentionParams& p, const Plan& plan,
                                     const ExtendRequest& request, int64_t b, int token, int key) {
  if (plan.mask) return plan.mask.has(plan.mask_row(request, token), request.prefix + key);
  if (p.tree_mask) return key < 0 || p.tree_mask.visible(b, token, key);
  return key <= token && (p.window == 0 || token - key < p.window);
}

// The last request whose `first` is at most `index`. Called by a whole warp.
__device__ __forceinline__ int64_t find_request(const Plan& plan, int64_t requests,
                                                int64_t PlannedRequest::*first, int64_t index) {
  int64_t low = 0;
  for (int64_t count = requests; count > 1;) {
    const int64_t step = ceil_div(count, kWarp);
    const int64_t probe = lane_id() * step;
    const bool reached = probe < count && plan.requests[low + probe].*first <= index;
    const int64_t skipped = (__popc(__ballot_sync(kAllLanes, reached)) - 1) * step;
    low += skipped;
    count = smaller(step, count - skipped);
  }
  return low;
}

struct QueryRow {
  int token;  // Within the request.
  int head;
};

struct Item {
  ExtendRequest request;
  int64_t first_partial;  // Where this split's would lie for the request's token 0.
  int b;
  int kv_head;
  int splits;
  int rows;
  int first_token;
  int last_token;
  int first_in_group;  // The head of row 0, within its group.
  Interval keys;
  Interval even;  // Every row sees all of `keys` that lie in here.
  // Tiles, by their number in the item. Every row sees all the keys of an unmasked one. A plain one
  // is all new tokens, which may be copied as they lie, whether or not any row sees them.
  Interval unmasked;
  Interval plain;
  int first_tile_key;  // At most keys.begin.
  int key_tiles;
  bool careful;  // Whether this is a second try, after the first met a number that is not finite.

  // Of the key that lies `offset` after first_tile_key.
  __device__ __forceinline__ unsigned position_of(unsigned offset) const {
    return request.prefix + first_tile_key + offset;
  }
  __device__ __forceinline__ void make_careful() {
    careful = true;
    plain = {0, 0};
  }

  __device__ __forceinline__ QueryRow row(const Plan& plan, int r) const {
    const unsigned place = first_in_group + r;
    const unsigned tokens = __umulhi(2 * place, plan.group_inverse);  // Exact below 2^19.
    return {first_token + static_cast<int>(tokens),
            kv_head * plan.group + static_cast<int>(place - tokens * plan.group)};
  }
};

// Item `index` belongs to request b. In each section the last tiles come first, since they see the
// most keys.
__device__ __forceinline__ void describe_item(const ExtendAttentionParams& p, const Plan& plan,
                                              int64_t b, int64_t index, Item& item) {
  const PlannedRequest& planned = plan.requests[b];
  item.b = static_cast<int>(b);
  item.splits = planned.splits;

  const int64_t within = index - planned.first_item;
  const int64_t tiles_before = planned.by_siblings.quotient(within);
  const int64_t section = planned.by_tiles.quotient(tiles_before);
  const int64_t tiles_back = tiles_before - section * planned.tiles;
  const int within_tile =
      static_cast<int>(within - tiles_before * (item.splits * planned.section_heads));
  const int split = within_tile / planned.section_heads;
  item.kv_head = within_tile + (static_cast<int>(section) - split) * planned.section_heads;
  item.request = planned.request;
  const Interval tokens = plan.tokens_of(item.request);
  item.first_partial =
      planned.first_partial - int64_t{tokens.begin} * p.heads * item.splits + split;

  // The first tile is the short one, as it costs least.
  const int64_t end = int64_t{tokens.end} * plan.group - tiles_back * plan.tiling.rows;
  const int64_t begin = larger(end - plan.tiling.rows, int64_t{tokens.begin} * plan.group);
  item.rows = static_cast<int>(end - begin);
  item.first_token = static_cast<int>(plan.by_group.quotient(begin));
  item.first_in_group = static_cast<int>(begin - int64_t{item.first_token} * plan.group);
  item.last_token = item.row(plan, item.rows - 1).token;

  const Interval seen = keys_seen(p, item.request, item.first_token, item.last_token);
  const int tile = plan.tiling.keys;
  const int shift = __ffs(tile) - 1;
  const int origin = seen.begin - ((seen.begin + item.request.prefix) & (tile - 1));
  const int tiles =
      static_cast<int>((static_cast<unsigned>(seen.end) - origin + tile - 1) >> shift);
  const int even_share = tiles / item.splits;
  const int spare = tiles - even_share * item.splits;
  item.key_tiles = even_share + (split < spare ? 1 : 0);
  item.first_tile_key = origin + (split * even_share + min(split, spare)) * tile;
  item.keys = {max(seen.begin, item.first_tile_key),
               static_cast<int>(smaller<int64_t>(
                   seen.end, item.first_tile_key + int64_t{item.key_tiles} * tile))};
  item.even = {INT32_MIN, p.tree_mask ? 0 : INT32_MAX};
  if (item.first_token != item.last_token && item.request.has_new && !p.tree_mask) {
    item.even.end = item.first_token + 1;
    if (p.window > 0) item.even.begin = item.last_token + 1 - static_cast<int>(p.window);
  }
  if (plan.mask) item.even = {0, 0};
  const auto tiles_within = [&](int64_t from, int64_t to) -> Interval {
    return {static_cast<int>((from - item.first_tile_key + tile - 1) >> shift),
            static_cast<int>((to - item.first_tile_key) >> shift)};
  };
  item.unmasked =
      tiles_within(max(item.keys.begin, item.even.begin), min(item.keys.end, item.even.end));
  item.plain = tiles_within(0, item.request.has_new && plan.copies_plainly ? item.request.rows : 0);
  item.careful = false;
}

// Walks an item's tiles of keys, from its first. Under a bit mask it skips those in whose cell none
// of the item's rows has a bit. A whole warp calls it.
template <int kKeys>
class TileWalk {
 public:
  __device__ __forceinline__ TileWalk(const Plan& plan, const Item& item, int tile = 0)
      : plan_(plan), item_(item) {
    if (plan.mask && tile < item.key_tiles) read_span(tile);
  }

  // The tile to visit after `tile`, where the walk stands. It is at least key_tiles at the end.
  __device__ __forceinline__ int after(int tile) {
    for (++tile; plan_.mask && tile < item_.key_tiles;) {
      const unsigned position = item_.position_of(tile * kKeys);
      if (position % BitMask::kSpanKeys == 0) read_span(tile);
      const unsigned cell = position / BitMask::kCellKeys % BitMask::kSpanCells;
      const uint32_t ahead = cells_ >> cell;
      if ((ahead & 1) != 0) break;
      const unsigned empty_cells = ahead != 0 ? __ffs(ahead) - 1 : BitMask::kSpanCells - cell;
      tile += (empty_cells * BitMask::kCellKeys - position % BitMask::kCellKeys) / kKeys;
    }
    return tile;
  }

 private:
  __device__ __forceinline__ void read_span(int tile) {
    const uint32_t* words = &plan_.mask.summary_word(
        plan_.mask_row(item_.request, item_.first_token), item_.position_of(tile * kKeys));
    const int last = item_.last_token - item_.first_token;
    uint32_t cells = 0;
#pragma unroll 1
    for (int row = lane_id(); row - lane_id() <= last; row += 3 * kWarp) {
      cells |=
          words[min(row, last)] | words[min(row + kWarp, last)] | words[min(row + 2 * kWarp, last)];
    }
    cells_ = __reduce_or_sync(kAllLanes, cells);
  }

  const Plan& plan_;
  const Item& item_;
  uint32_t cells_ = 0;  // The summary of the present span, over the item's rows.
};

// Called by a whole warp, for an item in shared memory.
__device__ __forceinline__ void publish_item(const ExtendAttentionParams& p, const Plan& plan,
                                             int64_t index, Item& item) {
  const int64_t b = find_request(plan, p.requests, &PlannedRequest::first_item, index);
  if (lane_id() == 0) describe_item(p, plan, b, index, item);
}

// Called by one thread of a block that has finished an item.
__device__ __forceinline__ int64_t claim_item(const Plan& plan) {
  return gridDim.x + static_cast<int64_t>(atomicAdd(&plan.totals->claimed, 1));
}

// The same for a whole block, whose threads all meet here.
__device__ __forceinline__ int64_t claim_item_together(const Plan& plan) {
  __shared__ int64_t claimed;
  __syncthreads();
  if (threadIdx.x == 0) claimed = claim_item(plan);
  __syncthreads();
  return claimed;
}

struct ResultPlace {
  int64_t row;
  int head;
};

// Row r of an item goes to the outputs, or to the partial results if the request is split.
__device__ __forceinline__ ResultPlace result_place(const ExtendAttentionParams& p,
                                                    const Plan& plan, const Item& item, int r) {
  const auto [token, head] = item.row(plan, r);
  const int64_t partial = item.first_partial + (int64_t{token} * p.heads + head) * item.splits;
  return {item.splits > 1 ? partial : item.request.first_row + token, item.splits > 1 ? 0 : head};
}

// Whether every row is whole, aligned chunks of 16 bytes.
bool has_aligned_rows(const ExtendAttentionParams& p);
// The same of `out` alone.
bool has_aligned_out(const ExtendAttentionParams& p);
WorkspaceSize plan_bytes(const ExtendAttentionParams& p, const Tiling& tiling);
// The rows of a pass, given the call's workspace.
int pass_rows(const Call& call, const ExtendAttentionParams& p, const Tiling& tiling);
// Lays the plan out in the workspace and enqueues its making, and that of the aligned copies.
Plan make_plan(const Call& call, const ExtendAttentionParams& p, const Tiling& tiling,
               Interval pass, const AlignedCopies& aligned);
void make_bit_mask(const Call& call, const ExtendAttentionParams& p, const Plan& plan);
// Whether a call has no cached keys, and so few rows that each tile of them gets a block at once.
bool fits_one_wave(const ExtendAttentionParams& p, const Tiling& tiling);
// Blocks for a kernel whose block i starts with item i and claims the rest.
unsigned plan_blocks(const ExtendAttentionParams& p, const Tiling& tiling);
// Merges the split rows, and gives scrubbed values back to the rows that see them.
void finish_plan(const Call& call, const ExtendAttentionParams& p, const Plan& plan);

}  // namespace ixa::cuda::extend_attention
