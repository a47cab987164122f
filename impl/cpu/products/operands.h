// A vector of a product's operands: kPerVector numbers of kOperandType, held as Floats.
#pragma once

#include "impl/cpu/products/products.h"
#include "impl/cpu/simd/convert.h"

#if IXA_TIER_HAS(avx512_bf16)
#include "impl/cpu/products/bf16.h"
#endif

namespace ixa::cpu::IXA_TIER {

#if IXA_TIER_HAS(avx512_bf16)

using Pairs = uint16_t __attribute__((vector_size(kVectorBytes)));

// Exact. Most codes need only a new exponent bias. Adding 1 brings the rest, NaN and the
// subnormals, to the start of a small table.
IXA_INLINE Floats fp8_to_pairs(const std::byte* at) {
  constexpr Pairs kSmallest = {0x7fc0, 0,      0x3b00, 0x3b80, 0x3bc0, 0x3c00, 0x3c20, 0x3c40,
                               0x3c60, 0x3c80, 0x3c90, 0x3ca0, 0x3cb0, 0x3cc0, 0x3cd0, 0x3ce0};
  const auto codes = bits_as<Pairs>(_mm512_cvtepi8_epi16(load<__m256i>(at)));
  const auto next = bits_as<__m512i>(codes + 1);
  const Pairs normal = (codes << 4 & 0x7f0) + (120 << 7);
  const __m512i magnitude = _mm512_mask_permutexvar_epi16(
      bits_as<__m512i>(normal), _mm512_testn_epi16_mask(next, _mm512_set1_epi16(0x70)), next,
      bits_as<__m512i>(kSmallest));
  return bits_as<Floats>(bits_as<Pairs>(magnitude) | (codes & 0x8000));
}

// load_fp8() on two vectors at once, times a scale that already includes its factor of 256.
IXA_INLINE Floats scaled_fp8_to_pairs(const std::byte* at, Floats factor) {
  const Pairs shifted = bits_as<Pairs>(_mm512_cvtepi8_epi16(load<__m256i>(at))) << 7;
  const auto halves = bits_as<__m512i>(shifted ^ ((shifted + 0x80) & 0x4000));
  return narrow_to_pairs(_mm512_cvtph_ps(_mm512_castsi512_si256(halves)) * factor,
                         _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1)) * factor);
}

template <DType kType>
IXA_INLINE Floats load_operands(const std::byte* at) {
  return kType == DType::kFp8 ? fp8_to_pairs(at) : load<Floats>(at);
}

IXA_INLINE Floats to_operands(const Floats (&x)[kPerWord]) { return narrow_to_pairs(x[0], x[1]); }

// sums + word . words in each lane.
IXA_INLINE Floats add_products(const float* word, Floats words, Floats sums) {
  return add_pair_products(words, bits_as<Floats>(splat(load<int32_t>(bytes_of(word)))), sums);
}

// From a vector of each of kPerWord rows to words that hold the same dim of them all.
template <int... kLane>
IXA_INLINE void interleave(Floats (&x)[kPerWord], std::integer_sequence<int, kLane...>) {
  const auto a = bits_as<Pairs>(x[0]);
  const auto b = bits_as<Pairs>(x[1]);
  x[0] = bits_as<Floats>(__builtin_shufflevector(a, b, (kLane / 2 + kLane % 2 * 32)...));
  x[1] = bits_as<Floats>(__builtin_shufflevector(a, b, (kLane / 2 + kLane % 2 * 32 + 16)...));
}

IXA_INLINE void interleave(Floats (&x)[kPerWord]) {
  interleave(x, std::make_integer_sequence<int, kPerVector>{});
}

template <typename Body>
IXA_INLINE void with_operand_source(DType dtype, const Body& body) {
  if (dtype == DType::kFp8) return body.template operator()<DType::kFp8>();
  body.template operator()<DType::kBF16>();
}

#else

template <DType kType>
IXA_INLINE Floats load_operands(const std::byte* at) {
  return load_floats<kType>(at);
}

IXA_INLINE Floats to_operands(const Floats (&x)[kPerWord]) { return x[0]; }
IXA_INLINE Floats add_products(const float* word, Floats words, Floats sums) {
  return multiply_add(splat(*word), words, sums);
}
IXA_INLINE void interleave(Floats (&)[kPerWord]) {}

template <typename Body>
IXA_INLINE void with_operand_source(DType dtype, const Body& body) {
  with_type(dtype, body);
}

#endif

// Numbers i.. of a row of `count`, with zeros past its end.
template <DType kType>
IXA_INLINE Floats load_operands(const std::byte* row, int i, int count) {
  if (i + kPerVector <= count) [[likely]] {
    return load_operands<kType>(row + i * size_of(kType));
  }
  if (i >= count) return Floats{};
  const PaddedTail tail(row + i * size_of(kType), (count - i) * size_of(kType));
  return load_operands<kType>(tail.bytes);
}

}  // namespace ixa::cpu::IXA_TIER
