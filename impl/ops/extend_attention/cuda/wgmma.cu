// extend_attention on wgmma. One block stays on each multiprocessor. Its first warpgroup loads, and
// each of the other groups takes 64 query rows. While one of those is at its softmax, the others
// keep the tensor cores busy.
//
//   loaders, for each item claimed:      groups, for each item:
//     describe it, and copy Q
//     for each tile of keys:               for each tile of keys:
//       copy K, with notes                   in turn: S = Q K^T; then P = softmax(S)
//       copy V                               O += P V
//                                          write O, and mark the item if O is not finite
//
// The loaders see that mark when they next need the item's stage, and send the item again.
//
//   Barrier     Guards             Arrives                      Waits
//   item_ring   an item and its Q  filled: loaders and copies   groups
//                                  drained: groups' threads     loaders
//   key_ring    K and its notes    filled: loaders and copies   groups
//   value_ring  V                  drained: groups' warps       loaders
//   loader      a new item         loaders                      loaders
//   turn g      the order of QK^T  group g - 1                  group g
#include "impl/cuda/ptx/hopper.cuh"
#include "impl/cuda/ptx/wgmma.cuh"
#include "impl/cuda/runtime/launch.cuh"
#include "impl/cuda/runtime/tensor_map.cuh"
#include "impl/ops/extend_attention/cuda/fragments.cuh"
#include "impl/ops/extend_attention/cuda/kernels.cuh"

namespace ixa::cuda::extend_attention {
namespace {

constexpr int kGroupRows = 64;
constexpr int kSwizzleBytes = 1024;
constexpr int kLoaderBarrier = 1;
constexpr int kFirstTurnBarrier = 2;
// Claiming an item this many tiles before it is needed hides the wait, and hardly harms the
// balance.
constexpr int kClaimLead = 2;

// kGroups warpgroups multiply. Where a row's sums would not fit the registers of one, kValueParts
// of them share the rows, each with part of the columns.
template <int kDimension, int kValueDimension, int kKeyCount, int kGroupCount, int kStageCount,
          int kItemStageCount, int kParts = 1>
struct Shape {
  static constexpr int kDim = kDimension;
  // A head up to this size, such as 96, 192 or 512, spares the key product the padding after it.
  static constexpr int kShortDim = kDim - smaller(kDim / 4, kPanelColumns);
  static constexpr int kValueDim = kValueDimension;
  static constexpr int kKeys = kKeyCount;
  // Whether a group takes only half of its last tile, when its rows see no more.
  static constexpr bool kHalvesTiles = kKeys == 128;
  static constexpr int kGroups = kGroupCount;
  static constexpr int kStages = kStageCount;
  static constexpr int kItemStages = kItemStageCount;
  static constexpr int kValueParts = kParts;
  static constexpr int kColumns = kValueDim / kValueParts;
  static constexpr int kRows = kGroupRows * kGroups / kValueParts;
  static constexpr int kThreads = (1 + kGroups) * kWarpgroup;
  static constexpr int kGroupRegisters = kGroups == 3 ? 160 : 216;
  static constexpr int kLoaderRegisters = kGroups == 3 ? 32 : 72;
  using Queries = PanelTile<kRows, kDim>;
  using Keys = PanelTile<kKeys, kDim>;
  using Values = PanelTile<kKeys, kValueDim>;
  static constexpr int kSharedBytes =
      kItemStages * Queries::kBytes + kStages * (Keys::kBytes + Values::kBytes) + kSwizzleBytes;
};

// The barriers of kStages buffers that the loaders fill in turn. `n` counts the fillings.
template <int kStages>
struct Ring {
  Mbarrier filled[kStages];
  Mbarrier drained[kStages];

