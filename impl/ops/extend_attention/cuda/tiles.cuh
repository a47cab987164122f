// How the tensor-core kernels bring an item's rows into shared memory.
//
// A tile is panels of 64 columns, each of swizzled() rows. kLoadWarps warps copy it, each a run of
// its rows, 8 lanes to a row of a panel.
#pragma once

#include "impl/cuda/ptx/copy.cuh"
#include "impl/cuda/ptx/mma.cuh"
#include "impl/ops/extend_attention/cuda/plan.cuh"

namespace ixa::cuda::extend_attention {

inline constexpr int kLoadWarps = 4;
inline constexpr int kPanelColumns = 64;
inline constexpr int kPanelRowBytes = 128;

// Read anew at each call, so that nothing derived from it holds a register through the main loop.
__device__ __forceinline__ int fresh_lane_id() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

template <int kRowCount, int kColumnCount>
struct Tile {
  static constexpr int kRows = kRowCount;
  static constexpr int kPanels = kColumnCount / kPanelColumns;
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;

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

  __device__ __forceinline__ static void copy_chunks(uint32_t to, const std::byte* from,
                                                     bool present) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      copy16_async(to + panel * kPanelBytes, from + panel * kPanelRowBytes, present);
    }
  }

  // Lane r holds the address of row first_row + r, or null for zeros.
  template <int kCount>
  __device__ __forceinline__ static void gather(uint32_t tile, int first_row,
                                                const std::byte* source) {
    for_own_rows<kCount>(tile, first_row, [&](int r, uint32_t to) {
      const auto row = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(source), r);
      copy_chunks(to, reinterpret_cast<const std::byte*>(row + lane_id() % 8 * 16), row != 0);
    });
  }

  template <int kCount>
  __device__ __forceinline__ static void copy_strided(uint32_t tile, int first_row,
                                                      const std::byte* source, int64_t stride) {
    const int lane = fresh_lane_id();
    source += (first_row + lane / 8) * stride + lane % 8 * 16;
    for_own_rows<kCount>(tile, first_row, [&](int, uint32_t to) {
      copy_chunks(to, source, true);
      source += 4 * stride;
    });
  }
};

template <typename QueryTile>
__device__ __forceinline__ void copy_queries(const ExtendAttentionParams& p, const Plan& plan,
                                             const Item& item, uint32_t tile, int warp) {
  constexpr int kRun = smaller(QueryTile::kRows / kLoadWarps, 16);
#pragma unroll 1
  for (int first = warp * kRun; first < QueryTile::kRows; first += kLoadWarps * kRun) {
    const int r = first + lane_id() % kRun;
    const auto [token, head] = item.row(plan, r);
    const std::byte* source = p.query.row(item.request.first_row + token, head);
    QueryTile::template gather<kRun>(tile, first, r < item.rows ? source : nullptr);
  }
}

// What the loading warps found of a tile's keys.
struct alignas(4) KeyNotes {
  uint8_t needs_mask[kLoadWarps];
  uint32_t present[kLoadWarps];  // A bit for each key of the warp's run.

  __device__ __forceinline__ bool any_masked() const {
    return *reinterpret_cast<const uint32_t*>(needs_mask) != 0;
  }
};

// One warp's part in loading tiles of kKeys keys. Each lane looks up one key of the warp's run.
template <int kKeys>
struct KeyLoader {
  static constexpr int kRun = kKeys / kLoadWarps;

  const ExtendAttentionParams& p;
  const Item& item;
  int warp;

  __device__ __forceinline__ int own_key(int first_key) const {
    return first_key + warp * kRun + lane_id() % kRun;
  }

  __device__ __forceinline__ bool in_prefix(int key) const {
    return key < 0 && item.keys.covers(key, 1);
  }

  // Starts the read of the token table, a tile ahead of locate(). Loads return in order, so it
  // goes before the copies of the tile in between.
  __device__ __forceinline__ FetchedInt fetch_slot(int first_key) const {
    const int key = own_key(first_key);
    return in_prefix(key) ? item.request.slots.fetch(item.request.prefix + key) : FetchedInt{};
  }

