// impl/cpu/products/bf16.h's instructions on plain AVX-512, so that their code is tested without
// them, and on processors where they are too slow to be chosen.
#pragma once

#include "impl/cpu/simd/convert.h"

namespace ixa::cpu::IXA_TIER {

inline Floats without_subnormals(Floats x) {
  return magnitudes(x) < 1 << 23 ? bits_as<Floats>(bits_as<Ints>(x) & INT32_MIN) : x;
}

// The first or the second number of each pair.
inline Floats half(Floats pairs, int which) {
  return without_subnormals(bits_as<Floats>(bits_as<Words>(pairs) >> (16 * which) << 16));
}

inline bool has_fast_pair_products() { return true; }

inline Floats narrow_to_pairs(Floats first, Floats second) {
  Floats pairs;
  store_floats<DType::kBF16>(bytes_of(&pairs), without_subnormals(first));
  store_floats<DType::kBF16>(bytes_of(&pairs) + 2 * kLanes, without_subnormals(second));
  return pairs;
}

// The second numbers are added first, as in Intel's pseudocode.
inline Floats add_pair_products(Floats a, Floats b, Floats sums) {
  sums = without_subnormals(multiply_add(half(a, 1), half(b, 1), sums));
  return without_subnormals(multiply_add(half(a, 0), half(b, 0), sums));
}

}  // namespace ixa::cpu::IXA_TIER
