// The scores of a row that reach a cutoff, in no particular order.
#pragma once

#include "impl/core/base.h"

namespace ixa {

struct Shortlist {
  struct alignas(8) Entry {
    float score;
    int32_t position;
  };
  static constexpr int kCapacity = 6120;
  static constexpr int kSlack = 8;  // For a writer that overflows. It makes a list 48 KiB.

  int32_t count;  // Of the scores that reached the cutoff, even if they found no room.
  float cutoff;
  float high;  // The k-th highest score very likely lies below it.
  alignas(128) Entry entries[kCapacity + kSlack];
};

}  // namespace ixa
