// How the wgmma kernel's value warps fill tiles. Each warp serves 8 keys of every tile from the
// copy to the decoding, so it waits for no other warp.
#pragma once

#include "impl/ops/sparse_attention/cuda/any_rows.cuh"
#include "impl/ops/sparse_attention/cuda/wgmma64/layout.cuh"

namespace ixa::cuda::sparse_attention::wgmma64 {

inline constexpr int kWarpKeys = kKeys / kValueWarps;
inline constexpr int kBatch = kWarp / kWarpKeys;

__device__ __forceinline__ int first_warp_key() {
  return (thread_id() - kWarpgroup) / kWarp * kWarpKeys;
}

// Q fills a stage as a tile of floats does, with a head for each key. The warp copies kCount of the
// block's heads, from `first_local`.
template <typename S, int kCount>
__device__ __forceinline__ void start_queries(const TiledAttention& task, Shared& shared, int row,
                                              int stage, int first_local) {
  const SparseAttentionParams& p = task.p;
#pragma unroll 1
  for (int pass = 0; pass < kCount / 4; ++pass) {
    const int local = first_local + 4 * pass + lane_id() / 8;
    const int head = min(first_head() + local, p.heads - 1);
    const uint32_t first = shared_address(shared.tiles[stage]) + swizzled(local, lane_id() % 8);
    if constexpr (S::kDecoder != Decoder::kAny) {
      const std::byte* from = offset_by(p.query.row(row, head), lane_id() % 8, 16);
#pragma unroll
      for (int panel = 0; panel < kValuePanels; ++panel) {
        copy16_async(first + panel * kPanelBytes, from + panel * kLineBytes);
      }
      if (S::kHasTail) {
        copy16_async(first + kTailPanel, task.query_tail.row(row, head) + lane_id() % 8 * 16);
      }
    } else {
#pragma unroll 1
      for (int dim = lane_id() % 8 * 8; dim < kTileDims; dim += kPanelDims) {
        const uint32_t to = first + dim / kPanelDims * kPanelBytes;
        if (task.aligned_query) {
          copy16_async(to, query_at(p, row, head, min(dim, p.dim - 8)), dim < p.dim);
        } else {
          store16_shared(to, load_query_octet(task, row, head, dim));
        }
      }
    }
  }
  shared.filled[stage].hold_for_copies();
}

// A quantised row is staged in its key's rows of the last panels, one 128-byte line of memory in
// each, so that cp.async never has to scatter a line. Decoding then fills the panels from the
// first. It reads one panel ahead, and what panel p needs is staged no earlier than panel p - 1.
inline constexpr int kFirstLinePanel = 3;

template <typename S>
struct Gatherer {
  using Copy = typename S::Copy;
  static_assert(!S::kDecodes || kFirstLinePanel + Copy::kSteps <= kValuePanels + 1);

  // What decode() needs to know of a tile.
  struct Note {
    int pool = 0;
    int of_key = 0;  // For key lane / 4: its line_shift, or with Decoder::kAny its slot.
  };

  // A lane's share of the copies of a tile's keys lane / 8 and 4 + lane / 8, among the warp's.
  struct TileCopy {
    Copy rows[2];
    Note note;
  };

  const TiledAttention& task;
  Shared& shared;
  Tiles tiles;
  // Keys are looked up kBatch tiles at a time, in which a lane has key lane % 8 of tile lane / 8.
  Entry entry = {};  // In the next batch.
  const std::byte* row = nullptr;
  int to_scales = 0;     // From `row`. With Decoder::kAny, the slot instead.
  uint32_t present = 0;  // A bit for each lane.

  __device__ __forceinline__ int batch_column(int first_tile) const {
    return tiles.column(first_tile + lane_id() / kWarpKeys,
                        first_warp_key() + lane_id() % kWarpKeys);
  }
  __device__ __forceinline__ int pool_of(int tile) const {
    return task.pool_of(tiles.column(tile));
  }

