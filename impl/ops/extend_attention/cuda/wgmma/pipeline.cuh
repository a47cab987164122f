// The shapes of the wgmma kernel, and what its warpgroups share. kernel.cu has the schedule.
#pragma once

#include "impl/cuda/ptx/hopper.cuh"
#include "impl/cuda/ptx/wgmma.cuh"
#include "impl/cuda/runtime/tensor_map.cuh"
#include "impl/ops/extend_attention/cuda/tiles.cuh"

namespace ixa::cuda::extend_attention {

inline constexpr int kGroupRows = 64;
inline constexpr int kSwizzleBytes = 1024;
inline constexpr int kLoaderBarrier = 1;
inline constexpr int kFirstTurnBarrier = 2;

// kGroups warpgroups multiply. Where a row's sums would not fit the registers of one, kValueParts
// of them share the rows, each with part of the columns.
template <int kDimension, int kValueDimension, int kKeyCount, int kGroupCount, int kStageCount,
          int kItemStageCount, int kParts = 1>
struct GroupShape {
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
struct StageRing {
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
  // The same without waiting for copies, which are another tile's.
  __device__ __forceinline__ void publish_stores(unsigned n) { filled[n % kStages].arrive(); }
  // The same for a tile that one of them has the copy engine fill, from `row` of `head`. That
  // is not one of warp 0, which may be late with the coming item.
  template <typename T>
  __device__ __forceinline__ void publish_boxes(unsigned n, uint32_t tile, const CUtensorMap& map,
                                                int row, int head, int warp) {
    Mbarrier& landed = filled[n % kStages];
    if (warp != kLoadWarps - 1 || !elect_one()) return landed.arrive();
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

// The `rows` of what stands in for an item when none is left to claim. The work ends only once no
// stage holds an item that might be marked.
inline constexpr int kIdleRows = 0;
inline constexpr int kEndRows = -1;

template <typename S>
struct Pipeline {
  StageRing<S::kItemStages> item_ring;
  StageRing<S::kStages> key_ring;
  StageRing<S::kStages> value_ring;
  Item items[S::kItemStages];
  int spoilt[S::kItemStages];  // The mark on an item that must be attended again.
  KeyNotes notes[S::kStages];
  Item coming;  // Claimed and described ahead by warp 0, which alone uses it.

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

}  // namespace ixa::cuda::extend_attention
