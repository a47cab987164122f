// The warpgroup that fills the ring. Each of its warps copies a quarter of every tile.
#pragma once

#include "impl/cuda/ptx/hopper.cuh"
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/sparse_attention/cuda/wgmma16/layout.cuh"

namespace ixa::cuda::sparse_attention::wgmma16 {

template <typename S>
class Gatherer {
 public:
  __device__ __forceinline__ Gatherer(const TiledAttention& task, typename S::Shared& shared)
      : task_(task), shared_(shared) {}

  __device__ __forceinline__ void run() {
    const int last_row = uniform(shared_.share.last.row);
    for (int row = uniform(shared_.share.first.row); row <= last_row; ++row) {
      gather_segment(KeyTiles<kKeys>(task_, uniform(shared_.share.of_row(task_, row))));
    }
    wait_for_stage();
    if (elect_one()) {
      if (first_key_ == 0) shared_.labels[stage()].row = kNoRow;
      shared_.landed[stage()].arrive();
    }
    wait_for_all_copies();
  }

 private:
  static constexpr int kWarpKeys = kKeys / kWarps;
  static constexpr int kChunks = S::kFirst.data_bytes() / 16;
  using Copy = RowCopy<kChunks, kChunks, true>;

  __device__ __forceinline__ int stage() const { return turn_ % kStages; }
  __device__ __forceinline__ void wait_for_stage() const {
    shared_.freed[stage()].wait(static_cast<int>(turn_ / kStages) - 1);
  }

  __device__ __forceinline__ static const std::byte* entry_at(const TiledPool& pool, int row,
                                                              int column) {
    return offset_by(pool.list + int64_t{row} * pool.list_stride, min(column, pool.last_column),
                     pool.entry_stride);
  }

  __device__ __forceinline__ void gather_segment(KeyTiles<kKeys> tiles) {
    int column = tiles.first_column;
    const std::byte* first_entry = entry_at(tiles.pool_at(column), tiles.row, column + key_);
    settle_firmly(first_entry);
    wait_for_inputs();
    Entry entry = tiles.fetch(first_entry, column);
    tiles.read_lengths();
    const int ends[2] = {uniform(tiles.first_end), uniform(tiles.end)};
    bool beyond = false;
    int checked = -1;  // The column of a tile that is known not to be all padding.
    while (column < ends[1]) {
      const TiledPool& pool = tiles.pool_at(column);
      const bool in_first = task_.pool_of(column) == 0;
      const int end = in_first ? ends[0] : ends[1];
      const int slot = tiles.slot(column + key_ < end ? entry : Entry{-1, -1}, column, beyond);
      const uint32_t present = __ballot_sync(kAllLanes, slot >= 0);
      const bool wanted = present >> kWarpKeys != 0 || column == checked;
      if (wanted) {
        column += kKeys;
      } else {
        column = checked = after_padding(pool, tiles.row, column, end);
      }
      if (in_first && column >= end) column = task_.second_column, checked = -1;
      if (column < ends[1])
        entry = tiles.fetch(entry_at(tiles.pool_at(column), tiles.row, column + key_), column);
      if (wanted) start(pool, tiles.row, slot, static_cast<uint16_t>(present));
    }
    tiles.report(beyond);
  }

  // The first tile from `column` that is not all padding, or a column from `end` on.
  __device__ __forceinline__ int after_padding(const TiledPool& pool, int row, int column,
                                               int end) const {
    constexpr int kInFlight = 8;
    for (; column < end; column += kInFlight * kWarp) {
      int signs[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int own = min(column + kWarp * i + lane_, end - 1);
        signs[i] = load<int>(entry_at(pool, row, own) + pool.high_word);
      }
      int first = INT32_MAX;
#pragma unroll
      for (int i = kInFlight - 1; i >= 0; --i) first = signs[i] >= 0 ? kWarp * i : first;
      first = __reduce_min_sync(kAllLanes, first);
      if (first != INT32_MAX) return column + (first & -kKeys);
    }
    return column;
  }

  // The warp's keys have the `slot` of its first lanes.
  __device__ __forceinline__ void start(const TiledPool& pool, int row, int slot,
                                        uint16_t present) {
    const std::byte* data = pool.row(max(slot, 0));
    const std::byte** sources = shared_.sources + first_key_;
    const uint32_t to = shared_address(shared_.tiles[stage()]) + first_key_ * S::kPitch;
    Mbarrier& landed = shared_.landed[stage()];
    const bool in_bulk = present == UINT16_MAX;
    if (lane_ < kWarpKeys) sources[lane_] = data;
    wait_for_stage();

    // Scales in a plane are too short for a bulk copy.
    if (S::kFirst.planes && lane_ < kWarpKeys) {
      copy8_async(to + lane_ * S::kPitch + S::kScalesOffset,
                  data + pool.to_scales(pool.in_page(max(slot, 0))), slot >= 0);
    }
    __syncwarp();
    // cp.async writes zeros for an absent key.
    if (!in_bulk) [[unlikely]] {
      task_.with_key_policy([&](auto... policy) {
#pragma unroll
        for (int first = 0; first < kWarpKeys; first += kWarp / 8) {
          const int key = first + lane_ / 8;
          const auto copy = Copy::of(sources[key], (present >> key & 1) != 0);
          copy.start(to + key * S::kPitch + 16 * copy.first, 128, kChunks, policy...);
        }
      });
    }
    if (S::kFirst.planes || !in_bulk) landed.hold_for_copies();
    __syncwarp();
    if (elect_one()) {
      TileLabel& label = shared_.labels[stage()];
      label.present[first_key_ / kWarpKeys] = present;
      if (first_key_ == 0) label.row = row;
      landed.arrive_expecting(in_bulk ? kWarpKeys * 16 * kChunks : 0);
      if (in_bulk) {
        task_.with_key_policy(
            [&](auto... policy) { copy_in_bulk(to, sources, landed, policy...); });
      }
    }
    __syncwarp();
    ++turn_;
  }

  template <typename... Policy>
  __device__ __forceinline__ static void copy_in_bulk(uint32_t to, const std::byte* const* sources,
                                                      Mbarrier& landed, Policy... policy) {
    constexpr int kBatch = 8;
#pragma unroll
    for (int first = 0; first < kWarpKeys; first += kBatch) {
      const std::byte* from[kBatch];
      memcpy(from, __builtin_assume_aligned(sources + first, 16), sizeof from);
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        bulk_copy(to + (first + i) * S::kPitch, from[i], 16 * kChunks, landed, policy...);
    }
  }

  const TiledAttention& task_;
  typename S::Shared& shared_;
  const int lane_ = lane_id();
  const int first_key_ = uniform(thread_id() % kThreads / kWarp * kWarpKeys);
  // The other lanes sample the whole tile, alike in every warp, so that all skip the same tiles.
  const int key_ = lane_ < kWarpKeys ? first_key_ + lane_ : (lane_ - kWarpKeys) * kWarps;
  unsigned turn_ = 0;  // The tiles started so far.
};

}  // namespace ixa::cuda::sparse_attention::wgmma16
