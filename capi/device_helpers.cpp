// Memory and streams for programs that have no CUDA toolkit.
#include <cstdlib>
#include <new>

#include "capi/barrier.h"
#include "capi/context.h"
#include "capi/signature.h"
#include "impl/cuda/runtime/runtime.h"

using namespace ixa;        // NOLINT(google-build-using-namespace)
using namespace ixa::capi;  // NOLINT(google-build-using-namespace)

namespace {

constexpr int64_t kMaxBytes = int64_t{1} << 62;

// Runs `on_gpu` with the context's GPU current, or else `on_cpu`.
template <typename OnGpu, typename OnCpu>
void on_device(const ixa_context* context, OnGpu on_gpu, OnCpu on_cpu) {
  const Device& device = checked(context).device;
  if (!device.is_cuda()) return on_cpu();
  const cuda::CurrentDevice current(device);
  on_gpu();
}

}  // namespace

ixa_status ixa_device_allocate(const ixa_context* context, int64_t bytes, void** data) {
  return guarded("device_allocate", [&] {
    require(data != nullptr, "data: expected somewhere to put the address, got NULL");
    *data = nullptr;
    const int64_t size = larger<int64_t>(bounded("bytes", bytes, 0, kMaxBytes), 1);
    on_device(
        context, [&] { *data = cuda::allocate(size); },
        [&] {
          if (posix_memalign(data, kWorkspaceAlignment, size) != 0) throw std::bad_alloc();
        });
  });
}

ixa_status ixa_device_free(const ixa_context* context, void* data) {
  return guarded("device_free", [&] {
    on_device(
        context, [&] { cuda::release(data); }, [&] { std::free(data); });
  });
}

ixa_status ixa_device_copy(const ixa_context* context, void* to, const void* from, int64_t bytes,
                           void* stream) {
  return guarded("device_copy", [&] {
    if (bounded("bytes", bytes, 0, kMaxBytes) == 0) return;
    require(to != nullptr, "to: expected an address, got NULL");
    require(from != nullptr, "from: expected an address, got NULL");
    on_device(
        context, [&] { cuda::copy(to, from, bytes, stream); }, [&] { memmove(to, from, bytes); });
  });
}

ixa_status ixa_stream_create(const ixa_context* context, void** stream) {
  return guarded("stream_create", [&] {
    require(stream != nullptr, "stream: expected somewhere to put it, got NULL");
    *stream = nullptr;
    on_device(
        context, [&] { *stream = cuda::create_stream(); }, [] {});
  });
}

ixa_status ixa_stream_wait(const ixa_context* context, void* stream) {
  return guarded("stream_wait", [&] {
    on_device(
        context, [&] { cuda::wait_for_stream(stream); }, [] {});
  });
}

ixa_status ixa_stream_destroy(const ixa_context* context, void* stream) {
  return guarded("stream_destroy", [&] {
    on_device(
        context, [&] { cuda::destroy_stream(stream); }, [] {});
  });
}
