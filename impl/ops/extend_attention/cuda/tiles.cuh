// How the tensor-core kernels bring an item's rows into shared memory. kLoadWarps warps copy a
// tile, each a run of its rows.
#pragma once

#include "impl/cuda/attention/panels.cuh"
#include "impl/cuda/ptx/mma.cuh"
#include "impl/ops/extend_attention/cuda/plan.cuh"

namespace ixa::cuda::extend_attention {

inline constexpr int kLoadWarps = 4;
inline constexpr int kNumberBytes = 2;

template <typename QueryTile>
inline constexpr int kQueryRun = smaller(QueryTile::kRows / kLoadWarps, 16);

// Calls visit(first row, address) for each of the warp's runs of query rows. Lane r has the address
// of the run's row r % kQueryRun, or null if the item has no such row. No warp multiplies the rows
// past the item's last multiple of kThinRows.
template <typename QueryTile, typename Visit>
__device__ __forceinline__ void for_each_query_run(const ExtendAttentionParams& p, const Plan& plan,
                                                   const Item& item, int warp, Visit visit) {
  constexpr int kRun = kQueryRun<QueryTile>;
  const int end = min(round_up(warp_uniform(item.rows), kThinRows), +QueryTile::kRows);
#pragma unroll 1
  for (int first = warp * kRun; first < end; first += kLoadWarps * kRun) {
    const int r = first + lane_id() % kRun;
    const auto [token, head] = item.row(plan, r);
    const std::byte* source = p.query.row(item.request.first_row + token, head);
    visit(first, r < item.rows ? source : nullptr);
  }
}

template <typename QueryTile>
__device__ __forceinline__ void copy_queries(const ExtendAttentionParams& p, const Plan& plan,
                                             const Item& item, uint32_t tile, int warp,
                                             bool aligned) {
  for_each_query_run<QueryTile>(p, plan, item, warp, [&](int first, const std::byte* source) {
    QueryTile::template gather_any<kQueryRun<QueryTile>>(tile, first, source, p.dim * kNumberBytes,
                                                         aligned);
  });
}

// What the loading warps found of a tile's keys.
struct alignas(16) KeyNotes {
  static constexpr uint32_t kMasked = 1;  // Some row does not see some key.
  static constexpr int kNextShift = 1;    // Above that flag may be the next tile's number.

  uint32_t warp_flags[kLoadWarps];
  uint32_t present[kLoadWarps];  // A bit for each key of the warp's run.

  __device__ __forceinline__ uint32_t flags() const {
    const auto all = *reinterpret_cast<const uint4*>(warp_flags);
    return all.x | all.y | all.z | all.w;
  }
};

// One warp's part in loading tiles of kKeys keys. Each lane looks up one key of the warp's run.
template <int kKeys>
struct KeyLoader {
  static constexpr int kRun = kKeys / kLoadWarps;
  static constexpr uint32_t kAllPresent = kAllLanes >> (kWarp - kRun);

  const ExtendAttentionParams& p;
  const Item& item;
  int warp;
  bool aligned;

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

  __device__ __forceinline__ void note(uint32_t flags, bool masked, uint32_t present,
                                       KeyNotes& notes) const {
    if (lane_id() != 0) return;
    notes.warp_flags[warp] = masked ? flags | KeyNotes::kMasked : flags;
    notes.present[warp] = present >> (kWarp - kRun);
  }

  // This lane's key as a row of the caches or of the new tokens; -1 if there is none.
  __device__ __forceinline__ int locate(int first_key, FetchedInt slot, const Faults& faults,
                                        uint32_t flags, KeyNotes& notes) const {
    const int key = own_key(first_key);
    int place = item.keys.covers(key, 1) ? static_cast<int>(item.request.first_row) + key : -1;
    if (in_prefix(key)) place = static_cast<int>(checked_slot(p, slot.value(), item.b, faults));
    const unsigned present = __ballot_sync(kAllLanes, place >= 0);
    note(flags, present != kAllLanes || !item.even.covers(first_key, kKeys), present, notes);
    return place;
  }

  // Copies the rows of `fresh` that start `offset` after `first`.
  template <typename KeyTile>
  __device__ __forceinline__ void copy_rows(uint32_t tile, const std::byte* first, unsigned offset,
                                            const Rows& fresh, int dim) const {
    KeyTile::template copy_strided<kRun>(tile, warp * kRun, first, offset, fresh.stride[0],
                                         dim * kNumberBytes);
  }

  // A plain tile needs no locating.
  template <typename KeyTile>
  __device__ __forceinline__ void copy_plain(uint32_t tile, const Rows& fresh, int first_key,
                                             int dim) const {
    copy_rows<KeyTile>(tile, fresh.row(0, item.kv_head), item.request.first_row + first_key, fresh,
                       dim);
  }

  // Of this lane's located key or value; null if it is absent.
  __device__ __forceinline__ const std::byte* address(const Rows& cached, const Rows& fresh,
                                                      int first_key, int place) const {
    const std::byte* row =
        own_key(first_key) < 0 ? cached.row(place, item.kv_head) : fresh.row(place, item.kv_head);
    return place >= 0 ? row : nullptr;
  }

  // Copies located keys or values. Absent ones become zeros.
  template <typename KeyTile>
  __device__ __forceinline__ void copy(uint32_t tile, const Rows& cached, const Rows& fresh,
                                       int first_key, int place, int dim) const {
    KeyTile::template gather_any<kRun>(tile, warp * kRun, address(cached, fresh, first_key, place),
                                       dim * kNumberBytes, aligned);
  }

  // Zeroes what is not finite among the values that this warp copied; finish.cu says why.
  template <DType kType, typename ValueTile>
  __device__ __forceinline__ void scrub(const Plan& plan, uint32_t tile) const {
    // Adding 1 to an exponent of all ones carries into the place of the sign.
    constexpr uint32_t kExponents = kType == DType::kBF16 ? 0x7f807f80 : 0x7c007c00;
    constexpr uint32_t kOnes = kType == DType::kBF16 ? 0x00800080 : 0x04000400;
    constexpr uint32_t kSigns = 0x80008000;
    const auto clean = [](uint32_t pair) {
      return pair & ~(((((pair & kExponents) + kOnes) & kSigns) >> 15) * 0xffff);
    };
    __syncwarp();
#pragma unroll 1
    for (int i = 0; i < kRun / 4 * ValueTile::kPanels; ++i) {
      const int lane = fresh_lane_id();
      const int row = warp * kRun + i / ValueTile::kPanels * 4 + lane / 8;
      const uint32_t at =
          tile + swizzled(row, lane % 8) + i % ValueTile::kPanels * ValueTile::kPanelBytes;
      const uint4 was = load16_shared(at);
      const uint4 now = {clean(was.x), clean(was.y), clean(was.z), clean(was.w)};
      if (now.x == was.x && now.y == was.y && now.z == was.z && now.w == was.w) continue;
      store16_shared(at, now);
      plan.requests[item.b].scrubbed = plan.totals->scrubbed = 1;
    }
  }
};

}  // namespace ixa::cuda::extend_attention
