// How the wgmma kernel's value warps bring in tiles. Each warp serves 8 keys of every tile from the
// copy to the widening, so it waits for no other warp.
#pragma once

#include "impl/cuda/tiles/fp8.cuh"
#include "impl/ops/sparse_attention/cuda/wgmma64/layout.cuh"

namespace ixa::cuda::sparse_attention::wide::hopper {

inline constexpr int kWarpKeys = kKeys / kValueWarps;

__device__ __forceinline__ int first_warp_key() {
  return (threadIdx.x - kWarpgroup) / kWarp * kWarpKeys;
}

// A byte row lands in its key's rows of the last six panels, one 128-byte line of memory in each,
// so that cp.async never has to scatter a line. Widening then fills the panels from the first, and
// never overtakes what it has yet to read.
inline constexpr int kFirstLinePanel = kLatentPanels + 1 - RowCopy<true>::kLines;

template <DType kType, bool kBytes>
struct Gatherer {
  struct TileCopy {
    RowCopy<kBytes> rows[2];
    uint32_t targets[2];
    int shift;  // The line_shift of key lane / 4, which the lane will widen.
  };

  const TiledAttention& task;
  Shared& shared;
  Tiles tiles{task};
  FetchedInt entry;  // Of key lane / 4 of the warp's, in the next tile to be located.

  __device__ __forceinline__ int lane_column(int tile) const {
    return tiles.column(tile, first_warp_key() + lane_id() / 4);
  }

  // Works out a tile's copies. The stage's last tile has been scored, but may still be summed: that
  // wait hides this work.
  __device__ __forceinline__ TileCopy locate(int tile, int stage) {
    const int slot = tiles.slot(entry, lane_column(tile));
    entry = tiles.fetch(lane_column(tile + 1));  // Now, or it would return only after the copies.
    const uint32_t present = __reduce_or_sync(kAllLanes, slot >= 0 ? 1U << lane_id() / 4 : 0);
    if (lane_id() == 0) {
      reinterpret_cast<uint8_t*>(&shared.present[stage])[first_warp_key() / 8] = present;
    }
    const std::byte* lane_row = task.cache_row(slot);
    TileCopy copy = {.rows = {}, .targets = {}, .shift = line_shift(lane_row)};
#pragma unroll
    for (int pass = 0; pass < 2; ++pass) {
      const int key = 4 * pass + lane_id() / 8;
      const auto* row = reinterpret_cast<const std::byte*>(
          __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(lane_row), 4 * key));
      copy.rows[pass] = RowCopy<kBytes>::of(row, (present >> key & 1) != 0);
      copy.targets[pass] = shared_address(shared.tiles[stage]) +
                           (kBytes ? kFirstLinePanel * kPanelBytes : 0) +
                           swizzled(first_warp_key() + key, lane_id() % 8);
      // Not after the wait.
      asm volatile("" : "+l"(copy.rows[pass].from), "+r"(copy.targets[pass]));
    }
    return copy;
  }

  __device__ __forceinline__ void start(const TileCopy& copy, int stage) const {
    task.with_key_policy([&](auto... policy) {
      copy.rows[0].start(copy.targets[0], kPanelBytes, policy...);
      copy.rows[1].start(copy.targets[1], kPanelBytes, policy...);
    });
    if constexpr (!kBytes) {
      shared.keys_ready[stage].hold_for_copies();
      shared.keys_ready[stage].arrive();
    }
  }

  __device__ __forceinline__ static uint4 rope_eight(uint4 x) {
    return {bf16_pair_as<kType>(x.x), bf16_pair_as<kType>(x.y), bf16_pair_as<kType>(x.z),
            bf16_pair_as<kType>(x.w)};
  }

  // Once the warp's copies have landed. Four lanes serve each key.
  __device__ __forceinline__ void widen(int stage, int shift) const {
    constexpr auto widen_eight = widen_scaled<kType, Widening::kHardware>;
    const int quarter = lane_id() % 4;
    // Tiles start at multiples of 1024, so a chunk's number can be XORed in last.
    const uint32_t row =
        shared_address(shared.tiles[stage]) + swizzled(first_warp_key() + lane_id() / 4, 0);
    const auto landed = [&](int chunk) {
      const unsigned place = chunk + shift;
      return (row ^ place % 8 * 16) + (kFirstLinePanel + place / 8) * kPanelBytes;
    };
    const uint32_t sources[2] = {landed(quarter), landed(4 + quarter)};
    const uint32_t targets[2] = {row ^ 32 * quarter, row ^ (32 * quarter + 16)};
    const uint32_t scales = landed(kScalesOffset / 16);
    const auto codes_of = [&](int panel) {
      return load16_shared(sources[panel % 2] + panel / 2 * kPanelBytes);
    };
    __syncwarp();
    uint4 codes = codes_of(0);
    float scale = 0;
#pragma unroll
    for (int panel = 0; panel < kLatentPanels; ++panel) {
      const uint4 now = codes;
      if (panel % 2 == 0) scale = load_shared_float(scales + 2 * panel);
      if (panel + 1 < kLatentPanels) codes = codes_of(panel + 1);
      if (panel == kLatentPanels - 1) {
        const int rope = kRopeOffset / 16 + 2 * quarter;
        const uint4 pieces[2] = {load16_shared(landed(rope)), load16_shared(landed(rope + 1))};
        __syncwarp();
        store16_shared(targets[0] + kRopePanel, rope_eight(pieces[0]));
        store16_shared(targets[1] + kRopePanel, rope_eight(pieces[1]));
      }
      if (panel >= kFirstLinePanel) __syncwarp();
      store16_shared(targets[0] + panel * kPanelBytes, widen_eight(now.x, now.y, scale));
      store16_shared(targets[1] + panel * kPanelBytes, widen_eight(now.z, now.w, scale));
    }
  }
};

}  // namespace ixa::cuda::sparse_attention::wide::hopper
