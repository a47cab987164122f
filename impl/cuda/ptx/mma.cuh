// Warp-wide tensor-core products of bf16 or fp16, summed in fp32.
//
// With g = lane / 4 and c = 2 * (lane % 4), a lane holds:
//   a[0..3]  of 16 x 16: rows g, g + 8, g, g + 8, each a pair from columns c, c, c + 8, c + 8
//   b[0..1]  of 16 x 8:  column g, pairs from rows c and c + 8
//   d[0..3]  of 16 x 8:  (g, c), (g, c + 1), (g + 8, c), (g + 8, c + 1)
#pragma once

#include "impl/core/numbers.h"

namespace ixa::cuda {

// Two floats as a pair of kType, `low` first.
template <DType kType>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  if constexpr (kType == DType::kBF16) return bits_as<uint32_t>(__floats2bfloat162_rn(low, high));
  return bits_as<uint32_t>(__floats2half2_rn(low, high));
}

template <DType kType>
__device__ __forceinline__ float2 unpack_pair(uint32_t pair) {
  if constexpr (kType == DType::kBF16) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
  return __half22float2(bits_as<__half2>(pair));
}

template <DType kType>
__device__ __forceinline__ uint32_t bf16_pair_as(uint32_t pair) {
  if constexpr (kType == DType::kBF16) return pair;
  const float2 x = unpack_pair<DType::kBF16>(pair);
  return pack_pair<kType>(x.x, x.y);
}

// Elements i and i + 1 of an aligned row of kType.
template <DType kType>
__device__ __forceinline__ void store_pair(std::byte* row, int i, float low, float high) {
  if constexpr (kType == DType::kF32) {
    store(row + 4 * i, float2{low, high});
  } else {
    store(row + 2 * i, pack_pair<kType>(low, high));
  }
}

template <DType kType>
__device__ __forceinline__ void store_quad(std::byte* row, int i, float4 x) {
  if constexpr (kType == DType::kF32) {
    store(row + 4 * i, x);
  } else {
    store(row + 2 * i, uint2{pack_pair<kType>(x.x, x.y), pack_pair<kType>(x.z, x.w)});
  }
}

__device__ __forceinline__ void store_quad(std::byte* row, DType dtype, int i, float4 x) {
  if (dtype == DType::kF32) return store_quad<DType::kF32>(row, i, x);
  dtype == DType::kBF16 ? store_quad<DType::kBF16>(row, i, x) : store_quad<DType::kF16>(row, i, x);
}

using Accumulator = float[4];

// Columns 8i..8i + 7 of a wider accumulator.
template <int kCount>
__device__ __forceinline__ Accumulator& tile_of(float (&fragment)[kCount], int i) {
  return reinterpret_cast<Accumulator*>(fragment)[i];
}

// Columns 16i..16i + 15 of an accumulator, as the first operand of the next product.
template <DType kType, int kCount>
__device__ __forceinline__ void pack_operand(uint32_t (&a)[4], const float (&fragment)[kCount],
                                             int i) {
#pragma unroll
  for (int j = 0; j < 4; ++j)
    a[j] = pack_pair<kType>(fragment[8 * i + 2 * j], fragment[8 * i + 2 * j + 1]);
}

// d += a * b
template <DType kType>
__device__ __forceinline__ void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
#define IXA_MMA(type)                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kType == DType::kBF16) {
    IXA_MMA("bf16");
  } else {
    IXA_MMA("f16");
  }
#undef IXA_MMA
}

// Loads four 8 x 8 matrices. Lane i gives the shared address of row i % 8 of matrix i / 8.
__device__ __forceinline__ void load_matrices(uint32_t (&m)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row)
               : "memory");
}

__device__ __forceinline__ void load_matrices_transposed(uint32_t (&m)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row)
               : "memory");
}

}  // namespace ixa::cuda
