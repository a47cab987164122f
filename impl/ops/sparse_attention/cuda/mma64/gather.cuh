// How the value warps of the mma.sync kernel for 64 heads fill tiles. Sixteen lanes serve each key
// from the copy to the decoding, so they wait for no other warp.
#pragma once

#include "impl/ops/sparse_attention/cuda/any_rows.cuh"
#include "impl/ops/sparse_attention/cuda/mma64/layout.cuh"

namespace ixa::cuda::sparse_attention::mma64 {

template <DType kType, Decoder kDecoder, bool kLone>
struct Gatherer {
  static constexpr int kLanes = 16;
  static constexpr int kBatch = kLanes;
  static constexpr bool kStaged = kDecoder == Decoder::kStaged;
  static constexpr FormatSet kFormats = kLone ? FormatSet{1U << kLoneFormat} : kAllStagedFormats;
  static constexpr int kFewestChunks = kStaged ? kFormats.fewest_chunks() : kValueDims / 8;
  static constexpr int kMostChunks = kStaged ? kFormats.most_chunks() : kTileDims / 8;
  static constexpr int kRounds = ceil_div(kMostChunks, kLanes);

  struct Copy {
    const std::byte* from;
    uint32_t to;  // Quantised rows go to `staged` rather than to a stage.
    int slot;
    int pool;
  };

  const TiledAttention& task;
  Shared<kDecoder>& shared;
  Tiles tiles;
  // Keys are looked up kBatch tiles at a time, in which a lane has the warp's key lane % 2 of tile
  // lane / 2.
  Entry entry = {};  // In the next batch.
  int batch_slot = -1;
  const std::byte* batch_row = nullptr;

  __device__ __forceinline__ static int key() { return (thread_id() - kScoreThreads) / kLanes; }
  __device__ __forceinline__ static int part() { return thread_id() % kLanes; }

  __device__ __forceinline__ int batch_column(int first_tile) const {
    return tiles.column(first_tile + lane_id() / 2, key() / 2 * 2 + lane_id() % 2);
  }

  // For each tile in turn.
  __device__ __forceinline__ Copy locate(int tile, int stage) {
    if (tile % kBatch == 0) [[unlikely]] {
      const int column = batch_column(tile);
      batch_slot = tiles.slot(entry, column);
      batch_row = tiles.pool_at(column).row(max(batch_slot, 0));
      // Loads return in order, so an entry fetched after the copies would wait for them.
      entry = tiles.fetch(batch_column(tile + kBatch));
    }
    const int lane = 2 * tile + lane_id() / kLanes;
    const int slot = __shfl_sync(kAllLanes, batch_slot, lane);
    const auto* row = reinterpret_cast<const std::byte*>(
        __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(batch_row), lane));
    if (part() == 0) shared.slots[tile & (kSlotTiles - 1)][key()] = slot;
    const int pool = task.pool_of(tiles.column(tile));
    const int first = kLone ? 0 : task.pools[pool].staged_first;
    const std::byte* to =
        kStaged ? shared.staged[tile & 1][key()] + first : shared.tiles[stage][key()];
    return {offset_by(row, part(), 16), shared_address(to) + 16 * part(), slot, pool};
  }

  // Rounds [kFirst, kEnd) of kLanes chunks.
  template <int kFirst = 0, int kEnd = kRounds>
  __device__ __forceinline__ void start(const Copy& copy) const {
    if constexpr (kDecoder == Decoder::kAny) {
      return prefetch_key(task, copy.pool, copy.slot, part(), kLanes);
    }
    const TiledPool& pool = task.pools[copy.pool];
    const int chunks = kLone ? kMostChunks : pool.chunks;
#pragma unroll
    for (int chunk = kLanes * kFirst; chunk < kLanes * kEnd; chunk += kLanes) {
      if (chunk + kLanes <= kFewestChunks || chunk + part() < chunks) {
        copy16_async(copy.to + 16 * chunk, copy.from + 16 * chunk, copy.slot >= 0);
      }
    }
    if (kStaged && !kLone && pool.plane_bytes > 0) {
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
    constexpr int kSpans = ceil_div(kDims, kSpan);
    // Where a span is short, the spare lanes repeat the work of others.
    const auto own_dim = [own = 8 * part()](int span) {
      return own % smaller(kDims - span * kSpan, +kSpan);
    };
    // All reads come first, since the compiler moves none of them ahead of a store.
    StagedOctets<kFormat, 1, kSpan> octets[kSpans];
#pragma unroll
    for (int i = 0; i < kSpans; ++i) {
      octets[i].read([&](int fixed, int varying) { return from + fixed + varying; }, i * kSpan,
                     own_dim(i));
    }
#pragma unroll
    for (int i = 0; i < kSpans; ++i) {
      const uint4 octet = octets[i].template decode<kType, kWidening>(0);
      if ((i + 1) * kSpan <= kDims || i * kSpan + 8 * part() < kDims) {
        store16_shared(to + 2 * (i * kSpan + own_dim(i)), octet);
      }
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
      start(locate(tile + 2, 0));  // In the place of what was decoded.
    }
  }
};

}  // namespace ixa::cuda::sparse_attention::mma64
