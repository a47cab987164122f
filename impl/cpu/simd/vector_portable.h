// vector.h's primitives on the compiler's own vectors: SSE2 on x86-64, NEON on Arm.
#pragma once

#include "impl/core/numbers.h"
#include "impl/cpu/simd/tier.h"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

namespace ixa::cpu::IXA_TIER {

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

inline constexpr Ints kLaneBits = {1, 2, 4, 8};

IXA_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#ifdef __aarch64__
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

IXA_INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

IXA_INLINE LaneMask true_lanes(Ints comparison) {
#ifdef __SSE__
  return __builtin_ia32_movmskps(bits_as<Floats>(comparison));
#else
  const Ints bits = comparison & kLaneBits;
  return bits[0] + bits[1] + bits[2] + bits[3];
#endif
}

IXA_INLINE LaneMask lanes_above(Ints a, Ints b) { return true_lanes(a > b); }
IXA_INLINE LaneMask lanes_at_least(Floats a, Floats b) { return true_lanes(a >= b); }

IXA_INLINE int count_lanes(LaneMask lanes) {
  return static_cast<int>(0x4332322132212110ULL >> (4 * lanes) & 7);
}

IXA_INLINE Floats choose(LaneMask lanes, Floats a, Floats b) {
  return (kLaneBits & static_cast<int32_t>(lanes)) != 0 ? a : b;
}

IXA_INLINE void store_chosen(int32_t* to, LaneMask lanes, Ints x) {
  for (int lane = 0; lane < kLanes; ++lane) {
    *to = x[lane];
    to += lanes >> lane & 1;
  }
}

IXA_INLINE Words load_halves(const std::byte* at) {
  return __builtin_convertvector(load<Halves>(at), Words);
}

IXA_INLINE void store_halves(std::byte* at, Words x) {
  store(at, __builtin_convertvector(x, Halves));
}

IXA_INLINE void store_bytes(std::byte* at, Words x) {
  store(at, __builtin_convertvector(x, Bytes));
}

IXA_INLINE Floats load_f16(const std::byte* at) {
#ifdef __aarch64__
  return vcvt_f32_f16(load<float16x4_t>(at));
#else
  const auto bits = bits_as<Ints>(load_halves(at));
  const Ints rest = bits & 0x7fff;
  const Ints normal = (rest << 13) + (112 << 23) + ((rest >= 0x7c00) & (112 << 23));
  const auto subnormal = bits_as<Ints>(__builtin_convertvector(rest, Floats) * 0x1p-24F);
  return bits_as<Floats>((rest < 0x400 ? subnormal : normal) | ((bits != rest) & INT32_MIN));
#endif
}

IXA_INLINE void store_f16(std::byte* at, Floats x) {
#ifdef __aarch64__
  store(at, vcvt_f16_f32(x));
#else
  for (int lane = 0; lane < kLanes; ++lane) store(at + 2 * lane, to_f16(x[lane]));
#endif
}

struct Fp8Table {
  float values[256] = {};

  Fp8Table() {
    for (int code = 0; code < 256; ++code) values[code] = from_fp8(static_cast<uint8_t>(code));
  }
};

inline const Fp8Table kFp8Table;

IXA_INLINE Floats load_fp8(const std::byte* at) {
  const auto value = [at](int lane) { return kFp8Table.values[load<uint8_t>(at + lane)]; };
  return Floats{value(0), value(1), value(2), value(3)};
}

}  // namespace ixa::cpu::IXA_TIER
