// The instructions of AVX512-BF16. They take subnormal numbers for 0.
#pragma once

#include "impl/cpu/simd/vector.h"

// The tests name a header that emulates them, to run their code on processors without them.
#ifdef IXA_BF16_EMULATION
#include IXA_BF16_EMULATION
#else

namespace ixa::cpu::IXA_TIER {

// AMD's processors multiply pairs as fast as single numbers. Intel's take at least twice as long.
IXA_INLINE bool has_fast_pair_products() {
  return __builtin_cpu_supports("avx512bf16") != 0 && __builtin_cpu_is("amd") != 0;
}

// The numbers of `first`, then of `second`, as bf16.
IXA_INLINE Floats narrow_to_pairs(Floats first, Floats second) {
  return bits_as<Floats>(_mm512_cvtne2ps_pbh(second, first));
}

// sums + a . b in each lane, where a and b hold pairs of bf16.
IXA_INLINE Floats add_pair_products(Floats a, Floats b, Floats sums) {
  return _mm512_dpbf16_ps(sums, bits_as<__m512bh>(a), bits_as<__m512bh>(b));
}

}  // namespace ixa::cpu::IXA_TIER
#endif
