// Vector exp2 and tanh. The polynomials are minimax fits of the relative error.
#pragma once

#include "impl/cpu/simd/vector.h"

namespace ixa::cpu::IXA_TIER {

// The largest relative error: 2e-7 for fp32, and 9e-5 for results that are then rounded to bf16.
enum class Precision { kF32, kBF16 };

template <int kCount>
IXA_INLINE Floats polynomial(Floats x, const float (&highest_first)[kCount]) {
  Floats sum = splat(highest_first[0]);
  IXA_UNROLL
  for (int i = 1; i < kCount; ++i) sum = multiply_add(sum, x, splat(highest_first[i]));
  return sum;
}

// 2^x for x in [0, 1], and exactly 1 at 0.
template <Precision kPrecision>
IXA_INLINE Floats exp2_of_fraction(Floats x) {
  if constexpr (kPrecision == Precision::kBF16) {
    return polynomial(x, {0.0770685685F, 0.227643329F, 0.695117162F, 1.0F});
  }
  return polynomial(
      x, {0.00186714602F, 0.00901699651F, 0.0557999373F, 0.240164443F, 0.693151312F, 1.0F});
}

// 2^x for x up to 100. NaN stays NaN. Below 2^-90 the result is 0, so that neither it nor its
// product with an ordinary number is a subnormal, which is slow.
template <Precision kPrecision = Precision::kF32>
IXA_INLINE Floats exp2(Floats x) {
  const Floats least = splat(-90.0F);
#if IXA_TIER_HAS(avx512)
  const Floats fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, least, _CMP_NLT_UQ),
                                exp2_of_fraction<kPrecision>(fraction), x);
#else
  // Floats of this size are integers, so the sum holds floor(x) + 126 in its low bits.
  constexpr float kRounder = 0x1.8p23F + 126;
  const Floats limited = maximum(least, x);
  const Floats shifted = (limited - 0.5F) + kRounder;
  const auto power = bits_as<Floats>((bits_as<Words>(shifted) + 1) << 23);
  const Floats result = exp2_of_fraction<kPrecision>(limited - (shifted - kRounder)) * power;
  return x < least ? Floats{} : result;
#endif
}

IXA_INLINE Floats tanh(Floats x) {
  const auto magnitude = bits_as<Floats>(magnitudes(x));
  const Floats near_zero =
      magnitude * polynomial(x * x, {-0.00570493314F, 0.0206390411F, -0.0537397016F, 0.13331442F,
                                     -0.333332819F, 1.0F});
  const Floats decay = exp2(magnitude * -2.88539008F);  // e^(-2|x|)
  const Floats result = magnitude < 0.625F ? near_zero : (1.0F - decay) / (1.0F + decay);
  return bits_as<Floats>(bits_as<Ints>(result) | (bits_as<Ints>(x) & INT32_MIN));
}

}  // namespace ixa::cpu::IXA_TIER
