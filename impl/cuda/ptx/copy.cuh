// Shared memory by its 32-bit addresses, cp.async, and hints to L2.
#pragma once

#include "impl/core/base.h"

namespace ixa::cuda {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <typename T>
__device__ __forceinline__ T* shared_pointer(uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// The offset of a 16-byte chunk among rows of 128 bytes, spread so that neither a row nor one chunk
// of 8 rows meets a bank twice. From a 1024-byte boundary this is wgmma's 128-byte swizzle.
__device__ __forceinline__ constexpr int swizzled(int row, int chunk) {
  return row * 128 + ((chunk ^ (row & 7)) << 4);
}

// Copies 16 aligned bytes. Unless `present`, it writes zeros and does not read.
__device__ __forceinline__ void copy16_async(uint32_t to, const void* from, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(present ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ void copy4_async(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// Unless `present`, it writes zeros and does not read.
__device__ __forceinline__ void copy4_async(uint32_t to, const void* from, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
               "r"(present ? 4 : 0)
               : "memory");
}

// Likewise.
__device__ __forceinline__ void copy8_async(uint32_t to, const void* from, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(to), "l"(from),
               "r"(present ? 8 : 0)
               : "memory");
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most kPending of this thread's committed groups are still in flight.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Committed or not.
__device__ __forceinline__ void wait_for_all_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// How soon L2 gives up the lines that a copy reads.
struct L2Policy {
  uint64_t bits;

  __device__ __forceinline__ static L2Policy evict_first() {
    uint64_t bits;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(bits));
    return {bits};
  }
  __device__ __forceinline__ static L2Policy normal() {
    uint64_t bits;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(bits));
    return {bits};
  }
};

inline constexpr int kLineBytes = 128;

// Starts bringing the line of this byte into L2.
__device__ __forceinline__ void prefetch_line(const std::byte* at) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(at)));
}

// Gives up an aligned line of scratch that has been read for the last time. L2 would otherwise
// write it back, which amid reads from memory costs three times as much as reading it.
__device__ __forceinline__ void discard_line(const std::byte* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

// Under a policy, ptxas 13.0 emits an illegal instruction for sm_90 if it can split the address
// into a lane's part and a uniform one. It cannot see through this XOR with 0.
__device__ __forceinline__ uint32_t unsplittable(uint32_t to) { return to ^ (blockDim.z - 1); }

// `to` is an unsplittable() address plus a constant.
__device__ __forceinline__ void copy16_async(uint32_t to, const void* from, bool present,
                                             L2Policy policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to),
               "l"(from), "r"(present ? 16 : 0), "l"(policy.bits)
               : "memory");
}

__device__ __forceinline__ uint4 load16_shared(uint32_t from) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(from)
               : "memory");
  return v;
}

__device__ __forceinline__ uint2 load8_shared(uint32_t from) {
  uint2 v;
  asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(from) : "memory");
  return v;
}

__device__ __forceinline__ uint32_t load4_shared(uint32_t from) {
  uint32_t x;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(x) : "r"(from) : "memory");
  return x;
}

__device__ __forceinline__ uint32_t load1_shared(uint32_t from) {
  uint32_t x;
  asm volatile("ld.shared.u8 %0, [%1];" : "=r"(x) : "r"(from) : "memory");
  return x;
}

__device__ __forceinline__ float load_shared_float(uint32_t from) {
  return __uint_as_float(load4_shared(from));
}

__device__ __forceinline__ void store4_shared(uint32_t to, uint32_t v) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(to), "r"(v) : "memory");
}

__device__ __forceinline__ void store16_shared(uint32_t to, uint4 v) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(v.x), "r"(v.y), "r"(v.z),
               "r"(v.w)
               : "memory");
}

}  // namespace ixa::cuda
