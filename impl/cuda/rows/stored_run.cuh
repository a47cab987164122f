// Reads a KV cache's rows back as floats, a run at a time.
#pragma once

#include "impl/cuda/rows/runs.cuh"
#include "impl/cuda/tiles/fp8.cuh"
#include "impl/formats/codec.h"

namespace ixa::cuda {

inline constexpr int kStoredRun = 8;  // 16 bytes of bf16.

// A run of a cache row and its scale, as they were loaded. Until then it is zeros. kF32 stands for
// every kind of float. Rows start at multiples of kAlignment, and so do their plain parts.
template <Code kCode, int kAlignment = kRunAlignment>
class StoredRun {
 public:
  static constexpr int kRun = kStoredRun;

  __device__ __forceinline__ void load(const Format& format, int plain_offset, StoredRow row,
                                       int first) {
    if (!kQuantised) {
      return run_.load<kAlignment>(row.data + first * size_of(format.dtype()), format.dtype());
    }
    if (is_plain(format, first)) {
      return run_.load_words<kRun / 2, kAlignment>(row.data + plain_offset +
                                                   2 * (first - format.coded_dims));
    }
    if (kCode == Code::kFp4) {
      run_.load_words<kRun / 8, kAlignment>(row.data + first / 2);
    } else {
      run_.load_words<kRun / 4, kAlignment>(row.data + first);
    }
    const int group = first >> group_shift(format);
    if (format.scale == Scale::kF32) {
      const std::byte* scale = row.scales + 4 * group;
      scale_ = kAlignment >= 4 ? ixa::load<uint32_t>(scale) : load_unaligned<uint32_t>(scale);
    }
    if (size_of(format.scale) == 1) scale_ = ixa::load<uint8_t>(row.scales + group);
  }

  __device__ __forceinline__ void convert(const Format& format, int first, float (&x)[kRun]) const {
    if (!kQuantised) return run_.convert(format.dtype(), x);
    if (is_plain(format, first)) return run_.convert(DType::kBF16, x);
    kCode == Code::kFp4 ? widen_fp4(x) : widen_fp8(x);
    const float scale = scale_from_bits(format.scale, scale_);
#pragma unroll
    for (float& number : x) number = __fmul_rn(number, scale);
  }

 private:
  static constexpr bool kQuantised = bits_of(kCode) <= 8;

  __device__ __forceinline__ static bool is_plain(const Format& format, int first) {
    return kCode == Code::kFp8 && first >= format.coded_dims;
  }

  // Shifted into an fp16, a code is worth 2^-14 of its value, subnormals included.
  __device__ __forceinline__ void widen_fp4(float (&x)[kRun]) const {
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i) {
      const uint32_t codes = run_.word(0) >> 4 * i;
      const float2 pair =
          unpack_pair<DType::kF16>((codes & 0x00070007) << 9 | (codes & 0x00080008) << 12);
      x[i] = pair.x * 0x1p14F;
      x[i + kRun / 2] = pair.y * 0x1p14F;
    }
  }

  __device__ __forceinline__ void widen_fp8(float (&x)[kRun]) const {
#pragma unroll
    for (int i = 0; i < kRun; i += 2) {
      const uint2 pairs = widen_adjacent<Widening::kSoftware>(run_.word(i / 4));
      const uint32_t shifted = i % 4 == 0 ? pairs.x : pairs.y;
      // Only a NaN code carries into the top bit of the exponent, which makes the fp16 NaN too.
      const float2 pair = unpack_pair<DType::kF16>(shifted | ((shifted + 0x00800080) & 0x40004000));
      x[i] = pair.x * widening_factor(Widening::kSoftware);
      x[i + 1] = pair.y * widening_factor(Widening::kSoftware);
    }
  }

  RawRun<kRun> run_;
  uint32_t scale_ = 0;
};

}  // namespace ixa::cuda
