#include <cuda.h>

#include <mutex>
#include <vector>

#include "impl/core/error.h"
#include "impl/cuda/runtime/launch.cuh"
#include "impl/cuda/runtime/runtime.h"

namespace ixa::cuda {
namespace {

// Words 0 and 1 are the record; take_default_faults moves them to 2 and 3 on their way out.
__device__ unsigned long long default_faults[4];

__global__ void detach_default_faults() {
  default_faults[2 + threadIdx.x] = atomicExch(&default_faults[threadIdx.x], 0);
}

struct RegisteredKernel {
  const void* function;
  Tier tier;
};

// Complete once the library has loaded.
std::vector<RegisteredKernel>& registered_kernels() {
  static std::vector<RegisteredKernel> kernels;
  return kernels;
}

void load_kernels(const Device& device, int shared_bytes) {
  for (const RegisteredKernel& kernel : registered_kernels()) {
    if (kernel.tier > device.tier) continue;
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel.function), "loading a kernel");
    const int dynamic_bytes = shared_bytes - static_cast<int>(attributes.sharedSizeBytes);
    check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               dynamic_bytes),
          "raising a kernel's shared memory");
    if (!device.has_clusters()) continue;
    check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
          "allowing large clusters");
  }
}

// A GPU may run code that was built for an older one, which lacks the newer instructions.
Device describe_gpu(int id, const cudaDeviceProp& properties, Tier cap) {
  cudaFuncAttributes loaded;
  check(cudaFuncGetAttributes(&loaded, detach_default_faults), "loading a kernel");
  int memory_kilohertz = 0;
  check(cudaDeviceGetAttribute(&memory_kilohertz, cudaDevAttrMemoryClockRate, id),
        "asking for the memory's clock");
  const int bytes_a_cycle = 2 * properties.memoryBusWidth / 8;
  const bool capped = cap == Tier::kSm80;
  const bool hopper = loaded.ptxVersion == 90 && properties.major == 9;
  return {.tier = hopper && !capped ? Tier::kSm90a : Tier::kSm80,
          .id = id,
          .multiprocessors = properties.multiProcessorCount,
          .capability = capped ? 80 : loaded.ptxVersion,
          .shared_bytes =
              capped ? kSm80SharedBytes : static_cast<int>(properties.sharedMemPerBlockOptin),
          .multiprocessor_shared_bytes = static_cast<int>(properties.sharedMemPerMultiprocessor),
          .l2_bytes = properties.l2CacheSize,
          .memory_rate = 1e-3F * memory_kilohertz * bytes_a_cycle};
}

uint64_t* default_faults_address() {
  void* address = nullptr;
  check(cudaGetSymbolAddress(&address, default_faults), "finding the fault record");
  return static_cast<uint64_t*>(address);
}

// The runtime has one error for a driver that is too old and for none, whose version is 0.
[[noreturn]] void refuse_unavailable(cudaError_t result) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (result == cudaErrorInsufficientDriver && driver > 0) {
    fail(Status::kDeviceUnavailable,
         "CUDA is unavailable: the driver supports CUDA %d.%d, but this library was built with "
         "%d.%d; update the driver, or build with an older toolkit",
         driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
  }
  fail(Status::kDeviceUnavailable, "CUDA is unavailable: %s",
       driver > 0 ? cudaGetErrorString(result) : "no NVIDIA driver was found");
}

cudaStream_t as_stream(void* stream) { return static_cast<cudaStream_t>(stream); }

}  // namespace

void check(cudaError_t result, const char* action) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // Clears it, unless it is sticky.
  fail(result == cudaErrorMemoryAllocation ? Status::kOutOfMemory : Status::kDeviceError,
       "CUDA failed at %s: %s", action, cudaGetErrorString(result));
}

bool register_kernel(const void* function, Tier tier) {
  registered_kernels().push_back({function, tier});
  return true;
}

