// Decodes rows of any format into the 16-bit operands of tensor cores, eight numbers (an octet) at
// a time. Each code times its scale is rounded once.
#pragma once

#include "impl/cuda/ptx/copy.cuh"
#include "impl/cuda/tiles/fp8.cuh"
#include "impl/formats/codec.h"

namespace ixa::cuda {

// Eight fp4 codes as the fp8 codes of the same numbers.
__device__ __forceinline__ uint2 fp4_as_fp8(uint32_t codes) {
  constexpr uint32_t kSmall = 0x3c383000;  // 0, 0.5, 1 and 1.5
  constexpr uint32_t kLarge = 0x4c484440;  // 2, 3, 4 and 6
  constexpr uint32_t kSigns = 0x80808080;
  const uint32_t magnitudes = codes & 0x77777777;
  return {
      __byte_perm(kSmall, kLarge, magnitudes) | (__byte_perm(codes << 4, codes, 0x5140) & kSigns),
      __byte_perm(kSmall, kLarge, magnitudes >> 16) |
          (__byte_perm(codes << 4, codes, 0x7362) & kSigns)};
}

template <Widening kWidening>
__device__ __forceinline__ float from_fp8(uint32_t code) {
  if constexpr (kWidening == Widening::kSoftware) return ixa::from_fp8(code);
  return unpack_pair<DType::kF16>(widen_adjacent<kWidening>(code).x).x;
}

// NaN codes give NaN, with either widening.
template <DType kType, Widening kWidening>
__device__ __forceinline__ uint4 decode_fp8(uint2 codes, float scale) {
  if constexpr (kWidening == Widening::kSoftware) {
    NanWatch watch;
    watch.see(codes.x);
    watch.see(codes.y);
    scale = watch.any() ? NAN : scale * widening_factor(kWidening);
  }
  return widen_scaled<kType, kWidening>(codes.x, codes.y, scale);
}

// The same in fewer instructions, for a scale that is exact in bf16, as the codes are.
__device__ __forceinline__ uint4 widen_to_bf16(uint2 codes, float scale) {
  const auto upper_halves = [](float low, float high) {
    return bits_as<__nv_bfloat162>(
        __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632));
  };
  const auto scaled = [&](uint32_t pair) {
    const float2 x = unpack_pair<DType::kF16>(pair);
    return bits_as<uint32_t>(__hmul2(upper_halves(x.x, x.y), upper_halves(scale, scale)));
  };
  const uint2 a = widen_adjacent<Widening::kHardware>(codes.x);
  const uint2 b = widen_adjacent<Widening::kHardware>(codes.y);
  return {scaled(a.x), scaled(a.y), scaled(b.x), scaled(b.y)};
}

template <DType kType>
__device__ __forceinline__ uint4 decode_bf16(uint4 x) {
  return {bf16_pair_as<kType>(x.x), bf16_pair_as<kType>(x.y), bf16_pair_as<kType>(x.z),
          bf16_pair_as<kType>(x.w)};
}

// How a quantised row is staged in shared memory: its data, and then any scales from a plane. fp4
// codes end where fp8 codes would, so that widening in place never overtakes its reads.
struct StagedOffsets {
  int first;   // Of the data.
  int scales;  // These two count from the same origin as `first`.
  int plain;
  int end;

  IXA_INLINE static constexpr StagedOffsets of(const Format& format) {
    const int first = format.coded_dims - format.code_bytes();
    return {first, first + (format.planes ? format.data_bytes() : format.code_bytes()),
            first + format.plain_offset(), first + format.bytes()};
  }
};

// A lane's kOctets adjacent octets of a staged row, as they were read. Some lanes share a row, and
// between them read kSpan dims at a time.
template <Format kFormat, int kOctets, int kSpan>
struct StagedOctets {
  uint4 words[kOctets];
  float scale = 1;  // A scale of one byte is kept as its bits.
  bool coded = true;

  // The dims from span_dim + lane_dim, of which the first is a constant. at(fixed, varying) gives
  // the shared address of staged byte fixed + varying.
  template <typename At>
  __device__ __forceinline__ void read(At at, int span_dim, int lane_dim) {
    constexpr Format kRow = kFormat;
    constexpr StagedOffsets kOffsets = StagedOffsets::of(kRow);
    constexpr int kBytes = kOctets * bits_of(kRow.code);
    coded = span_dim + kSpan <= kRow.coded_dims ||
            (span_dim < kRow.coded_dims &&
             (kRow.plain_dims == 0 || span_dim + lane_dim < kRow.coded_dims));
    if (!coded) {
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        words[i] = load16_shared(
            at(kOffsets.plain + 2 * (span_dim - kRow.coded_dims), 2 * lane_dim + 16 * i));
      }
      return;
    }
    constexpr int kCodesInByte = 8 / bits_of(kRow.code);
    const uint32_t codes = at(kOffsets.first + span_dim / kCodesInByte, lane_dim / kCodesInByte);
    if constexpr (kBytes == 16) words[0] = load16_shared(codes);
    if constexpr (kBytes == 8) {
      const uint2 pair = load8_shared(codes);
      words[0] = {pair.x, pair.y};
    }
    if constexpr (kBytes == 4) words[0] = {load4_shared(codes)};
    if constexpr (kRow.scale != Scale::kNone) {
      constexpr int kSize = size_of(kRow.scale);
      const uint32_t place = at(kOffsets.scales + span_dim / kRow.group * kSize,
                                kRow.group >= kSpan ? 0 : lane_dim / kRow.group * kSize);
      scale = __uint_as_float(kSize == 4 ? load4_shared(place) : load1_shared(place));
    }
  }

  template <DType kType, Widening kWidening>
  __device__ __forceinline__ uint4 decode(int i) const {
    constexpr Format kRow = kFormat;
    if (!coded) return decode_bf16<kType>(words[i]);
    float factor = scale;
    if constexpr (kRow.scale == Scale::kE8m0) {
      // e8m0's 2^-127 becomes 0. Its NaN becomes inf, and then NaN again.
      factor = __uint_as_float(__float_as_uint(scale) << 23);
      factor = fmaf(factor, 0, factor);
    }
    if constexpr (kRow.scale == Scale::kFp8) factor = from_fp8<kWidening>(__float_as_uint(scale));
    const uint4& x = words[0];
    const uint2 codes = kRow.code == Code::kFp4 ? fp4_as_fp8(i == 0 ? x.x : x.y)
                        : i == 0                ? uint2{x.x, x.y}
                                                : uint2{x.z, x.w};
    if constexpr (kRow.scale != Scale::kF32 && kType == DType::kBF16 &&
                  kWidening == Widening::kHardware) {
      return widen_to_bf16(codes, factor);
    } else {
      return decode_fp8<kType, kWidening>(codes, factor);
    }
  }
};

}  // namespace ixa::cuda
