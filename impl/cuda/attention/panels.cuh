// Tiles of 16-bit rows in shared memory, and a warp's ways to fill a run of their rows.
//
// A tile is panels of 64 columns, each of swizzled() rows. A source row of `bytes` may be narrower
// than the tile, whose other columns become zeros; so one tile serves every smaller head size.
#pragma once

#include "impl/cuda/collectives/warp.cuh"
#include "impl/cuda/ptx/copy.cuh"

namespace ixa::cuda {

inline constexpr int kPanelColumns = 64;
inline constexpr int kPanelRowBytes = 128;
inline constexpr int kChunkBytes = 16;  // What one lane copies of a panel's row.

// Read anew at each call, so that nothing derived from it holds a register through the main loop.
__device__ __forceinline__ int fresh_lane_id() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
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

// Fills kCount rows of a tile's panels from rows of any size and alignment, which pass through
// registers, two numbers to a lane. Lane r holds the address of row first_row + r, or null for
// zeros. It is not inlined, since its size would push the kernels' main loops out of the caches.
template <int kCount, int kPanels>
__device__ __noinline__ void gather_numbers(uint32_t tile, int panel_bytes, int first_row,
                                            const std::byte* source, int bytes) {
  constexpr int kPanelRows = kCount * kPanels;
  // As many as the callers' accumulators leave registers for.
  constexpr int kInFlight = kPanelRows <= 32 ? kPanelRows : kPanelRows % 16 == 0 ? 16 : 12;
  static_assert(kPanelRows % kInFlight == 0);
  const int lane = lane_id();
#pragma unroll 1
  for (unsigned first = 0; first < kPanelRows; first += kInFlight) {
    uint32_t low[kInFlight];
    uint32_t high[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const std::byte* row = row_of_lane(source, (first + i) % kCount);
      const int at = (first + i) / kCount * kPanelRowBytes + 4 * lane;
      const int left = row != nullptr ? bytes - at : 0;
      const auto* pair = reinterpret_cast<const uint16_t*>(row + at);
      low[i] = left > 0 ? __ldca(pair) : 0;
      high[i] = left > 2 ? __ldca(pair + 1) : 0;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t chunk = swizzled(first_row + (first + i) % kCount, lane / 4);
      store4_shared(tile + (first + i) / kCount * panel_bytes + chunk + lane % 4 * 4,
                    low[i] | high[i] << 16);
    }
  }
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

  // The same for rows that lie `stride` apart, the tile's row 0 at `source`.
  template <int kCount>
  __device__ __forceinline__ static void copy_strided(uint32_t tile, int first_row,
                                                      const std::byte* source, int64_t stride,
                                                      int bytes) {
    const int lane = fresh_lane_id();
    const int offset = lane % 8 * kChunkBytes;
    source += (first_row + lane / 8) * stride + offset;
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
    gather_numbers<kCount, kPanels>(tile, kPanelBytes, first_row, source, bytes);
  }

 private:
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
