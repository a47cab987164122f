// vector.h's primitives on AVX-512.
#pragma once

#include "impl/cpu/simd/tier.h"

namespace ixa::cpu::IXA_TIER {

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

IXA_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
IXA_INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }

IXA_INLINE LaneMask lanes_above(Ints a, Ints b) {
  return _mm512_cmpgt_epi32_mask(bits_as<__m512i>(a), bits_as<__m512i>(b));
}

IXA_INLINE LaneMask lanes_at_least(Floats a, Floats b) {
  return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ);
}

IXA_INLINE int count_lanes(LaneMask lanes) { return __builtin_popcount(lanes); }

IXA_INLINE Floats choose(LaneMask lanes, Floats a, Floats b) {
  return _mm512_mask_blend_ps(static_cast<__mmask16>(lanes), b, a);
}

// Compressing straight to memory is microcoded on some processors.
IXA_INLINE void store_chosen(int32_t* to, LaneMask lanes, Ints x) {
  const auto all = bits_as<__m512i>(x);
  _mm512_storeu_si512(to, _mm512_mask_compress_epi32(all, static_cast<__mmask16>(lanes), all));
}

IXA_INLINE Words load_halves(const std::byte* at) {
  return bits_as<Words>(_mm512_cvtepu16_epi32(load<__m256i>(at)));
}

IXA_INLINE void store_halves(std::byte* at, Words x) {
  store(at, _mm512_cvtepi32_epi16(bits_as<__m512i>(x)));
}

IXA_INLINE void store_bytes(std::byte* at, Words x) {
  store(at, _mm512_cvtepi32_epi8(bits_as<__m512i>(x)));
}

IXA_INLINE Halves load_signed_bytes(const std::byte* at) {
  return bits_as<Halves>(_mm256_cvtepi8_epi16(load<__m128i>(at)));
}

IXA_INLINE Floats widen_f16(Halves x) { return _mm512_cvtph_ps(bits_as<__m256i>(x)); }

IXA_INLINE void store_f16(std::byte* at, Floats x) {
  store(at, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace ixa::cpu::IXA_TIER
