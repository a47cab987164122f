// index_scores and index_select.
#include "cases/index_scores.h"

#include "suite.h"

namespace ixa_test {
namespace {

// Decode, verify and prefill batches, up to this device's share of (row, key) pairs.
std::vector<ScoringShape> model_batches(const Device& device, Maker& make) {
  const ScoringShape batches[] = {
      {.contexts = {2500}},
      {.contexts = {3000, 1, 64, 65, 2049}},
      {.contexts = {2600, 300}, .rows_each = {2}},
      {.contexts = {700, 2, 2100}, .rows_each = {4}},
      {.contexts = {150, 90, 333}, .rows_each = {37, 90, 3}},
      {.contexts = {40'000}},
      {.contexts = make.several(33, 1, 3000), .spare_width = 100'000},
      {.contexts = {131'072, 5}, .rows_each = {3}},
      {.contexts = make.several(200, 1, 600), .rows_each = {1, 2, 5, 0}},
      {.contexts = {9000, 3000}, .rows_each = {300, 131}}};
  std::vector<ScoringShape> affordable;
  for (const ScoringShape& shape : batches) {
    int64_t pairs = 0;
    for (int64_t b = 0; b < length(shape.contexts); ++b) {
      pairs += shape.contexts[b] * shape.rows_each[b % length(shape.rows_each)];
    }
    if (pairs <= device.sized(15'000, 150'000, 5'000'000)) affordable.push_back(shape);
  }
  return affordable;
}

void for_each_model_batch(Device& device, int64_t page_size,
                          const std::function<void(Maker&, const Scoring&)>& visit) {
  Maker make;
  for (ScoringShape shape : model_batches(device, make)) {
    shape.page_size = page_size;
    shape.heads = 64;
    Scoring scoring(make, shape);
    visit(make, scoring);
    scoring.query = scoring.query.slice(1, 0, 32);
    scoring.weights = make.normals(kF32, {scoring.query.shape[0], 32}, 1e-3);
    visit(make, scoring);
  }
}

TIER_TEST(IndexScores, PagedModelShapes) {
  for_each_model_batch(device, 64, [&](Maker& make, const Scoring& scoring) {
    IndexScores c(make, scoring);
    c.fill = make.one_in(2);
    expect_right(device, c);
  });
}

TIER_TEST(IndexScores, FlatModelShapes) {
  for_each_model_batch(device, 0, [&](Maker& make, const Scoring& scoring) {
    const bool absolute = scoring.extent() < 20'000 && make.one_in(2);
    IndexScores c(make, scoring, absolute ? scoring.extent() : scoring.longest_row());
    c.absolute_columns = absolute;
    c.fill = make.one_in(2);
    expect_right(device, c);
  });
}

TIER_TEST(IndexScores, UnquantisedAndOddShapes) {
  Maker make;
  for (const Type type : {kFp8, kBf16, kF16, kF32}) {
    const Ints sizes[] = {{64, 128, 64}, {32, 128, 0}, {3, 20, 5}, {130, 64, 0}, {2, 1024, 256}};
    for (const Ints& size : sizes) {
      const Scoring scoring(make, {.contexts = {300, 77},
                                   .rows_each = {5, 1},
                                   .heads = size[0],
                                   .dim = size[1],
                                   .page_size = size[2],
                                   .type = type});
      expect_right(device, IndexScores(make, scoring));
    }
  }
}

// Tensor cores take only the larger size.
TIER_TEST(IndexScores, ReluComesBeforeTheWeights) {
  for (const int64_t dim : {1, 128}) {
    for (const Type type : {kFp8, kBf16, kF32}) {
      Scoring scoring;
      scoring.query = reals(type, {1, 2, dim}, {0});
      scoring.query.slice(2, 0, 1).assign({1, -1});
      scoring.weights = reals(kF32, {1, 2}, {2, 1});
      scoring.keys = reals(type, {3, dim}, {0});
      scoring.keys.slice(1, 0, 1).assign({2, -3, 1});
      scoring.row_lens = ints({3});
      Maker make;
      const IndexScores c(make, scoring);
      require_close("scores", check(device, c)[c.scores], {4, 3, 2}, 0);
    }
  }
}

// index_select does not score rows this short.
TIER_TEST(IndexScores, EmptyRowsAndASingleKey) {
  Maker make;
  for (const int64_t page_size : {64, 0}) {
    for (const Ints& lens : {Ints(32, 0), Ints{1}}) {
      Scoring scoring(make, {.contexts = Ints(lens.size(), 1), .page_size = page_size});
      scoring.row_lens = ints(lens);
      expect_right(device, IndexScores(make, scoring, 1));
    }
  }
}

TIER_TEST(IndexScores, EveryFp8CodeIsWidenedExactly) {
  Maker make;
  const Scoring scoring(make, {.contexts = {256}, .rows_each = {2}, .page_size = 0});
  for (const Tensor& tensor : {scoring.query, scoring.keys}) tensor.fill(0);
  for (const Tensor& tensor : {scoring.weights, scoring.key_scales}) tensor.fill(1);
  scoring.row_lens.fill(256);
  store(kFp8, scoring.query.at(0, 5, 9), 1);
  store(kFp8, scoring.query.at(1, 40, 9), -1);
  Reals expected(512);
  for (int code = 0; code < 256; ++code) {
    *scoring.keys.at(code, 9) = code % 128 == 127 ? 0 : code;
    expected[code + code / 128 * 256] = std::abs(scoring.keys.real(code, 9));
  }
  const IndexScores c(make, scoring);
  require_close("scores", run(device, c)[c.scores], expected, 0);
}

TIER_TEST(IndexScores, ARowDoesNotDependOnItsBatch) {
  Maker make;
  for (const int64_t heads : {32, 64}) {
    const Scoring scoring(make, {.contexts = {900, 333, 500},
                                 .rows_each = {device.sized(9, 40, 300), 1, 3},
                                 .heads = heads});
    const IndexScores whole(make, scoring);
    const Tensor expected = run(device, whole)[whole.scores];
    const int64_t rows = expected.shape[0];
    for (const Ints& range : {Ints{0, 1}, {3, 2}, {1, 7}, {rows - 5, 5}, {rows - 1, 1}}) {
      const IndexScores part(make, scoring.rows(range[0], range[1]), expected.width());
      require_same_bytes(text("from row ", range[0], ", scores"), run(device, part)[part.scores],
                         expected.slice(0, range[0], range[1]));
    }
  }
}

TIER_TEST(IndexScores, RowsOfARequestMayComeInAnyOrder) {
  Maker make;
  Scoring scoring(make, {.contexts = {700, 700}, .rows_each = {6}});
  scoring.row_requests = ints({0, 0, 0, 1, 0, 1, 1, -1, 1, 1, 0, 0});
  scoring.row_lens = ints({700, 3, 400, 64, 65, 0, 700, 700, 1, 699, -5, 128});
  expect_right(device, IndexScores(make, scoring));
}

TIER_TEST(IndexScores, OddScalesAffectOnlyTheirKeys) {
  Maker make;
  const Scoring scoring(make, {.contexts = {200}, .rows_each = {3}});
  const int64_t slot = scoring.page_table.integer(0, 1) * 64 + 7;
  store(kF32, scoring.scales_at(slot), kNan);
  store(kF32, scoring.scales_at(slot + 1), -0.01);
  store(kF32, scoring.scales_at(slot + 2), 0);
  std::memset(scoring.codes_at(slot), poison_of(kFp8), 128);
  expect_right(device, IndexScores(make, scoring));
}

TIER_TEST(IndexScores, EachKindOfFault) {
  Maker make;
  const auto expect = [&](ixa_fault_kind kind, const std::function<void(IndexScores&)>& spoil) {
    IndexScores c(make, Scoring(make, {.contexts = {300, 320, 100}}));
    store_integer(kI32, c.page_table.at(0, 1), -1);
    spoil(c);
    require_fault(check(device, c), IXA_OPERATOR_INDEX_SCORES, kind, 1);
  };
  expect(IXA_FAULT_KIND_LENGTH, [](IndexScores& c) { c.row_lens = ints({300, 321, -1}); });
  expect(IXA_FAULT_KIND_LENGTH, [](IndexScores& c) { c.scores = c.scores.slice(1, 0, 319); });
  expect(IXA_FAULT_KIND_REQUEST, [](IndexScores& c) { c.row_requests = ints({0, 3, -1}); });
  expect(IXA_FAULT_KIND_PAGE,
         [](IndexScores& c) { store_integer(kI32, c.page_table.at(1, 4), c.cache.shape[0]); });
}

TIER_TEST(IndexSelect, PagedModelShapes) {
  for_each_model_batch(device, 64, [&](Maker& make, const Scoring& scoring) {
    expect_right(device, IndexSelect(make, scoring, scoring.longest_row() > 2048 ? 2048 : 64));
  });
}

TIER_TEST(IndexSelect, FlatKeysAndEveryOption) {
  Maker make;
  for (int variant = 0; variant < 16; ++variant) {
    const int64_t context = device.sized(2200, 3000, 9000);
    const Scoring scoring(
        make,
        {.contexts = {context, 100}, .rows_each = {2}, .heads = 32, .page_size = variant % 2 * 64});
    // Ties: the second row's scores are all zero.
    scoring.weights[1].fill(0);
    if (scoring.cache) store_integer(kI32, scoring.page_table.at(1, 0), -1);
    IndexSelect c(make, scoring, make.pick({512, 2048, 2051}));
    c.tie_break = (variant & 2) != 0 ? IXA_TIE_BREAK_LARGE : IXA_TIE_BREAK_SMALL;
    c.drop_neg_inf = (variant & 4) != 0;
    c.values = make.blank_if((variant & 8) != 0, kF32, c.indices.shape);
    expect_right(device, c);
  }
}

TIER_TEST(IndexSelect, WorksInAnyWorkspaceDownToItsMinimum) {
  Maker make;
  const int64_t heads = device.is_cuda() ? 64 : 2;
  const int64_t rows = device.sized(19, 65, 65);
  const IndexSelect c(
      make, Scoring(make, {.contexts = {4097}, .rows_each = {rows}, .heads = heads}), 2048);
  const Outcome whole = check(device, c);
  Call call;
  c.bind(call);
  int64_t minimum = 0;
  require_ok(call.workspace(device.context(), call.args.data(), &minimum, nullptr));
  for (const int64_t more_rows : {0, 15}) {
    const Options options = {.workspace = Options::kExactly,
                             .workspace_bytes = minimum + more_rows * 4 * c.extent()};
    require_same_outcome(c, run(device, c, options), whole);
  }
}

TIER_TEST(IndexSelect, AsksForAtMost256MiB) {
  Maker make;
  Call call;
  IndexSelect(make, Scoring(make, {.contexts = {64}}), 2048).bind(call);
  for (Argument& argument : call.arguments) {
    argument.description.strides = nullptr;
    argument.tensor.shape[0] = argument.name == "cache" ? 1 << 14 : 4096;
  }
  call["page_table"].tensor.shape[1] = 1 << 14;
  int64_t preferred = 0;
  require_ok(call.workspace(device.context(), call.args.data(), nullptr, &preferred));
  if (preferred > 256 << 20) fail("4096 rows of 2^20 keys ask for ", preferred, " bytes");
}

TIER_TEST(IndexSelect, EmptyRowsAndASingleKey) {
  Maker make;
  const IndexSelect empty(make, Scoring(make, {.contexts = Ints(32, 0)}), 2048);
  require_integers("indices", check(device, empty)[empty.indices], Ints(32 * 2048, -1));
  const IndexSelect single(make, Scoring(make, {.contexts = {1}}), 2048);
  require_integers("indices", check(device, single)[single.indices], sequence(0, 1, 2048));
}

TIER_TEST(IndexSelect, FaultsNameTheRowInEveryChunk) {
  Maker make;
  const IndexSelect c(make, Scoring(make, {.contexts = {300, 200, 320}, .rows_each = {2, 2, 1}}),
                      64);
  store_integer(kI32, c.page_table.at(2, 1), c.cache.shape[0]);
  require_fault(check(device, c, {.workspace = Options::kMinimum}), IXA_OPERATOR_INDEX_SELECT,
                IXA_FAULT_KIND_PAGE, 4);
}

}  // namespace
}  // namespace ixa_test
