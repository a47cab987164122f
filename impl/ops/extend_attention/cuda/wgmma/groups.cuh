// The warpgroups that multiply.
#pragma once

#include "impl/ops/extend_attention/cuda/fragments.cuh"
#include "impl/ops/extend_attention/cuda/wgmma/pipeline.cuh"

namespace ixa::cuda::extend_attention {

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

    Progress progress = {{warp_uniform(item.plain.begin), warp_uniform(item.plain.end)}};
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

}  // namespace ixa::cuda::extend_attention
