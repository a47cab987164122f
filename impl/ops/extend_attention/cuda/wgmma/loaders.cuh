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
  if (!first) {
    // Where every item is some block's first, none waits for a claim.
    const bool claims = fresh_lane_id() == 0 && plan.totals->items > gridDim.x;
    index = __shfl_sync(kAllLanes, claims ? claim_item(plan) : gridDim.x, 0);
  }
  // The first is described even if it does not exist, so that its loads overlap that of the count.
  const int64_t items = plan.totals->items;
  if (first || index < items) publish_item(p, plan, index, coming);
  if (lane_id() == 0 && index >= items) coming.rows = kIdleRows;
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

template <typename S>
__device__ __forceinline__ void copy_misaligned_queries(const ExtendAttentionParams& p,
                                                        const Plan& plan, const Item& item,
                                                        uint32_t tile, int warp) {
  using Queries = typename S::Queries;
  constexpr int kRun = kQueryRun<Queries>;
  const int bytes = p.dim * kNumberBytes;
  for_each_query_run<Queries>(p, plan, item, warp, [&](int first, const std::byte* source) {
    if (__all_sync(kAllLanes, head_bytes(source) == 0) && bytes % kChunkBytes == 0) {
      return Queries::template gather<kRun>(tile, first, source, bytes);
    }
    Queries::template start_misaligned<kRun>(tile, first, source, bytes);
    Queries::template finish_misaligned<kRun>(tile, first, source, bytes);
  });
}

// Fills a stage of keys and publishes it, and then fills one of values. The keys are shifted into
// place while the values are on their way.
template <typename S>
__device__ __forceinline__ void copy_misaligned_tiles(const ExtendAttentionParams& p,
                                                      const KeyLoader<S::kKeys>& loader,
                                                      int first_key, int place, unsigned filling,
                                                      Pipeline<S>& pipe) {
  constexpr int kRun = KeyLoader<S::kKeys>::kRun;
  const int row = loader.warp * kRun;
  const int key_bytes = p.dim * kNumberBytes;
  const int value_bytes = p.value_dim * kNumberBytes;
  const auto key = [&] { return loader.address(p.key_cache, p.key, first_key, place); };
  S::Keys::template start_misaligned<kRun>(pipe.keys(filling), row, key(), key_bytes);
  if (place >= 0) prefetch_line(key());  // No registers are left for the heads.
  pipe.value_ring.wait_for_room(filling);
  const auto value = [&] { return loader.address(p.value_cache, p.value, first_key, place); };
  if (place >= 0) prefetch_line(value());
  S::Values::template start_misaligned<kRun>(pipe.values(filling), row, value(), value_bytes);
  S::Keys::template finish_misaligned<kRun, 1>(pipe.keys(filling), row, key(), key_bytes);
  pipe.key_ring.publish_stores(filling);
  S::Values::template finish_misaligned<kRun>(pipe.values(filling), row, value(), value_bytes);
}

// kAligned is Plan::aligned.
template <DType kType, bool kAligned, typename S>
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
    if constexpr (kAligned) {
      copy_queries<typename S::Queries>(p, plan, item, pipe.queries(n), warp, true);
    } else {
      copy_misaligned_queries<S>(p, plan, item, pipe.queries(n), warp);
    }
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
      const bool plain = kAligned && __any_sync(kAllLanes, item.plain.holds(tile));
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
      if constexpr (kAligned) {
        loader.template copy<Keys>(pipe.keys(filling), p.key_cache, p.key, first_key, place, p.dim);
        pipe.key_ring.publish(filling);
        pipe.value_ring.wait_for_room(filling);
        loader.template copy<Values>(pipe.values(filling), p.value_cache, p.value, first_key, place,
                                     p.value_dim);
      } else {
        copy_misaligned_tiles(p, loader, first_key, place, filling, pipe);
      }
      if (item.careful && !item.even.covers(first_key, S::kKeys)) {
        wait_for_all_copies();
        loader.template scrub<kType, Values>(plan, pipe.values(filling));
      }
      pipe.value_ring.publish(filling);
    }
  }
}

}  // namespace ixa::cuda::extend_attention
