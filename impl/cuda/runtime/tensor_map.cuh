// sm_90a: copies of boxes of a tensor into shared memory, swizzled for wgmma.
#pragma once

#include <cuda.h>

#include "impl/core/error.h"
#include "impl/cuda/ptx/hopper.cuh"
#include "impl/cuda/runtime/runtime.h"

namespace ixa::cuda {

struct MapAxis {
  int64_t count = 1;
  int64_t stride = 0;  // In bytes.
};

inline constexpr int kMapRowBytes = 128;

// Beside this, the tensor and its strides must be aligned to 16 bytes.
inline bool fits_tensor_map(MapAxis axis) {
  constexpr int64_t kStrideLimit = int64_t{1} << 40;
  const bool stride_fits = axis.stride >= kMapRowBytes && axis.stride < kStrideLimit;
  return axis.count == 1 || (axis.count > 1 && axis.count <= kInt32Max && stride_fits);
}

// Describes [pages, rows, row_bytes], to be copied 128 bytes of `box_rows` rows at a time. A kernel
// takes the result as a __grid_constant__ parameter.
inline CUtensorMap swizzled_rows_map(const std::byte* data, MapAxis rows, MapAxis pages,
                                     int box_rows, cuuint64_t row_bytes = kMapRowBytes) {
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      driver_function("cuTensorMapEncodeTiled"));
  const auto stride = [](MapAxis axis) -> cuuint64_t {
    return axis.count > 1 ? axis.stride : kMapRowBytes;
  };
  const cuuint64_t sizes[] = {row_bytes, static_cast<cuuint64_t>(rows.count),
                              static_cast<cuuint64_t>(pages.count)};
  const cuuint64_t strides[] = {stride(rows), stride(pages)};
  const cuuint32_t box[] = {kMapRowBytes, static_cast<cuuint32_t>(box_rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, const_cast<std::byte*>(data), sizes, strides,
             box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    fail(Status::kDeviceError, "CUDA failed at describing a tensor: error %d", int{result});
  }
  return map;
}

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies the box that starts at `byte` of `row` of `page`. What lies past an end arrives as zeros.
__device__ __forceinline__ void copy_box(uint32_t to, const CUtensorMap& map, int row, int page,
                                         Mbarrier& landed, L2Policy policy, int byte = 0) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%6, %2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(row), "r"(page), "r"(shared_address(&landed)), "l"(policy.bits), "r"(byte)
      : "memory");
}

}  // namespace ixa::cuda
