#pragma once

#include <cstdint>

namespace ixa::cuda {

// -1 if there is none.
__device__ __forceinline__ int highest_bit(uint32_t bits) {
  int bit;
  asm("bfind.u32 %0, %1;" : "=r"(bit) : "r"(bits));
  return bit;
}

}  // namespace ixa::cuda
