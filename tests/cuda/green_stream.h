// A stream that runs on a part of the GPU.
#pragma once

#include <cuda.h>

#include <algorithm>

#include "cuda/graph.h"

namespace ixa_test {

// The stream of a green context, with at least `multiprocessors` SMs.
class GreenStream {
 public:
  explicit GreenStream(unsigned multiprocessors) {
// The suite does not link the driver, so that it starts on a machine without one.
#define DRIVER(function) entry<decltype(&(function))>(#function)
    CUdevice device = 0;
    CUdevResource whole;
    CUdevResource part;
    CUdevResourceDesc description = nullptr;
    unsigned parts = 1;
    require_driver(DRIVER(cuDeviceGet)(&device, 0));
    require_driver(DRIVER(cuDeviceGetDevResource)(device, &whole, CU_DEV_RESOURCE_TYPE_SM));
    require_driver(DRIVER(cuDevSmResourceSplitByCount)(
        &part, &parts, &whole, nullptr, 0, std::min(multiprocessors, whole.sm.smCount)));
    require_driver(DRIVER(cuDevResourceGenerateDesc)(&description, &part, 1));
    require_driver(
        DRIVER(cuGreenCtxCreate)(&context_, description, device, CU_GREEN_CTX_DEFAULT_STREAM));
    require_driver(DRIVER(cuGreenCtxStreamCreate)(&stream_, context_, CU_STREAM_NON_BLOCKING, 0));
    destroy_context_ = DRIVER(cuGreenCtxDestroy);
#undef DRIVER
  }
  GreenStream(const GreenStream&) = delete;
  GreenStream& operator=(const GreenStream&) = delete;
  ~GreenStream() {
    cudaStreamSynchronize(stream_);
    cudaStreamDestroy(stream_);
    destroy_context_(context_);
  }

  void* handle() const { return stream_; }
  void wait() const { require_cuda(cudaStreamSynchronize(stream_)); }

 private:
  template <typename Function>
  static Function entry(const char* name) {
    void* function = nullptr;
    require_cuda(
        cudaGetDriverEntryPointByVersion(name, &function, CUDART_VERSION, cudaEnableDefault));
    if (function == nullptr) fail("the driver lacks ", name);
    return reinterpret_cast<Function>(function);
  }

  static void require_driver(CUresult result) {
    if (result != CUDA_SUCCESS) fail("the driver returned ", static_cast<int>(result));
  }

  CUgreenCtx context_ = nullptr;
  CUstream stream_ = nullptr;
  CUresult (*destroy_context_)(CUgreenCtx) = nullptr;
};

}  // namespace ixa_test