  __device__ void init(int releases) {
    for (int i = 0; i < kStages; ++i) {
      filled[i].init(kWarpgroup);
      drained[i].init(releases);
    }
  }
  __device__ __forceinline__ void wait_for_room(unsigned n) {
    drained[n % kStages].wait(n / kStages - 1);
  }
  // By every loading thread: publishes its stores, and its copies once they land.
  __device__ __forceinline__ void publish(unsigned n) {
    filled[n % kStages].hold_for_copies();
    filled[n % kStages].arrive();
  }
  // The same for a tile that one of them has the copy engine fill, from `row` of `head`.
  template <typename T>
  __device__ __forceinline__ void publish_boxes(unsigned n, uint32_t tile, const CUtensorMap& map,
                                                int row, int head, int warp) {
    Mbarrier& landed = filled[n % kStages];
    if (warp != 0 || !elect_one()) return landed.arrive();
    landed.arrive_expecting(T::kBytes);
#pragma unroll
    for (int panel = 0; panel < T::kPanels; ++panel) {
      copy_box(tile + panel * T::kPanelBytes, map, row, head, landed, L2Policy::normal(),
               panel * kPanelRowBytes);
    }
  }
  // What the copy engine wrote needs no fence before wgmma reads it.
  __device__ __forceinline__ void wait_for_data(unsigned n, bool from_engine = false) {
    filled[n % kStages].wait(n / kStages);
    __syncwarp();
    if (!from_engine) fence_async_proxy();
  }
  __device__ __forceinline__ void release_as_thread(unsigned n) { drained[n % kStages].arrive(); }
  __device__ __forceinline__ void release(unsigned n) {
    __syncwarp();
    if (elect_one()) release_as_thread(n);
  }
};

// The new tokens, as [KV heads, tokens, bytes], if the plan copies them plainly.
struct NewTokenMaps {
  CUtensorMap keys;
  CUtensorMap values;
};

// The `rows` of what stands in for an item when none is left to claim. The work ends only once no
// stage holds an item that might be marked.
constexpr int kIdleRows = 0;
constexpr int kEndRows = -1;
constexpr int64_t kUnclaimed = -1;

template <typename S>
struct Pipeline {
  Ring<S::kItemStages> item_ring;
  Ring<S::kStages> key_ring;
  Ring<S::kStages> value_ring;
  Item items[S::kItemStages];
  int spoilt[S::kItemStages];  // The mark on an item that must be attended again.
  KeyNotes notes[S::kStages];
  // The block's next item, or kUnclaimed. Only thread 0 uses it; were it not volatile, the compiler
  // would let the other threads read it too.
  volatile int64_t claimed;

