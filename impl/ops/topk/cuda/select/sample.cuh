// The samples that choose how a row's first two rounds bin. Every block of a team draws the same.
#pragma once

#include "impl/core/jitter.h"
#include "impl/ops/topk/cuda/select/binning.cuh"

namespace ixa::cuda::topk {

// Callers mask and force keys with huge scores as well as with infinite ones.
inline constexpr float kMaskedMagnitude = 1e30F;

// 128 evenly spaced scores of the whole extent, held by one warp. A lane has two adjacent strata in
// each half, so that a sorted row errs on the safe side.
template <DType kType>
class Sample {
 public:
  __device__ __forceinline__ explicit Sample(const Slice<kType>& slice) : length_(slice.length) {
    const uint32_t lane = lane_id();
    const uint32_t fraction = lane << (33 - kBits) | (lane + 1) * kGoldenRatio >> kBits;
    first_ = slice.origin + int64_t{slice.head + __umulhi(fraction, length_)} * size_of(kType);
    settle(first_);
  }

  __device__ __forceinline__ void draw() {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const uint32_t index = i % 2 * (length_ >> kBits) + i / 2 * (length_ / 2);
      bits_[i] = reinterpret_cast<const ScoreBits<kType>*>(first_)[index];
    }
  }

  // A range that very likely holds the k-th highest score. Where one value floods the sample there
  // is none, and the scale is 0.
  __device__ __forceinline__ LinearBinning opening(int k) const {
    // When at most a quarter win, some lane almost surely drew four losers. When fewer still win,
    // so did some set of two or four lanes. The best of those losers is `low`. A high `low` puts
    // more of the row in bin 0, where a warp's scores are counted at once.
    const auto length = static_cast<int>(length_);
    const bool few_win = k <= length >> 2;
    const int set_bits = (k <= length / 12) + (k <= length / 48);
    // The fewer win, the further the threshold may lie above the sample.
    const float reach = !few_win ? 2.5F : set_bits == 0 ? 1.25F : set_bits == 1 ? 2 : 4.5F;

    float lane_low = kInfinity;
    float lane_high = -kInfinity;
#pragma unroll
    for (uint32_t bits : bits_) {
      asm volatile("" : "+r"(bits));  // Converting any earlier would wait there for the load.
      const float score = score_of<kType>(bits);
      if (!(fabsf(score) < kMaskedMagnitude)) continue;
      lane_low = fminf(lane_low, score);
      lane_high = fmaxf(lane_high, score);
    }
    const int own = order_of(lane_high);
    const int highest = __reduce_max_sync(kAllLanes, own);
    int of_set = few_win ? own : order_of(lane_low);
#pragma unroll
    for (int other = 1; other < 4; ++other) {
      const int distance = other == 1 ? kWarp / 2 : other == 2 ? kWarp / 4 : 3 * kWarp / 4;
      const int theirs = __shfl_xor_sync(kAllLanes, own, distance);
      of_set = max(of_set, other < 1 << set_bits ? theirs : INT32_MIN);
    }
    const float floor = float_of(__reduce_min_sync(kAllLanes, own));
    const float second = float_of(__reduce_max_sync(kAllLanes, own < highest ? own : INT32_MIN));
    const float low = float_of(__reduce_min_sync(kAllLanes, of_set));

    // Were all scores distinct, each other set would have a lane above `low`.
    const int above_low = __popc(__ballot_sync(kAllLanes, lane_high > low));
    const bool low_floods = !isfinite(low) | (above_low < (kWarp >> set_bits) - 2);
    const int at_highest = __popc(__ballot_sync(kAllLanes, own == highest));
    const bool highest_floods = (at_highest >= 5) & (at_highest * (length >> kBits) >= k);

    // One outlier must not stretch the range, nor a few close scores shrink it to nothing.
    const float spread = fminf(float_of(highest) - low, 4 * (second - low));
    const float margin = isfinite(floor) ? 0.1F * (second - floor) : 0;
    const float bottom = few_win ? low : low - spread;
    const float width = fmaf(reach, spread, margin);
    LinearBinning linear = LinearBinning::over(bottom, width);
    // Negative scores that crowd toward 0 would put the winners in one bin.
    const int near_zero = __popc(__ballot_sync(kAllLanes, lane_high * -kBins < width));
    const bool crowds = few_win & (highest < 0) & (near_zero >= kWarp * 3 / 4);
    if (low_floods | highest_floods | crowds) linear.scale = 0;
    return linear;
  }

 private:
  static constexpr int kBits = 7;
  static constexpr int kPerLane = (1 << kBits) / kWarp;

  uint32_t length_;
  const std::byte* first_;
  uint32_t bits_[kPerLane];
};

// In shared memory.
template <int kThreads>
struct alignas(16) SampleScratch {
  float bests[kThreads];
  int reached[kWarp];  // How many bests are at least each of kWarp of them.
  int below;           // The highest that lies below the bin. These two are as order_of gives them.
  int next;
};

