// Scratch memory for CPU kernels.
#pragma once

#include "impl/core/base.h"

namespace ixa::cpu {

inline constexpr int kCacheLine = 64;

// Dirty memory, aligned to a cache line. Each thread keeps the small blocks that it has used, so a
// task can take its scratch without a trip to the allocator or a page fault. Blocks live on the
// stack: a thread releases them in the reverse order of taking them.
class ScratchBlock {
 public:
  ScratchBlock(int64_t count, int64_t item_bytes);
  ~ScratchBlock();
  ScratchBlock(const ScratchBlock&) = delete;
  ScratchBlock& operator=(const ScratchBlock&) = delete;

  IXA_INLINE void* data() const { return data_; }

 private:
  void* data_ = nullptr;
  bool kept_ = false;
};

// An uninitialised array of a trivially copyable type.
template <typename T>
class Scratch {
 public:
  IXA_INLINE explicit Scratch(int64_t count) : block_(count, sizeof(T)) {}
  IXA_INLINE ~Scratch() = default;

  IXA_INLINE T* data() const { return static_cast<T*>(block_.data()); }
  IXA_INLINE T& operator[](int64_t i) const { return data()[i]; }

 private:
  ScratchBlock block_;
};

}  // namespace ixa::cpu
