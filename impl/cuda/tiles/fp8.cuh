// Widening fp8 codes, four to a word, into pairs of fp16.
#pragma once

#include "impl/cuda/ptx/mma.cuh"

namespace ixa::cuda {

// kSoftware is a shift. It leaves every number widening_factor() times too small, and turns a NaN
// code into a finite number. kHardware is exact, and needs Device::has_fp8_conversion().
enum class Widening { kSoftware, kHardware };

__device__ __forceinline__ constexpr float widening_factor(Widening widening) {
  return widening == Widening::kSoftware ? 256 : 1;
}

// Codes kLow and kHigh of the word, each sign-extended to 16 bits.
template <int kLow, int kHigh>
__device__ __forceinline__ uint32_t spread_codes(uint32_t codes) {
  uint32_t pair;
  asm("prmt.b32 %0, %1, 0, %2;"
      : "=r"(pair)
      : "r"(codes), "n"(0x8080 + 0x11 * kLow + 0x1100 * kHigh));
  return pair;
}

template <int kLow, int kHigh>
__device__ __forceinline__ uint32_t shift_to_fp16(uint32_t codes) {
  return spread_codes<kLow, kHigh>(codes) << 7 & 0xbf80bf80;
}

// The pairs (0, 1) and (2, 3).
template <Widening kWidening>
__device__ __forceinline__ uint2 widen_adjacent(uint32_t codes) {
  if constexpr (kWidening == Widening::kSoftware) {
    return {shift_to_fp16<0, 1>(codes), shift_to_fp16<2, 3>(codes)};
  } else {
    uint2 pairs = {};
#if __CUDA_ARCH__ >= 890
    asm("{\n.reg .b16 low, high;\nmov.b32 {low, high}, %2;\n"
        "cvt.rn.f16x2.e4m3x2 %0, low;\ncvt.rn.f16x2.e4m3x2 %1, high;\n}"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(codes));
#else
    __trap();
#endif
    return pairs;
  }
}

// The pairs (0, 2) and (1, 3).
template <Widening kWidening>
__device__ __forceinline__ uint2 widen_alternate(uint32_t codes) {
  if constexpr (kWidening == Widening::kSoftware) {
    return {shift_to_fp16<0, 2>(codes), shift_to_fp16<1, 3>(codes)};
  } else {
    return widen_adjacent<kWidening>(__byte_perm(codes, 0, 0x3120));
  }
}

// Eight codes times `scale`, each rounded once to kType. See widening_factor().
template <DType kType, Widening kWidening>
__device__ __forceinline__ uint4 widen_scaled(uint32_t low, uint32_t high, float scale) {
  const auto scaled = [scale](uint32_t pair) {
    const float2 x = unpack_pair<DType::kF16>(pair);
    return pack_pair<kType>(x.x * scale, x.y * scale);
  };
  const uint2 a = widen_adjacent<kWidening>(low);
  const uint2 b = widen_adjacent<kWidening>(high);
  return {scaled(a.x), scaled(a.y), scaled(b.x), scaled(b.y)};
}

// Whether any code seen was NaN: only 0x7f carries into its sign bit.
struct NanWatch {
  uint32_t carries = 0;

  __device__ __forceinline__ void see(uint32_t codes) {
    carries |= (codes & 0x7f7f7f7f) + 0x01010101;
  }
  __device__ __forceinline__ bool any() const { return (carries & 0x80808080) != 0; }
};

}  // namespace ixa::cuda
