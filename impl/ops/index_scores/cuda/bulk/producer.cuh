// The bulk kernel's key source.
#pragma once

#include "impl/cuda/ptx/prefetch.cuh"
#include "impl/ops/index_scores/cuda/bulk/outbox.cuh"

namespace ixa::cuda::index_scores::bulk {

// By a warp, ahead of wait_for_inputs(): starts bringing the i-th tile of a head start to L2.
template <typename T>
__device__ __forceinline__ void prefetch_tile(const IndexScoresParams& p, const Task& guess,
                                              int i) {
  if (i >= guess.tiles) return;
  const int position = guess.tile(i) * kKeys;
  const int page = peek(p.page_table.row(guess.origin), position >> p.cache.page_size.shift);
  const int length = peek(p.spans.lens, guess.first_row + guess.rows - 1);
  const bool is_needed =
      (position < length) & (length > p.skip_up_to) & (page >= 0) & (page < p.cache.pages);
  if (!__all_sync(kAllLanes, is_needed)) return;
  const int offset = position & (p.cache.page_size.value - 1);
  const int line = lane_id() * kLineBytes;
#pragma unroll
  for (int first = 0; first < T::kTileBytes; first += kWarp * kLineBytes) {
    prefetch_line(p.cache.codes(page, offset) + first + line);
  }
  if constexpr (T::kHasScales) {
    prefetch_line(p.cache.scale(page, offset) + line % sizeof Shared<T>::scales[0]);
  }
}

// One of the warps that fill the ring. They take tiles in turn, so each keeps to its own stages.
template <typename T>
class Producer {
 public:
  __device__ __forceinline__ Producer(Shared<T>& shared, const IndexScoresParams& p,
                                      const Faults& faults, const KeyMaps<T>& maps,
                                      int spared_tiles, int number)
      : shared_(shared),
        p_(p),
        faults_(faults),
        maps_(maps),
        spared_tiles_(spared_tiles),
        turn_{number},
        own_(number) {}

  // Where the pages of the warp's next tiles are listed, one to a lane, after `skipped` of the
  // task's.
  __device__ __forceinline__ IntVector page_entry(const Task& task, int skipped = 0) const {
    const int i = own_ + skipped + lane_id() * T::kProducers;
    if (!p_.cache || i >= task.tiles) return {};
    return p_.page_table.row(task.origin).from(task.tile(i) * kKeys >> p_.cache.page_size.shift);
  }

  // `pages` is what page_entry(task) holds.
  __device__ __forceinline__ void stream(const Task& task, FetchedInt pages) {
    first_sparing_ = first_tile_to_spare_scores(task);
    if (T::kShortlists && task.lane_length > 0) {
      lane_cutoff_ = p_.shortlists[task.first_row + lane_id()].cutoff;
    }
    if (p_.cache) {
      stream_pages(task, pages);
    } else {
      stream_flat(task);
    }
    own_ -= task.tiles;
  }

  // After the block's last task.
  __device__ __forceinline__ void finish() {
    if constexpr (T::kHasOutboxes) {
#pragma unroll 1
      for (int i = 0; i < T::kStages / T::kProducers; ++i) claim_stage({});
    }
  }

 private:
  static constexpr int kKeyBytes = slab_bytes(T::kCode);

  // Keys that serve few rows are read once, and should not push out of L2 the scores that top-k
  // reads next. But only a call's last scores can stay, and sparing earlier ones slows the reads.
  __device__ __forceinline__ int first_tile_to_spare_scores(const Task& task) const {
    if (T::tile_cost(task.rows) > T::kCheapCost) return task.tiles;
    if (task.cost_left == 0) return 0;
    return task.cost_left / T::kCheapCost -
           static_cast<int>(static_cast<uint32_t>(spared_tiles_) / task.rows);
  }

  __device__ __forceinline__ L2Policy next_policy() const {
    return own_ >= first_sparing_ ? L2Policy::evict_first() : L2Policy::normal();
  }

  // Ordinary loads have read the stage, and bulk copies will overwrite it, so a proxy fence comes
  // between. Here it costs the consumers nothing.
  __device__ __forceinline__ int claim_stage(const Task& task) {
    const int stage = turn_.stage;
    shared_.drained[stage].wait(turn_.phase - 1);
    if constexpr (T::kHasOutboxes) {
      const Outbox<T> outbox(shared_, p_, stage);
      if (turn_.phase > 0) {
        fence_async_proxy();
        outbox.send();
      }
      outbox.address(task, task.tile(own_), lane_cutoff_);
      shared_.filled[stage].arrive();
    } else if (turn_.phase > 0) {
      fence_async_proxy();
    }
    turn_.advance(T::kProducers);
    return stage;
  }

