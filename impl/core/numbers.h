// Number formats, one value at a time. Every conversion rounds to the nearest even.
#pragma once

#include "impl/core/base.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace ixa {

// The elements of a tensor. kFp8 is e4m3fn, and also stands for bytes whose meaning a Format gives.
enum class DType : int32_t { kF32, kF16, kBF16, kFp8 };

inline constexpr float kInfinity = __builtin_huge_valf();
inline constexpr float kFp8Max = 448.0F;
inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;
inline constexpr uint32_t kF32InfinityBits = 0x7f800000;
inline constexpr uint32_t kF32NanBits = 0x7fc00000;

IXA_INLINE constexpr int size_of(DType dtype) {
  if (dtype == DType::kF32) return 4;
  return dtype == DType::kFp8 ? 1 : 2;
}

// |x| as an integer: it orders as the magnitude does, with NaN above infinity.
IXA_INLINE uint32_t magnitude_bits(float x) { return bits_as<uint32_t>(x) & 0x7fffffff; }

// Drops the low `bits` bits of a float's pattern, rounding to the nearest even.
IXA_INLINE uint32_t round_off(uint32_t pattern, int bits) {
  return (pattern + (1U << (bits - 1)) - 1 + ((pattern >> bits) & 1)) >> bits;
}

IXA_INLINE float from_bf16(uint16_t bits) { return bits_as<float>(uint32_t{bits} << 16); }

IXA_INLINE uint16_t to_bf16(float x) {
#ifdef __CUDA_ARCH__
  return __bfloat16_as_ushort(__float2bfloat16_rn(x));
#else
  if (magnitude_bits(x) > kF32InfinityBits) return 0x7fff;
  return static_cast<uint16_t>(round_off(bits_as<uint32_t>(x), 16));
#endif
}

IXA_INLINE float from_f16(uint16_t bits) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(bits));
#else
  const uint32_t rest = bits & 0x7fffU;
  uint32_t wide = (rest << 13) + (rest >= 0x7c00 ? 224U << 23 : 112U << 23);
  if (rest < 0x400) wide = bits_as<uint32_t>(static_cast<float>(rest) * 0x1p-24F);
  return bits_as<float>(wide | (bits & 0x8000U) << 16);
#endif
}

IXA_INLINE uint16_t to_f16(float x) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(x));
#else
  const uint32_t magnitude = magnitude_bits(x);
  if (magnitude > kF32InfinityBits) return 0x7fff;
  // Adding 0.5 leaves a subnormal's code in the low bits, since 0.5 has the same ulp, 2^-24.
  const uint32_t rest = magnitude < 113U << 23
                            ? bits_as<uint32_t>(bits_as<float>(magnitude) + 0.5F) - (126U << 23)
                            : smaller(round_off(magnitude, 13) - (112U << 10), 0x7c00U);
  return static_cast<uint16_t>(rest | (bits_as<uint32_t>(x) >> 16 & 0x8000));
#endif
}

IXA_INLINE float from_fp8(uint8_t code) {
  const uint32_t rest = code & 0x7fU;
  uint32_t wide = rest == 0x7f ? kF32NanBits : (rest << 20) + (120U << 23);
  if (rest < 8) wide = bits_as<uint32_t>(static_cast<float>(rest) * 0x1p-9F);
  return bits_as<float>(wide | (code & 0x80U) << 24);
}

// Saturates at 448; every NaN becomes 0x7f.
IXA_INLINE uint8_t to_fp8(float x) {
  const uint32_t magnitude = magnitude_bits(x);
  if (magnitude > kF32InfinityBits) return 0x7f;
  // Adding 2^14 leaves a subnormal's code in the low bits, since 2^14 has the same ulp, 2^-9.
  const uint32_t rest = magnitude < 121U << 23
                            ? bits_as<uint32_t>(bits_as<float>(magnitude) + 0x1p14F) - (141U << 23)
                            : smaller(round_off(magnitude, 20) - (120U << 3), 0x7eU);
  return static_cast<uint8_t>(rest | (bits_as<uint32_t>(x) >> 24 & 0x80));
}

// Element `i` of a contiguous row.
IXA_INLINE float load_float(const std::byte* row, DType dtype, int64_t i = 0) {
  if (dtype == DType::kF32) return load<float>(row + i * 4);
  if (dtype == DType::kFp8) return from_fp8(load<uint8_t>(row + i));
  const auto bits = load<uint16_t>(row + i * 2);
  return dtype == DType::kBF16 ? from_bf16(bits) : from_f16(bits);
}

// `dtype` is one of the three floats, here and in round_to.
IXA_INLINE void store_float(std::byte* row, DType dtype, int64_t i, float x) {
  if (dtype == DType::kF32) {
    store(row + i * 4, x);
  } else {
    store(row + i * 2, dtype == DType::kBF16 ? to_bf16(x) : to_f16(x));
  }
}

IXA_INLINE float round_to(DType dtype, float x) {
  if (dtype == DType::kF32) return x;
  return dtype == DType::kBF16 ? from_bf16(to_bf16(x)) : from_f16(to_f16(x));
}

// For a positive normal number.
IXA_INLINE float round_up_to_power_of_two(float x) {
  return bits_as<float>((bits_as<uint32_t>(x) + 0x7fffff) & kF32InfinityBits);
}

enum class ScaleFormat : int32_t { kLinear, kPow2 };

// The scale of a group whose largest magnitude_bits is `largest`. Codes are to_fp8(x * (1 / s)).
IXA_INLINE float group_scale(uint32_t largest, ScaleFormat format) {
  if (largest >= kF32InfinityBits) return bits_as<float>(kF32NanBits);
  const float scale = larger(bits_as<float>(largest), 1e-4F) / kFp8Max;
  return format == ScaleFormat::kLinear ? scale : round_up_to_power_of_two(scale);
}

}  // namespace ixa
