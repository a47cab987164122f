#include "impl/ops/sparse_attention/cuda/mma16/instances.cuh"

namespace ixa::cuda::sparse_attention {

TiledKernel mma16_kernel(const Device& device, const TileContents& contents) {
  return mma16::describe_with_cp_async<false>(device, contents);
}

}  // namespace ixa::cuda::sparse_attention
