// Fills the ring of a kernel for 16 heads with cp.async.
#pragma once

#include "impl/ops/sparse_attention/cuda/heads16/staging.cuh"

namespace ixa::cuda::sparse_attention::heads16 {

// S is a StagedTiles. BulkLoader has the same methods.
template <typename S>
class ThreadLoader {
 public:
  __device__ __forceinline__ ThreadLoader(const TiledAttention& task, typename S::Ring& ring)
      : task_(task), ring_(ring) {}

  // Reads the places of the tile to be started next, which may lie past the window.
  __device__ __forceinline__ void look_up(int tile) {
    const int first = (tile * S::kKeys & (S::kWindow - 1)) + thread_id() / 8;
#pragma unroll
    for (int run = 0; run < S::kRuns; ++run) places_[run] = ring_.places[first + 16 * run];
    if constexpr (S::kFine) in_page_ = ring_.in_page[first + 16 * scale_run()];
  }

  // Called for each tile in turn, and for kStages - 1 more that do not exist.
  __device__ __forceinline__ void start(const TiledPool& pool, int stage, bool exists) const {
    if (exists) {
      const uint32_t first = shared_address(ring_.tiles[stage]) + thread_id() / 8 * S::kPitch;
      const uint32_t data = first + (S::kFine ? pool.staged_first : 0);
      task_.with_key_policy([&](auto... policy) {
#pragma unroll
        for (int run = 0; run < S::kRuns; ++run) {
          const auto row = S::Copy::of(row_at(pool, places_[run]), places_[run] != kAbsent);
          row.start(data + 16 * (run * S::kPitch + row.first), 128, pool.chunks, policy...);
        }
      });
      if constexpr (S::kFine) {
        const uint32_t place = scale_run() == 0 ? places_[0] : places_[1];
        const int piece = thread_id() % 4;
        copy_scales(pool, row_at(pool, place) + pool.to_scales(in_page_), piece,
                    first + 16 * scale_run() * S::kPitch + S::kScalesOffset + 8 * piece,
                    place != kAbsent);
      }
    }
    commit_copies();
  }

  // Returns once the oldest tile has landed, and every warp has left the one before.
  __device__ __forceinline__ void wait(int /*stage*/) const {
    wait_for_copies<S::kStages - 2>();
    __syncthreads();
  }

 private:
  // Of the eight lanes that copy two keys, four copy the scales of each.
  __device__ __forceinline__ static int scale_run() { return thread_id() / 4 % 2; }

  const TiledAttention& task_;
  typename S::Ring& ring_;
  uint32_t places_[S::kRuns];
  int in_page_ = 0;
};

}  // namespace ixa::cuda::sparse_attention::heads16