// A larger sample by the whole block, for a row that one value floods or whose first round has left
// too many scores in the threshold's bin. Each thread keeps the best of its draws.
template <DType kType, int kThreads>
class BroadSample {
 public:
  using Scratch = SampleScratch<kThreads>;

  // The threshold is the `wanted`-th highest of the scores up to `bin`. A barrier must follow.
  __device__ __forceinline__ BroadSample(Scratch& scratch, const Slice<kType>& slice,
                                         const LinearBinning& binning, int bin, int wanted)
      : scratch_(scratch) {
    const auto bin_of = [&](float score) {
      return static_cast<int>(binning.biased_bin(score) - LinearBinning::kBias);
    };
    // At most about a quarter of the threads should draw a winner.
    const bool takes_whole_quads = wanted <= slice.length / 12;
    const auto affords = [&](int quads) {
      return slice.length / quads / 16 >= max(wanted, 6 * kThreads);
    };
    const int quads = affords(4) ? 4 : affords(2) ? 2 : 1;
    const int first_quad = slice.head > 0;
    const int row_quads = ((slice.head + slice.length) >> kQuadBits) - first_quad;
    const uint32_t stratum = UINT32_MAX / kThreads >> quads / 2;
    Quad<kType> drawn[kMostQuads];
    memset(drawn, 0xff, sizeof drawn);  // NaN.
#pragma unroll
    for (int j = 0; j < kMostQuads; ++j) {
      const uint32_t i = j * kThreads + threadIdx.x;
      const uint32_t fraction = i * stratum + __umulhi((i + 1) * kGoldenRatio, stratum);
      const auto* row = reinterpret_cast<const Quad<kType>*>(slice.origin) + first_quad;
      if (j < quads && row_quads > 0) drawn[j] = row[__umulhi(fraction, row_quads)];
    }
    const float winners = __fdividef(
        static_cast<float>(wanted) * (kThreads * quads * (takes_whole_quads ? kQuad : 1)),
        slice.length);
    safe_rank_ = static_cast<int>(winners + 3 * winners * rsqrtf(winners)) + 8;
#pragma unroll
    for (int j = 0; j < kMostQuads; ++j) {
      if (j >= quads) break;
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        const float score = score_in<kType>(drawn[j], i);
        if ((i == 0 || takes_whole_quads) && bin_of(score) <= bin) best_ = fmaxf(best_, score);
      }
    }
    is_below_ = bin_of(best_) < bin;
    scratch.bests[threadIdx.x] = best_;
    if (thread_id() < kWarp) scratch.reached[threadIdx.x] = 0;
    if (thread_id() == 0) {
      scratch.below = order_of(-kInfinity);
      scratch.next = INT32_MAX;
    }
  }

  // It holds two barriers.
  __device__ __forceinline__ Bracket bracket() const {
    constexpr int kWarps = kThreads / kWarp;
    const int lane = lane_id();
    const float trial = scratch_.bests[lane * kWarps + lane % kWarps];
    const auto* bests = reinterpret_cast<const float4*>(scratch_.bests + thread_id() - lane);
    int reached = 0;
#pragma unroll 4
    for (int i = 0; i < kWarp / 4; ++i) {
      const float4 four = bests[i];
      reached += (four.x >= trial) + (four.y >= trial) + (four.z >= trial) + (four.w >= trial);
    }
    atomicAdd(&scratch_.reached[lane], reached);
    const int below = __reduce_max_sync(kAllLanes, is_below_ ? order_of(best_) : INT32_MIN);
    if (lane == 0) atomicMax(&scratch_.below, below);
    __syncthreads();

    const int safe = scratch_.reached[lane] >= safe_rank_ ? order_of(trial) : INT32_MIN;
    const float floor = float_of(__reduce_max_sync(kAllLanes, max(safe, scratch_.below)));
    const int highest = __reduce_max_sync(kAllLanes, order_of(trial));
    const bool is_high = 2 * scratch_.reached[lane] < safe_rank_;
    const float high = float_of(__reduce_min_sync(kAllLanes, is_high ? order_of(trial) : highest));
    const bool is_above = best_ > floor && best_ < kInfinity;
    const int next = __reduce_min_sync(kAllLanes, is_above ? order_of(best_) : INT32_MAX);
    if (lane == 0) atomicMin(&scratch_.next, next);
    __syncthreads();
    if (scratch_.next != INT32_MAX) return {floor, float_of(scratch_.next), high};
    return {floor, isfinite(floor) ? floor : 0, high};
  }

 private:
  static constexpr int kMostQuads = 4;

  Scratch& scratch_;
  float best_ = -kInfinity;
  bool is_below_;
  int safe_rank_;  // The best of this rank is very unlikely to lie above the threshold.
};

}  // namespace ixa::cuda::topk
