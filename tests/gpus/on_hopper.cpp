// Makes a Hopper GPU look, to the library, like the one that IXA_TEST_GPU names. Kernels really
// run. A launch that the other GPU would refuse fails, and shared memory is padded so that no more
// blocks share a multiprocessor than would there, or with IXA_TEST_ONE_BLOCK=1 than one.
#include <cstdlib>
#include <string_view>

#include "gpus/imitation.h"
#include "impl/core/error.h"

extern "C" {
decltype(cudaGetDeviceProperties) REAL(cudaGetDeviceProperties);
decltype(cudaFuncGetAttributes) REAL(cudaFuncGetAttributes);
decltype(cudaFuncSetAttribute) REAL(cudaFuncSetAttribute);
decltype(cudaLaunchKernelExC) REAL(cudaLaunchKernelExC);
decltype(cudaOccupancyMaxActiveClusters) REAL(cudaOccupancyMaxActiveClusters);
}

namespace ixa_test {
namespace {

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? value : "";
}

const GpuLimits& gpu_named(std::string_view name) {
  for (const GpuLimits& gpu : imitated_gpus()) {
    if (name == gpu.name) return gpu;
  }
  ixa::fail(ixa::Status::kInvalidArgument,
            "IXA_TEST_GPU: expected a name in tests/gpus/imitation.cpp");
}

const GpuLimits& imitated() { return gpu_named(variable("IXA_TEST_GPU")); }
const GpuLimits& hopper() { return gpu_named("h100"); }

KernelNeeds needs_of(const void* function) {
  cudaFuncAttributes attributes = {};
  const char* name = nullptr;
  if (REAL(cudaFuncGetAttributes)(&attributes, function) != cudaSuccess ||
      cudaFuncGetName(&name, function) != cudaSuccess) {
    ixa::fail(ixa::Status::kDeviceError, "CUDA failed at describing a kernel");
  }
  return {name, attributes.numRegs, static_cast<int>(attributes.sharedSizeBytes)};
}

cudaLaunchConfig_t padded(const KernelNeeds& kernel, cudaLaunchConfig_t launch) {
  const bool alone = variable("IXA_TEST_ONE_BLOCK") == "1";
  const int blocks = alone ? 1 : resident_blocks(imitated(), kernel, launch);
  if (blocks >= resident_blocks(hopper(), kernel, launch)) return launch;
  // With the driver's bytes, this is too much for one block more.
  launch.dynamicSmemBytes =
      hopper().multiprocessor_shared_bytes() / (blocks + 1) - kernel.static_shared_bytes;
  return launch;
}

}  // namespace

extern "C" {

cudaError_t WRAPPED(cudaGetDeviceProperties)(cudaDeviceProp* properties, int id) {
  const cudaError_t result = REAL(cudaGetDeviceProperties)(properties, id);
  if (result != cudaSuccess) return result;
  if (properties->major != 9) {
    ixa::fail(ixa::Status::kUnsupported, "only Hopper imitates other GPUs, and this is %s",
              properties->name);
  }
  imitated().describe(*properties);
  return result;
}

// Code that the driver compiled from sm_80's PTX stays what it is.
cudaError_t WRAPPED(cudaFuncGetAttributes)(cudaFuncAttributes* attributes, const void* function) {
  const cudaError_t result = REAL(cudaFuncGetAttributes)(attributes, function);
  if (attributes->ptxVersion == hopper().architecture()) {
    attributes->ptxVersion = imitated().architecture();
  }
  return result;
}

// Leaves room for the padding.
cudaError_t WRAPPED(cudaFuncSetAttribute)(const void* function, cudaFuncAttribute which,
                                          int value) {
  if (which == cudaFuncAttributeMaxDynamicSharedMemorySize) {
    value += hopper().block_shared_bytes() - imitated().block_shared_bytes();
  }
  return REAL(cudaFuncSetAttribute)(function, which, value);
}

cudaError_t WRAPPED(cudaLaunchKernelExC)(const cudaLaunchConfig_t* launch, const void* function,
                                         void** arguments) {
  const KernelNeeds kernel = needs_of(function);
  require_fit(imitated(), kernel, *launch);
  const cudaLaunchConfig_t real_launch = padded(kernel, *launch);
  return REAL(cudaLaunchKernelExC)(&real_launch, function, arguments);
}

cudaError_t WRAPPED(cudaOccupancyMaxActiveClusters)(int* clusters, const void* function,
                                                    const cudaLaunchConfig_t* launch) {
  if (cluster_size(*launch) > imitated().largest_cluster) return cudaErrorInvalidClusterSize;
  const cudaLaunchConfig_t real_launch = padded(needs_of(function), *launch);
  const cudaError_t result = REAL(cudaOccupancyMaxActiveClusters)(clusters, function, &real_launch);
  *clusters = *clusters * imitated().multiprocessors / hopper().multiprocessors;
  return result;
}

}  // extern "C"
}  // namespace ixa_test
