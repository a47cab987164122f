// Stands in for the CUDA runtime where there is no GPU. Device i is imitated_gpus()[i], and a
// launch is only checked. The kernels' needs come from the file that IXA_TEST_KERNEL_NEEDS names,
// which holds the output of `./dev kernels --needs`.
#include <cuda.h>

#include <cstdlib>
#include <fstream>
#include <map>
#include <string>

#include "gpus/imitation.h"
#include "impl/core/error.h"

namespace ixa_test {
namespace {

int current_id = 0;

const GpuLimits& current_gpu() { return imitated_gpus()[current_id]; }

std::map<const void*, const char*>& symbols() {
  static std::map<const void*, const char*> by_function;
  return by_function;
}

struct Code {
  int architecture = 0;
  bool specific = false;  // As sm_90a is: no later GPU has its instructions.
  KernelNeeds needs = {};
};

std::multimap<std::string, Code> read_needs() {
  const char* path = std::getenv("IXA_TEST_KERNEL_NEEDS");  // NOLINT(concurrency-mt-unsafe)
  std::ifstream file(path != nullptr ? path : "");
  std::multimap<std::string, Code> codes;
  std::string symbol;
  std::string architecture;
  Code code;
  while (file >> symbol >> architecture >> code.needs.registers >> code.needs.static_shared_bytes) {
    code.architecture = std::stoi(architecture.substr(architecture.find('_') + 1));
    code.specific = architecture.ends_with('a');
    const auto added = codes.emplace(symbol, code);
    added->second.needs.name = added->first.c_str();
  }
  if (codes.empty())
    ixa::fail(ixa::Status::kInternalError, "IXA_TEST_KERNEL_NEEDS lists no kernel");
  return codes;
}

// In a build that leaves the GPU's own architecture out, the newest older one stands for it.
KernelNeeds find_needs(const void* function) {
  static const std::multimap<std::string, Code> codes = read_needs();
  const char* symbol = symbols().at(function);
  const int architecture = current_gpu().architecture();
  const Code* best = nullptr;
  for (auto [each, end] = codes.equal_range(symbol); each != end; ++each) {
    const Code& code = each->second;
    if (code.specific ? code.architecture != architecture : code.architecture > architecture) {
      continue;
    }
    if (best == nullptr || code.architecture > best->architecture) best = &code;
  }
  if (best == nullptr) {
    ixa::fail(ixa::Status::kInternalError, "%s has no code for %s", current_gpu().name, symbol);
  }
  return best->needs;
}

KernelNeeds needs_of(const void* function) {
  static std::map<std::pair<int, const void*>, KernelNeeds> known;
  KernelNeeds& needs = known[{current_id, function}];
  if (needs.name == nullptr) needs = find_needs(function);
  return needs;
}

// Serves as every function of the driver: no context is current, and a tensor map is never read.
CUresult do_nothing() { return CUDA_SUCCESS; }

}  // namespace

extern "C" {

void WRAPPED(__cudaRegisterFunction)(void** /*module*/, const char* function, const char* symbol) {
  symbols()[function] = symbol;
}

cudaError_t WRAPPED(cudaGetDriverEntryPointByVersion)(const char* /*name*/, void** function) {
  *function = reinterpret_cast<void*>(do_nothing);
  return cudaSuccess;
}

cudaError_t WRAPPED(cudaGetDeviceCount)(int* count) {
  *count = static_cast<int>(imitated_gpus().size());
  return cudaSuccess;
}

cudaError_t WRAPPED(cudaSetDevice)(int id) {
  current_id = id;
  return cudaSuccess;
}

cudaError_t WRAPPED(cudaGetDeviceProperties)(cudaDeviceProp* properties, int id) {
  imitated_gpus()[id].describe(*properties);
  properties->memoryBusWidth = 5120;
  return cudaSuccess;
}

// Every GPU gets an H100's memory, whose speed only weighs one plan against another.
cudaError_t WRAPPED(cudaDeviceGetAttribute)(int* value, cudaDeviceAttr which, int /*id*/) {
  *value = 2'619'000;
  return which == cudaDevAttrMemoryClockRate ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t WRAPPED(cudaGetSymbolAddress)(void** address, const void* symbol) {
  *address = const_cast<void*>(symbol);
  return cudaSuccess;
}

cudaError_t WRAPPED(cudaFuncGetAttributes)(cudaFuncAttributes* attributes, const void* function) {
  *attributes = {};
  attributes->ptxVersion = current_gpu().architecture();
  attributes->sharedSizeBytes = needs_of(function).static_shared_bytes;
  return cudaSuccess;
}

cudaError_t WRAPPED(cudaFuncSetAttribute)(const void* /*function*/, cudaFuncAttribute which,
                                          int value) {
  const bool for_clusters = which == cudaFuncAttributeNonPortableClusterSizeAllowed;
  const bool lacking = for_clusters && current_gpu().largest_cluster == 1;
  return value < 0 || lacking ? cudaErrorInvalidValue : cudaSuccess;
}

cudaError_t WRAPPED(cudaLaunchKernelExC)(const cudaLaunchConfig_t* launch, const void* function) {
  require_fit(current_gpu(), needs_of(function), *launch);
  return cudaSuccess;
}

cudaError_t WRAPPED(cudaOccupancyMaxActiveClusters)(int* clusters, const void* function,
                                                    const cudaLaunchConfig_t* launch) {
  const GpuLimits& gpu = current_gpu();
  if (cluster_size(*launch) > gpu.largest_cluster) return cudaErrorInvalidClusterSize;
  *clusters = gpu.multiprocessors / cluster_size(*launch) *
              resident_blocks(gpu, needs_of(function), *launch);
  return cudaSuccess;
}

}  // extern "C"
}  // namespace ixa_test