  __device__ __forceinline__ static uint32_t tiles() {
    extern __shared__ std::byte dynamic_shared[];
    return (shared_address(dynamic_shared) + kSwizzleBytes - 1) & ~(kSwizzleBytes - 1U);
  }
  __device__ __forceinline__ static uint32_t keys(unsigned n) {
    return tiles() + n % S::kStages * S::Keys::kBytes;
  }
  __device__ __forceinline__ static uint32_t values(unsigned n) {
    return tiles() + S::kStages * S::Keys::kBytes + n % S::kStages * S::Values::kBytes;
  }
  __device__ __forceinline__ static uint32_t queries(unsigned n) {
    return values(0) + S::kStages * S::Values::kBytes + n % S::kItemStages * S::Queries::kBytes;
  }
};

template <typename S>
__device__ __forceinline__ void claim_next(const Plan& plan, Pipeline<S>& pipe) {
  if (threadIdx.x == 0 && pipe.claimed == kUnclaimed) pipe.claimed = claim_item(plan);
}

// Called by warp 0. Puts the next item into a drained stage, unless the one there is marked.
template <typename S>
__device__ __forceinline__ void choose_item(const ExtendAttentionParams& p, const Plan& plan,
                                            Pipeline<S>& pipe, unsigned stage) {
  static_assert(S::kItemStages <= 2);
  Item& item = pipe.items[stage];
  const bool leads = threadIdx.x == 0;
  claim_next(plan, pipe);
  const int64_t index = __shfl_sync(kAllLanes, leads ? pipe.claimed : 0, 0);
  if (__any_sync(kAllLanes, leads && atomicExch(&pipe.spoilt[stage], 0) != 0)) {
    if (leads) item.make_careful();
  } else if (index < plan.totals->items) {
    if (leads) pipe.claimed = kUnclaimed;
    publish_item(p, plan, index, item);
  } else if (leads) {
    const bool drained = S::kItemStages == 1 || pipe.items[stage ^ 1].rows == kIdleRows;
    item.rows = drained ? kEndRows : kIdleRows;
  }
}

template <DType kType, typename S>
__device__ __forceinline__ void load_items(const ExtendAttentionParams& p, const Plan& plan,
                                           const NewTokenMaps& maps, const Faults& faults,
                                           Pipeline<S>& pipe) {
  using Keys = typename S::Keys;
  using Values = typename S::Values;
  const int warp = warp_id();
  unsigned filling = 0;
  for (unsigned n = 0;; ++n) {
    const Item& item = pipe.items[n % S::kItemStages];
    // With one stage, no loader may still be reading the last item.
    if (S::kItemStages == 1) barrier_sync(kLoaderBarrier, kWarpgroup);
    pipe.item_ring.wait_for_room(n);
    if (warp == 0) choose_item(p, plan, pipe, n % S::kItemStages);
    barrier_sync(kLoaderBarrier, kWarpgroup);
    if (item.rows <= kIdleRows) {
      pipe.item_ring.publish(n);
      if (item.rows == kEndRows) return wait_for_all_copies();
      continue;
    }
    const KeyLoader<S::kKeys> loader = {p, item, warp, true};
    TileWalk<S::kKeys> walk(plan, item);
    FetchedInt slot = loader.fetch_slot(item.first_tile_key);
    copy_queries<typename S::Queries>(p, plan, item, pipe.queries(n), warp, true);
    pipe.item_ring.publish(n);

    for (int tile = 0; tile < item.key_tiles; ++filling) {
      const int first_key = item.first_tile_key + tile * S::kKeys;
      const bool plain = item.plain.holds(tile);
      const bool masked = !item.unmasked.holds(tile);
      tile = walk.after(tile);
      const uint32_t flags = tile << KeyNotes::kNextShift;
      if (tile + kClaimLead > item.key_tiles) claim_next(plan, pipe);
      KeyNotes& notes = pipe.notes[filling % S::kStages];
      pipe.key_ring.wait_for_room(filling);
      if (plain) {
        const int row = static_cast<int>(item.request.first_row) + first_key;
        const int head = item.kv_head;
        loader.note(flags, masked, kAllLanes, notes);
        pipe.key_ring.template publish_boxes<Keys>(filling, pipe.keys(filling), maps.keys, row,
                                                   head, warp);
        pipe.value_ring.wait_for_room(filling);
        pipe.value_ring.template publish_boxes<Values>(filling, pipe.values(filling), maps.values,
                                                       row, head, warp);
        continue;
      }
      const int place = loader.locate(first_key, slot, faults, flags, notes);
      slot = loader.fetch_slot(item.first_tile_key + tile * S::kKeys);
      loader.template copy<Keys>(pipe.keys(filling), p.key_cache, p.key, first_key, place, p.dim);
      pipe.key_ring.publish(filling);

      pipe.value_ring.wait_for_room(filling);
      loader.template copy<Values>(pipe.values(filling), p.value_cache, p.value, first_key, place,
                                   p.value_dim);
      if (item.careful && !item.even.covers(first_key, S::kKeys)) {
        wait_for_all_copies();
        loader.template scrub<kType, Values>(plan, pipe.values(filling));
      }
      pipe.value_ring.publish(filling);
    }
  }
}

// Over the first kDim columns, for as many keys as `products` holds.
template <DType kType, typename S, int kDim, int kCount>
__device__ __forceinline__ void start_key_product(uint32_t queries, uint32_t keys,
                                                  float (&products)[kCount]) {
  const SharedOperand q = SharedOperand::at(queries);
  const SharedOperand k = SharedOperand::at(keys);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kDim / 16; ++step) {
    wgmma<kType>(products, q + (step / 4 * S::Queries::kPanelBytes + step % 4 * 32),
                 k + (step / 4 * S::Keys::kPanelBytes + step % 4 * 32), step > 0);
  }
  wgmma_commit();
}

template <DType kType, typename S, int kSteps>
__device__ __forceinline__ void multiply_values(const uint32_t (&weights)[kSteps][4],
                                                uint32_t values, float (&sums)[S::kColumns / 2]) {
  const SharedOperand v = SharedOperand::at(values, S::Values::kPanelBytes);
  pin(sums);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    wgmma<kType, true>(sums, weights[step], v + step * 16 * kPanelRowBytes, true);
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin(sums);
}

// The groups start their key products in rotation, which keeps their softmaxes apart.
template <int kGroups>
struct Turns {
  int group;

