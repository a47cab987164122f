// The mma.sync kernel for 16 heads with Hopper's bulk copies.
#include "impl/ops/sparse_attention/cuda/heads16/bulk_loader.cuh"
#include "impl/ops/sparse_attention/cuda/mma16/instances.cuh"

namespace ixa::cuda::sparse_attention {

TiledKernel mma16_bulk_kernel(const TileContents& contents) {
  return mma16::Instances<heads16::BulkLoader, Widening::kHardware, false>::describe(contents);
}

}  // namespace ixa::cuda::sparse_attention
