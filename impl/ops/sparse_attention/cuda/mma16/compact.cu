// The kernel for 16 heads where a multiprocessor has 100 KiB of shared memory.
#include "impl/ops/sparse_attention/cuda/mma16/instances.cuh"

namespace ixa::cuda::sparse_attention {

TiledKernel mma16_compact_kernel(const Device& device, const TileContents& contents) {
  return mma16::describe_with_cp_async<true>(device, contents);
}

}  // namespace ixa::cuda::sparse_attention