  __device__ __forceinline__ void wait() const {
    barrier_sync(kFirstTurnBarrier + group, 2 * kWarpgroup);
  }
  __device__ __forceinline__ void pass() const {
    barrier_arrive(kFirstTurnBarrier + (group + 1 == kGroups ? 0 : group + 1), 2 * kWarpgroup);
  }
};

// Only the lane that will release the notes reads them, so that racecheck can see the order.
template <typename Read>
__device__ __forceinline__ uint32_t read_note(Read read) {
  return __reduce_or_sync(kAllLanes, elect_one() ? read() : 0);
}

// A multiplying warpgroup. It must pass every stage and turn, whether or not it has work there.
template <DType kType, typename S>
struct Group {
  const ExtendAttentionParams& p;
  const Plan& plan;
  const LogitRule& rule;
  Pipeline<S>& pipe;
  int warp = warp_id();
  int number = warp / 4 - 1;
  int group_row = number / S::kValueParts * kGroupRows;
  int first_row = group_row + warp % 4 * 16;  // The warp's.
  int first_column = number % S::kValueParts * S::kColumns;
  Turns<S::kGroups> turns = {number};
  unsigned filling = 0;

  // What the rows have so far of an item.
  struct Progress {
    Interval plain;  // The item's.
    LazySoftmax softmax;
    float sums[S::kColumns / 2] = {};
    MaskWords<S::kKeys> words;  // Of the coming tile.
  };

  __device__ __forceinline__ void attend_items() {
    if (number == S::kGroups - 1) turns.pass();
    for (unsigned n = 0;; ++n) {
      pipe.item_ring.wait_for_data(n);
      const Item& item = pipe.items[n % S::kItemStages];
      const int rows = warp_uniform(item.rows);
      if (rows == kEndRows) break;
      const int tiles = warp_uniform(rows > 0 ? item.key_tiles : 0);
      int tile = group_row < rows ? attend_item(item, n) : 0;
#pragma unroll 1
      while (tile < tiles) tile = pass_tile();
      pipe.item_ring.release_as_thread(n);
    }
    if (number == 0) turns.wait();
  }

  // Goes as far as these rows see, which may be short of the item's end. Returns the tile there.
  __device__ __forceinline__ int attend_item(const Item& item, unsigned n) {
    const int token = min(item.row(plan, group_row + kGroupRows - 1).token, item.last_token);
    const int end = min(keys_seen(p, item.request, token, token).end, item.keys.end);
    constexpr int kHalf = S::kKeys / 2;
    const int64_t keys = larger<int64_t>(int64_t{end} - item.first_tile_key, 0);
    const int halves = warp_uniform(static_cast<int>(ceil_div(keys, kHalf)));
    const uint32_t queries = pipe.queries(n) + group_row * kPanelRowBytes;

    Progress progress = {uniform_interval(item.plain)};
    if (halves > 0) progress.words.fetch(plan, item, first_row, 0);
    int tile = 0;
    while (2 * tile + (S::kHalvesTiles ? 1 : 0) < halves) {
      tile = attend_tile<S::kKeys>(item, tile, queries, progress);
    }
    if constexpr (S::kHalvesTiles) {
      if (2 * tile < halves) tile = attend_tile<kHalf>(item, tile, queries, progress);
    }
    store_results<kType>(p, plan, item, first_row, first_column, progress.softmax, progress.sums,
                         true);
    if (__any_sync(kAllLanes, !values_were_finite(progress.sums) && !item.careful)) {
      atomicOr(&pipe.spoilt[n % S::kItemStages], 1);
    }
    return tile;
  }

  // Takes a tile's first kKeys keys. Returns the next tile.
  template <int kKeys>
  __device__ __forceinline__ int attend_tile(const Item& item, int tile, uint32_t queries,
                                             Progress& progress) {
    float products[kKeys / 2];
    const bool plain = progress.plain.holds(tile);
    pipe.key_ring.wait_for_data(filling, plain);
    turns.wait();
    if (kKeys == S::kKeys && p.dim <= S::kShortDim) {
      start_key_product<kType, S, S::kShortDim>(queries, pipe.keys(filling), products);
    } else {
      start_key_product<kType, S, S::kDim>(queries, pipe.keys(filling), products);
    }
    turns.pass();
    const KeyNotes& notes = pipe.notes[filling % S::kStages];
    const uint32_t flags = read_note([&] { return notes.flags(); });
    const int next = static_cast<int>(flags >> KeyNotes::kNextShift);
    const bool masked = (flags & KeyNotes::kMasked) != 0;
    Visible visible = {};
    if (plan.mask) {
      visible = progress.words.visible(item, tile);
      progress.words.fetch(plan, item, first_row, next);
    } else if (masked) {
      const auto present = [&](int run) { return read_note([&] { return notes.present[run]; }); };
      visible = visible_by_rules<S::kKeys>(p, plan, item, present, first_row,
                                           item.first_tile_key + tile * S::kKeys);
    }
    wgmma_wait<0>();
    pin(products);
    pipe.key_ring.release(filling);
    rule.reshape(products);
    if (masked) hide(products, visible);

    uint32_t weights[kKeys / 16][4];
    progress.softmax.admit(products, rule.factor,
                           [&](const auto& decay) { scale_rows(progress.sums, decay); });
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      progress.softmax.template weigh<kType>(products, rule.factor, step, weights[step]);
    }
    pipe.value_ring.wait_for_data(filling, plain);
    const uint32_t panel = first_column / kPanelColumns * S::Values::kPanelBytes;
    multiply_values<kType, S>(weights, pipe.values(filling) + panel, progress.sums);
    pipe.value_ring.release(filling++);
    return next;
  }

