// Every tier must give the reference's bytes, so all tiers give the same.
#include "cases/topk.h"

#include <cmath>

#include "suite.h"

namespace ixa_test {
namespace {

Tensor scores_from(int64_t rows, int64_t width, const std::function<double(double)>& score) {
  Tensor scores(kF32, {rows, width});
  for (int64_t i = 0; i < width; ++i) store(kF32, scores.at(0, i), score(static_cast<double>(i)));
  for (int64_t r = 1; r < rows; ++r) std::memcpy(scores.at(r), scores.at(0), 4 * width);
  return scores;
}

double rising(double i) { return i; }

void require_every_row(Device& device, const Topk& c, const Ints& expected) {
  const Tensor got = run(device, c)[c.indices];
  for (int64_t r = 0; r < got.shape[0]; ++r) {
    const std::string name = text("of ", c.scores.description(), ", indices[", r, "]");
    require_integers(name.c_str(), got[r], expected);
  }
}

void sweep_distributions(Device& device, TopkShape shape, const Options& options = {}) {
  Maker make(shape.width);
  for (int d = 0; d < static_cast<int>(Scores::kCount); ++d) {
    shape.distribution = static_cast<Scores>(d);
    shape.values = d % 3 == 0;
    Topk c(make, shape);
    c.tie_break = make.pick({IXA_TIE_BREAK_SMALL, IXA_TIE_BREAK_LARGE});
    c.drop_neg_inf = make.one_in(3);
    if (c.slots && d % 2 == 1) c.indices = {};
    expect_right(device, c, options, text("distribution ", d, " of Scores"));
  }
}

TIER_TEST(Topk, EveryDistributionAtEveryLength) {
  for (const int64_t width : {2049, 4096, 8191, 16'385, 32'768, 70'001, 131'072, 300'000}) {
    if (width > device.sized(20'000, 140'000, 300'000)) continue;
    sweep_distributions(device, {.rows = width > 40'000 ? 1 : 2, .width = width});
  }
}

TIER_TEST(Topk, EveryDistributionAtEveryK) {
  for (const int64_t k : {1, 64, 512, 1024, 2051, 5000, 11'999, 13'000}) {
    if (k > device.sized(5000, 13'000, 13'000)) continue;
    sweep_distributions(device, {.width = device.sized(6000, 12'000, 12'000), .k = k});
  }
}

// On a GPU, both take shared memory, until a block has no room to list its winners.
TIER_TEST(Topk, LargeKInLongRows) {
  Maker make;
  for (const int64_t k : {2720, 4096, 8193, 19'000, 60'000}) {
    expect_right(device,
                 Topk(make, {.rows = 2, .width = device.sized(20'000, 70'001, 70'001), .k = k}));
  }
}

// With a row for every SM, one block takes a whole row, and most of its codes do not fit.
TEST_ON(kCuda, Topk, EveryDistributionInOneBlock) {
  Maker make;
  for (int d = 0; d < static_cast<int>(Scores::kCount); d += device.sized(3, 0, 1)) {
    const int64_t k = make.pick({512, 2048, 60'000});
    Topk c(make, {.width = 70'001,
                  .k = k,
                  .type = make.pick({kF32, kBf16}),
                  .distribution = static_cast<Scores>(d)});
    c.tie_break = make.pick({IXA_TIE_BREAK_SMALL, IXA_TIE_BREAK_LARGE});
    c.drop_neg_inf = make.one_in(3);
    constexpr int64_t kRows = 200;
    c.scores = c.scores.viewed({kRows, 70'001}, {0, 1});
    c.row_starts = ints(sequence(0, kRows));
    c.row_lens = ints(Ints(kRows, 0));
    c.row_lens.slice(0, 0, 2).fill(70'000);
    c.indices = Tensor(kI32, {kRows, k});
    if (k < 60'000 || d % 4 == 0) expect_right(device, c, {.kernel = "topk/blocks"});
  }
}

TEST_ON(kCuda, Topk, MoreLongRowsThanFitAtOnce) {
  const int64_t width = device.sized(33'000, 0, 70'000);
  const Tensor scores = scores_from(1, width, rising).viewed({300, width}, {0, 1});
  require_every_row(device, Topk(scores, 100), sequence(width - 100, 100));
}

TEST_ON(kCuda, Topk, EveryDistributionInManyShortRows) {
  for (const Type type : {kF32, kBf16}) {
    sweep_distributions(device,
                        {.rows = 400, .width = device.sized(300, 0, 700), .k = 90, .type = type},
                        {.kernel = "topk/narrow"});
  }
  Maker make;
  expect_right(device,
               Topk(make, {.rows = 400, .width = device.sized(3000, 0, 12'000), .ragged = true}));
}

TEST_ON(kCuda, Topk, ALongRowIsSpreadAtEveryTier) {
  const char* kernel = device.tier() == IXA_TIER_SM_80 ? "topk/segments" : "topk/clusters";
  const TopkShape shape = {.rows = 2,
                           .width = 270'000,
                           .k = 1000,
                           .type = kBf16,
                           .ragged = true,
                           .shifted = true,
                           .slots_by = SlotsBy::kTable};
  Maker make;
  expect_right(device, Topk(make, shape), {.kernel = kernel});
  expect_right(device, Topk(make, shape), {.workspace = Options::kNone});
  if (device.sized(0, 0, 1) == 1) sweep_distributions(device, shape, {.kernel = kernel});
}

// No range suits all of these scores, so a GPU narrows its bins over several rounds.
TIER_TEST(Topk, ClustersWithinClusters) {
  const auto score = [](double i) {
    const double level = std::floor(i / 1000);
    return 1 + (level < 5 ? std::exp2(-5 * level) : 0) + std::fmod(i, 3) * 0x1p-23;
  };
  for (const int64_t k : {1500, 4500, 5500, 7999}) {
    expect_right(device, Topk(scores_from(1, 8000, score), k));
  }
}

TIER_TEST(Topk, EveryDistributionInHalfPrecision) {
  for (const Type type : {kBf16, kF16}) {
    sweep_distributions(device,
                        {.rows = 2, .width = device.sized(5000, 40'000, 40'000), .type = type});
  }
}

TIER_TEST(Topk, EveryDistributionInRaggedBatches) {
  sweep_distributions(device, {.rows = device.sized(5, 20, 40),
                               .width = device.sized(5000, 20'000, 40'000),
                               .ragged = true,
                               .shifted = true,
                               .slots_by = SlotsBy::kTable});
}

TIER_TEST(Topk, FromOneLongRowToManyShortOnes) {
  Maker make;
  const Ints shapes[] = {{1, 1 << 20},  {3, 32'768},  {8, 131'072}, {16, 65'536},
                         {33, 8192},    {64, 32'768}, {64, 90'000}, {100, 40'000},
                         {140, 40'000}, {600, 8192},  {1100, 3000}};
  for (const Ints& shape : shapes) {
    if (shape[0] * shape[1] > device.sized(300'000, 1'100'000, 6'000'000)) continue;
    for (const bool ragged : {false, true}) {
      expect_right(device,
                   Topk(make, {.rows = shape[0],
                               .width = shape[1],
                               .distribution = ragged ? Scores::kClustered : Scores::kNormal,
                               .ragged = ragged,
                               .slots_by = ragged ? SlotsBy::kOffsets : SlotsBy::kTable}));
    }
  }
}

TIER_TEST(Topk, MoreRowsThanAGridHasColumns) {
  Maker make;
  expect_right(device, Topk(make, {.rows = device.sized(300, 66'000, 66'000), .width = 5, .k = 2}));
}

TIER_TEST(Topk, ShortRowsUnderAWideMatrix) {
  Maker make;
  Topk c(make, {.rows = 5, .width = device.sized(20'000, 200'000, 1 << 20)});
  c.row_lens = ints({8192, 0, 2048, 2049, 17'000});
  expect_right(device, c);
}

TIER_TEST(Topk, CloseScoresNeverOverflowABuffer) {
  for (const int64_t width : {4097, 8192, 65'536}) {
    for (const int64_t rows : {1, 32, 33}) {
      if (rows * width > device.sized(140'000, 3'000'000, 3'000'000)) continue;
      for (const auto score :
           {+[](double i) { return 1 + i * 0x1p-20; }, +[](double i) { return 1e5 + i; },
            +[](double i) { return (i + 1) * 0x1p-40; },
            +[](double i) { return (i - 3000) * 0x1p-149; }}) {
        require_every_row(device, Topk(scores_from(rows, width, score), 2048),
                          sequence(width - 2048, 2048));
      }
    }
  }
}

// The highest scores stand exactly where the CPU kernel samples, so its first threshold admits
// fewer than k. Random rows do that too seldom to be relied on.
TIER_TEST(Topk, ASampleThatMisleads) {
  for (const uint64_t stretch : {64, 128}) {
    const uint32_t samples = stretch == 64 ? 128 : 1024;
    const Tensor scores = scores_from(1, static_cast<int64_t>(samples * stretch), rising);
    for (uint32_t i = 0; i < samples; ++i) {
      const uint64_t place = i * stretch + ((i * 0x9e3779b9U) * stretch >> 32);
      store(kF32, scores.at(0, static_cast<int64_t>(place)), 1e6 + i);
    }
    expect_right(device, Topk(scores, 2048));
  }
}

// A GPU's second sample stands on the only scores that are not zero, which are fewer than k.
TIER_TEST(Topk, ASecondSampleThatMisleads) {
  constexpr uint64_t kThreads = 512;
  constexpr uint64_t kQuads = 8192;
  constexpr uint64_t kStratum = UINT32_MAX / kThreads;
  const Tensor scores = reals(kF32, {1, 4 * kQuads}, {0});
  for (uint32_t i = 0; i < kThreads; ++i) {
    const uint64_t fraction = i * kStratum + (((i + 1) * 0x9e3779b9U) * kStratum >> 32);
    store(kF32, scores.at(0, static_cast<int64_t>(4 * (fraction * kQuads >> 32))), 1 + i);
  }
  expect_right(device, Topk(scores, 2048));
}

// No sample can tell whether the threshold lies in the flood or above it.
TIER_TEST(Topk, AboutKScoresAboveAFlood) {
  constexpr int64_t kPicks = 1024;
  Maker make;
  const int64_t width = device.sized(9000, 20'000, 70'001);
  for (const double flood : {0.0, -1e30, -kInf, kNan}) {
    for (const int64_t above : {kPicks - 1, kPicks, kPicks + 1, 5 * kPicks / 4}) {
      const Type type = make.pick({kF32, kF32, kBf16});
      const Tensor scores = reals(type, {2, width}, {flood});
      const Ints places = make.shuffled(width);
      for (int64_t i = 0; i < above; ++i) {
        store(type, scores.at(0, places[i]), std::exp(5 * make.normal()));
        store(type, scores.at(1, places[i]), 1);
      }
      Topk c(scores, kPicks);
      c.drop_neg_inf = make.one_in(2);
      expect_right(device, c, {}, text(above, " above ", flood));
    }
  }
}

TIER_TEST(Topk, ScoresThatCrowdTowardZero) {
  Maker make;
  for (const double octaves : {80, 149}) {
    for (const double sign : {-1, 1}) {
      const auto score = [&](double) { return sign * std::exp2(-octaves * make.uniform()); };
      const Tensor scores = scores_from(1, device.sized(9000, 40'000, 140'000), score);
      for (const int64_t k : {100, 2048, 8000}) expect_right(device, Topk(scores, k));
    }
  }
}

TIER_TEST(Topk, TiesFallTheSameWayEveryTime) {
  const Topk c(scores_from(1, 8192,
                           [](double i) {
                             return std::fmod(i, 8) == 0 ? 1 : std::copysign(0, std::sin(i));
                           }),
               2048);
  Ints expected;
  for (int64_t i = 0; i < 8192; ++i) {
    if (i % 8 == 0 || i <= 1170) expected.push_back(i);
  }
  for (int64_t n = device.sized(3, 100, 100); n > 0; --n) require_every_row(device, c, expected);
}

TIER_TEST(Topk, LargerIndexWinsTiesOnRequest) {
  Topk c(reals(kF32, {1, 4096}, {1}), 2048);
  require_every_row(device, c, sequence(0, 2048));
  c.tie_break = IXA_TIE_BREAK_LARGE;
  require_every_row(device, c, sequence(2048, 2048));
}

// A GPU ranks a few ties in another way than thousands. Here 64 scores of 95 share 32 places.
TIER_TEST(Topk, AFewTiesFallAsAsked) {
  Topk c(scores_from(1, 8192, [](double i) { return std::fmod(i, 128); }), 2080);
  for (const bool large : {false, true}) {
    c.tie_break = large ? IXA_TIE_BREAK_LARGE : IXA_TIE_BREAK_SMALL;
    Ints expected;
    for (int64_t i = 0; i < 8192; ++i) {
      if (i % 128 > 95 || (i % 128 == 95 && (i >= 4096) == large)) expected.push_back(i);
    }
    for (int64_t n = device.sized(2, 50, 50); n > 0; --n) require_every_row(device, c, expected);
  }
}

TIER_TEST(Topk, NanRanksLast) {
  Topk c(
      scores_from(1, 4096, [](double i) { return i < 10 ? i : std::copysign(kNan, std::sin(i)); }),
      2048);
  require_every_row(device, c, sequence(0, 2048));
  c.drop_neg_inf = true;
  require_every_row(device, c, sequence(0, 10, 2048));
  require_every_row(device, Topk(reals(kF32, {1, 4}, {kNan, -kNan, -kInf, kInf}), 2), {2, 3});
}

TIER_TEST(Topk, NegativeInfinityIsKeptUnlessDropped) {
  Topk c(reals(kF32, {1, 2}, {1, -kInf}), 2);
  require_every_row(device, c, {0, 1});
  c.drop_neg_inf = true;
  require_every_row(device, c, {0, -1});
}

TIER_TEST(Topk, RowStartsDoNotShiftTheTable) {
  Topk c(reals(kF32, {2, 6}, {1, 2, 3, 0, 0, 0, 9, 0, 0, 1, 2, 3}), 1);
  c.row_starts = ints({0, 3});
  c.row_lens = ints({3, 3});
  c.page_table = ints({2, 3}, {10, 11, 12, 20, 21, 22});
  c.page_size = 1;
  c.slots = Tensor(kI32, {2, 1});
  require_integers("slots", check(device, c)[c.slots], {12, 22});
}

TIER_TEST(Topk, NegativeLengthsAreEmptyRows) {
  Topk c(scores_from(8, 16'384, rising), 512);
  c.row_lens = ints({100, 100, 100, 100, 100, 100, -1, kInt32Min});
  const Tensor got = check(device, c)[c.indices];
  for (int64_t r = 0; r < 8; ++r) {
    require_integers("a row of indices", got[r], sequence(0, r < 6 ? 100 : 0, 512));
  }
}

TIER_TEST(Topk, RowsNeedNoAlignment) {
  require_every_row(device, Topk(scores_from(3, 4101, rising).slice(1, 1, 4099), 2048),
                    sequence(2051, 2048));
}

TIER_TEST(Topk, RowsMayShareTheirScores) {
  require_every_row(device, Topk(scores_from(1, 5000, rising).viewed({3, 5000}, {0, 1}), 2048),
                    sequence(2952, 2048));
}

TIER_TEST(Topk, AMillionScores) {
  const int64_t width = device.sized(1 << 17, 1 << 20, 1 << 20);
  require_every_row(device, Topk(scores_from(1, width, rising), 2048),
                    sequence(width - 2048, 2048));
}

TIER_TEST(Topk, EachKindOfFault) {
  Maker make;
  const auto expect = [&](ixa_fault_kind kind, const std::function<void(Topk&)>& spoil) {
    Topk c(make, {.rows = 3, .width = 3000, .slots_by = SlotsBy::kTable});
    spoil(c);
    require_fault(check(device, c), IXA_OPERATOR_TOPK, kind, 1);
  };
  expect(IXA_FAULT_KIND_LENGTH, [](Topk& c) { c.row_lens = ints({3000, 3001, 5}); });
  expect(IXA_FAULT_KIND_LENGTH, [](Topk& c) { c.row_starts = ints({3000, 3001, -1}); });
  expect(IXA_FAULT_KIND_REQUEST, [](Topk& c) { c.row_requests = ints({2, 3, -1}); });
  expect(IXA_FAULT_KIND_POSITION, [](Topk& c) { c.table_starts = ints({3, 4, -1}); });
  expect(IXA_FAULT_KIND_OVERFLOW, [](Topk& c) { c.page_table[1].fill(1 << 25); });
}

TIER_TEST(MapIndices, MapsAsTopkDoes) {
  Maker make;
  const Topk selection(make, {.rows = device.sized(6, 40, 300),
                              .width = 5000,
                              .ragged = true,
                              .slots_by = SlotsBy::kTable});
  const Outcome selected = run(device, selection);
  MapIndices c;
  c.indices = selected[selection.indices];
  c.page_table = selection.page_table;
  c.page_size = selection.page_size;
  c.row_requests = selection.row_requests;
  c.slots = selection.slots;
  require_same_bytes("slots", check(device, c)[c.slots], selected[selection.slots]);
}

TIER_TEST(MapIndices, PaddingStaysAndAnIndexPastTheTableIsAFault) {
  MapIndices c;
  c.indices = ints({1, 5}, {-1, 5, 2, 8, 12});
  c.page_table = ints({1, 3}, {7, 3, -1});
  c.page_size = 4;
  c.slots = Tensor(kI32, {1, 5});
  const Outcome got = check(device, c, {.kernel = "map_indices/lookup"});
  require_integers("slots", got[c.slots], {-1, 13, 30, -1, -1});
  require_fault(got, IXA_OPERATOR_MAP_INDICES, IXA_FAULT_KIND_POSITION, 0);
}

}  // namespace
}  // namespace ixa_test