  __device__ __forceinline__ void stream_pages(const Task& task, FetchedInt next_pages) {
    while (own_ < task.tiles) {
      const int pages = larger<int64_t>(-1, smaller(next_pages.value(), p_.cache.pages));
      if (own_ + kWarp * T::kProducers < task.tiles) {
        next_pages = page_entry(task, kWarp * T::kProducers).fetch(0);
      }
#pragma unroll 1
      for (int lane = 0; lane < kWarp && own_ < task.tiles; ++lane, own_ += T::kProducers) {
        const int page = __shfl_sync(kAllLanes, pages, lane);
        const int position = task.tile(own_) * kKeys;
        const L2Policy policy = next_policy();
        const int stage = claim_stage(task);
        if (elect_one()) copy_page(stage, page, position & (p_.cache.page_size.value - 1), policy);
        if (page == p_.cache.pages && position < task.lane_length) {
          faults_.report(Fault::kPage, task.first_row + lane_id());
        }
      }
    }
  }

  __device__ __forceinline__ void copy_boxes(int stage, int row, int page, L2Policy policy) {
#pragma unroll
    for (int i = 0; i < slab_panels(T::kCode); ++i) {
      copy_box(shared_address(shared_.keys[stage]) + i * kKeys * kPanelLine, maps_.panels[i], row,
               page, shared_.filled[stage], policy);
    }
  }

  __device__ __forceinline__ void copy_page(int stage, int page, int offset, L2Policy policy) {
    constexpr int kScaleBytes = T::kHasScales ? sizeof shared_.scales[0] : 0;
    Mbarrier& filled = shared_.filled[stage];
    const bool present = state_of_page(p_.cache, page) == KeyState::kPresent;
    shared_.present[stage] = present;
    if (!present) return filled.arrive();
    filled.arrive_expecting(T::kTileBytes + kScaleBytes);
    if constexpr (T::kCode == Code::kFp4) {
      bulk_copy(shared_address(shared_.keys[stage]), p_.cache.codes(page, offset), T::kTileBytes,
                filled, policy);
    } else {
      copy_boxes(stage, offset, page, policy);
    }
    if constexpr (T::kHasScales) {
      bulk_copy(shared_address(shared_.scales[stage]), p_.cache.scale(page, offset), kScaleBytes,
                filled, policy);
    }
  }

  // Flat scales have any stride and start, so lanes copy them one by one.
  __device__ __forceinline__ void copy_flat_scales(int stage, int first_key) {
#pragma unroll
    for (int i = 0; i < kKeys; i += kWarp) {
      const int key = i + lane_id();
      if (p_.key_scales && first_key + key < p_.key_count) {
        copy4_async(shared_address(&shared_.scales[stage][key]),
                    p_.key_scales.row(first_key + key));
      }
    }
    shared_.filled[stage].hold_for_copies();
    __syncwarp();
  }

  __device__ __forceinline__ void stream_flat(const Task& task) {
#pragma unroll 1
    for (; own_ < task.tiles; own_ += T::kProducers) {
      const int first_key = task.origin + task.tile(own_) * kKeys;
      const L2Policy policy = next_policy();
      const int stage = claim_stage(task);
      if constexpr (T::kHasScales) copy_flat_scales(stage, first_key);
      if (elect_one()) copy_flat_codes(stage, first_key, policy);
    }
  }

  __device__ __forceinline__ void copy_flat_codes(int stage, int first_key, L2Policy policy) {
    Mbarrier& filled = shared_.filled[stage];
    if constexpr (T::kCode == Code::kFp4) {
      const int bytes = smaller(static_cast<int>(p_.key_count) - first_key, +kKeys) * kKeyBytes;
      filled.arrive_expecting(bytes);
      bulk_copy(shared_address(shared_.keys[stage]), p_.keys.row(first_key), bytes, filled, policy);
    } else {
      filled.arrive_expecting(T::kTileBytes);
      copy_boxes(stage, first_key, 0, policy);
    }
  }

  Shared<T>& shared_;
  const IndexScoresParams& p_;
  const Faults& faults_;
  const KeyMaps<T>& maps_;
  int spared_tiles_;  // A block's share of the scores that L2 can keep, in tiles of one row.
  Turn<T> turn_;
  int own_;  // Which of the task's tiles is the warp's next.
  int first_sparing_ = 0;
  float lane_cutoff_ = 0;  // Of the task's row with the lane's number.
};

}  // namespace ixa::cuda::index_scores::bulk
