// How the value warps of the mma.sync kernel for 64 heads fill tiles. Sixteen lanes serve each key
// from the copy to the decoding, so they wait for no other warp.
#pragma once

#include "impl/ops/sparse_attention/cuda/any_rows.cuh"
#include "impl/ops/sparse_attention/cuda/mma64/layout.cuh"

namespace ixa::cuda::sparse_attention::mma64 {

template <DType kType, Decoder kDecoder>
struct Gatherer {
  static constexpr int kLanes = 16;
  static constexpr bool kStaged = kDecoder == Decoder::kStaged;
  static constexpr int kFewestChunks = kStaged ? kFormats.fewest_chunks() : kValueDims / 8;
  static constexpr int kRounds = ceil_div(kStaged ? kFormats.most_chunks() : kTileDims / 8, kLanes);

  struct Copy {
    const std::byte* from;
    uint32_t to;  // Quantised rows go to `staged` rather than to a stage.
    int slot;
    int pool;
  };

  const TiledAttention& task;
  Shared<kDecoder>& shared;
  Tiles tiles;
  Entry entry = {};  // Of the next tile to be started.

  __device__ __forceinline__ static int key() { return (thread_id() - kScoreThreads) / kLanes; }
  __device__ __forceinline__ static int part() { return thread_id() % kLanes; }

  __device__ __forceinline__ Copy locate(int tile, int stage) {
    const int slot = tiles.slot(entry, tiles.column(tile, key()));
    // Loads return in order, so the next entry is fetched before this tile's copies. The barrier
    // keeps the compiler to that order.
    entry = tiles.fetch(tiles.column(tile + 1, key()));
    __syncwarp();
    if (part() == 0) shared.slots[tile & (kSlotTiles - 1)][key()] = slot;
    const int pool = task.pool_of(tiles.column(tile));
    const std::byte* to = kStaged ? shared.staged[tile & 1][key()] + task.pools[pool].staged_first
                                  : shared.tiles[stage][key()];
    return {task.pools[pool].row(max(slot, 0)) + 16 * part(), shared_address(to) + 16 * part(),
            slot, pool};
  }

  // Rounds [kFirst, kEnd) of kLanes chunks.
  template <int kFirst = 0, int kEnd = kRounds>
  __device__ __forceinline__ void start(const Copy& copy) const {
    if constexpr (kDecoder == Decoder::kAny) {
      return prefetch_key(task, copy.pool, copy.slot, part(), kLanes);
    }
    const TiledPool& pool = task.pools[copy.pool];
#pragma unroll
    for (int chunk = kLanes * kFirst; chunk < kLanes * kEnd; chunk += kLanes) {
      if (chunk + kLanes <= kFewestChunks || chunk + part() < pool.chunks) {
        copy16_async(copy.to + 16 * chunk, copy.from + 16 * chunk, copy.slot >= 0);
      }
    }
    if (kStaged && pool.plane_bytes > 0) {
      const int to_scales = pool.to_scales(pool.in_page(max(copy.slot, 0)));
      copy_scales(pool, copy.from - 16 * part() + to_scales, part(),
                  copy.to + 16 * pool.chunks - 8 * part(), copy.slot >= 0);
    }
    if constexpr (kEnd == kRounds) commit_copies();
  }

  template <Format kFormat, Widening kWidening>
  __device__ __forceinline__ static void decode_staged(uint32_t from, uint32_t to) {
    constexpr int kDims = kFormat.dims();
    constexpr int kSpan = 8 * kLanes;
#pragma unroll
    for (int dim = 0; dim < kDims; dim += kSpan) {
      if (dim + kSpan > kDims && dim + 8 * part() >= kDims) break;
      StagedOctets<kFormat, 1, kSpan> octet;
      octet.read([&](int fixed, int varying) { return from + fixed + varying; }, dim, 8 * part());
      store16_shared(to + 2 * dim + 16 * part(), octet.template decode<kType, kWidening>(0));
    }
  }

  __device__ __forceinline__ void decode(int tile, int stage) const {
    const int pool = task.pool_of(tiles.column(tile));
    const uint32_t to = shared_address(shared.tiles[stage][key()]);
    wait_for_copies<1>();
    __syncwarp();
    if constexpr (kStaged) {
      const uint32_t from = shared_address(shared.staged[tile & 1][key()]);
      with_format<kFormats>(task.pools[pool].format, [&](auto staged) {
        constexpr Format kFormat = decltype(staged)::kFormat;
#if __CUDA_ARCH__ >= 890
        if (task.fp8_conversion) return decode_staged<kFormat, Widening::kHardware>(from, to);
#endif
        decode_staged<kFormat, Widening::kSoftware>(from, to);
      });
    } else {
      decode_key<kType, Widening::kSoftware>(
          task, pool, shared.slots[tile & (kSlotTiles - 1)][key()], part(), kLanes, kTileDims,
          [&](int dim, uint4 octet) { store16_shared(to + 2 * dim, octet); });
    }
    __syncwarp();
  }

  // The work of a step, for the tile after its own, which lies in `stage`.
  __device__ __forceinline__ void prepare(int tile, int stage) {
    if constexpr (kDecoder == Decoder::kCopy) {
      start(locate(tile + 1, shared.after(stage)));
    } else {
      decode(tile, stage);
      start(locate(tile + 2, 0));
    }
  }
};

}  // namespace ixa::cuda::sparse_attention::mma64
