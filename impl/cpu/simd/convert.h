// Loads and stores a vector of numbers in any format, at any alignment. Results equal those of
// impl/core/numbers.h, apart from the payload of a NaN.
#pragma once

#include "impl/core/numbers.h"
#include "impl/cpu/simd/vector.h"

namespace ixa::cpu::IXA_TIER {

#if IXA_TIER_HAS(avx2)
IXA_INLINE Floats load_f16(const std::byte* at) { return widen_f16(load<Halves>(at)); }

// Shifted into an fp16, a code is worth 1/256 of its value, subnormals included. Bit 14 starts as
// a copy of the sign; it must be set for NaN alone, the one code that carries into it.
IXA_INLINE Floats load_fp8(const std::byte* at) {
  const Halves shifted = load_signed_bytes(at) << 7;
  return widen_f16(shifted ^ ((shifted + 0x80) & 0x4000)) * 256.0F;
}
#endif

IXA_INLINE Words round_off(Words pattern, int bits) {
  return (pattern + ((1U << (bits - 1)) - 1) + ((pattern >> bits) & 1)) >> bits;
}

IXA_INLINE Ints is_nan(Floats x) { return magnitudes(x) > static_cast<int32_t>(kF32InfinityBits); }

IXA_INLINE Words to_bf16(Floats x) {
  return is_nan(x) ? Words{} + 0x7fff : round_off(bits_as<Words>(x), 16);
}

IXA_INLINE Words to_fp8(Floats x) {
  const auto magnitude = bits_as<Floats>(magnitudes(x));
  const Floats limited = magnitude < kFp8Max ? magnitude : splat(kFp8Max);
  const Words subnormal = bits_as<Words>(limited + 0x1p14F) - (141U << 23);
  const Words normal = round_off(bits_as<Words>(limited), 20) - (120U << 3);
  const Words code = (limited < 0x1p-6F ? subnormal : normal) | (bits_as<Words>(x) >> 24 & 0x80);
  return is_nan(x) ? Words{} + 0x7f : code;
}

template <DType kType>
IXA_INLINE Floats load_floats(const std::byte* at) {
  if constexpr (kType == DType::kF32) return load<Floats>(at);
  if constexpr (kType == DType::kF16) return load_f16(at);
  if constexpr (kType == DType::kBF16) return bits_as<Floats>(load_halves(at) << 16);
  return load_fp8(at);
}

template <DType kType>
IXA_INLINE void store_floats(std::byte* at, Floats x) {
  if constexpr (kType == DType::kF32) store(at, x);
  if constexpr (kType == DType::kF16) store_f16(at, x);
  if constexpr (kType == DType::kBF16) store_halves(at, to_bf16(x));
  if constexpr (kType == DType::kFp8) store_bytes(at, to_fp8(x));
}

// The last bytes of a row, followed by zeros, so that a whole vector can be loaded from them.
struct PaddedTail {
  std::byte bytes[kVectorBytes] = {};

  PaddedTail() = default;
  IXA_INLINE PaddedTail(const std::byte* at, int64_t count) { memcpy(bytes, at, count); }
};

// Numbers i.. of a row of `count`, with zeros past its end.
template <DType kType>
IXA_INLINE Floats load_floats(const std::byte* row, int64_t i, int64_t count) {
  const std::byte* at = row + i * size_of(kType);
  if (i + kLanes <= count) [[likely]] {
    return load_floats<kType>(at);
  }
  return load_floats<kType>(PaddedTail(at, (count - i) * size_of(kType)).bytes);
}

// Numbers i.. of a row of `count`, dropping those past its end.
template <DType kType>
IXA_INLINE void store_floats(std::byte* row, int64_t i, int64_t count, Floats x) {
  std::byte* at = row + i * size_of(kType);
  if (i + kLanes <= count) [[likely]] {
    return store_floats<kType>(at, x);
  }
  PaddedTail tail;
  store_floats<kType>(tail.bytes, x);
  memcpy(at, tail.bytes, (count - i) * size_of(kType));
}

// Calls a lambda of the form [&]<DType kType>() { ... } for one of the three floats.
template <typename Body>
IXA_INLINE auto with_float_type(DType dtype, const Body& body) {
  if (dtype == DType::kBF16) return body.template operator()<DType::kBF16>();
  if (dtype == DType::kF16) return body.template operator()<DType::kF16>();
  return body.template operator()<DType::kF32>();
}

// The same, with fp8 too.
template <typename Body>
IXA_INLINE auto with_type(DType dtype, const Body& body) {
  if (dtype == DType::kFp8) return body.template operator()<DType::kFp8>();
  return with_float_type(dtype, body);
}

}  // namespace ixa::cpu::IXA_TIER
