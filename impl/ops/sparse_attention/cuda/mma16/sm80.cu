#include "impl/ops/sparse_attention/cuda/mma16/kernel.cuh"

namespace ixa::cuda::sparse_attention {

TiledKernel mma_kernel(DType cache) {
  if (cache == DType::kFp8) return describe_mma_kernel<MmaShape<DType::kFp8>>();
  return cache == DType::kBF16 ? describe_mma_kernel<MmaShape<DType::kBF16>>()
                               : describe_mma_kernel<MmaShape<DType::kF16>>();
}

}  // namespace ixa::cuda::sparse_attention
