// Tiles of 16-bit rows in shared memory, and a warp's ways to fill a run of their rows.
//
// A tile is panels of 64 columns, each of swizzled() rows. A source row of `bytes` may be narrower
// than the tile, whose other columns become zeros; so one tile serves every smaller head size.
#pragma once

#include "impl/cuda/collectives/warp.cuh"
#include "impl/cuda/tiles/realign.cuh"

namespace ixa::cuda {

inline constexpr int kPanelColumns = 64;
inline constexpr int kPanelRowBytes = 128;

// Read anew at each call, so that nothing derived from it holds a register through the main loop.
__device__ __forceinline__ int fresh_lane_id() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane >= 0 && lane < kWarp);
  return lane;
}

// For a number that every lane has. It then lies in a uniform register, as does what it controls.
__device__ __forceinline__ int warp_uniform(int value) {
  return __reduce_max_sync(kAllLanes, value);
}

__device__ __forceinline__ const std::byte* row_of_lane(const std::byte* source, int lane) {
  return reinterpret_cast<const std::byte*>(
      __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(source), lane));
}

template <int kRowCount, int kColumnCount>
struct PanelTile {
  static constexpr int kRows = kRowCount;
  static constexpr int kPanels = kColumnCount / kPanelColumns;
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;

  // Starts copying rows that are whole, aligned chunks. Lane r holds the address of row
  // first_row + r, or null for zeros. An L2Policy may follow.
  template <int kCount, typename... Policy>
  __device__ __forceinline__ static void gather(uint32_t tile, int first_row,
                                                const std::byte* source, int bytes,
                                                Policy... policy) {
    const int offset = fresh_lane_id() % 8 * kChunkBytes;
    for_own_rows<kCount>(tile, first_row, [&](int r, uint32_t to) {
      const std::byte* row = row_of_lane(source, r);
      copy_chunks(sizeof...(Policy) > 0 ? unsplittable(to) : to, row + offset, row != nullptr,
                  bytes - offset, policy...);
    });
  }

  // The same for rows that lie `stride` apart, the tile's row 0 being `skipped` rows after
  // `source`.
  template <int kCount>
  __device__ __forceinline__ static void copy_strided(uint32_t tile, int first_row,
                                                      const std::byte* source, unsigned skipped,
                                                      int64_t stride, int bytes) {
    const int lane = fresh_lane_id();
    const int offset = lane % 8 * kChunkBytes;
    source += (skipped + first_row + lane / 8) * stride + offset;
    for_own_rows<kCount>(tile, first_row, [&](int, uint32_t to) {
      copy_chunks(to, source, true, bytes - offset);
      source += 4 * stride;
    });
  }

  // gather() for any rows. Unless they are `aligned`, it returns only once they have arrived.
  template <int kCount, typename... Policy>
  __device__ __forceinline__ static void gather_any(uint32_t tile, int first_row,
                                                    const std::byte* source, int bytes,
                                                    bool aligned, Policy... policy) {
    if (aligned) return gather<kCount>(tile, first_row, source, bytes, policy...);
    gather_misaligned<kCount>(tile, first_row, source, min(bytes, kPanels * kPanelRowBytes));
  }

  // The two steps for rows of any size and alignment that fit the tile; see realign.cuh. Lane r
  // holds the address of row first_row + r % kCount.
  template <int kCount>
  __device__ __forceinline__ static void start_misaligned(uint32_t tile, int first_row,
                                                          const std::byte* source, int bytes) {
    const int offset = fresh_lane_id() % 8 * kChunkBytes;
    const RowBody own = RowBody::of(source, bytes);
    RowTail::prefetch(source, bytes);
    for_own_rows<kCount>(tile, first_row, [&](int r, uint32_t to) {
      const RowBody body = {row_of_lane(own.data, r) + offset,
                            __shfl_sync(kAllLanes, own.bytes, r) - offset};
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        body.copy_chunk(to + panel * kPanelBytes, panel * kPanelRowBytes);
      }
    });
    commit_copies();
  }

  // kLater groups of copies were committed in between.
  template <int kCount, int kLater = 0>
  __device__ __forceinline__ static void finish_misaligned(uint32_t tile, int first_row,
                                                           const std::byte* source, int bytes) {
    const RowHead head(source, bytes);
    const RowTail tail(source, bytes);
    const unsigned lane = fresh_lane_id();
    const int chunks = ceil_div(bytes, kChunkBytes);
    const int share = ceil_div(chunks, kWarp / kCount);
    const int first = lane / kCount * share;
    const uint32_t row = tile + swizzled(first_row + lane % kCount, 0);
    wait_for_copies<kLater>();
    head.restore(tail, first, min(first + share, chunks),
                 [&](unsigned i) { return (row ^ i % 8 * kChunkBytes) + i / 8 * kPanelBytes; });
  }

 private:
  // It is not inlined, since its size would push the kernels' main loops out of the caches.
  template <int kCount>
  __device__ __noinline__ static void gather_misaligned(uint32_t tile, int first_row,
                                                        const std::byte* source, int bytes) {
    source = row_of_lane(source, lane_id() % kCount);
    start_misaligned<kCount>(tile, first_row, source, bytes);
    finish_misaligned<kCount>(tile, first_row, source, bytes);
  }

  // Calls visit(r, address) with this lane's chunk of the first panel, for its rows r among the
  // kCount from `first_row`.
  template <int kCount, typename Visit>
  __device__ __forceinline__ static void for_own_rows(uint32_t tile, int first_row, Visit visit) {
    const int lane = fresh_lane_id();
    const int row = lane / 8;
    const uint32_t addresses[] = {tile + swizzled(first_row + row, lane % 8),
                                  tile + swizzled(first_row + row + 4, lane % 8)};
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) {
      visit(row + 4 * i, addresses[i % 2] + i / 2 * 8 * kPanelRowBytes);
    }
  }

  // The row has `left` bytes from `from` on.
  template <typename... Policy>
  __device__ __forceinline__ static void copy_chunks(uint32_t to, const std::byte* from,
                                                     bool present, int left, Policy... policy) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      copy16_async(to + panel * kPanelBytes, from + panel * kPanelRowBytes,
                   present && panel * kPanelRowBytes < left, policy...);
    }
  }
};

}  // namespace ixa::cuda
