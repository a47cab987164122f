// Encodes and decodes one number of any format. Vector code gives the same bits.
#pragma once

#include "impl/formats/format.h"

namespace ixa {

inline constexpr float kFp4Max = 6.0F;

// From the low four bits.
IXA_INLINE float from_fp4(uint32_t code) {
  const uint32_t rest = code & 7;
  const uint32_t wide = rest < 2 ? rest * (126U << 23) : (rest << 22) + (126U << 23);
  return bits_as<float>(wide | (code & 8) << 28);
}

// Saturates at 6, and keeps the sign of what rounds to zero. Every NaN becomes 7.
IXA_INLINE uint8_t to_fp4(float x) {
  const uint32_t magnitude = magnitude_bits(x);
  if (magnitude > kF32InfinityBits) return 7;
  // Adding 2^22 leaves a subnormal's code in the low bits, since 2^22 has the same ulp, 0.5.
  const uint32_t rest = magnitude < 127U << 23
                            ? bits_as<uint32_t>(bits_as<float>(magnitude) + 0x1p22F) - (149U << 23)
                            : smaller(round_off(magnitude, 22) - (126U << 1), 7U);
  return static_cast<uint8_t>(rest | (bits_as<uint32_t>(x) >> 28 & 8));
}

IXA_INLINE float from_e8m0(uint32_t byte) {
  return bits_as<float>(byte == 0xff ? kF32NanBits : larger(byte << 23, 1U << 22));
}

// The scale of a group whose largest magnitude_bits is `largest`, as it will be read back.
// `rounding` matters to fp32 scales alone.
IXA_INLINE float choose_scale(const Format& format, uint32_t largest, ScaleFormat rounding) {
  if (format.scale == Scale::kNone) return 1;
  if (format.code == Code::kFp8) {
    return group_scale(largest, format.scale == Scale::kE8m0 ? ScaleFormat::kPow2 : rounding);
  }
  if (largest >= kF32InfinityBits) return bits_as<float>(kF32NanBits);
  const float exact = bits_as<float>(largest) / kFp4Max;
  if (format.scale == Scale::kFp8) return from_fp8(to_fp8(larger(exact, 0x1p-9F)));
  return round_up_to_power_of_two(larger(exact, 0x1p-126F));
}

// What is rounded to give x's code. An fp8 scale divides, since its inverse is not exact and many
// quotients are ties.
IXA_INLINE float unscaled(const Format& format, float x, float scale) {
  return format.scale == Scale::kFp8 ? x / scale : x * (1 / scale);
}

// `scale` is a result of choose_scale().
IXA_INLINE void store_scale(Scale type, std::byte* scales, int group, float scale) {
  switch (type) {
    case Scale::kNone:
      return;
    case Scale::kF32:
      return store_unaligned(scales + 4 * group, scale);
    case Scale::kE8m0:
      return store(scales + group, static_cast<uint8_t>(bits_as<uint32_t>(scale) >> 23));
    case Scale::kFp8:
      return store(scales + group, to_fp8(scale));
  }
}

// `groups` is format.groups(), for which a caller may have a cheaper way than its division.
IXA_INLINE void clear_scale_padding(const Format& format, int groups, std::byte* scales) {
  for (int i = groups * size_of(format.scale); (i & (format.scale_padding - 1)) != 0; ++i) {
    scales[i] = std::byte{0};
  }
}

// From the scale's bytes, zero-extended.
IXA_INLINE float scale_from_bits(Scale type, uint32_t bits) {
  switch (type) {
    case Scale::kNone:
      return 1;
    case Scale::kF32:
      return bits_as<float>(bits);
    case Scale::kE8m0:
      return from_e8m0(bits);
    case Scale::kFp8:
      return from_fp8(static_cast<uint8_t>(bits));
  }
  __builtin_unreachable();
}

IXA_INLINE float load_scale(Scale type, const std::byte* scales, int group) {
  if (type == Scale::kNone) return 1;
  if (type == Scale::kF32) return load_unaligned<float>(scales + 4 * group);
  return scale_from_bits(type, load<uint8_t>(scales + group));
}

IXA_INLINE float load_code(const Format& format, const std::byte* codes, int i) {
  if (format.code == Code::kFp4) return from_fp4(load<uint8_t>(codes + i / 2) >> (i % 2 * 4));
  return load_float(codes, format.dtype(), i);
}

// Number `i` of a row.
IXA_INLINE float decode(const Format& format, StoredRow row, int i) {
  if (i >= format.coded_dims) {
    const std::byte* plain = row.data + format.plain_offset();
    return from_bf16(load_unaligned<uint16_t>(plain + 2 * (i - format.coded_dims)));
  }
  return load_code(format, row.data, i) * load_scale(format.scale, row.scales, i / format.group);
}

}  // namespace ixa
