// The CUDA runtime as host code sees it, without its headers. A failure throws Error.
#pragma once

#include <string>

#include "impl/core/call.h"

namespace ixa::cuda {

struct Gpu {
  Device device;
  std::string name;
  uint64_t* default_faults = nullptr;
};

// Loads every kernel of the GPU's tier, so that no later call has to.
Gpu open_gpu(int id, Tier cap);

// Makes a GPU current for a scope, then restores what was. It does nothing for the CPU.
class CurrentDevice {
 public:
  explicit CurrentDevice(const Device& device) {
    if (device.is_cuda()) enter(device.id);
  }
  ~CurrentDevice() {
    if (switched_) leave();
  }
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;

 private:
  void enter(int id);
  void leave();

  [[maybe_unused]] void* previous_ = nullptr;  // Unused in a build without CUDA.
  bool switched_ = false;
};

// These act on the current GPU.
void* allocate(int64_t bytes);
void release(void* data);
void copy(void* to, const void* from, int64_t bytes, void* stream);
// Where the GPU sees a byte of pinned host memory, or null for any other address.
std::byte* pinned_address(const void* host);
void* create_stream();
void wait_for_stream(void* stream);
void destroy_stream(void* stream);
// Moves the default fault record to the host, once `stream` has finished.
void take_default_faults(uint64_t* record, void* stream);

// A function of the driver, which the library does not link.
void* driver_function(const char* name);

}  // namespace ixa::cuda
