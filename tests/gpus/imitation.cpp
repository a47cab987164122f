#include "gpus/imitation.h"

#include <algorithm>
#include <cinttypes>
#include <cstdio>

#include "impl/core/base.h"
#include "impl/core/error.h"

namespace ixa_test {
namespace {

// From NVIDIA's data sheets. Clusters above the portable 8 are assumed only where NVIDIA promises
// them. The slices are the smallest that MIG makes.
constexpr GpuLimits kGpus[] = {
    // Name, capability, multiprocessors, KiB of shared memory in each, MiB of L2, largest cluster.
    {"a100", 80, 108, 164, 40, 1},
    {"a100_slice", 80, 14, 164, 5, 1},
    {"a10", 86, 72, 100, 6, 1},
    {"l40s", 89, 142, 100, 96, 1},
    {"h100", 90, 132, 228, 50, 16},
    {"h100_slice", 90, 16, 228, 6, 8},
    {"h20", 90, 78, 228, 60, 8},
    {"b200", 100, 148, 228, 126, 16},
    {"rtx_pro_6000", 120, 188, 100, 128, 8},
};

constexpr int64_t kWarpThreads = 32;
constexpr int64_t kMultiprocessorRegisters = 64 * 1024;

const cudaLaunchAttribute* attribute(const cudaLaunchConfig_t& launch, cudaLaunchAttributeID id) {
  for (const cudaLaunchAttribute& each : std::span(launch.attrs, launch.numAttrs)) {
    if (each.id == id) return &each;
  }
  return nullptr;
}

int64_t threads(const cudaLaunchConfig_t& launch) {
  return int64_t{launch.blockDim.x} * launch.blockDim.y * launch.blockDim.z;
}

int64_t shared_bytes(const KernelNeeds& kernel, const cudaLaunchConfig_t& launch) {
  return kernel.static_shared_bytes + static_cast<int64_t>(launch.dynamicSmemBytes);
}

// A thread gets registers 8 at a time, and each quarter of a multiprocessor holds whole warps.
int64_t blocks_by_registers(const KernelNeeds& kernel, const cudaLaunchConfig_t& launch) {
  const int64_t per_warp = kWarpThreads * ixa::round_up(int64_t{kernel.registers}, int64_t{8});
  const int64_t warps = 4 * (kMultiprocessorRegisters / 4 / per_warp);
  return warps / ixa::ceil_div(threads(launch), kWarpThreads);
}

}  // namespace

std::span<const GpuLimits> imitated_gpus() { return kGpus; }

void GpuLimits::describe(cudaDeviceProp& properties) const {
  std::snprintf(properties.name, sizeof properties.name, "imitated %s", name);
  properties.major = capability / 10;
  properties.minor = capability % 10;
  properties.multiProcessorCount = multiprocessors;
  properties.sharedMemPerBlockOptin = block_shared_bytes();
  properties.sharedMemPerMultiprocessor = multiprocessor_shared_bytes();
  properties.l2CacheSize = l2_mib << 20;
}

int cluster_size(const cudaLaunchConfig_t& launch) {
  const cudaLaunchAttribute* cluster = attribute(launch, cudaLaunchAttributeClusterDimension);
  return cluster != nullptr ? static_cast<int>(cluster->val.clusterDim.x) : 1;
}

void require_fit(const GpuLimits& gpu, const KernelNeeds& kernel,
                 const cudaLaunchConfig_t& launch) {
  const auto within = [&](const char* what, int64_t value, int64_t least, int64_t most) {
    if (value >= least && value <= most) return;
    ixa::fail(ixa::Status::kInternalError,
              "%s takes %" PRId64 " to %" PRId64 " %s, but got %" PRId64 " for %s", gpu.name, least,
              most, what, value, kernel.name);
  };
  within("threads in a block", threads(launch), 1, 1024);
  within("bytes of shared memory", shared_bytes(kernel, launch), 0, gpu.block_shared_bytes());
  within("blocks' registers in a multiprocessor", blocks_by_registers(kernel, launch), 1,
         INT32_MAX);
  within("blocks along x", launch.gridDim.x, 1, INT32_MAX);
  within("blocks along y", launch.gridDim.y, 1, UINT16_MAX);
  within("blocks along z", launch.gridDim.z, 1, UINT16_MAX);
  within("blocks in a cluster", cluster_size(launch), 1, gpu.largest_cluster);
  within("blocks beyond whole clusters", launch.gridDim.x % cluster_size(launch), 0, 0);
  const bool dependent =
      attribute(launch, cudaLaunchAttributeProgrammaticStreamSerialization) != nullptr;
  within("dependent launches", dependent ? 1 : 0, 0, gpu.capability >= 90 ? 1 : 0);
}

int resident_blocks(const GpuLimits& gpu, const KernelNeeds& kernel,
                    const cudaLaunchConfig_t& launch) {
  const bool small = gpu.capability == 86 || gpu.capability == 89 || gpu.capability == 120;
  const int64_t by_threads = (small ? 1536 : 2048) / threads(launch);
  const int64_t by_shared =
      gpu.multiprocessor_shared_bytes() / (shared_bytes(kernel, launch) + GpuLimits::kDriverBytes);
  return static_cast<int>(std::min({by_threads, by_shared, blocks_by_registers(kernel, launch)}));
}

}  // namespace ixa_test
