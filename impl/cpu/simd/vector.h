// The vectors that kernels are written over. Arithmetic is the compiler's, and each tier adds:
//
//   multiply_add(a, b, c)        a * b + c, fused where the processor can
//   maximum(a, b)                b if either is NaN
//   lanes_above, lanes_at_least  a comparison as a LaneMask, whose lanes count_lanes counts
//   choose(lanes, a, b)          a in those lanes, b in the others
//   store_chosen(to, lanes, x)   those lanes, side by side; it may write a whole vector
//   loads and stores of narrow numbers, which convert.h builds on
#pragma once

#include <utility>

#include "impl/cpu/simd/tier.h"

#if IXA_TIER_HAS(avx512)
#include "impl/cpu/simd/vector_avx512.h"
#elif IXA_TIER_HAS(avx2)
#include "impl/cpu/simd/vector_avx2.h"
#else
#include "impl/cpu/simd/vector_portable.h"
#endif

#define IXA_UNROLL _Pragma("GCC unroll 16")

namespace ixa::cpu::IXA_TIER {

inline constexpr LaneMask kAllLanes = (1U << kLanes) - 1;
using EachLane = std::make_integer_sequence<int, kLanes>;

// Subtracting zero changes no float, not even -0, so it compiles to a plain broadcast.
IXA_INLINE Floats splat(float x) { return x - Floats{}; }
IXA_INLINE Ints splat(int32_t x) { return x - Ints{}; }

template <int... kLane>
IXA_INLINE constexpr Ints numbered(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}

inline constexpr Ints kLaneNumbers = numbered(EachLane{});

// The first `count` lanes, or all of them.
IXA_INLINE LaneMask first_lanes(int64_t count) {
  return count >= kLanes ? kAllLanes : (1U << count) - 1;
}

IXA_INLINE const std::byte* bytes_of(const void* at) { return static_cast<const std::byte*>(at); }
IXA_INLINE std::byte* bytes_of(void* at) { return static_cast<std::byte*>(at); }

// For scratch. Unlike a store of bytes, store_vector is known to leave pointers and sizes alone.
// Clang lowers the alignment only when the attribute is on the name.
using UnalignedFloats [[gnu::aligned(4)]] = Floats;
static_assert(alignof(UnalignedFloats) == 4);
IXA_INLINE Floats load_vector(const float* at) {
  return *reinterpret_cast<const UnalignedFloats*>(at);
}
IXA_INLINE Ints load_vector(const int32_t* at) { return load<Ints>(bytes_of(at)); }
IXA_INLINE void store_vector(float* at, Floats x) { *reinterpret_cast<UnalignedFloats*>(at) = x; }
IXA_INLINE void store_vector(int32_t* at, Ints x) { store(bytes_of(at), x); }

// |x| as an integer, which orders as the magnitude does with NaN above infinity.
IXA_INLINE Ints magnitudes(Floats x) { return bits_as<Ints>(x) & INT32_MAX; }

// Lane i takes lane i ^ kDistance.
template <int kDistance, typename Vector, int... kLane>
IXA_INLINE Vector swap_lanes(Vector x, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(x, x, (kLane ^ kDistance)...);
}

template <int kDistance = kLanes / 2>
IXA_INLINE float sum_of_lanes(Floats x) {
  x += swap_lanes<kDistance>(x, EachLane{});
  if constexpr (kDistance > 1) return sum_of_lanes<kDistance / 2>(x);
  return x[0];
}

// No lane may be NaN.
template <int kDistance = kLanes / 2, typename Vector>
IXA_INLINE auto largest_lane(Vector x) {
  const Vector other = swap_lanes<kDistance>(x, EachLane{});
  x = x > other ? x : other;
  if constexpr (kDistance > 1) return largest_lane<kDistance / 2>(x);
  return x[0];
}

// Swaps the odd blocks of kDistance lanes in `a` with the even blocks in `b`.
template <int kDistance, int... kLane>
IXA_INLINE void exchange_blocks(Floats& a, Floats& b, std::integer_sequence<int, kLane...>) {
  const Floats evens = __builtin_shufflevector(
      a, b, ((kLane & kDistance) != 0 ? kLanes + kLane - kDistance : kLane)...);
  b = __builtin_shufflevector(a, b,
                              ((kLane & kDistance) != 0 ? kLanes + kLane : kLane + kDistance)...);
  a = evens;
}

template <int kDistance = 1>
IXA_INLINE void transpose(Floats (&rows)[kLanes]) {
  IXA_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if ((i & kDistance) == 0) exchange_blocks<kDistance>(rows[i], rows[i | kDistance], EachLane{});
  }
  if constexpr (2 * kDistance < kLanes) transpose<2 * kDistance>(rows);
}

}  // namespace ixa::cpu::IXA_TIER
