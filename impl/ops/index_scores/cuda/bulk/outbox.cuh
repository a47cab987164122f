// In a long prefill the consumers bound the time, so they leave their sums in the tile's stage. Its
// producer finishes them into scores, and writes those, before it refills the stage.
#pragma once

#include "impl/cuda/ptx/bits.cuh"
#include "impl/ops/index_scores/cuda/bulk/tiling.cuh"

namespace ixa::cuda::index_scores::bulk {

// By a producer warp. In each pass a lane takes 8 keys of one of 4 rows: two runs of 4, 8 apart.
template <typename T>
class Outbox {
 public:
  // Once the stage is drained. It reads all that bulk copies brought, so that the proxy fence can
  // come ahead of send(), whose stores it would wait for.
  __device__ __forceinline__ Outbox(Shared<T>& shared, const IndexScoresParams& p, int stage)
      : p_(p), box_(shared.outboxes[stage]), is_present_(shared.present[stage]) {
#pragma unroll
    for (int i = 0; i < kLaneKeys; i += 4) {
      const uint4 four = load16_shared(shared_address(shared.scales[stage] + first_key() + 2 * i));
      memcpy(scales_.of_keys + i, &four, sizeof four);
    }
    __syncwarp();
  }

  // For the tile that is about to fill the stage.
  __device__ __forceinline__ void address(const Task& task, int tile, float lane_cutoff) const {
    box_.rows[lane_id()] = {task.lane_length - tile * kKeys, lane_cutoff};
    if (lane_id() == 0) box_.label = {task.first_row, tile * kKeys};
    __syncwarp();
  }

  __device__ __forceinline__ void send() const {
    if constexpr (T::kShortlists) {
      append_to_shortlists();
    } else {
      store_scores();
    }
    __syncwarp();
  }

 private:
  static constexpr int kPassRows = 4;
  static constexpr int kPasses = T::group_rows() / kPassRows;
  static constexpr int kLaneKeys = 8;

  struct Scores {
    alignas(16) float of_keys[kLaneKeys];
  };

  static __device__ __forceinline__ int first_key() {
    return lane_id() % 8 / 2 * kWarpKeys + lane_id() % 2 * 4;
  }
  static __device__ __forceinline__ constexpr int key_offset(int i) { return i + (i & 4); }
  static __device__ __forceinline__ int row_in(int pass) {
    return pass * kPassRows + lane_id() / 8;
  }

  __device__ __forceinline__ float2* sums_of(int row) const {
    return box_.sums[row * T::kRowLanes] + lane_id() % 8 * 4;
  }

  __device__ __forceinline__ Scores scores_of(int row) const {
    Scores scores;
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const auto* at = reinterpret_cast<const float4*>(sums_of(row) + i);
      float4 sums = *at;
      if constexpr (T::kRowLanes == 2) {
        const float4 more = at[sizeof box_.sums[0] / sizeof sums];
        sums = {sums.x + more.x, sums.y + more.y, sums.z + more.z, sums.w + more.w};
      }
      scores.of_keys[i] = sums.x * scales_.of_keys[i];
      scores.of_keys[i + 4] = sums.y * scales_.of_keys[i + 4];
      scores.of_keys[i + 1] = sums.z * scales_.of_keys[i + 1];
      scores.of_keys[i + 5] = sums.w * scales_.of_keys[i + 5];
    }
    return scores;
  }

  __device__ __forceinline__ void store_scores() const {
    const auto [first_row, start] = box_.label;
    const int least_room = lane_id() < T::group_rows() ? box_.rows[lane_id()].room : kKeys;
    std::byte* to = p_.scores.row(first_row + row_in(0)) + 4 * (start + first_key());
    if (__all_sync(kAllLanes, is_present_ && least_room >= kKeys)) [[likely]] {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass, to += kPassRows * p_.scores.stride[0]) {
        const Scores scores = scores_of(row_in(pass));
#pragma unroll
        for (int i = 0; i < kLaneKeys; i += 4) {
          store(to + 4 * key_offset(i), *reinterpret_cast<const float4*>(scores.of_keys + i));
        }
      }
      return;
    }
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass, to += kPassRows * p_.scores.stride[0]) {
      const Scores scores = scores_of(row_in(pass));
      const int room = box_.rows[row_in(pass)].room - first_key();
#pragma unroll
      for (int i = 0; i < kLaneKeys; ++i) {
        if (key_offset(i) >= room) break;
        store(to + 4 * key_offset(i), is_present_ ? scores.of_keys[i] : -kInfinity);
      }
    }
  }

  // All passes reserve their entries before any waits for its numbers.
  __device__ __forceinline__ void append_to_shortlists() const {
    if (!is_present_) return;
    const auto [first_row, start] = box_.label;
    Shortlist* lists = p_.shortlists + (first_row + row_in(0));
    settle(lists);
    uint32_t chosen[kPasses];
    int numbers[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const auto [room, cutoff] = box_.rows[row_in(pass)];
      const Scores scores = scores_of(row_in(pass));
      *reinterpret_cast<Scores*>(sums_of(row_in(pass))) = scores;
      chosen[pass] = 0;
#pragma unroll
      for (int i = 0; i < kLaneKeys; ++i) {
        if (scores.of_keys[i] >= cutoff) chosen[pass] |= 1U << key_offset(i);
      }
      chosen[pass] &= __funnelshift_lc(UINT32_MAX, 0, max(room - first_key(), 0));
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      int32_t& count = lists[pass * kPassRows].count;
      numbers[pass] = chosen[pass] != 0 ? atomicAdd(&count, __popc(chosen[pass])) : 0;
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const auto* scores = reinterpret_cast<const float*>(sums_of(row_in(pass)));
      // A list that overflows is not used.
      Shortlist::Entry* entry =
          lists[pass * kPassRows].entries + min(numbers[pass], Shortlist::kCapacity);
#pragma unroll 1
      for (uint32_t left = chosen[pass]; left != 0;) {
        const int offset = highest_bit(left);
        left ^= 1U << offset;
        *entry++ = {scores[offset - (offset & 8) / 2U], start + first_key() + offset};
      }
    }
  }

  const IndexScoresParams& p_;
  StageOutbox<T>& box_;
  bool is_present_;
  Scores scales_;
};

}  // namespace ixa::cuda::index_scores::bulk
