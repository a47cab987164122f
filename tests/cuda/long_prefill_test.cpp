// The indexer in a long prefill, which on Hopper has outboxes, and with a wide table shortlists.
#include <cmath>

#include "cases/index_scores.h"
#include "suite.h"

namespace ixa_test {
namespace {

constexpr int64_t kListed = 24576;  // The shortest row that gets a list.
constexpr int64_t kWide = 1 << 20;

Options through_shortlists(const Device& device) {
  const bool lists = device.tier() == IXA_TIER_SM_90A;
  return {.kernel = lists ? "index_select/wgmma_bulk+shortlists" : nullptr};
}

// Key i of the first request scores score(i) in every row, times a positive number.
Scoring scoring_with(Maker& make, int64_t keys, const std::function<double(int64_t)>& score) {
  const Scoring c(
      make,
      {.contexts = {keys}, .rows_each = {70}, .heads = 1, .page_size = 0, .spare_width = kWide});
  for (const Tensor& ones : {c.query, c.weights, c.keys}) ones.fill(1);
  for (int64_t i = 0; i < keys; ++i) store(kF32, c.key_scales.at(i), score(i));
  return c;
}

// Its rows are enough for the bulk kernel's outboxes, and start on 16 bytes.
TEST_ON(kCuda, IndexScores, ALongPrefillHasTheBytesOfItsRowsAlone) {
  Maker make;
  for (int variant = 0; variant < 4; ++variant) {
    const Scoring scoring(make, {.contexts = {device.sized(600, 0, 2000), 70, 900, 333},
                                 .rows_each = {490, 70, 1, 17},
                                 .heads = variant % 2 == 0 ? 64 : 40,
                                 .page_size = variant / 2 * 64});
    if (scoring.cache) store_integer(kI32, scoring.page_table.at(0, 2), -1);
    const IndexScores whole(make, scoring, device.sized(640, 0, 2048));
    const Tensor scores = check(device, whole)[whole.scores];
    const IndexScores few(make, scoring.rows(480, 98), whole.scores.width());
    require_same_bytes("scores", scores.slice(0, 480, 98), run(device, few)[few.scores]);
  }
}

TEST_ON(kCuda, Shortlists, LongRowsAmongShortOnes) {
  Maker make;
  for (int variant = 0; variant < device.sized(2, 0, 4); ++variant) {
    const Scoring scoring(make,
                          {.contexts = {kListed + 20, 5, device.sized(26'000, 0, 90'001), 3000},
                           .rows_each = {41, 8, 27, 1},
                           .heads = make.pick({32, 28}) << (variant & 1),
                           .page_size = (variant & 2) != 0 ? 0 : 64,
                           .spare_width = kWide});
    IndexSelect c(make, scoring, make.pick({1, 512, 2048, 2051}));
    c.drop_neg_inf = make.one_in(2);
    if (make.one_in(3)) c.indices = {};
    expect_right(device, c, through_shortlists(device));
  }
}

TEST_ON(kCuda, Shortlists, TiesFloodsAndMisleadingSamples) {
  constexpr int64_t kKeys = 30'000;
  const auto scattered = [](int64_t i) { return static_cast<double>(i * 7919 % 10007); };
  // The keys that a row's sample draws.
  const auto is_drawn = [](int64_t i) {
    return i % 64 == static_cast<uint32_t>(i / 64) * 0x9e3779b9U >> 26;
  };
  const std::function<double(int64_t)> scores[] = {
      [&](int64_t i) { return std::floor(scattered(i) / 40); },
      [&](int64_t i) { return i < 1000             ? 2
                              : scattered(i) < 600 ? 1
                                                   : 0; },
      [](int64_t i) { return static_cast<double>(i); },
      [](int64_t i) { return static_cast<double>(-i); },
      [&](int64_t i) { return std::exp2(scattered(i) / 100 - 50) * (i % 8 == 0 ? 1 : -1); },
      [&](int64_t i) { return i % 3 == 0    ? kNan
                              : i % 50 == 1 ? kInf
                                            : scattered(i); },
      [&](int64_t i) { return i % 15 == 0 ? scattered(i) : -kInf; },
      [](int64_t) { return 0.0; },
      [&](int64_t i) { return scattered(i) + (is_drawn(i) ? 1e5 : 0); },
      [&](int64_t i) { return scattered(i) - (is_drawn(i) ? 1e5 : 0); }};
  Maker make;
  int variant = 0;
  for (const auto& score : scores) {
    IndexSelect c(make, scoring_with(make, kKeys, score), 2048);
    for (const ixa_tie_break tie_break : {IXA_TIE_BREAK_SMALL, IXA_TIE_BREAK_LARGE}) {
      c.tie_break = tie_break;
      c.drop_neg_inf = tie_break == IXA_TIE_BREAK_LARGE;
      expect_right(device, c, through_shortlists(device), "scores " + std::to_string(variant));
    }
    if (++variant == device.sized(2, 0, 100)) break;
  }
}

TEST_ON(kCuda, Shortlists, RowsOfAnyLengthAndRequestInAnyOrder) {
  Maker make;
  const Scoring scoring(make, {.contexts = {50'000, 45'000},
                               .rows_each = {device.sized(40, 0, 100)},
                               .heads = 32,
                               .spare_width = kWide});
  const int64_t rows = scoring.query.shape[0];
  scoring.row_lens.assign_integers(make.several(rows, -100, 45'000));
  scoring.row_requests.assign_integers(make.several(rows, -1, 1));
  expect_right(device, IndexSelect(make, scoring, 2048), through_shortlists(device));
}

TEST_ON(kCuda, Shortlists, HostileContents) {
  for (int64_t seed = 0; seed < device.sized(2, 0, 6); ++seed) {
    Maker make(seed);
    const Scoring scoring(make, {.contexts = {kListed + 3000, kListed + 30},
                                 .rows_each = {35},
                                 .heads = 8,
                                 .page_size = seed % 2 * 64,
                                 .spare_width = kWide});
    IndexSelect c(make, scoring, 2048);

    c.max_row_len = kWide / 2;
    corrupt_indices(c, make);
    expect_right(device, c, through_shortlists(device));
  }
}

TEST_ON(kCuda, Shortlists, OneShortRowInEitherChunkOrNone) {
  constexpr int64_t kRows = 200;
  for (const int64_t short_row : {int64_t{0}, kRows - 1, kRows}) {
    Maker make;
    const Scoring scoring(
        make, {.contexts = {28'000}, .rows_each = {kRows}, .heads = 32, .spare_width = kWide});
    if (short_row < kRows) store_integer(kI32, scoring.row_lens.at(short_row), 5000);
    Options halves = through_shortlists(device);
    halves.workspace = Options::kExactly;
    halves.workspace_bytes = 12 << 20;
    check(device, IndexSelect(make, scoring, 2048), halves);
  }
}

TEST_ON(kCuda, Shortlists, PaddingAndFaultsInEveryChunk) {
  Maker make;
  const Scoring scoring(
      make, {.contexts = {28'000, 26'000}, .rows_each = {100}, .heads = 32, .spare_width = kWide});
  const IndexSelect c(make, scoring, 2048);
  // Room for the lists of half of the rows.
  const Options halves = {.workspace = Options::kExactly, .workspace_bytes = 12 << 20};
  store_integer(kI32, c.page_table.at(0, 7), -1);
  store_integer(kI32, c.page_table.at(1, 9), c.cache.shape[0]);
  store_integer(kI32, c.row_lens.at(199), 0);
  require_fault(check(device, c, halves), IXA_OPERATOR_INDEX_SELECT, IXA_FAULT_KIND_PAGE, 198);
  store_integer(kI32, c.page_table.at(1, 9), -1);
  store_integer(kI32, c.row_requests.at(150), 2);
  require_fault(check(device, c, halves), IXA_OPERATOR_INDEX_SELECT, IXA_FAULT_KIND_REQUEST, 150);
}

}  // namespace
}  // namespace ixa_test