  // The same by cp.async, which holds no register meanwhile.
  __device__ __forceinline__ void copy_slot(int first_key, int2& to) const {
    const int key = own_key(first_key);
    if (lane_id() >= kRun || !in_prefix(key)) return;
    const IntVector entry = item.request.slots.from(item.request.prefix + key);
    copy4_async(shared_address(&to.x), entry.data);
    if (entry.wide) copy4_async(shared_address(&to.y), entry.data + 4);
  }

  // This lane's key as a row of the caches or of the new tokens; -1 if there is none.
  __device__ __forceinline__ int locate(int first_key, FetchedInt slot, const Faults& faults,
                                        KeyNotes& notes) const {
    const int key = own_key(first_key);
    int place = item.keys.covers(key, 1) ? static_cast<int>(item.request.first_row) + key : -1;
    if (in_prefix(key)) place = static_cast<int>(checked_slot(p, slot.value(), item.b, faults));
    const unsigned present = __ballot_sync(kAllLanes, place >= 0);
    if (lane_id() == 0) {
      notes.needs_mask[warp] = present != kAllLanes || !item.even.covers(first_key, kKeys);
      notes.present[warp] = present >> (kWarp - kRun);
    }
    return place;
  }

  // A plain tile needs no locating.
  template <typename KeyTile>
  __device__ __forceinline__ void copy_plain(uint32_t tile, const Rows& fresh,
                                             int first_key) const {
    KeyTile::template copy_strided<kRun>(
        tile, warp * kRun, fresh.row(item.request.first_row + first_key, item.kv_head),
        fresh.stride[0]);
  }

  // Copies located keys or values. Absent ones become zeros.
  template <typename KeyTile>
  __device__ __forceinline__ void copy(uint32_t tile, const Rows& cached, const Rows& fresh,
                                       int first_key, int place) const {
    const std::byte* source =
        own_key(first_key) < 0 ? cached.row(place, item.kv_head) : fresh.row(place, item.kv_head);
    KeyTile::template gather<kRun>(tile, warp * kRun, place >= 0 ? source : nullptr);
  }

  // Zeroes what is not finite among the values that this thread copied; see cuda_finish.cu.
  template <DType kType, typename ValueTile>
  __device__ __forceinline__ void scrub(const Plan& plan, uint32_t tile) const {
    // Adding 1 to an exponent of all ones carries into the place of the sign.
    constexpr uint32_t kExponents = kType == DType::kBF16 ? 0x7f807f80 : 0x7c007c00;
    constexpr uint32_t kOnes = kType == DType::kBF16 ? 0x00800080 : 0x04000400;
    constexpr uint32_t kSigns = 0x80008000;
    const auto carries = [](uint32_t pair) { return (pair & kExponents) + kOnes; };
    uint32_t found = 0;
    ValueTile::template for_own_rows<kRun>(tile, warp * kRun, [&](int, uint32_t at) {
#pragma unroll
      for (int panel = 0; panel < ValueTile::kPanels; ++panel) {
        const uint4 v = load16_shared(at + panel * ValueTile::kPanelBytes);
        found |= carries(v.x) | carries(v.y) | carries(v.z) | carries(v.w);
      }
    });
    if ((found & kSigns) == 0) return;

    plan.requests[item.b].scrubbed = plan.totals->scrubbed = 1;
    const auto clean = [&](uint32_t pair) {
      return pair & ~(((carries(pair) & kSigns) >> 15) * 0xffff);
    };
#pragma unroll 1
    for (int i = 0; i < kRun / 4 * ValueTile::kPanels; ++i) {
      const int row = warp * kRun + i / ValueTile::kPanels * 4 + lane_id() / 8;
      const uint32_t at =
          tile + swizzled(row, lane_id() % 8) + i % ValueTile::kPanels * ValueTile::kPanelBytes;
      const uint4 v = load16_shared(at);
      store16_shared(at, {clean(v.x), clean(v.y), clean(v.z), clean(v.w)});
    }
  }
};

}  // namespace ixa::cuda::extend_attention
