// Top-k over blocks and among candidates, in topk and in index_select.
#include "cases/index_scores.h"
#include "cases/topk.h"
#include "suite.h"

namespace ixa_test {
namespace {

// Blocks of 2, whose best scores are 9, NaN, inf, -inf, 9 and, in a short one, 0.
Topk small_row(int64_t k) {
  Topk c(reals(kF32, {1, 11}, {kNan, 9, kNan, kNan, 1, kInf, kNan, -kInf, 9, 2, 0}), k);
  c.block_size = 2;
  return c;
}

TIER_TEST(Topk, ABlockRanksAsItsBestScore) {
  const auto expect = [&](Topk c, int64_t keep, const Ints& expected) {
    c.keep_blocks = keep;
    c.blocks = Tensor(kI32, {1, length(expected)});
    require_integers("blocks", check(device, c)[c.blocks], expected);
  };
  Topk c = small_row(0);
  expect(c, 0, {0, 2});
  expect(c, 0, {0, 2, 3, 4, 5});
  expect(c, 0, {0, 1, 2, 3, 4, 5, -1});
  expect(c, 1, {5});
  expect(c, 1, {2, 5});
  expect(c, 3, {4, 5});
  c.tie_break = IXA_TIE_BREAK_LARGE;
  expect(c, 0, {2, 4});
  c.drop_neg_inf = true;
  expect(c, 1, {0, 2, 4, 5, -1, -1});
  expect(c, 3, {0, 2, 3, 4, 5, -1});
  expect(c, 9, {0, 1, 2, 3, 4, 5, -1});
}

TIER_TEST(Topk, NothingOutsideTheCandidatesIsSelected) {
  const auto expect = [&](const Ints& candidates, const Ints& expected) {
    Topk c = small_row(length(expected));
    c.candidates = ints({1, length(candidates)}, candidates);
    require_integers("indices", check(device, c)[c.indices], expected);
  };
  expect({4, -1, 0}, {1});
  expect({5, 6, -7, 4, 4}, {8, 9, 10, -1, -1, -1, -1, -1, -1, -1, -1, -1});
  expect({3, 1}, {2, 7});
  expect({-1}, {-1, -1});
  expect({}, {-1});
}

// DeepSeek-V4.1's layer 20 ranks blocks of 8, and the later layers select among them.
TIER_TEST(Topk, BlocksBecomeCandidates) {
  Maker make;
  for (const Type type : {kF32, kBf16}) {
    Topk c(make, {.rows = device.sized(2, 3, 20),
                  .width = device.sized(20'000, 70'001, 70'001),
                  .k = 512,
                  .type = type,
                  .ragged = true,
                  .shifted = true,
                  .slots_by = SlotsBy::kTable,
                  .values = true});
    c.block_size = 8;
    c.keep_blocks = 1;
    c.blocks = Tensor(kI32, {c.scores.shape[0], 2048});
    const Outcome first = check(device, c);
    c.candidates = first[c.blocks];
    c.blocks = {};
    c.keep_blocks = 0;
    require_same_bytes("indices", check(device, c)[c.indices], first[c.indices]);
  }
}

// A GPU sorts the candidates of 131,072 blocks at a time.
TIER_TEST(Topk, CandidatesAmongVeryManyBlocks) {
  Maker make;
  Topk c(make, {.rows = 2, .width = 300'000, .k = 100});
  c.block_size = 1;
  c.draw_candidates(make, 2, 300'000, 3000);
  expect_right(device, c);
}

// MiniMax-M3 takes 16 blocks of 128 and no single scores.
TIER_TEST(IndexSelect, BlocksAloneAndCandidatesInChunks) {
  Maker make;
  const Scoring scoring(make, {.contexts = {3000, 100}, .rows_each = {3}, .heads = 4});
  IndexSelect pooled(make, scoring, 0);
  pooled.block_size = 128;
  pooled.keep_blocks = 1;
  pooled.blocks = Tensor(kI32, {6, 16});
  IndexSelect among(make, scoring, 512);
  among.block_size = 8;
  among.draw_candidates(make, 6, 3000, 200);
  for (const auto workspace : {Options::kPreferred, Options::kMinimum}) {
    expect_right(device, pooled, {.workspace = workspace});
    expect_right(device, among, {.workspace = workspace});
  }
}

}  // namespace
}  // namespace ixa_test
