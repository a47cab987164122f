// Two ways of turning scores into bins. Any binning that
// never falls as the score rises gives the exact result; a good one only leaves few scores, or just
// one value, in the bin of the k-th highest.
#pragma once

#include "impl/ops/topk/cuda/select/slice.cuh"

namespace ixa::cuda::topk {

inline constexpr int kBins = 2048;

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

  // True only if at most one value of the type falls in a bin above 0. For 16-bit scores that is
  // usual: the number nearest to the bin's middle has both of its neighbours in other bins.
  template <DType kType>
  __device__ __forceinline__ bool holds_one_value(int bin) const {
    if constexpr (kType == DType::kF32) return false;
    const float middle =
        __fdividef(fmaf(static_cast<float>(bin), 1.0F / (kBins - 1), -offset), scale);
    const uint16_t bits = kType == DType::kBF16 ? to_bf16(middle) : to_f16(middle);
    const auto bin_of = [&](uint16_t number) {
      return static_cast<int>(biased_bin(score_of<kType>(number)) - kBias);
    };
    const int outer = bin_of(bits + 1);
    const int inner = bin_of(bits - 1);
    return (bits & 0x7fff) != 0 && bin_of(bits) == bin && min(outer, inner) < bin &&
           max(outer, inner) > bin;
  }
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
