// sm_90a: bulk copies from shared to global memory.
#pragma once

#include "impl/cuda/ptx/hopper.cuh"

namespace ixa::cuda {

// Both addresses and `bytes` are multiples of 16. The writers call fence_async_proxy() first.
__device__ __forceinline__ void bulk_store(void* to, uint32_t from, uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from),
               "r"(bytes)
               : "memory");
}

// Waits until this thread's bulk stores have read their shared memory, as a block must before it
// ends.
__device__ __forceinline__ void wait_for_store_reads() {
  asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace ixa::cuda
