// The tier that this source is being compiled for. The build sets IXA_TIER to its namespace.
//
// Per-tier code stays in ixa::cpu::IXA_TIER, and uses no template or inline function from outside
// unless it is IXA_INLINE: the linker could keep this tier's copy of it for every tier.
#pragma once

#include "impl/core/base.h"

#define IXA_LEVEL_portable 1
#define IXA_LEVEL_avx2 2
#define IXA_LEVEL_avx512 3
#define IXA_LEVEL_avx512_bf16 4  // The avx512 tier's products of pairs, where those are faster.
#define IXA_LEVEL_amx 5
#define IXA_PASTE_LEVEL(tier) IXA_LEVEL_##tier
#define IXA_LEVEL(tier) IXA_PASTE_LEVEL(tier)
#define IXA_TIER_HAS(tier) (IXA_LEVEL(IXA_TIER) >= IXA_LEVEL(tier))

#if IXA_TIER_HAS(avx2)
// g++ 12 warns of the deliberately undefined vectors inside its own intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

namespace ixa::cpu::IXA_TIER {

inline constexpr int kLanes = 4 << (IXA_TIER_HAS(avx2) + IXA_TIER_HAS(avx512));
inline constexpr int kVectorBytes = 4 * kLanes;

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));

// Bit i stands for lane i.
using LaneMask = uint32_t;

}  // namespace ixa::cpu::IXA_TIER
