// The last stage of a store: the runs of a team into codes and scales, in any quantised format.
#pragma once

#include <cuda_fp8.h>

#include "impl/cuda/rows/runs.cuh"
#include "impl/cuda/rows/teams.cuh"
#include "impl/formats/codec.h"

namespace ixa::cuda {

struct Encoder {
  Format format;
  ScaleFormat rounding;
  bool fp8_instruction;  // Device::has_fp8_conversion(). Software gives the same codes.

  // Stores the first `count` numbers of a run that starts at number `first` of the row `to`, and
  // returns their scale. A null `to.scales` stores no scale. The whole team calls it, and a member
  // with nothing to store passes a count of 0 or less. An aligned run is stored whole.
  template <typename Team>
  __device__ __forceinline__ float store_run(const float (&x)[Team::kCount], int first, int count,
                                             OutStoredRow to) const {
    const float scale = group_scale_of<Team>(x, count);
    const int group = first >> group_shift(format);
    if (count > 0 && to.scales != nullptr && group << group_shift(format) == first) {
      if (Team::kAligned && format.scale == Scale::kF32) {
        store(to.scales + 4 * group, scale);
      } else {
        store_scale(format.scale, to.scales, group, scale);
      }
      if (first + format.group >= format.coded_dims)
        clear_scale_padding(format, group + 1, to.scales);
    }
    if (format.code == Code::kFp4) {
      store_bytes<Team>(to.data + first / 2, fp4_codes<Team>(x, scale),
                        first % 2 == 0 ? (count + 1) / 2 : 0);
    } else {
      store_bytes<Team>(to.data + first, fp8_codes(x, scale), count);
    }
    return scale;
  }

 private:
  template <typename Team>
  __device__ __forceinline__ float group_scale_of(const float (&x)[Team::kCount], int count) const {
    if (format.scale == Scale::kNone) return 1;
    float own = 0;
#pragma unroll
    for (int i = 0; i < Team::kCount; ++i) {
      // NaN is the largest, as in magnitude_bits.
      if (Team::kAligned || i < count)
        asm("max.NaN.f32 %0, %0, %1;" : "+f"(own) : "f"(fabsf(x[i])));
    }
    uint32_t largest = count > 0 ? __float_as_uint(own) : 0;
    const int members = ceil_div(format.group, Team::kCount);
    if (Team::kModel && Team::size() == kWarp && members == kWarp) {
      largest = __reduce_max_sync(kAllLanes, largest);
    } else {
      for_each_distance<Team>(min(members, Team::size()), [&](int distance) {
        largest = max(largest, Team::across(distance, largest));
      });
    }
    return choose_scale(format, largest, rounding);
  }

  // In words, since the compiler would keep bytes in a register each where the two ways meet.
  template <int kCount>
  __device__ __forceinline__ auto fp8_codes(const float (&x)[kCount], float scale) const {
    constexpr int kInWord = smaller(kCount, 4);
    Packed<Unsigned<kInWord>, kCount / kInWord> words = {};
    const float inverse = 1 / scale;
#if __CUDA_ARCH__ >= 890
    if constexpr (kCount > 1) {
      if (fp8_instruction) {
#pragma unroll
        for (int i = 0; i < kCount; i += 2) {
          const uint32_t pair = __nv_cvt_float2_to_fp8x2({x[i] * inverse, x[i + 1] * inverse},
                                                         __NV_SATFINITE, __NV_E4M3);
          words.item[i / kInWord] |= pair << i % kInWord * 8;
        }
        return words;
      }
    }
#endif
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      words.item[i / kInWord] |= uint32_t{to_fp8(__fmul_rn(x[i], inverse))} << i % kInWord * 8;
    }
    return words;
  }

  // The low four bits of the result are to_fp4(unscaled(x)), in a third of its instructions.
  __device__ __forceinline__ static uint32_t fp4_code(float x, float scale, float inverse) {
    // One step on the remainder makes this the rounded quotient, where the inverse is not exact.
    const float near = __fmul_rn(fabsf(x), inverse);
    const float y = fminf(fmaf(fmaf(-near, scale, fabsf(x)), inverse, near), kFp4Max);
    // With 2^e the binade of max(y, 1), adding 2^(e + 22) rounds y to steps of 2^(e - 1), counted
    // in the low bits. The code is that count plus 2e, and the 3 cancels the exponent's bias
    // mod 16.
    const float binade = __uint_as_float(__float_as_uint(fmaxf(y, 1)) & kF32InfinityBits);
    const uint32_t sum = __float_as_uint(fmaf(binade, 0x1p22F + 3, y));
    return (sum + (sum >> 22)) | (__float_as_uint(x) >> 28 & 8);
  }

  template <typename Team>
  __device__ __forceinline__ static auto fp4_codes(const float (&x)[Team::kCount], float scale) {
    constexpr int kInWord = smaller(Team::kCount, 8);
    const float inverse = 1 / scale;
    uint32_t words[Team::kCount / kInWord] = {};
#pragma unroll
    for (int i = 0; i < Team::kCount; ++i) {
      words[i / kInWord] = __funnelshift_r(words[i / kInWord], fp4_code(x[i], scale, inverse), 4);
    }
#pragma unroll
    for (uint32_t& word : words) {
      word = (isnan(scale) ? 0x77777777 : word) >> (32 - 4 * kInWord);
    }
    if constexpr (Team::kCount == 1) words[0] |= Team::across(1, words[0]) << 4;
    Packed<uint8_t, (Team::kCount + 1) / 2> bytes;
    memcpy(&bytes, words, sizeof bytes);
    return bytes;
  }

  template <typename Team, typename Codes>
  __device__ __forceinline__ static void store_bytes(std::byte* to, Codes codes, int count) {
    if constexpr (Team::kAligned) {
      if (count > 0) store(to, codes);
    } else {
      constexpr int kBytes = sizeof codes;
      const auto bytes = bits_as<Packed<uint8_t, kBytes>>(codes);
#pragma unroll
      for (int i = 0; i < kBytes; ++i) {
        if (i < count) store(to + i, bytes.item[i]);
      }
    }
  }
};

}  // namespace ixa::cuda
