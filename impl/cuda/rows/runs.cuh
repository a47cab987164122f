// Runs of adjacent numbers that one thread loads, converts and stores as vectors.
#pragma once

#include <type_traits>

#include "impl/formats/format.h"

namespace ixa::cuda {

// The alignment at which a run of any length moves as vectors.
inline constexpr int kRunAlignment = 16;

template <typename T, int kCount, int kAlignment = kRunAlignment>
struct alignas(smaller<size_t>(kAlignment, sizeof(T) * kCount)) Packed {
  T item[kCount];
};

template <int kBytes>
using Unsigned =
    std::conditional_t<kBytes == 1, uint8_t, std::conditional_t<kBytes == 2, uint16_t, uint32_t>>;

// The log2 of a format's group, for a shift to give a number's group. It is rounded up, since a
// group that is no power of two is the whole row.
__device__ __forceinline__ int group_shift(const Format& format) {
  return 32 - __clz(format.group - 1);
}

// Floats as they were loaded. Converting them later lets several loads be in flight at once.
template <int kCount>
class RawRun {
 public:
  // Floats are always aligned to their own size.
  template <int kAlignment = kRunAlignment>
  __device__ __forceinline__ void load(const std::byte* from, DType dtype) {
    if (dtype == DType::kF32) {
      load_words<kCount, larger(kAlignment, 4)>(from);
    } else if constexpr (kCount == 1) {
      words_[0] = ixa::load<uint16_t>(from);
    } else {
      load_words<kCount / 2, larger(kAlignment, 2)>(from);
    }
  }

  __device__ __forceinline__ void convert(DType dtype, float (&x)[kCount]) const {
    if (dtype == DType::kF32) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) x[i] = __uint_as_float(words_[i]);
    } else if (dtype == DType::kBF16) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) x[i] = from_bf16(half_word(i));
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) x[i] = from_f16(half_word(i));
    }
  }

  // For a run of codes, which its owner converts.
  template <int kWords, int kAlignment = kRunAlignment>
  __device__ __forceinline__ void load_words(const std::byte* from) {
    constexpr int kUnit = smaller(kAlignment, 4);
    constexpr int kUnits = kWords * 4 / kUnit;
    const auto loaded = ixa::load<Packed<Unsigned<kUnit>, kUnits, kAlignment>>(from);
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      const int byte = i * kUnit;
      const uint32_t bits = uint32_t{loaded.item[i]} << byte % 4 * 8;
      words_[byte / 4] = byte % 4 == 0 ? bits : words_[byte / 4] | bits;
    }
  }
  __device__ __forceinline__ uint32_t word(int i) const { return words_[i]; }

 private:
  __device__ __forceinline__ uint16_t half_word(int i) const {
    return static_cast<uint16_t>(words_[i / 2] >> i % 2 * 16);
  }

  uint32_t words_[kCount] = {};
};

// Rounds `x` to `dtype` in place, and stores it at `to` if `stores`.
template <int kCount>
__device__ __forceinline__ void round_and_store(float (&x)[kCount], DType dtype, std::byte* to,
                                                bool stores = true) {
  if constexpr (kCount == 1) {
    if (stores) store_float(to, dtype, 0, x[0]);
    x[0] = round_to(dtype, x[0]);
  } else if (dtype == DType::kF32) {
    Packed<float, kCount> floats;
#pragma unroll
    for (int i = 0; i < kCount; ++i) floats.item[i] = x[i];
    if (stores) store(to, floats);
  } else {
    Packed<uint32_t, kCount / 2> pairs;
    const auto round_pairs = [&](auto narrow, auto widen) {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        pairs.item[i / 2] = bits_as<uint32_t>(narrow(x[i], x[i + 1]));
        x[i] = widen(static_cast<uint16_t>(pairs.item[i / 2]));
        x[i + 1] = widen(static_cast<uint16_t>(pairs.item[i / 2] >> 16));
      }
    };
    if (dtype == DType::kBF16) {
      round_pairs(__floats2bfloat162_rn, from_bf16);
    } else {
      round_pairs(__floats2half2_rn, from_f16);
    }
    if (stores) store(to, pairs);
  }
}

// Copies `bytes` out of shared memory, kUnit at a time. This is thread `member` of `members`.
// Adjacent threads write adjacent units, so whole sectors reach L2 however small the unit is.
template <int kUnit>
__device__ __forceinline__ void copy_units(std::byte* to, const std::byte* from, int bytes,
                                           int member, int members) {
#pragma unroll 4
  for (int at = member * kUnit; at < bytes; at += members * kUnit) {
    store(to + at, load<Unsigned<kUnit>>(from + at));
  }
}

}  // namespace ixa::cuda
