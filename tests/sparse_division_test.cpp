// How a GPU divides sparse_attention's rows among its blocks, and merges their parts.
#include "cases/sparse_attention.h"
#include "suite.h"
#include "support/settings.h"

namespace ixa_test {
namespace {

SparseAttention batch(Device& device, int64_t rows, int64_t heads, bool byte_cache = true) {
  Maker make(rows);
  return {
      make,
      {.rows = rows, .heads = heads, .k = device.sized(400, 0, 2000), .byte_cache = byte_cache}};
}

TEST_ON(kCuda, SparseAttention, FullRowsThatDoNotDivideEvenly) {
  for (const int64_t rows : {21, 34, 67, 150}) {
    if (settings().small && rows != 34) continue;
    for (const int heads : {16, 128}) {
      const SparseAttention c = batch(device, rows, heads, rows != 21);
      expect_right(device, c, on_tiles_of(heads, device, c));
    }
  }
}

// A row of 1024 heads takes 16 blocks, so an H100 holds 8 at a time.
TEST_ON(kCuda, SparseAttention, RowsJustPastAWave) {
  for (const bool byte_cache : {true, false}) {
    Maker make;
    const SparseAttention c(make, {.rows = 18, .heads = 1024, .k = 300, .byte_cache = byte_cache});
    for (const int64_t rows : {9, 18}) expect_right(device, c.rows(0, rows));
  }
}

TEST_ON(kCuda, SparseAttention, PaddedBatches) {
  for (const Ints& size :
       {Ints{64, 8}, {64, 0}, {24, 1}, {64, 63}, {40, 33}, {68, 9}, {256, 130}}) {
    if (settings().small && size[1] != 8) continue;
    for (const int heads : {16, 72}) {
      SparseAttention c = batch(device, size[0], heads, size[0] != 40);
      c.slots.slice(0, size[1], size[0] - size[1]).fill(-1);
      expect_right(device, c);
    }
  }
}

// The device estimates a row's length from a few entries, which these rows mislead.
TEST_ON(kCuda, SparseAttention, KeysWhereNoEstimateLooks) {
  for (const int heads : {16, 64}) {
    for (const bool byte_cache : {true, false}) {
      SparseAttention c = batch(device, 30, heads, byte_cache);
      const int64_t k = c.slots.width();
      for (int64_t r = 0; r < 30; ++r) {
        const Tensor row = c.slots[r];
        row.slice(0, r % 3 * k / 4, k - 1 - r % 3 * k / 4).fill(-1);
        if (r % 5 == 0) row.slice(0, k - 1, 1).fill(-1);
      }
      expect_right(device, c);
    }
  }
}

// Rows at the end that seem to have no key are only cleared, unless one turns out to have one.
TEST_ON(kCuda, SparseAttention, PaddingAtTheEndOfABatch) {
  constexpr int64_t kRows = 70, kLive = 5;
  for (const int heads : {16, 72}) {
    for (const Layout layout : {Layout::kCompact, Layout::kMisaligned}) {
      Maker make(1, layout);
      const bool plain = layout == Layout::kCompact;
      SparseAttention c(make, {.rows = kRows,
                               .heads = heads,
                               .k = device.sized(1100, 0, 1100),
                               .value_dim = plain ? 512 : 100,
                               .rope_dim = 0,
                               .ragged = !plain,
                               .sinks = true,
                               .extra_k = 900});
      for (const Tensor& list : {c.slots, c.extra_slots})
        list.slice(0, kLive, kRows - kLive).fill(-1);
      expect_right(device, c);
      c.slots[40].slice(0, 1, 1).fill(1);
      c.extra_slots[kRows - 1].slice(0, 899, 1).fill(1);
      expect_right(device, c);
      c.out = c.max_logits = {};
      expect_right(device, c);
    }
  }
}

TEST_ON(kCuda, SparseAttention, AnyWorkspaceSize) {
  for (const int heads : {16, 64}) {
    const SparseAttention c = batch(device, 22, heads);
    for (const int64_t bytes : {100, 200'000, 3'000'000}) {
      expect_right(device, c, {.workspace = Options::kExactly, .workspace_bytes = bytes});
    }
  }
}

// The smaller workspace holds the parts of a few rows at a time.
TEST_ON(kCuda, SparseAttention, InvariantRowsInSeveralLaunches) {
  for (const int heads : {16, 64}) {
    SparseAttention c = batch(device, 25, heads);
    c.batch_invariant = true;
    const Options few = {.workspace = Options::kExactly, .workspace_bytes = 600'000};
    require_same_outcome(c, run(device, c, few), check(device, c));
  }
}

// Parts are kept in fp16, in units of their own.
TEST_ON(kCuda, SparseAttention, PartsKeepTheRangeOfBf16) {
  for (const int heads : {16, 64}) {
    for (const double size : {0x1p-70, 0x1p60}) {
      SparseAttention c = batch(device, 2, heads, false);
      Maker().fill_normal(c.cache.slice(0, 1, c.cache.rows() - 2), size);
      Maker().fill_normal(c.query, 1 / size);
      c.batch_invariant = true;
      expect_right(device, c, on_tiles_of(heads, device, c));
    }
  }
}

// The first tile's largest logit is far below the row's.
TEST_ON(kCuda, SparseAttention, PeakedLogits) {
  for (const int heads : {16, 64}) {
    for (const double deviation : {5, 40}) {
      SparseAttention c = batch(device, 2, heads, false);
      c.scale *= deviation / 2;
      c.batch_invariant = true;
      expect_right(device, c, {.workspace = Options::kMinimum});
    }
  }
}

}  // namespace
}  // namespace ixa_test
