// The kernels that work through a plan's items.
#pragma once

#include "impl/ops/extend_attention/cuda/plan.cuh"

namespace ixa::cuda::extend_attention {

struct ExtendKernel {
  Tiling tiling = {};
  void (*enqueue)(const Call& call, const ExtendAttentionParams& p, const Plan& plan) = nullptr;

  explicit operator bool() const { return enqueue != nullptr; }
};

// For any size, alignment and dtype.
ExtendKernel general_extend_kernel(const Device& device, const ExtendAttentionParams& p);
// False unless the dtype and head sizes are among those tuned for.
ExtendKernel mma_extend_kernel(const Device& device, const ExtendAttentionParams& p);
ExtendKernel sm90_extend_kernel(const Device& device, const ExtendAttentionParams& p);

// Kernel<dtype, Shape> has enqueue(), and runs kBlocksEach blocks on a multiprocessor.
template <template <DType, typename> typename Kernel, int kBlocksEach, typename Shape,
          typename... Others>
ExtendKernel kernel_among(const Device& device, const ExtendAttentionParams& p) {
  if (p.dim == Shape::kDim && p.value_dim == Shape::kValueDim && p.query.dtype != DType::kF32) {
    return {{Shape::kRows, Shape::kKeys, kBlocksEach * device.multiprocessors},
            p.query.dtype == DType::kBF16 ? Kernel<DType::kBF16, Shape>::enqueue
                                          : Kernel<DType::kF16, Shape>::enqueue};
  }
  if constexpr (sizeof...(Others) > 0)
    return kernel_among<Kernel, kBlocksEach, Others...>(device, p);
  return {};
}

}  // namespace ixa::cuda::extend_attention