  // Returns the next tile.
  __device__ __forceinline__ int pass_tile() {
    pipe.key_ring.wait_for_data(filling);
    turns.wait();
    turns.pass();
    const uint32_t flags = read_note([&] { return pipe.notes[filling % S::kStages].flags(); });
    pipe.key_ring.release(filling);
    pipe.value_ring.wait_for_data(filling);
    pipe.value_ring.release(filling++);
    return static_cast<int>(flags >> KeyNotes::kNextShift);
  }
};

template <DType kType, typename S>
__global__ void __launch_bounds__(S::kThreads, 1)
    extend_wgmma(const __grid_constant__ ExtendAttentionParams p, const __grid_constant__ Plan plan,
                 const __grid_constant__ NewTokenMaps maps, const LogitRule rule,
                 const Faults faults) {
  __shared__ Pipeline<S> pipe;
  static_assert(S::kSharedBytes + sizeof pipe <= kSm90SharedBytes);
  if (threadIdx.x == 0) {
    pipe.item_ring.init(kWarpgroup * S::kGroups);
    pipe.key_ring.init(4 * S::kGroups);
    pipe.value_ring.init(4 * S::kGroups);
    pipe.claimed = blockIdx.x;
    if (plan.copies_plainly) {
      prefetch_tensor_map(maps.keys);
      prefetch_tensor_map(maps.values);
    }
    for (int i = 0; i < S::kItemStages; ++i) {
      pipe.items[i].rows = kIdleRows;
      pipe.spoilt[i] = 0;
    }
  }
  __syncthreads();
  wait_for_inputs();
  release_dependents();
  if (warp_id() < kLoadWarps) {
    shrink_registers<S::kLoaderRegisters>();
    load_items<kType>(p, plan, maps, faults, pipe);
  } else {
    grow_registers<S::kGroupRegisters>();
    Group<kType, S>{p, plan, rule, pipe}.attend_items();
  }
}

bool fits_map(const ExtendAttentionParams& p, const Rows& rows) {
  return rows && fits_tensor_map({p.tokens, rows.stride[0]}) &&
         fits_tensor_map({p.kv_heads, rows.stride[1]});
}

CUtensorMap map_of(const ExtendAttentionParams& p, const Rows& rows, int dim, int keys) {
  return swizzled_rows_map(rows.data, {p.tokens, rows.stride[0]}, {p.kv_heads, rows.stride[1]},
                           keys, dim * kNumberBytes);
}

template <DType kType, typename S>
struct Kernel {
  static constexpr int kSharedBytes = S::kSharedBytes;

  static void enqueue(const Call& call, const ExtendAttentionParams& p, const Plan& given) {
    Plan plan = given;
    plan.copies_plainly = p.tokens >= S::kKeys && fits_map(p, p.key) && fits_map(p, p.value);
    NewTokenMaps maps = {};
    if (plan.copies_plainly) {
      maps = {map_of(p, p.key, p.dim, S::kKeys), map_of(p, p.value, p.value_dim, S::kKeys)};
    }
    launch<extend_wgmma<kType, S>>(call, {plan_blocks(p, plan.tiling), S::kThreads, kSharedBytes},
                                   p, plan, maps, LogitRule::of(p), call.faults);
  }
};

}  // namespace

ExtendKernel wgmma_extend_kernel(const Device& device, const ExtendAttentionParams& p) {
  return kernel_among<Kernel, 1, Shape<64, 64, 128, 3, 4, 2>, Shape<128, 128, 128, 3, 2, 2>,
                      Shape<192, 128, 64, 3, 2, 2>, Shape<256, 256, 64, 2, 2, 1>,
                      Shape<576, 512, 32, 2, 2, 1, 2>>(device, p);
}

}  // namespace ixa::cuda::extend_attention
