// A build without CUDA opens no GPU, so only open_gpu is ever reached.
#include "impl/core/error.h"
#include "impl/cuda/runtime/runtime.h"

namespace ixa::cuda {
namespace {

[[noreturn]] void refuse() {
  fail(Status::kDeviceUnavailable, "CUDA is unavailable: this library was built without it");
}

}  // namespace

// NOLINTBEGIN(readability-named-parameter, readability-convert-member-functions-to-static)
Gpu open_gpu(int, Tier) { refuse(); }
void CurrentDevice::enter(int) { refuse(); }
void CurrentDevice::leave() {}
void* allocate(int64_t) { refuse(); }
void release(void*) { refuse(); }
void copy(void*, const void*, int64_t, void*) { refuse(); }
std::byte* pinned_address(const void*) { refuse(); }
void* create_stream() { refuse(); }
void wait_for_stream(void*) { refuse(); }
void destroy_stream(void*) { refuse(); }
void take_default_faults(uint64_t*, void*) { refuse(); }
// NOLINTEND(readability-named-parameter, readability-convert-member-functions-to-static)

}  // namespace ixa::cuda
