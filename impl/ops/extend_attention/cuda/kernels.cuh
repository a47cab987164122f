// The kernels that work through a plan's items.
#pragma once

#include <array>

#include "impl/ops/extend_attention/cuda/plan.cuh"

namespace ixa::cuda::extend_attention {

struct ExtendKernel {
  Tiling tiling = {};
  int columns = 0;  // The most that it takes of a value. A wider one is attended in pieces.
  void (*enqueue)(const Call& call, const ExtendAttentionParams& p, const Plan& plan) = nullptr;

  explicit operator bool() const { return enqueue != nullptr; }
};

// For any size, alignment and dtype.
ExtendKernel general_extend_kernel(const Device& device, const ExtendAttentionParams& p);
// Those that it chooses among.
std::array<ExtendKernel, 2> general_extend_kernels(const Device& device);
// False unless the dtype is of 16 bits, and one of their shapes holds the keys.
ExtendKernel mma_extend_kernel(const Device& device, const ExtendAttentionParams& p);
ExtendKernel wgmma_extend_kernel(const Device& device, const ExtendAttentionParams& p);

// The kernel of the first shape that holds a head once padded. Kernel<dtype, Shape> has enqueue()
// and kSharedBytes, and runs up to kBlocksEach blocks on a multiprocessor.
template <template <DType, typename> typename Kernel, int kBlocksEach, typename Shape,
          typename... Others>
ExtendKernel kernel_among(const Device& device, const ExtendAttentionParams& p) {
  // No warp's registers hold more columns, so a wider shape would also repeat the key product.
  constexpr int kWarpColumns = 256;
  const bool holds_values = smaller(p.value_dim, kWarpColumns) <= Shape::kValueDim;
  if (p.dim <= Shape::kDim && holds_values && p.query.dtype != DType::kF32) {
    const int blocks = larger(
        smaller(kBlocksEach, device.blocks_that_fit(Kernel<DType::kBF16, Shape>::kSharedBytes)), 1);
    return {{Shape::kRows, Shape::kKeys, blocks * device.multiprocessors},
            Shape::kValueDim,
            p.query.dtype == DType::kBF16 ? Kernel<DType::kBF16, Shape>::enqueue
                                          : Kernel<DType::kF16, Shape>::enqueue};
  }
  if constexpr (sizeof...(Others) > 0)
    return kernel_among<Kernel, kBlocksEach, Others...>(device, p);
  return {};
}

}  // namespace ixa::cuda::extend_attention
