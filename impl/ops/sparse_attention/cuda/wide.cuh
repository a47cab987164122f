// What the two kernels for 64 heads share. In both, four scoring warps each hold the queries of 16
// heads in registers and turn tiles of keys into weights, and eight value warps hold the output.
#pragma once

#include "impl/ops/sparse_attention/cuda/tiles.cuh"

namespace ixa::cuda::sparse_attention::wide {

inline constexpr int kHeads = 64;
inline constexpr int kScoreWarps = kHeads / 16;
inline constexpr int kScoreThreads = kScoreWarps * kWarp;  // The block's first.
inline constexpr int kValueWarps = 8;
inline constexpr int kValueThreads = kValueWarps * kWarp;
inline constexpr int kThreads = kScoreThreads + kValueThreads;

__device__ __forceinline__ int first_head() { return static_cast<int>(blockIdx.x) * kHeads; }

// Where four warps hold 16 heads each: the block's head in a lane's half of an accumulator.
__device__ __forceinline__ int local_head(int half) {
  return threadIdx.x % kScoreThreads / kWarp * 16 + 8 * half + lane_id() / 4;
}

// The block's tiles up to the last that holds anything but padding. In shared memory.
struct TileCount {
  int by_warp[kScoreWarps];

  // By the scoring warps.
  template <int kKeys>
  __device__ __forceinline__ void find(const TiledAttention& task) {
    constexpr int kInFlight = 16;
    constexpr int kStep = kScoreThreads / kKeys;
    KeyTiles<kKeys> tiles{task};
    const int key = threadIdx.x % kKeys;
    const int sign_offset = task.p.pools[0].slots.wide ? 4 : 0;
    int first = threadIdx.x / kKeys;
    int count = 0;
    do {
      int signs[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        signs[i] = load<int>(tiles.entry_at(tiles.column(first + i * kStep, key)) + sign_offset);
      }
      tiles.read_length();
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, first += kStep) {
        if (signs[i] >= 0 && tiles.column(first, key) < tiles.selected) count = first + 1;
      }
    } while (tiles.column(first) < tiles.selected);
    count = __reduce_max_sync(kAllLanes, count);
    if (lane_id() == 0) by_warp[threadIdx.x / kWarp] = count;
  }

  // After a barrier. At least 1, since the first tile is under way before the count is known.
  __device__ __forceinline__ int get() const {
    return max(__reduce_max_sync(kAllLanes, by_warp[lane_id() % kScoreWarps]), 1);
  }
};

// A scoring warp's softmax.
struct HeadSoftmax : LazySoftmax {
  float max_logit = -kInfinity;  // Of half lane % 2, if it is asked for.

  // Returns the positive factor that turns the products into logits. mask(products) sets those of
  // absent keys to -inf.
  template <int kCount, typename Mask>
  __device__ __forceinline__ float prepare(const TiledAttention& task, float (&products)[kCount],
                                           Mask mask) {
    float factor = task.p.scale * kLog2E;
    if (!(factor > 0)) [[unlikely]] {
      scale_rows(products, {factor, factor});
      factor = 1;
    }
    mask(products);
    if (task.outputs.max_logits) {
      float top[2] = {-kInfinity, -kInfinity};
#pragma unroll
      for (int i = 0; i < kCount; ++i) top[half_of(i)] = fmaxf(top[half_of(i)], products[i]);
      top[0] = lanes_max<1, 4>(top[0]);
      top[1] = lanes_max<1, 4>(top[1]);
      max_logit = fmaxf(max_logit, (lane_id() % 2 == 0 ? top[0] : top[1]) * factor);
    }
    return factor;
  }

  // Writes the block's factors for the value warps, calls hand_over(), and writes the statistics.
  template <typename HandOver>
  __device__ __forceinline__ void finish(const TiledAttention& task, float* normalisers,
                                         HandOver hand_over) const {
    const int half = lane_id() % 2;
    const float totals[2] = {total(0), total(1)};
    const float weight = half == 0 ? totals[0] : totals[1];
    const float origin = half == 0 ? largest[0] : largest[1];
    const int head = first_head() + local_head(half);
    const float factor = task.outputs.normaliser(min(head, task.p.heads - 1), origin, weight);
    const bool writes = lane_id() % 4 == half;
    __syncwarp();
    if (writes) normalisers[local_head(half)] = factor;
    hand_over();
    if (!writes || head >= task.p.heads) return;
    task.outputs.store_lse(task.output_row(), head, origin, weight);
    task.outputs.max_logits.row(task.output_row()).set(head, max_logit * kLn2);
  }
};

}  // namespace ixa::cuda::sparse_attention::wide
