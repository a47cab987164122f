// Launching kernels. Where the GPU allows it, every launch is dependent: a kernel may start while
// its predecessor runs, so it touches no tensor or workspace before wait_for_inputs().
// docs/internals/architecture.md lists the few early reads that are safe.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

#include "impl/core/call.h"

namespace ixa::cuda {

// The least that any GPU from sm_80 on offers one block.
inline constexpr int kSm80SharedBytes = 99 * 1024;
inline constexpr int kSm90SharedBytes = 227 * 1024;

struct LaunchShape {
  dim3 grid;
  dim3 threads;
  int shared_bytes = 0;  // Dynamic.
  int cluster = 1;       // Blocks along x.
  // An SM divides its memory between L1 and shared only while it is empty. With this, the kernel
  // takes the division of neighbours that need much, and so can overlap them.
  bool most_shared = false;
};

// Returns once earlier work on the stream has finished and is visible. Every block calls it, even
// one with nothing to do, or else a later kernel could overtake an earlier one.
__device__ __forceinline__ void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Keeps the work that gives a global address where it stands, as ahead of wait_for_inputs(), where
// it costs nothing. The compiler would move it to the first use.
template <typename T>
__device__ __forceinline__ void settle(T*& pointer) {
  size_t address = __cvta_generic_to_global(pointer);
  asm volatile("" : "+l"(address));
  pointer = static_cast<T*>(__cvta_global_to_generic(address));
}

// Where no barrier or branch comes between, ptxas would still move the wait ahead of that work. It
// does not pass a store, even this one that never happens.
template <typename T>
__device__ __forceinline__ void settle_firmly(T*& pointer) {
  settle(pointer);
  asm volatile(
      "{\n.reg .pred never;\nsetp.eq.s64 never, %0, -1;\n@never st.global.u8 [%0], 0;\n}" ::"l"(
          __cvta_generic_to_global(pointer))
      : "memory");
}

// Lets the next kernel start, up to its own wait, once every block has called this or ended.
__device__ __forceinline__ void release_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A grid size for a kernel that strides over any further work.
inline unsigned capped_blocks(int64_t blocks) {
  return static_cast<unsigned>(smaller(blocks, kInt32Max));
}

// The same along y or z.
inline unsigned capped_outer_blocks(int64_t blocks) {
  return static_cast<unsigned>(smaller<int64_t>(blocks, UINT16_MAX));
}

// A dependent launch places its blocks wherever room comes free first, and may stack them on some
// multiprocessors while others idle. Asking for more shared memory than is needed prevents that.
inline int spreading_bytes(const Device& device, dim3 grid, int needed) {
  if (!device.has_dependent_launch()) return needed;
  const int64_t share = ceil_div(int64_t{grid.x} * grid.y * grid.z, device.multiprocessors);
  return larger(needed, static_cast<int>(device.shared_bytes / (share + 1)) + 1024);
}

// Throws unless `result` is success.
void check(cudaError_t result, const char* action);
bool register_kernel(const void* function, Tier tier);
void enqueue(const Call& call, const void* function, const LaunchShape& shape, void** arguments);
// The clusters of this shape that can run at once on the SMs of the call's stream.
int clusters_that_fit(const Call& call, const void* function, const LaunchShape& shape);

namespace {  // Each source file knows its own tier.

#ifdef IXA_SM90A
constexpr Tier kSourceTier = Tier::kSm90a;
#else
constexpr Tier kSourceTier = Tier::kSm80;
#endif

// Naming it enters the kernel, as the library loads, among those that open_gpu prepares.
template <auto kKernel>
const bool kRegistered = register_kernel(reinterpret_cast<const void*>(kKernel), kSourceTier);

template <typename... Parameters>
void enqueue_converted(const Call& call, void (*kernel)(Parameters...), const LaunchShape& shape,
                       const std::type_identity_t<Parameters>&... arguments) {
  void* addresses[] = {const_cast<void*>(static_cast<const void*>(&arguments))...};
  enqueue(call, reinterpret_cast<const void*>(kernel), shape, addresses);
}

template <auto kKernel, typename... Arguments>
void launch(const Call& call, const LaunchShape& shape, const Arguments&... arguments) {
  static_cast<void>(&kRegistered<kKernel>);
  enqueue_converted(call, kKernel, shape, arguments...);
}

}  // namespace
}  // namespace ixa::cuda
