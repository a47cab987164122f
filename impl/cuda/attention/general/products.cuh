// Products of fp32 pieces on tensor cores.
//
// A number is split into its first 11 bits, which tf32 holds, and the rest. Three products of such
// parts give a product to 2^-19 at worst. Tensor cores round their sums toward zero, so they sum
// one piece only, and ordinary additions join the pieces.
//
// Warp w takes all of the rows, and columns 8 w + 32 j onward for each octet j of a piece's width.
// A lane holds them as in mma.cuh.
#pragma once

#include "impl/cuda/attention/general/block.cuh"
#include "impl/cuda/attention/panels.cuh"

namespace ixa::cuda::general {

inline constexpr int kOctets = kWidth / kWarps / 8;
inline constexpr int kOctetStep = 8 * kWarps;
inline constexpr int kStepDepth = 8;

template <int kSlabs>
using Products = float[kSlabs][kOctets][4];

// d += a * b. With g = lane / 4 and t = lane % 4, a lane holds (g, t), (g + 8, t), (g, t + 4) and
// (g + 8, t + 4) of the 16 x 8 `a`, and rows t and t + 4 of column g of the 8 x 8 `b`.
__device__ __forceinline__ void mma_tf32(float (&d)[4], const uint32_t (&a)[4],
                                         const uint32_t (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// The low part of a number that is not finite is NaN.
template <int kCount>
struct SplitOperand {
  uint32_t high[kCount];
  uint32_t low[kCount];

  __device__ __forceinline__ void set(int i, uint32_t bits) {
    high[i] = bits & 0xffffe000;
    low[i] = __float_as_uint(__uint_as_float(bits) - __uint_as_float(high[i]));
  }
};

// Q K^T, or with kOfValues P V, for one piece.
template <int kSlabs, bool kOfValues>
class PieceProduct {
 public:
  // Only the first `width` columns matter.
  __device__ __forceinline__ PieceProduct(const float* left, const float* right, int width)
      : left_(left), right_(right + threadIdx.x / kWarp * 8 * kColumnStride), width_(width) {}

  __device__ __forceinline__ void add_to(Products<kSlabs>& sums) const {
    Products<kSlabs> products = {};
    if (width_ > 3 * kOctetStep) {
      multiply<4>(products);
    } else if (width_ > 2 * kOctetStep) {
      multiply<3>(products);
    } else {
      multiply<2>(products);
    }
    if (__any_sync(kAllLanes, !is_finite(products))) [[unlikely]] {
      multiply_carefully(products);
    }
    for_each([&](int slab, int j, int i) { sums[slab][j][i] += products[slab][j][i]; });
  }

 private:
  static constexpr int kLeftStride = kOfValues ? kWeightStride : kKeyStride;
  static constexpr int kColumnStride = kOfValues ? 1 : kKeyStride;  // These two are of `right`.
  static constexpr int kDepthStride = kOfValues ? kValueStride : 1;

  template <int kCount = kOctets, typename Visit>
  __device__ __forceinline__ static void for_each_octet(Visit visit) {
#pragma unroll
    for (int i = 0; i < kCount * kSlabs; ++i) visit(i % kSlabs, i / kSlabs);
  }
  template <typename Visit>
  __device__ __forceinline__ static void for_each(Visit visit) {
    for_each_octet([&](int slab, int j) {
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(slab, j, i);
    });
  }

  // With kScrubs, the numbers of `right` that are not finite count as 0.
  template <int kCount, bool kScrubs = false>
  __device__ __forceinline__ void multiply(Products<kSlabs>& products) const {
    const int lane = fresh_lane_id();
    uint32_t left = shared_address(left_ + lane % 16 * kLeftStride + lane / 16 * 4);
    const float* right = right_ + lane / 4 * kColumnStride + lane % 4 * kDepthStride;
#pragma unroll(kScrubs ? 1 : kDepth / kStepDepth)
    for (int done = 0; done < kDepth; done += kStepDepth) {
      SplitOperand<4> a[kSlabs];
      SplitOperand<2> b[kCount];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        uint32_t bits[4];
        load_matrices(bits, left + 16 * slab * kLeftStride * sizeof(float));
#pragma unroll
        for (int i = 0; i < 4; ++i) a[slab].set(i, bits[i]);
      }
#pragma unroll
      for (int i = 0; i < 2 * kCount; ++i) {
        const float x = right[i / 2 * kOctetStep * kColumnStride + i % 2 * 4 * kDepthStride];
        b[i / 2].set(i % 2, kScrubs && !isfinite(x) ? 0 : __float_as_uint(x));
      }
      for_each_octet<kCount>(
          [&](int slab, int j) { mma_tf32(products[slab][j], a[slab].high, b[j].high); });
      for_each_octet<kCount>(
          [&](int slab, int j) { mma_tf32(products[slab][j], a[slab].low, b[j].high); });
      for_each_octet<kCount>(
          [&](int slab, int j) { mma_tf32(products[slab][j], a[slab].high, b[j].low); });
      left += kStepDepth * sizeof(float);
      right += kStepDepth * kDepthStride;
    }
  }

  // A number of `right` that is not finite spoils its column in every row, so one row tells.
  __device__ __forceinline__ static bool is_finite(const Products<kSlabs>& products) {
    const auto pair = [&](int j) { return products[0][j][0] + products[0][j][1]; };
    static_assert(kOctets == 4);
    return isfinite((pair(0) + pair(1)) + (pair(2) + pair(3)));
  }

  // Gives such numbers only to the rows that see them. The others get the bytes that they would
  // with finite numbers.
  __device__ __forceinline__ void multiply_carefully(Products<kSlabs>& products) const {
    memset(products, 0, sizeof products);
    multiply<kOctets, true>(products);
    const int lane = fresh_lane_id();
#pragma unroll 1
    for (int k = 0; k < kDepth; ++k) {
      for_each([&](int slab, int j, int i) {
        const float a = left_[(16 * slab + lane / 4 + 8 * half_of(i)) * kLeftStride + k];
        const float b =
            right_[(j * kOctetStep + lane % 4 * 2 + i % 2) * kColumnStride + k * kDepthStride];
        const bool is_hidden = kOfValues && __float_as_uint(a) == kHiddenBits;
        if (!isfinite(b) && !is_hidden) products[slab][j][i] += a * b;
      });
    }
  }

  const float* left_;
  const float* right_;  // At the warp's first column.
  int width_;
};

// Writes a warp's products to their rows and columns.
template <int kSlabs>
__device__ __forceinline__ void store_products(const Products<kSlabs>& products,
                                               float (*rows)[kWeightStride]) {
  const int lane = fresh_lane_id();
  float* first = &rows[lane / 4][threadIdx.x / kWarp * 8 + lane % 4 * 2];
#pragma unroll
  for (int i = 0; i < 2 * kSlabs; ++i) {
#pragma unroll
    for (int j = 0; j < kOctets; ++j) {
      const float* pair = &products[i / 2][j][i % 2 * 2];
      *reinterpret_cast<float2*>(first + 8 * i * kWeightStride + j * kOctetStep) = {pair[0],
                                                                                    pair[1]};
    }
  }
}

}  // namespace ixa::cuda::general
