// Three ways of turning scores into bins. Any binning that never falls as the score rises gives the
// exact result; a good one only leaves few scores, or just one value, in the bin of the k-th
// highest.
#pragma once

#include "impl/ops/topk/cuda/select/slice.cuh"

namespace ixa::cuda::topk {

inline constexpr int kBins = 2048;

// True only if at most one value of the type falls in `bin`: the one nearest to `middle`, whose two
// neighbours lie in other bins.
template <DType kType, typename Binning>
__device__ __forceinline__ bool is_alone_in_bin(const Binning& binning, int bin, float middle) {
  using Bits = ScoreBits<kType>;
  const Bits bits = kType == DType::kF32    ? __float_as_uint(middle)
                    : kType == DType::kBF16 ? to_bf16(middle)
                                            : to_f16(middle);
  const auto bin_of = [&](Bits number) {
    return static_cast<int>(binning.biased_bin(score_of<kType>(number)) - Binning::kBias);
  };
  const int outer = bin_of(bits + 1);
  const int inner = bin_of(bits - 1);
  return static_cast<Bits>(bits << 1) != 0 && bin_of(bits) == bin && min(outer, inner) < bin &&
         max(outer, inner) > bin;
}

// Equal bins over a range, at two instructions a score. NaN and -inf fall in bin 0.
struct LinearBinning {
  static constexpr uint32_t kBias = 0x4b000000;  // 2^23, whose ulp is 1.

  float scale;
  float offset;

  // Its scale is 0 unless the range is one that it can serve.
  __device__ __forceinline__ static LinearBinning over(float bottom, float width) {
    float scale;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(scale) : "f"(width));
    const float offset = -bottom * scale;  // NaN or infinite if the scale is.
    return {scale > 0 && isfinite(offset) ? scale : 0, offset};
  }

  // The bin, plus kBias.
  __device__ __forceinline__ uint32_t biased_bin(float score) const {
    const float unit = __saturatef(fmaf(score, scale, offset));
    return __float_as_uint(fmaf(unit, kBins - 1, __uint_as_float(kBias)));
  }

  // Of a bin above 0. For 16-bit scores it is usual.
  template <DType kType>
  __device__ __forceinline__ bool holds_one_value(int bin) const {
    if constexpr (kType == DType::kF32) return false;
    return is_alone_in_bin<kType>(
        *this, bin, __fdividef(fmaf(static_cast<float>(bin), 1.0F / (kBins - 1), -offset), scale));
  }
};

// What a sample says of the k-th highest score.
struct Bracket {
  float floor;  // It is very likely no lower.
  float next;   // Finite. Few scores lie between the floor and this.
  float high;   // It is probably no higher.
};

// Bins by the logarithm of a score's height above a bracket's `next`, 32 for each of 63 doublings.
// Where negative scores crowd toward 0, it takes their depth below 0 instead. The floor has bin 1
// to itself, and all below it share bin 0.
class LogBinning {
 public:
  static constexpr uint32_t kBias = 0;

  // A floor of -inf joins NaN in bin 0 if both are dropped.
  __device__ __forceinline__ LogBinning(Bracket bracket, bool drop_neg_inf)
      : floor_(bracket.floor), floor_bin_(drop_neg_inf && floor_ == -kInfinity ? 0 : 1) {
    const auto [floor, next, high] = bracket;
    const bool by_depth = high < 0 && high > next / 4;
    // The scale is a power of two, for a range of 2^40 times `next` if that holds `high`.
    const float least = next == 0 ? 0x1p-20F : 0x1p-100F;
    const float size = fmaxf(fmaxf(fabsf(next), least), isfinite(high) ? high * 0x1p-38F : 0);
    const float inverse = __uint_as_float((254 - min(__float_as_uint(size) >> 23, 215U)) << 23);
    scale_ = inverse * (by_depth ? -0.5F : 0x1p-40F);
    // Heights start two ulps below `next`, so that it too has a bin to itself.
    offset_ = by_depth ? 0 : fmaf(-next, scale_, 0x1p-62F);
    direction_ = by_depth ? -1 : 1;
    first_bin_ = by_depth ? kBins - 1 : 2;
  }

  __device__ __forceinline__ uint32_t biased_bin(float score) const {
    const float height = __fmul_rz(__saturatef(fmaf(score, scale_, offset_)), 1 / kShrink);
    const uint32_t bin = first_bin_ + direction_ * (__float_as_uint(height) >> kShift);
    return score > floor_ ? bin : score == floor_ ? floor_bin_ : 0;
  }

  template <DType kType>
  __device__ __forceinline__ bool holds_one_value(int bin) const {
    const float height = __uint_as_float((2 * abs(bin - first_bin_) + 1) << (kShift - 1));
    const float middle = __fdividef(fmaf(height, kShrink, -offset_), scale_);
    const bool is_alone = is_alone_in_bin<kType>(*this, bin, middle);
    return bin > 1 ? is_alone : bin == 1 || floor_ == -kInfinity;
  }

 private:
  static constexpr int kShift = 23 - 5;
  static constexpr float kShrink = 0x1p64F;  // Leaves a height 6 bits of exponent.

  float floor_;
  uint32_t floor_bin_;
  float scale_;
  float offset_;
  int direction_;
  int first_bin_;
};

// An integer that orders as the float does, and back.
__device__ __forceinline__ int flip_negative(int bits) { return bits ^ (bits >> 31 & INT32_MAX); }
__device__ __forceinline__ int order_of(float x) { return flip_negative(__float_as_int(x)); }
__device__ __forceinline__ float float_of(int order) {
  return __int_as_float(flip_negative(order));
}

// Bins by the logarithm of a score's distance from a pivot, counted in representable numbers: 32
// bins for each doubling. It needs no range, and NaN, -inf, the pivot and its neighbours each have
// a bin to themselves. With any score of a bin as the next pivot, that bin's numbers are cut into
// pieces of at most a 32nd, so seven rounds isolate any value.
template <DType kType>
class PivotBinning {
 public:
  static constexpr uint32_t kBias = 0;

  // NaN has bin 0, and -inf joins it there if both are dropped. Adding 0 turns -0 into +0.
  __device__ __forceinline__ PivotBinning(float pivot, bool drop_neg_inf)
      : pivot_(order_of(pivot + 0.0F)), neg_inf_bin_(drop_neg_inf ? 0 : 1) {}

  __device__ __forceinline__ uint32_t biased_bin(float score) const {
    const int order = order_of(score + 0.0F);
    const float distance = __uint2float_rz(__sad(order, pivot_, 0));
    const uint32_t steps = __float_as_uint(__fmul_rz(distance, kScale)) >> (23 - kStepBits);
    const uint32_t bin = order < pivot_ ? kMiddle - steps : kMiddle + steps;
    return score > -kInfinity ? bin : score == -kInfinity ? neg_inf_bin_ : 0;
  }

  template <DType>
  __device__ __forceinline__ bool holds_one_value(int bin) const {
    return bin <= 1 || abs(bin - kMiddle) < 2 << kStepBits;
  }

 private:
  static constexpr int kStepBits = 5;
  static constexpr int kMiddle = kBins / 2;
  // Makes a distance of one ulp of the type the subnormal whose bits are one step. Subnormals are
  // evenly spaced, so the logarithm starts only at 64 steps, and no distance has more than 895.
  static constexpr float kScale = kType == DType::kF32    ? 0x1p-131F
                                  : kType == DType::kBF16 ? 0x1p-147F
                                                          : 0x1p-144F;

  int pivot_;
  uint32_t neg_inf_bin_;
};

}  // namespace ixa::cuda::topk
