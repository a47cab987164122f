// Pinned host memory as a tensor of a CUDA call.
#include "cases/kv_store.h"
#include "cases/metadata.h"
#include "cuda/graph.h"
#include "suite.h"

namespace ixa_test {
namespace {

// Moves one argument of a placed call to a pinned copy of its storage.
class Pinned {
 public:
  Pinned(Placed& placed, const std::string& name, DLDeviceType label)
      : tensor_(placed.call[name].tensor) {
    require_cuda(cudaMallocHost(reinterpret_cast<void**>(&storage_), tensor_.storage->size()));
    std::memcpy(storage_, tensor_.storage->data(), tensor_.storage->size());
    DLTensor& description = placed.call[name].description;
    description.data = storage_ + tensor_.origin;
    description.byte_offset = 0;
    description.device = {label, 0};
  }
  Pinned(const Pinned&) = delete;
  Pinned& operator=(const Pinned&) = delete;
  ~Pinned() { cudaFreeHost(storage_); }

  Tensor contents() const {
    Tensor copy = tensor_;
    copy.storage = std::make_shared<Bytes>(storage_, storage_ + tensor_.storage->size());
    return copy;
  }

 private:
  Tensor tensor_;
  uint8_t* storage_ = nullptr;
};

TEST_ON(kCuda, GatherRows, SourcesMayBePinnedInAGraph) {
  Maker make;
  Gather c;
  c.indices = ints({4, -1, 0, 4});
  c.add(make, kU8, {5, 656});
  c.add(make, kF32, {7, 3});
  for (const DLDeviceType label : {kDLCPU, kDLCUDAHost}) {
    Placed placed(device, c);
    const Pinned source(placed, "sources", label);
    const Graph graph(device.stream(), [&] { placed.enqueue(device.stream()); });
    graph.replay();
    require_right(c, placed.collect());
  }
}

TEST_ON(kCuda, KvStore, TheCacheMayBePinned) {
  Maker make;
  const KvStore c(make, {.tokens = 5});
  Placed placed(device, c);
  const Pinned cache(placed, "cache", kDLCUDAHost);
  placed.enqueue(device.stream());
  device.wait();
  require_same_bytes("cache", cache.contents(), check(device, c)[c.cache]);
}

TEST_ON(kCuda, KvLoad, TheCacheMayBePinned) {
  Maker make;
  for (const ixa_cache_format format : kCacheFormats) {
    const KvLoad c(make, {.tokens = 5, .cache_format = format});
    Placed placed(device, c);
    const Pinned cache(placed, "cache", kDLCPU);
    require_right(c, placed.finish());
  }
}

TEST_ON(kCuda, KvStore, OtherHostMemoryIsRefused) {
  Maker make;
  const KvStore c(make, {.tokens = 5});
  Placed placed(device, c);
  DLTensor& cache = placed.call["cache"].description;
  cache.data = c.cache.at();
  cache.byte_offset = 0;
  cache.device = {kDLCUDAHost, 0};
  placed.require_refusal(IXA_INVALID_ARGUMENT,
                         "cache: expected a tensor on device cuda:0 or in pinned host memory");
  const Pinned latent(placed, "latent", kDLCUDAHost);
  placed.require_refusal(IXA_INVALID_ARGUMENT, "latent: expected a tensor on device cuda:0, got");
}

}  // namespace
}  // namespace ixa_test