void enqueue(const Call& call, const void* function, const LaunchShape& shape, void** arguments) {
  if (shape.shared_bytes > call.device.shared_bytes) {
    fail(Status::kInternalError, "a kernel asked for %d bytes of shared memory, of %d",
         shape.shared_bytes, call.device.shared_bytes);
  }
  cudaLaunchAttribute attributes[3] = {};
  cudaLaunchConfig_t config = {shape.grid,
                               shape.threads,
                               static_cast<size_t>(shape.shared_bytes),
                               as_stream(call.stream),
                               attributes,
                               0};
  if (call.device.has_dependent_launch()) {
    cudaLaunchAttribute& dependent = attributes[config.numAttrs++];
    dependent.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    dependent.val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.most_shared && call.device.has_dependent_launch()) {
    cudaLaunchAttribute& division = attributes[config.numAttrs++];
    division.id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    division.val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
  }
  if (shape.cluster > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  check(cudaLaunchKernelExC(&config, function, arguments), "launching a kernel");
}

int clusters_that_fit(const Call& call, const void* function, const LaunchShape& shape) {
  cudaLaunchAttribute cluster = {};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  const cudaLaunchConfig_t config = {shape.grid,
                                     shape.threads,
                                     static_cast<size_t>(shape.shared_bytes),
                                     as_stream(call.stream),
                                     &cluster,
                                     1};
  int clusters = 0;
  const cudaError_t result = cudaOccupancyMaxActiveClusters(&clusters, function, &config);
  if (result == cudaErrorInvalidClusterSize) {
    cudaGetLastError();  // Clears it.
    return 0;
  }
  check(result, "asking which clusters fit");
  return clusters;
}

void* driver_function(const char* name) {
  constexpr unsigned kCuda12 = 12000;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kCuda12, cudaEnableDefault), name);
  if (function == nullptr) fail(Status::kDeviceError, "the CUDA driver lacks %s", name);
  return function;
}

Gpu open_gpu(int id, Tier cap) {
  int count = 0;
  if (const cudaError_t result = cudaGetDeviceCount(&count); result != cudaSuccess) {
    refuse_unavailable(result);
  }
  if (id < 0 || id >= count) {
    fail(Status::kDeviceUnavailable, "device_id: expected one of %d CUDA devices, got %d", count,
         id);
  }
  cudaDeviceProp properties;
  check(cudaGetDeviceProperties(&properties, id), "describing the GPU");
  if (properties.major < 8) {
    fail(Status::kDeviceUnavailable, "%s has CUDA compute capability %d.%d; 8.0 is needed",
         properties.name, properties.major, properties.minor);
  }
  const CurrentDevice current({.tier = Tier::kSm80, .id = id});
  const Device device = describe_gpu(id, properties, cap);
  load_kernels(device, static_cast<int>(properties.sharedMemPerBlockOptin));
  return {device, properties.name, default_faults_address()};
}

// Through the driver, since cudaSetDevice cannot restore a thread that had no device: it would
// create a context on GPU 0.
void CurrentDevice::enter(int id) {
  static const auto get_current =
      reinterpret_cast<CUresult (*)(CUcontext*)>(driver_function("cuCtxGetCurrent"));
  CUcontext previous = nullptr;
  int previous_id = -1;
  if (get_current(&previous) == CUDA_SUCCESS && previous != nullptr) {
    check(cudaGetDevice(&previous_id), "finding the current GPU");
  }
  if (previous_id == id) return;
  check(cudaSetDevice(id), "selecting the GPU");
  previous_ = previous;
  switched_ = true;
}

void CurrentDevice::leave() {
  static const auto set_current =
      reinterpret_cast<CUresult (*)(CUcontext)>(driver_function("cuCtxSetCurrent"));
  set_current(static_cast<CUcontext>(previous_));
}

void* allocate(int64_t bytes) {
  void* data = nullptr;
  check(cudaMalloc(&data, bytes), "allocating");
  return data;
}

void release(void* data) { check(cudaFree(data), "freeing"); }

void copy(void* to, const void* from, int64_t bytes, void* stream) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, as_stream(stream)), "copying");
}

std::byte* pinned_address(const void* host) {
  cudaPointerAttributes attributes;
  check(cudaPointerGetAttributes(&attributes, host), "looking up a host address");
  return attributes.type == cudaMemoryTypeHost ? static_cast<std::byte*>(attributes.devicePointer)
                                               : nullptr;
}

void* create_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return stream;
}

void wait_for_stream(void* stream) {
  check(cudaStreamSynchronize(as_stream(stream)), "waiting for a stream");
}

void destroy_stream(void* stream) {
  if (stream != nullptr) check(cudaStreamDestroy(as_stream(stream)), "destroying a stream");
}

void take_default_faults(uint64_t* record, void* stream) {
  static std::mutex one_reader;
  const std::lock_guard lock(one_reader);
  detach_default_faults<<<1, 2, 0, as_stream(stream)>>>();
  check(cudaGetLastError(), "reading the fault record");
  copy(record, default_faults_address() + 2, 2 * sizeof *record, stream);
  wait_for_stream(stream);
}

}  // namespace ixa::cuda
