// Quickselect: count the keys on each side of a pivot, and keep the side that holds the cut.
#include "impl/ops/topk/cpu_ranking.h"

namespace ixa::cpu::IXA_TIER::topk {
namespace {

// After so many rounds the pivots are taken to be unlucky, and the range of keys is halved
// instead, which ends within 32 more.
constexpr int kHopefulRounds = 24;

int32_t median_of_three(const int32_t* keys, int count) {
  const int32_t a = keys[count / 4];
  const int32_t b = keys[count / 2];
  const int32_t c = keys[count - 1 - count / 4];
  return larger(smaller(a, b), smaller(larger(a, b), c));
}

// Calls body(keys, the lanes that hold one).
template <typename Body>
IXA_INLINE void for_each_vector(const int32_t* keys, int count, const Body& body) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) body(load_vector(keys + i), kAllLanes);
  if (i < count) body(load_vector(keys + i), first_lanes(count - i));
}

template <bool kHigher>
void keep_side(const int32_t* keys, int count, Ints pivot, int32_t* to) {
  for_each_vector(keys, count, [&](Ints x, LaneMask held) {
    const LaneMask kept = held & (kHigher ? lanes_above(x, pivot) : lanes_above(pivot, x));
    store_chosen(to, kept, x);
    to += count_lanes(kept);
  });
}

}  // namespace

Cut find_cut(const int32_t* keys, int count, int rank, int32_t* work) {
  int above = 0;
  int64_t lowest = INT32_MIN;
  int64_t highest = INT32_MAX;
  for (int round = 0;; ++round, keys = work) {
    const int32_t pivot = round < kHopefulRounds ? median_of_three(keys, count)
                                                 : static_cast<int32_t>((lowest + highest) / 2);
    int higher = 0;
    int lower = 0;
    for_each_vector(keys, count, [&](Ints x, LaneMask held) {
      higher += count_lanes(held & lanes_above(x, splat(pivot)));
      lower += count_lanes(held & lanes_above(splat(pivot), x));
    });
    if (above + higher >= rank) {
      keep_side<true>(keys, count, splat(pivot), work);
      count = higher;
      lowest = int64_t{pivot} + 1;
    } else if (above + count - lower < rank) {
      keep_side<false>(keys, count, splat(pivot), work);
      above += count - lower;
      count = lower;
      highest = int64_t{pivot} - 1;
    } else {
      return {pivot, above + higher, count - higher - lower};
    }
  }
}

}  // namespace ixa::cpu::IXA_TIER::topk
