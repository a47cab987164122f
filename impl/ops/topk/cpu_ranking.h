// Exact ranking of scores that have been turned into integers.
#pragma once

#include "impl/cpu/simd/convert.h"

namespace ixa::cpu::IXA_TIER::topk {

// rank_key less 2^31, since vectors compare signed numbers.
inline constexpr int32_t kNanKey = INT32_MIN;
inline constexpr int32_t kLowestFiniteKey = 1 - static_cast<int32_t>(kF32InfinityBits);

IXA_INLINE Ints keys_of(Floats scores) {
  const Ints magnitude = magnitudes(scores);
  const Ints key = bits_as<Ints>(scores) < 0 ? -magnitude : magnitude;
  return is_nan(scores) ? splat(kNanKey) : key;
}

// Not for kNanKey.
IXA_INLINE float score_of(int32_t key) {
  return key < 0 ? -bits_as<float>(-key) : bits_as<float>(key);
}

// Arrays here have kLanes to spare, and hold scores' bits before this call.
IXA_INLINE void turn_into_keys(int32_t* scores, int count) {
  for (int i = 0; i < count; i += kLanes) {
    store_vector(scores + i, keys_of(bits_as<Floats>(load_vector(scores + i))));
  }
}

struct Cut {
  int32_t key = 0;  // Of the last winner.
  int above = 0;    // How many keys are higher.
  int equal = 0;
};

// Where the `rank` highest of `count` keys end, for a rank from 1 to count. `work` is as long.
Cut find_cut(const int32_t* keys, int count, int rank, int32_t* work);

}  // namespace ixa::cpu::IXA_TIER::topk
