// Fills the ring of a kernel for 16 heads with Hopper's bulk copies.
#pragma once

#include "impl/cuda/ptx/hopper.cuh"
#include "impl/ops/sparse_attention/cuda/heads16/staging.cuh"

namespace ixa::cuda::sparse_attention::heads16 {
namespace {

// One bulk copy for each key, which leaves the path to shared memory free for the warps' reads.
// From L2 that beats ThreadLoader, and from DRAM it does not.
template <typename S>
class BulkLoader {
 public:
  // A barrier of the block must follow.
  __device__ __forceinline__ BulkLoader(const TiledAttention& /*task*/, typename S::Ring& ring)
      : ring_(ring), first_key_(warp_id() * kWarpKeys) {
    if (thread_id() != 0) return;
#pragma unroll
    for (int stage = 0; stage < S::kStages; ++stage) landed(stage).init(kWarps);
    fence_async_proxy();
  }

  __device__ __forceinline__ void look_up(int tile) {
    first_ = (tile * S::kKeys & (S::kWindow - 1)) + first_key_;
  }

  __device__ __forceinline__ void start(const TiledPool& pool, int stage, bool exists) const {
    if (exists) {
      const uint32_t to = shared_address(ring_.tiles[stage]) + first_key_ * S::kPitch;
      copy_rows(pool, to + (S::kFine ? pool.staged_first : 0), landed(stage));
      // Scales are too short for a bulk copy.
      if constexpr (S::kFine) {
        const int key = lane_id() % kWarpKeys;
        const int piece = lane_id() / kWarpKeys;
        const uint32_t place = ring_.places[first_ + key];
        copy_scales(pool, row_at(pool, place) + pool.to_scales(ring_.in_page[first_ + key]), piece,
                    to + key * S::kPitch + S::kScalesOffset + 8 * piece, place != kAbsent);
      }
    }
    if constexpr (S::kFine) commit_copies();
  }

  __device__ __forceinline__ void wait(int stage) {
    if constexpr (S::kFine) wait_for_copies<S::kStages - 2>();
    landed(stage).wait(phases_ >> stage);
    phases_ ^= 1 << stage;
    __syncthreads();
  }

 private:
  static constexpr int kWarpKeys = S::kKeys / kWarps;

  __device__ __forceinline__ Mbarrier& landed(int stage) const {
    return reinterpret_cast<Mbarrier&>(ring_.barriers[stage]);
  }

  __device__ __forceinline__ void copy_rows(const TiledPool& pool, uint32_t to,
                                            Mbarrier& barrier) const {
    uint32_t places[kWarpKeys];
#pragma unroll
    for (int key = 0; key < kWarpKeys; key += 4) {
      const uint4 four = load16_shared(shared_address(ring_.places + first_ + key));
      memcpy(places + key, &four, sizeof four);
    }
    constexpr uint32_t kAll = (1U << kWarpKeys) - 1;
    const uint32_t present = ring_.present[first_ / 32] >> first_ % 32 & kAll;
    const int bytes = 16 * S::Copy::chunks_of(pool.chunks);
    if (elect_one()) {
      if constexpr (S::kFine) fence_async_proxy();  // The warps may have written to the stage.
      barrier.arrive_expecting(__popc(present) * bytes);
      if (present == kAll) [[likely]] {
#pragma unroll
        for (int key = 0; key < kWarpKeys; ++key) {
          bulk_copy(to + key * S::kPitch, row_at(pool, places[key]), bytes, barrier);
        }
      } else {
#pragma unroll 1
        for (uint32_t left = present; left != 0; left &= left - 1) {
          const int key = __ffs(left) - 1;
          bulk_copy(to + key * S::kPitch, row_at(pool, ring_.places[first_ + key]), bytes, barrier);
        }
      }
    }
#pragma unroll 1
    for (uint32_t left = present ^ kAll; left != 0; left &= left - 1) {
#pragma unroll 1
      for (int at = 16 * lane_id(); at < bytes; at += 16 * kWarp)
        store16_shared(to + (__ffs(left) - 1) * S::kPitch + at, {});
      fence_async_proxy();
    }
    __syncwarp();
  }

  typename S::Ring& ring_;
  const int first_key_;
  int first_ = 0;   // Among the window's keys, of the warp's in the tile to be started next.
  int phases_ = 0;  // A bit for each stage.
};

}  // namespace
}  // namespace ixa::cuda::sparse_attention::heads16
