// The GPUs that the tests imitate, and the rules by which one of them would refuse a launch.
//
// An imitation links the library's own objects with the linker's --wrap, which sends their calls of
// a CUDA function to WRAPPED(function). The planners and the runtime are those that ship.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

// Two steps, since a toolkit may define a function's name as a macro for a newer version of it.
#define JOINED(prefix, function) prefix##function
#define WRAPPED(function) JOINED(__wrap_, function)
#define REAL(function) JOINED(__real_, function)

namespace ixa_test {

struct GpuLimits {
  const char* name;
  int capability;
  int multiprocessors;
  int multiprocessor_shared_kib;
  int l2_mib;
  int largest_cluster;  // 1 for a GPU that has no clusters.

  // The driver keeps this much of the shared memory of every block.
  static constexpr int kDriverBytes = 1024;

  int multiprocessor_shared_bytes() const { return multiprocessor_shared_kib * 1024; }
  int block_shared_bytes() const { return multiprocessor_shared_bytes() - kDriverBytes; }
  // The architecture of the code that the default build gives it.
  int architecture() const { return capability == 86 ? 80 : capability; }
  void describe(cudaDeviceProp& properties) const;
};

std::span<const GpuLimits> imitated_gpus();

struct KernelNeeds {
  const char* name;
  int registers;
  int static_shared_bytes;
};

// The blocks in each cluster, or 1.
int cluster_size(const cudaLaunchConfig_t& launch);

// Throws the library's own error, which fails the call, unless the GPU would accept the launch.
void require_fit(const GpuLimits& gpu, const KernelNeeds& kernel, const cudaLaunchConfig_t& launch);

// The blocks of a launch that one multiprocessor holds at once.
int resident_blocks(const GpuLimits& gpu, const KernelNeeds& kernel,
                    const cudaLaunchConfig_t& launch);

}  // namespace ixa_test
