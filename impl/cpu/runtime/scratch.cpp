#include "impl/cpu/runtime/scratch.h"

#include <array>
#include <cstdlib>
#include <memory>
#include <new>

// g++ defines a macro, and clang has a query.
#if defined(__SANITIZE_ADDRESS__)
#define IXA_ADDRESS_SANITIZER
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define IXA_ADDRESS_SANITIZER
#endif
#endif

namespace ixa::cpu {
namespace {

// Enough for top-k's candidates at the longest context of any model. Larger blocks are freed.
[[maybe_unused]] constexpr size_t kLargestKept = size_t{5} << 20;

struct Free {
  void operator()(void* data) const { std::free(data); }
};

struct KeptBlock {
  std::unique_ptr<void, Free> data;
  size_t bytes = 0;
};

// The first `taken` blocks are in use.
struct KeptBlocks {
  std::array<KeptBlock, 16> blocks;
  size_t taken = 0;
};

thread_local KeptBlocks kept_blocks;

void* allocate(size_t bytes) {
  void* data = nullptr;
  if (posix_memalign(&data, kCacheLine, larger<size_t>(bytes, 1)) != 0) throw std::bad_alloc();
  return data;
}

bool worth_keeping(size_t bytes) {
#ifdef IXA_ADDRESS_SANITIZER
  return bytes == 0;  // A reused block would hide an overrun.
#else
  return bytes <= kLargestKept;
#endif
}

}  // namespace

ScratchBlock::ScratchBlock(int64_t count, int64_t item_bytes) {
  size_t bytes = 0;
  if (__builtin_mul_overflow(count, item_bytes, &bytes)) throw std::bad_alloc();
  KeptBlocks& kept = kept_blocks;
  kept_ = worth_keeping(bytes) && kept.taken < kept.blocks.size();
  if (!kept_) {
    data_ = allocate(bytes);
    return;
  }
  KeptBlock& block = kept.blocks[kept.taken];
  if (block.bytes < bytes) {
    block.data.reset(allocate(bytes));
    block.bytes = bytes;
  }
  data_ = block.data.get();
  ++kept.taken;
}

ScratchBlock::~ScratchBlock() {
  if (kept_) {
    --kept_blocks.taken;
  } else {
    std::free(data_);
  }
}

}  // namespace ixa::cpu
