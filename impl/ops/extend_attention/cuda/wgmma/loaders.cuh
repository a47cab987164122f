// The warpgroup that claims items and loads their tiles.
#pragma once

#include "impl/ops/extend_attention/cuda/wgmma/pipeline.cuh"

namespace ixa::cuda::extend_attention {

// Claiming an item this many tiles before it is needed hides the wait, and hardly harms the
// balance.
inline constexpr int kClaimLead = 2;

// The new tokens, as [KV heads, tokens, bytes], if the plan copies them plainly.
struct NewTokenMaps {
  CUtensorMap keys;
  CUtensorMap values;
};

// Called by warp 0. The block's first item is the one of its own number.
__device__ __forceinline__ void describe_coming(const ExtendAttentionParams& p, const Plan& plan,
                                                bool first, Item& coming) {
  int64_t index = blockIdx.x;
  if (!first) index = __shfl_sync(kAllLanes, lane_id() == 0 ? claim_item(plan) : 0, 0);
  if (index < plan.totals->items) {
    publish_item(p, plan, index, coming);
  } else if (lane_id() == 0) {
    coming.rows = kIdleRows;
  }
  __syncwarp();
}

// Called by warp 0. Puts the coming item into a drained stage, unless the one there is marked.
// Returns whether it did.
template <typename S>
__device__ __forceinline__ bool fill_item_stage(Pipeline<S>& pipe, unsigned stage) {
  static_assert(S::kItemStages <= 2 && sizeof(Item) == kWarp * sizeof(int));
  Item& item = pipe.items[stage];
  const bool leads = lane_id() == 0;
  if (__any_sync(kAllLanes, leads && atomicExch(&pipe.spoilt[stage], 0) != 0)) {
    if (leads) item.make_careful();
    return false;
  }
  if (__any_sync(kAllLanes, pipe.coming.rows == kIdleRows)) {
    const bool drained = S::kItemStages == 1 || pipe.items[stage ^ 1].rows == kIdleRows;
    if (leads) item.rows = drained ? kEndRows : kIdleRows;
    return false;
  }
  const uint32_t offset = fresh_lane_id() * sizeof(int);
  store4_shared(shared_address(&item) + offset,
                load4_shared(shared_address(&pipe.coming) + offset));
  return true;
}

template <DType kType, typename S>
__device__ __forceinline__ void load_items(const ExtendAttentionParams& p, const Plan& plan,
                                           const NewTokenMaps& maps, const Faults& faults,
                                           Pipeline<S>& pipe) {
  using Keys = typename S::Keys;
  using Values = typename S::Values;
  const int warp = warp_id();
  unsigned filling = 0;
  bool must_describe = warp == 0;
  for (unsigned n = 0;; ++n) {
    const Item& item = pipe.items[n % S::kItemStages];
    if (must_describe) describe_coming(p, plan, n == 0, pipe.coming);
    // With one stage, no loader may still be reading the last item.
    if (S::kItemStages == 1) barrier_sync(kLoaderBarrier, kWarpgroup);
    pipe.item_ring.wait_for_room(n);
    must_describe = __any_sync(kAllLanes, warp == 0 && fill_item_stage(pipe, n % S::kItemStages));
    barrier_sync(kLoaderBarrier, kWarpgroup);
    if (const int rows = warp_uniform(item.rows); rows <= kIdleRows) {
      pipe.item_ring.publish(n);
      if (rows == kEndRows) return wait_for_all_copies();
      continue;
    }
    const KeyLoader<S::kKeys> loader = {p, item, warp, true};
    TileWalk<S::kKeys> walk(plan, item);
    FetchedInt slot = loader.fetch_slot(item.first_tile_key);
    copy_queries<typename S::Queries>(p, plan, item, pipe.queries(n), warp, true);
    pipe.item_ring.publish(n);

    const int tiles = warp_uniform(item.key_tiles);
    for (int tile = 0; tile < tiles; ++filling) {
      if (must_describe && tile > 0 && tile + kClaimLead >= tiles) {
        describe_coming(p, plan, false, pipe.coming);
        must_describe = false;
        // Fetching this again leaves its registers to the description.
        slot = loader.fetch_slot(item.first_tile_key + tile * S::kKeys);
      }
      const int first_key = item.first_tile_key + tile * S::kKeys;
      const bool plain = __any_sync(kAllLanes, item.plain.holds(tile));
      const bool masked = !item.unmasked.holds(tile);
      tile = warp_uniform(walk.after(tile));
      const uint32_t flags = tile << KeyNotes::kNextShift;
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

}  // namespace ixa::cuda::extend_attention