  // Tiles start at multiples of 1024, so a chunk's number can be XORed into this address.
  __device__ __forceinline__ uint32_t lane_row(int stage) const {
    return shared_address(shared.tiles[stage]) + swizzled(first_warp_key() + lane_id() / 4, 0);
  }
  // From an address in a panel to the same with the swizzle of staged rows, which sends adjacent
  // keys to opposite halves of the banks.
  __device__ __forceinline__ static uint32_t as_staged(uint32_t address) {
    return address ^ (address & kLineBytes) / 2;
  }
  // Where byte `offset` of a staged row lies, if the row starts `shift` chunks into its first line.
  // Each line is rotated by that much, so that a byte's bank does not depend on it.
  __device__ __forceinline__ static uint32_t staged_at(uint32_t row, unsigned offset, int shift) {
    return (as_staged(row) ^ offset % kLineBytes) +
           (kFirstLinePanel + (offset + 16 * shift) / kLineBytes) * kPanelBytes;
  }

  // Turns to another segment.
  __device__ __forceinline__ void open(int query_row) {
    const Segment segment = shared.share.of_row(task, query_row);
    tiles.open({query_row, uniform(segment.first_tile), uniform(segment.end_tile)});
  }
  __device__ __forceinline__ void read_lengths() {
    tiles.read_lengths();
    tiles.end = uniform(tiles.end);
    tiles.first_end = uniform(tiles.first_end);
  }

  __device__ __forceinline__ void look_up_batch(int first_tile) {
    const int column = batch_column(first_tile);
    const int slot = tiles.slot(entry, column);
    present = __ballot_sync(kAllLanes, slot >= 0);
    const TiledPool& pool = tiles.pool_at(column);
    if constexpr (S::kDecoder == Decoder::kAny) {
      to_scales = slot;
    } else {
      row = pool.row(max(slot, 0));
      if constexpr (S::kMayHavePlanes) to_scales = pool.to_scales(pool.in_page(max(slot, 0)));
    }
  }

  // Of the warp's `key` in `tile`.
  __device__ __forceinline__ const std::byte* row_of(int tile, int key) const {
    return reinterpret_cast<const std::byte*>(
        __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(row), tile * kWarpKeys + key));
  }
  __device__ __forceinline__ uint32_t present_in(int tile) const {
    return present >> (tile & (kBatch - 1)) * kWarpKeys;
  }

  // Works out a tile's copies, for each tile in turn. The stage's last tile has been scored, but
  // may still be summed: that wait hides this work.
  __device__ __forceinline__ TileCopy locate(int tile, int stage) {
    if (tile % kBatch == 0) look_up_batch(tile);
    // Loads return in order, so an entry fetched after the copies would wait for them.
    if ((tile & (kBatch - 1)) == 1) entry = tiles.fetch(batch_column(tile - 1 + kBatch));
    if (lane_id() == 0) {
      reinterpret_cast<uint8_t*>(&shared.present[stage])[first_warp_key() / 8] = present_in(tile);
    }
    TileCopy copy = {};
    const int own_lane = tile * kWarpKeys + lane_id() / 4;
    if constexpr (S::kDecoder == Decoder::kAny) {
      copy.note.of_key = __shfl_sync(kAllLanes, to_scales, own_lane);
    } else {
#pragma unroll
      for (int pass = 0; pass < 2; ++pass) {
        const int key = 4 * pass + lane_id() / 8;
        const std::byte* from = row_of(tile, key);
        const int chunk = lane_id() % 8;
        const int first = S::kDecodes ? chunk - ((chunk + line_shift(from)) & 8) : chunk;
        copy.rows[pass] = {first, offset_by(from, first, 16), (present_in(tile) >> key & 1) != 0};
        // Keeps the compiler from putting this work after the wait.
        asm volatile("" : "+l"(copy.rows[pass].from));
      }
      if constexpr (S::kDecodes)
        copy.note.of_key = __shfl_sync(kAllLanes, line_shift(row), own_lane);
    }
    copy.note.pool = pool_of(tile);
    return copy;
  }

