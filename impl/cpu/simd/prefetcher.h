// Fetches the next tile's rows into L2 while the current tile is worked on.
#pragma once

#include "impl/cpu/runtime/scratch.h"
#include "impl/cpu/simd/tier.h"

namespace ixa::cpu::IXA_TIER {

// Into L2. The address need not be valid.
IXA_INLINE void prefetch(const void* row, uintptr_t offset) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(row) + offset), 0, 2);
}

// Into L1. Stores retire in order, so a run of them that miss would wait for each line in turn.
IXA_INLINE void prefetch_for_writing(const void* data, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes; offset += kCacheLine) {
    __builtin_prefetch(static_cast<const std::byte*>(data) + offset, 1);
  }
}

// A core tracks only a dozen or so misses, and a burst of prefetches stalls it as loads would. So
// the rows are queued, and inner loops call step() every hundred cycles or so, which is about the
// pace at which memory delivers.
class Prefetcher {
 public:
  // The first line goes at once: a prefetch that misses the TLB holds up the core, and here many
  // such misses overlap. A full queue drops the rest.
  IXA_INLINE void add(const std::byte* data, int64_t bytes) {
    prefetch(data, 0);
    const auto address = reinterpret_cast<uintptr_t>(data);
    if (count_ < kCapacity) runs_[count_++] = {address & -kCacheLine, address + bytes};
  }

  IXA_INLINE bool pending() const { return next_ < count_; }

  IXA_INLINE void step() {
    if (!pending()) return;
    Run& run = runs_[next_];
    const uintptr_t at = run.at;
    if (at + kStepBytes - kCacheLine < run.end) [[likely]] {
      for (int offset = 0; offset < kStepBytes; offset += kCacheLine)
        prefetch(nullptr, at + offset);
    } else {
      for (uintptr_t line = at; line < run.end; line += kCacheLine) prefetch(nullptr, line);
    }
    run.at = at + kStepBytes;
    if (run.at >= run.end) ++next_;
  }

  // Asks for whatever is left, and empties the queue.
  IXA_INLINE void finish() {
    while (pending()) step();
    next_ = count_ = 0;
  }

 private:
  static constexpr int kStepBytes = 4 * kCacheLine;
  static constexpr int kCapacity = 256;

  struct Run {
    uintptr_t at;
    uintptr_t end;
  };

  int next_ = 0;
  int count_ = 0;
  Run runs_[kCapacity];
};

}  // namespace ixa::cpu::IXA_TIER
