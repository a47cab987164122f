// The samples that choose how a row's first round bins. Every block of a team draws the same.
#pragma once

#include "impl/ops/topk/cuda/select/binning.cuh"

namespace ixa::cuda::topk {

// Callers mask and force keys with huge scores as well as with infinite ones.
inline constexpr float kMaskedMagnitude = 1e30F;
inline constexpr uint32_t kGoldenRatio = 0x9e3779b9;  // Jitters the draws, against periodic rows.

struct Opening {
  LinearBinning linear;  // With a scale of 0, the round goes by the pivot instead.
  float pivot;           // It also serves a second round when the threshold lies in linear bin 0.
};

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
  // is none, and the pivot is that value, or infinite for a mask.
  __device__ __forceinline__ Opening opening(int k) const {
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
    LinearBinning linear = LinearBinning::over(bottom, fmaf(reach, spread, margin));
    if (low_floods | highest_floods) linear.scale = 0;
    return {linear, low_floods ? low : linear.scale > 0 ? bottom : float_of(highest)};
  }

 private:
  static constexpr int kBits = 7;
  static constexpr int kPerLane = (1 << kBits) / kWarp;

  uint32_t length_;
  const std::byte* first_;
  uint32_t bits_[kPerLane];
};

// A larger sample by the whole block, for a row that one value floods. It tells whether the
// threshold lies above the flood, and in what range. In shared memory, as order_of gives scores.
struct alignas(16) BroadSample {
  int above = 0;  // Draws that are above the flood, and no mask.
  int lowest = INT32_MAX;
  int highest = INT32_MIN;
  int mask = INT32_MIN;  // The highest negative one.

  // It holds one barrier.
  template <DType kType>
  __device__ __forceinline__ Opening opening(const Slice<kType>& slice, int k, float flood,
                                             int threads) {
    if (!isfinite(flood)) flood = -kInfinity;
    // About 16 draws should fall on winners.
    const int each = min(slice.length / k / (threads / 16), kMostEach - 1) + 1;
    draw(slice, flood, each, threads);
    __syncthreads();

    const auto drawn = static_cast<float>(above);
    const float winners = __fdividef(static_cast<float>(each * threads) * k, slice.length);
    const float low = float_of(lowest);
    const float spread = float_of(highest) - low;
    // In doubt, a pivot serves a threshold on either side of -inf, but only on one of other floods.
    const float doubt = isfinite(flood) ? 0 : 3 * __fsqrt_rn(winners);
    if (drawn > winners + doubt + 1) {
      const float bottom = fmaxf(low - 0.5F * spread, flood);
      const LinearBinning linear = LinearBinning::over(bottom, low - bottom + 2 * spread);
      if (spread > 0 && linear.scale > 0) return {linear, bottom};
      return {{}, low};
    }
    if (isfinite(flood)) return {{}, flood};
    if (drawn < winners && isfinite(float_of(mask))) return {{}, float_of(mask)};
    return {{}, above > 0 ? low : 1};
  }

 private:
  static constexpr int kMostEach = 8;
  static constexpr int kAtOnce = 4;

  template <DType kType>
  __device__ __forceinline__ void draw(const Slice<kType>& slice, float flood, int each,
                                       int threads) {
    const uint32_t stratum = UINT32_MAX / (each * threads);
    BroadSample own;
#pragma unroll 1
    for (int first = 0; first < each; first += kAtOnce) {
      float scores[kAtOnce];
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        const uint32_t i = (first + j) * threads + threadIdx.x;
        const uint32_t fraction = i * stratum + __umulhi((i + 1) * kGoldenRatio, stratum);
        scores[j] =
            first + j < each ? slice.at(slice.head + __umulhi(fraction, slice.length)) : kInfinity;
      }
#pragma unroll
      for (const float score : scores) {
        if (score <= -kMaskedMagnitude) own.mask = max(own.mask, order_of(score));
        if (score > flood && fabsf(score) < kMaskedMagnitude) {
          ++own.above;
          own.lowest = min(own.lowest, order_of(score));
          own.highest = max(own.highest, order_of(score));
        }
      }
    }
    own = {__reduce_add_sync(kAllLanes, own.above), __reduce_min_sync(kAllLanes, own.lowest),
           __reduce_max_sync(kAllLanes, own.highest), __reduce_max_sync(kAllLanes, own.mask)};
    if (lane_id() > 0) return;
    atomicAdd(&above, own.above);
    atomicMin(&lowest, own.lowest);
    atomicMax(&highest, own.highest);
    atomicMax(&mask, own.mask);
  }
};

}  // namespace ixa::cuda::topk