  __device__ __forceinline__ void start(const TileCopy& copy, int tile, int stage) const {
    const int quarter = lane_id() % 4;
    if constexpr (S::kDecoder == Decoder::kAny) {
      return prefetch_key(task, copy.note.pool, copy.note.of_key, quarter, 4);
    }
    const TiledPool& pool = task.pools[copy.note.pool];
    const int first_panel = (S::kDecodes ? kFirstLinePanel : 0) +
                            (S::kMayHavePlanes ? pool.staged_first / kLineBytes : 0);
    const uint32_t in_panel = shared_address(shared.tiles[stage]) +
                              swizzled(first_warp_key() + lane_id() / 8, lane_id() % 8);
    const uint32_t to = (S::kDecodes ? as_staged(in_panel) : in_panel) + first_panel * kPanelBytes;
    // Four rows on, the swizzle turns by four chunks.
    const uint32_t second_to = (to ^ 4 * 16) + 4 * kLineBytes;
    if (task.aligned_keys) [[likely]] {
      task.with_key_policy([&](auto... policy) {
        copy.rows[0].start(to, kPanelBytes, pool.chunks, policy...);
        copy.rows[1].start(second_to, kPanelBytes, pool.chunks, policy...);
      });
    } else {
      copy.rows[0].start_in_halves(to, kPanelBytes, pool.chunks);
      copy.rows[1].start_in_halves(second_to, kPanelBytes, pool.chunks);
    }
    if constexpr (!S::kDecodes) {
      shared.filled[stage].hold_for_copies();
      shared.filled[stage].arrive();
    } else if (S::kMayHavePlanes && pool.plane_bytes > 0) {
      const int key = lane_id() / 4;
      const std::byte* scales =
          row_of(tile, key) + __shfl_sync(kAllLanes, to_scales, tile * kWarpKeys + key);
      const int end = pool.staged_first + 16 * pool.chunks;
      copy_scales(pool, scales, quarter,
                  staged_at(lane_row(stage), end + 8 * quarter, copy.note.of_key),
                  (present_in(tile) >> key & 1) != 0);
    }
  }

  // Four lanes serve each key, and each takes 16 dims of every panel.
  template <Format kFormat>
  __device__ __forceinline__ static void decode_staged(uint32_t row, int shift) {
    constexpr int kPanels = S::kDims / kPanelDims;
    const int quarter = lane_id() % 4;
    const auto at = [&](int fixed, int varying) {
      // What the lanes add to a byte stays within its chunk, or is whole chunks.
      return staged_at(row, fixed % kLineBytes / 16 * 16 + varying, shift) +
             fixed / kLineBytes * kPanelBytes + fixed % 16;
    };
    const uint32_t targets[2] = {row ^ 32 * quarter, row ^ (32 * quarter + 16)};
    StagedOctets<kFormat, 2, kPanelDims> next;
    next.read(at, 0, 16 * quarter);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const auto now = next;
      if (panel + 1 < kPanels) next.read(at, (panel + 1) * kPanelDims, 16 * quarter);
      if (panel >= kFirstLinePanel) __syncwarp();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        store16_shared(targets[i] + panel * kPanelBytes,
                       now.template decode<S::kType, Widening::kHardware>(i));
      }
    }
  }

  // Once the warp's copies have landed.
  __device__ __forceinline__ void decode(int stage, Note note) const {
    const uint32_t to = lane_row(stage);
    if constexpr (S::kDecoder == Decoder::kAny) {
      decode_key<S::kType, Widening::kHardware>(
          task, note.pool, note.of_key, lane_id() % 4, 4,
          is_narrow<S>(task) ? kNarrowDims : kTileDims, [&](unsigned dim, uint4 octet) {
            store16_shared((to ^ 2 * dim % kLineBytes) + dim / kPanelDims * kPanelBytes, octet);
          });
    } else if constexpr (S::kDecodes) {
      __syncwarp();
      with_format<S::kFormats>(task.pools[note.pool].format, [&](auto staged) {
        decode_staged<decltype(staged)::kFormat>(to, note.of_key);
      });
    }
  }
};

}  // namespace ixa::cuda::sparse_attention::wgmma64
