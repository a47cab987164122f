// index_scores over each format of keys, with its options, and off the models' shapes.
#include <algorithm>
#include <cmath>

#include "cases/index_scores.h"
#include "suite.h"

namespace ixa_test {
namespace {

constexpr ixa_index_format kMxFormats[] = {IXA_INDEX_FORMAT_MXFP8, IXA_INDEX_FORMAT_MXFP4};

struct Keys {
  Type type = kFp8;  // Of the query.
  ixa_index_format format = IXA_INDEX_FORMAT_FP8;
  bool floats = false;
};

constexpr Keys kEveryKind[] = {{kFp8},
                               {kFp8, IXA_INDEX_FORMAT_MXFP8},
                               {kFp8, IXA_INDEX_FORMAT_MXFP4},
                               {kBf16},
                               {kF16},
                               {kF32},
                               {.type = kBf16, .floats = true},
                               {.type = kF16, .floats = true},
                               {.type = kF32, .floats = true}};

Scoring scoring_of(Maker& make, const Keys& keys, ScoringShape shape) {
  shape.type = keys.type;
  shape.format = keys.format;
  shape.float_cache = keys.floats;
  return {make, shape};
}

TIER_TEST(IndexScores, EveryKindOfKeysAndEveryOption) {
  Maker make;
  for (const Keys& keys : kEveryKind) {
    for (int variant = 0; variant < 4; ++variant) {
      Scoring scoring = scoring_of(make, keys,
                                   {.contexts = {device.sized(150, 300, 2100), 77},
                                    .rows_each = {device.sized(3, 5, 37), 1},
                                    .heads = make.pick({32, 64}),
                                    .page_size = variant % 2 * 64});
      scoring.full_precision = variant >= 2;
      scoring.no_relu = variant == 3;
      IndexScores c(make, scoring, scoring.longest_row(), variant == 1 ? kBf16 : kF32);
      c.fill = make.one_in(2);
      expect_right(device, c);
    }
  }
}

TIER_TEST(IndexScores, EachKernelServesItsCalls) {
  Maker make;
  const bool hopper = device.tier() == IXA_TIER_SM_90A;
  const char* gather = hopper ? "index_scores/wgmma_gather" : "index_scores/mma_gather";
  const auto expect = [&](const char* kernel, ScoringShape shape) {
    shape.contexts = {200, 33};
    shape.rows_each = {2};
    expect_right(device, IndexScores(make, Scoring(make, shape)), {.kernel = kernel});
  };
  const char* bulk = hopper ? "index_scores/wgmma_bulk" : gather;
  expect(bulk, {});
  expect(bulk, {.type = kBf16, .float_cache = true});
  expect(bulk, {.format = IXA_INDEX_FORMAT_MXFP4});
  expect(gather, {.page_size = 1});
  expect(gather, {.heads = 128});
  expect(gather, {.dim = 256});
  expect(gather, {.type = kF16, .float_cache = true});
  expect(gather, {.format = IXA_INDEX_FORMAT_MXFP8});
  expect(gather, {.page_size = 16, .format = IXA_INDEX_FORMAT_MXFP4});
  expect("index_scores/fma_gather", {.type = kF32});
  expect("index_scores/general", {.heads = 40, .dim = 1024, .type = kF32});
  expect("index_scores/general", {.heads = 260, .dim = 1024, .format = IXA_INDEX_FORMAT_MXFP4});
}

// Groups of every size, and rows on their own, go through several kernels and tilings.
TIER_TEST(IndexScores, AScoreIsTheSameInEveryBatchAndLayout) {
  Maker make;
  for (const Keys& keys : {kEveryKind[0], kEveryKind[2], kEveryKind[6]}) {
    for (const int64_t heads : {20, 64}) {
      const Scoring scoring = scoring_of(make, keys,
                                         {.contexts = {device.sized(150, 200, 9000), 333, 70},
                                          .rows_each = {device.sized(3, 5, 75), 1, 3},
                                          .heads = heads});
      const IndexScores whole(make, scoring);
      const Tensor expected = check(device, whole)[whole.scores];
      const int64_t rows = expected.shape[0];
      for (const Ints& range : {Ints{0, 1}, {1, 2}, {rows - 5, 3}, {0, rows}}) {
        IndexScores part(make, scoring.rows(range[0], range[1]), expected.width());
        if (range[1] == rows) {
          const Tensor aligned = part.query;
          part.query = Tensor(aligned.type, aligned.shape, {}, 1);
          std::ranges::copy(aligned.bytes(), part.query.at(0));
        }
        require_same_bytes(text("from row ", range[0], ", scores"), run(device, part)[part.scores],
                           expected.slice(0, range[0], range[1]));
      }
    }
  }
}

TIER_TEST(IndexScores, AnyHeadsDimsAndPages) {
  const Ints sizes[] = {{1, 128, 128}, {4, 128, 1},   {12, 64, 2}, {24, 96, 16},
                        {72, 128, 32}, {128, 128, 8}, {8, 256, 0}, {64, 160, 48}};
  uint64_t seed = 0;
  for (const Keys& keys : kEveryKind) {
    for (const Ints& size : sizes) {
      ++seed;
      Maker make(seed, seed % 3 == 0 ? Layout::kMisaligned : Layout::kCompact);
      const Scoring scoring = scoring_of(make, keys,
                                         {.contexts = {device.sized(70, 150, 900), 33},
                                          .rows_each = {device.sized(2, 3, 35), 1},
                                          .heads = size[0],
                                          .dim = size[1],
                                          .page_size = size[2]});
      expect_right(device, IndexScores(make, scoring));
    }
  }
}

// In small pages, a key's codes and scales start at every kind of offset. With few heads, several
// rows share each product.
TIER_TEST(IndexScores, ShortMxKeysInSmallPages) {
  Maker make;
  for (const ixa_index_format format : {IXA_INDEX_FORMAT_MXFP4, IXA_INDEX_FORMAT_MXFP8}) {
    for (const int64_t dim : {32, 64, 96, 160}) {
      const Scoring scoring(make, {.contexts = {device.sized(70, 150, 500), 33},
                                   .rows_each = {device.sized(9, 9, 21), 1},
                                   .heads = make.pick({4, 16}),
                                   .dim = dim,
                                   .page_size = make.pick({1, 3}),
                                   .format = format});
      expect_right(device, IndexScores(make, scoring));
    }
  }
}

TIER_TEST(IndexScores, FullPrecisionKeepsSmallProductsBesideLargeOnes) {
  Scoring scoring;
  scoring.query = reals(kFp8, {1, 1, 128}, {1});
  scoring.keys = reals(kFp8, {1, 128}, {1});
  store(kFp8, scoring.query.at(0, 0, 0), 128);
  store(kFp8, scoring.query.at(0, 0, 127), -128);
  for (const int64_t dim : {0, 127}) store(kFp8, scoring.keys.at(0, dim), 128);
  scoring.weights = reals(kF32, {1, 1}, {1});
  scoring.row_lens = ints({1});
  scoring.full_precision = true;
  Maker make;
  const IndexScores c(make, scoring);
  require_close("scores", run(device, c)[c.scores], {126}, 0);
}

TIER_TEST(IndexScores, NoReluKeepsNegativeProducts) {
  for (const Type type : {kFp8, kBf16, kF32}) {
    Scoring scoring;
    scoring.query = reals(type, {1, 2, 128}, {0});
    scoring.query.slice(2, 0, 1).assign({1, -1});
    scoring.weights = reals(kF32, {1, 2}, {2, 1});
    scoring.keys = reals(type, {3, 128}, {0});
    scoring.keys.slice(1, 0, 1).assign({2, -3, 1});
    scoring.row_lens = ints({3});
    scoring.no_relu = true;
    Maker make;
    const IndexScores c(make, scoring);
    require_close("scores", check(device, c)[c.scores], {2, -3, 1}, 0);
  }
}

// Row r and key j hold one code each, at the same dim, which moves through the head.
TIER_TEST(IndexScores, ProductsOfFp4CodesAreExact) {
  Maker make;
  for (const int64_t dim : {0, 1, 6, 43, 77, 124}) {
    Scoring scoring(make, {.contexts = {16},
                           .rows_each = {16},
                           .heads = 1,
                           .page_size = 0,
                           .format = IXA_INDEX_FORMAT_MXFP4});
    scoring.no_relu = true;
    scoring.row_lens.fill(16);
    scoring.weights.fill(1);
    for (const Tensor& codes : {scoring.query, scoring.keys}) {
      codes.fill(0);
      for (int code = 0; code < 16; ++code) codes.row(code)[dim / 2] = code << (dim % 2 * 4);
    }
    Reals expected;
    for (int r = 0; r < 16; ++r) {
      for (int j = 0; j < 16; ++j) {
        const int64_t exponent =
            scoring.query_scales.at(r)[dim / 32] + scoring.key_scales.at(j)[dim / 32] - 2 * 127;
        expected.push_back(std::ldexp(fp4_value(r) * fp4_value(j), static_cast<int>(exponent)));
      }
    }
    const IndexScores c(make, scoring);
    require_close("scores", run(device, c)[c.scores], expected, 0);
  }
}

// Each group's scale rises in the keys as much as it falls in the query, so every group counts.
TIER_TEST(IndexScores, MxScalesMayLieFarApart) {
  const Ints offsets[] = {{0, 9, -9, 3}, {0, 40, -40, 20}, {100, 100, 100, 100}, {-100, 0, 0, 100}};
  Maker make;
  for (const ixa_index_format format : kMxFormats) {
    for (const Ints& offset : offsets) {
      const Scoring scoring(
          make,
          {.contexts = {150, 9}, .rows_each = {3}, .heads = 8, .page_size = 0, .format = format});
      for (int64_t g = 0; g < 4; ++g) {
        for (int64_t j = 0; j < scoring.key_scales.rows(); ++j) {
          scoring.key_scales.row(j)[g] += offset[g];
        }
        for (int64_t h = 0; h < scoring.query_scales.rows(); ++h) {
          scoring.query_scales.row(h)[g] -= offset[g];
        }
      }
      IndexScores c(make, scoring);
      expect_right(device, c);
      c.no_relu = true;
      expect_right(device, c);
    }
  }
}

TIER_TEST(IndexScores, OddMxScalesAffectOnlyTheirKeys) {
  Maker make;
  for (const ixa_index_format format : kMxFormats) {
    const Scoring scoring(make, {.contexts = {200}, .rows_each = {3}, .format = format});
    const int64_t slot = scoring.page_table.integer(0, 1) * 64 + 7;
    scoring.scales_at(slot)[2] = 0xFF;
    scoring.scales_at(slot + 1)[1] = 0;
    // A group of zeros, as index_key stores it.
    scoring.scales_at(slot + 2)[0] = 1;
    std::memset(scoring.codes_at(slot + 2), 0, scoring.query.width() / 4);
    const IndexScores c(make, scoring);
    const Tensor scores = check(device, c)[c.scores];
    if (!std::isnan(scores.real(0, 71))) fail("a NaN scale gave ", scores.real(0, 71));
  }
}

TIER_TEST(IndexSelect, EveryKindOfKeys) {
  Maker make;
  for (const Keys& keys : kEveryKind) {
    const Scoring scoring =
        scoring_of(make, keys, {.contexts = {400, 90}, .rows_each = {3, 2}, .heads = 32});
    expect_right(device, IndexSelect(make, scoring, 64), {.workspace = Options::kMinimum});
  }
}

// The short request's blocks are all candidates, so its rows share their reads.
TIER_TEST(IndexSelect, EveryKindOfKeysAmongCandidates) {
  Maker make;
  for (const Keys& keys : kEveryKind) {
    const int64_t context = device.sized(500, 900, 9000);
    const Scoring scoring = scoring_of(make, keys,
                                       {.contexts = {context, 90},
                                        .rows_each = {3, 4},
                                        .heads = 32,
                                        .page_size = make.pick({0, 64, 20})});
    IndexSelect c(make, scoring, 64);
    c.values = make.blank(kF32, c.indices.shape);
    c.block_size = make.pick({8, 8, 3});
    c.draw_candidates(make, 7, context, context / 16);
    for (int64_t r = 4; r < 7; ++r)
      c.candidates[r].slice(0, 0, 30).assign_integers(sequence(0, 30));
    expect_right(device, c);
  }
}

TIER_TEST(IndexSelect, ItsWorkspaceAndItsReadsFollowTheCandidates) {
  Maker make;
  IndexSelect c(make, Scoring(make, {.contexts = {256}, .heads = 4, .spare_width = 1 << 20}), 4);
  c.row_lens = ints({1 << 20});
  c.block_size = 8;
  c.candidates = ints({1, 2}, {30, 2});
  Placed placed(device, c);
  int64_t preferred = 0;
  require_ok(placed.call.workspace(device.context(), placed.call.args.data(), nullptr, &preferred));
  if (preferred > 1 << 16) fail("16 candidate keys ask for ", preferred, " bytes");
  // Every page from the fifth on lies past the cache.
  const Outcome outcome = placed.finish();
  if (outcome.faults.any()) fail("keys outside the candidates gave ", outcome.faults.description());
}

TIER_TEST(IndexScores, FormatsThatDoNotGoTogetherAreRefused) {
  Maker make;
  const auto expect = [&](const ScoringShape& shape, ixa_status status, const std::string& words,
                          const std::function<void(IndexScores&)>& spoil) {
    IndexScores c(make, Scoring(make, shape));
    spoil(c);
    Placed(device, c).require_refusal(status, words);
  };
  const ScoringShape fp8 = {.contexts = {70}};
  const ScoringShape fp4 = {.contexts = {70}, .page_size = 0, .format = IXA_INDEX_FORMAT_MXFP4};
  const ScoringShape floats = {.contexts = {70}, .type = kBf16, .float_cache = true};
  expect(fp8, IXA_INVALID_ARGUMENT, "query_scales: it needs an index_format", [](IndexScores& c) {
    c.query_scales = Tensor(kU8, {1, 64, 4});
  });
  expect(fp8, IXA_INVALID_ARGUMENT, "index_format: ", [](IndexScores& c) { c.index_format = 3; });
  expect(fp8, IXA_INVALID_DTYPE,
         "scores: ", [](IndexScores& c) { c.scores = Tensor(kF16, c.scores.shape); });
  expect(fp4, IXA_INVALID_DTYPE, "query: ", [](IndexScores& c) { c.query = c.query.as(kFp8); });
  expect(fp4, IXA_INVALID_ARGUMENT, "index_format: mxfp4 needs rows of 32",
         [](IndexScores& c) { c.query = c.query.slice(2, 0, 20); });
  expect(fp4, IXA_INVALID_ARGUMENT, "query_scales: expected shape",
         [](IndexScores& c) { c.query_scales = c.query_scales.slice(2, 0, 3); });
  expect(fp4, IXA_INVALID_DTYPE,
         "key_scales: ", [](IndexScores& c) { c.key_scales = Tensor(kF32, {70}); });
  expect(floats, IXA_INVALID_DTYPE, "cache: ", [](IndexScores& c) { c.query = c.query.as(kF16); });
  expect(floats, IXA_INVALID_DTYPE,
         "query: ", [](IndexScores& c) { c.index_format = IXA_INDEX_FORMAT_MXFP8; });
}

}  // namespace
}  // namespace ixa_test
