// The instructions that the AMX tier adds to bf16.h. Every tile is 16 rows of 16 words.
#pragma once

#include "impl/cpu/simd/vector.h"

// The tests name a header that emulates them, to run this tier on processors without it.
#ifdef IXA_AMX_EMULATION
#include IXA_AMX_EMULATION
#else

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

// Tile instructions are assembly, because g++ 12's intrinsics do not declare the memory that they
// touch, and take only literals as tile numbers.
namespace ixa::cpu::amx {

// Linux kills a process that uses tile data without having asked. Permission covers every thread.
IXA_INLINE bool obtain_tiles() {
  constexpr uint32_t kTilesAndBf16 = 1U << 24 | 1U << 22;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  uint32_t tile_features = 0;
  uint32_t vector_features = 0;
  uint32_t unused = 0;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &tile_features);
  __get_cpuid_count(7, 1, &vector_features, &unused, &unused, &unused);
  return (tile_features & kTilesAndBf16) == kTilesAndBf16 &&
         (vector_features & bit_AVX512BF16) != 0 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

IXA_INLINE void configure_tiles() {
  struct alignas(64) Configuration {
    uint8_t palette = 1;
    uint8_t reserved[15] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  };
  static constexpr Configuration kConfiguration;
  asm volatile("ldtilecfg %0" : : "m"(kConfiguration));
}

IXA_INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int kTile>
IXA_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

// Strides count words.
template <int kTile>
IXA_INLINE void load_tile(const float* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile) : "memory");
}

// The same, with a hint that L1 need not keep the lines.
template <int kTile>
IXA_INLINE void stream_tile(const float* from, int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
IXA_INLINE void store_tile(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(to), "r"(stride), "i"(kTile) : "memory");
}

// sums[i][j] += left[i][d] . right[d][j] over d, where each word is a pair of bf16.
template <int kSums, int kLeft, int kRight>
IXA_INLINE void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
}

}  // namespace ixa::cpu::amx
#endif
