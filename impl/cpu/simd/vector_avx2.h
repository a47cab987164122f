// vector.h's primitives on AVX2.
#pragma once

#include "impl/cpu/simd/tier.h"

namespace ixa::cpu::IXA_TIER {

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

IXA_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
IXA_INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }

IXA_INLINE LaneMask lanes_above(Ints a, Ints b) {
  return _mm256_movemask_ps(bits_as<Floats>(a > b));
}

IXA_INLINE LaneMask lanes_at_least(Floats a, Floats b) {
  return _mm256_movemask_ps(bits_as<Floats>(a >= b));
}

IXA_INLINE int count_lanes(LaneMask lanes) { return __builtin_popcount(lanes); }

IXA_INLINE Floats choose(LaneMask lanes, Floats a, Floats b) {
  return _mm256_blendv_ps(b, a, bits_as<Floats>(lanes << Words{31, 30, 29, 28, 27, 26, 25, 24}));
}

// For each mask, the numbers of its lanes, one to a byte.
struct ChosenLanes {
  uint64_t numbers[1 << kLanes] = {};

  constexpr ChosenLanes() {
    for (int lanes = 0; lanes < 1 << kLanes; ++lanes) {
      for (int lane = kLanes - 1; lane >= 0; --lane) {
        if ((lanes >> lane & 1) != 0) numbers[lanes] = numbers[lanes] << 8 | lane;
      }
    }
  }
};

inline constexpr ChosenLanes kChosenLanes;

IXA_INLINE void store_chosen(int32_t* to, LaneMask lanes, Ints x) {
  const __m256i order = _mm256_cvtepu8_epi32(_mm_loadu_si64(kChosenLanes.numbers + lanes));
  _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(to),
                      _mm256_permutevar8x32_epi32(bits_as<__m256i>(x), order));
}

IXA_INLINE Words load_halves(const std::byte* at) {
  return bits_as<Words>(_mm256_cvtepu16_epi32(load<__m128i>(at)));
}

IXA_INLINE __m128i low_halves(Words x) {
  const auto wide = bits_as<__m256i>(x);
  return _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
}

IXA_INLINE void store_halves(std::byte* at, Words x) { store(at, low_halves(x)); }

IXA_INLINE void store_bytes(std::byte* at, Words x) {
  _mm_storeu_si64(at, _mm_packus_epi16(low_halves(x), _mm_setzero_si128()));
}

IXA_INLINE Halves load_signed_bytes(const std::byte* at) {
  return bits_as<Halves>(_mm_cvtepi8_epi16(_mm_loadu_si64(at)));
}

IXA_INLINE Floats widen_f16(Halves x) { return _mm256_cvtph_ps(bits_as<__m128i>(x)); }

IXA_INLINE void store_f16(std::byte* at, Floats x) {
  store(at, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace ixa::cpu::IXA_TIER
