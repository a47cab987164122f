// Runs of adjacent numbers that one thread loads, converts and stores as vectors.
#pragma once

#include "impl/formats/format.h"

namespace ixa::cuda {

// The alignment that a run of any length needs, unless it is a single number.
inline constexpr int kRunAlignment = 16;

template <typename T, int kCount>
struct alignas(smaller<size_t>(kRunAlignment, sizeof(T) * kCount)) Packed {
  T item[kCount];
};

// The log2 of a format's group, for a shift to give a number's group. It is rounded up, since a
// group that is no power of two is the whole row.
__device__ __forceinline__ int group_shift(const Format& format) {
  return 32 - __clz(format.group - 1);
}

// Floats as they were loaded. Converting them later lets several loads be in flight at once.
template <int kCount>
class RawRun {
 public:
  __device__ __forceinline__ void load(const std::byte* from, DType dtype) {
    if (dtype == DType::kF32) {
      load_words<kCount>(from);
    } else if constexpr (kCount == 1) {
      words_[0] = ixa::load<uint16_t>(from);
    } else {
      load_words<kCount / 2>(from);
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
  template <int kWords>
  __device__ __forceinline__ void load_words(const std::byte* from) {
    const auto loaded = ixa::load<Packed<uint32_t, kWords>>(from);
#pragma unroll
    for (int i = 0; i < kWords; ++i) words_[i] = loaded.item[i];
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

}  // namespace ixa::cuda
