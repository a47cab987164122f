#include "cases/metadata.h"

#include "suite.h"

namespace ixa_test {
namespace {

constexpr ixa_operator kOp = IXA_OPERATOR_BATCH_METADATA;

// With the lengths and their sums, but no table.
Metadata lengths_only(const Tensor& seq_lens) {
  Maker make;
  Metadata c(make, {.seq_lens = Ints(seq_lens.count(), 1)});
  c.seq_lens = seq_lens;
  c.request_ids = c.req_to_token = c.token_table = c.page_table = {};
  return c;
}

TIER_TEST(BatchMetadata, EveryModeAndKindOfTable) {
  Maker make;
  for (const int64_t batch : {int64_t{1}, int64_t{33}, device.sized(70, 300, 300)}) {
    for (int variant = 0; variant < 12; ++variant) {
      MetadataShape shape = {.seq_lens = make.several(batch, 0, batch > 1 ? 200 : 5000),
                             .draft_tokens = variant / 4 == 1 ? 4 : 0,
                             .k = 100,
                             .tables_per_row = (variant & 1) != 0,
                             .trim_tables = (variant & 2) != 0};
      if (variant / 4 == 2) shape.extend_lens = make.several(batch, 0, 6);
      shape.spare_rows = 3;
      expect_right(device, Metadata(make, shape));
    }
  }
}

TIER_TEST(BatchMetadata, ManyRequestsAndLongExtends) {
  Maker make;
  const int64_t many = device.sized(2500, 20'000, 70'000);
  expect_right(device, Metadata(make, {.seq_lens = make.several(many, 0, 3), .page_size = 2}));
  expect_right(device, Metadata(make, {.seq_lens = make.several(many, 0, 3),
                                       .extend_lens = make.several(many, 0, 2),
                                       .tables_per_row = true}));
  expect_right(device, Metadata(make, {.seq_lens = {many + 5, 9, many},
                                       .extend_lens = {many, 1, 1025},
                                       .width = 3,
                                       .spare_rows = 1500,
                                       .tables_per_row = true}));
}

TIER_TEST(BatchMetadata, VerifyCountsItsDraftTokens) {
  Maker make;
  const Metadata c(make, {.seq_lens = {3, 10}, .draft_tokens = 2, .k = 11});
  const Outcome got = check(device, c);
  require_integers("cache_lens", got[c.cache_lens], {5, 12});
  require_integers("row_lens", got[c.row_lens], {4, 5, 11, 12});
  require_integers("cu_selected_lens", got[c.cu_selected_lens], {0, 4, 9, 20, 31});
  require_integers("row_starts", got[c.row_starts], {0, 0, 5, 5});
  require_integers("draft_context_lens", got[c.draft_context_lens], {5, 5, 12, 12});
}

TIER_TEST(BatchMetadata, GivesTheStoresTheirPositionsSlotsAndEntries) {
  Maker make;
  Metadata c(make, {.seq_lens = {5, 0, 8}, .extend_lens = {3, 1, 1}, .spare_rows = 1});
  c.add_store_outputs(make, 4);
  c.extend_lens = c.request_ids = {};
  c.cu_extend_lens = ints({0, 3, 4, 5});
  c.req_to_token = ints({3, 8}, sequence(100, 24));
  const Outcome got = check(device, c, {.kernel = "batch_metadata/one_pass"});
  require_integers("positions", got[c.positions], {2, 3, 4, -1, 7, -1});
  require_integers("slots", got[c.slots], {102, 103, 104, -1, 123, -1});
  require_integers("entry_lens", got[c.entry_lens], {0, 1, 1, 0, 2, 0});
  require_integers("entry_ids", got[c.entry_ids], {-1, 0, -1, -1, 1, -1});
  require_integers("entry_positions", got[c.entry_positions], {-1, 0, -1, -1, 4, -1});
  c.seq_lens = ints({5, 0, 9});
  require_fault(check(device, c), kOp, IXA_FAULT_KIND_POSITION, 2);
}

TIER_TEST(BatchMetadata, PaddingRowsNeverGoNegative) {
  Maker make;
  const Metadata extend(make, {.seq_lens = {1}, .extend_lens = {6}});
  require_integers("row_lens", check(device, extend)[extend.row_lens], {0, 0, 0, 0, 0, 1});
  const Metadata decode(make, {.seq_lens = {-1, 5}});
  require_integers("cu_cache_lens", check(device, decode)[decode.cu_cache_lens], {0, 0, 5});
}

TIER_TEST(BatchMetadata, SpareRowsBelongToNoRequest) {
  Maker make;
  const Metadata c(make, {.seq_lens = {5}, .extend_lens = {1}, .spare_rows = 1});
  const Outcome got = check(device, c);
  require_integers("row_lens", got[c.row_lens], {5, 0});
  require_integers("row_requests", got[c.row_requests], {0, -1});
}

TIER_TEST(BatchMetadata, UnevenRequestsKeepTheirTableRows) {
  Maker make;
  Metadata c(make, {.seq_lens = {5, 9}, .extend_lens = {3, 1}, .width = 1, .tables_per_row = true});
  c.request_ids = {};
  c.req_to_token = ints({2, 1}, {128, 256});
  require_integers("page_table", check(device, c)[c.page_table], {2, 2, 2, 4});
}

TIER_TEST(BatchMetadata, NarrowingNeverWraps) {
  const Metadata wide = lengths_only(ints({2}, {7, (int64_t{1} << 32) + 5}, kI64));
  const Outcome got = check(device, wide);
  require_integers("cache_lens", got[wide.cache_lens], {7, 0});
  require_fault(got, kOp, IXA_FAULT_KIND_OVERFLOW, 1);
  require_fault(check(device, lengths_only(ints({2048}, {1 << 20}))), kOp, IXA_FAULT_KIND_OVERFLOW,
                0);
}

TIER_TEST(BatchMetadata, BadIdsAndTooFewRowsAreFaults) {
  Maker make;
  Metadata c(make, {.seq_lens = {4, 5, 6}, .extend_lens = {1, 2, 1}, .tables_per_row = true});
  c.request_ids = ints({-1, 5, 0});
  require_fault(check(device, c), kOp, IXA_FAULT_KIND_REQUEST, 1);
  c.request_ids = {};
  c.extend_lens = ints({1, 2, 2});
  require_fault(check(device, c), kOp, IXA_FAULT_KIND_ROWS, 0);
}

TIER_TEST(GatherRows, EightSourcesOfEveryWidth) {
  Maker make;
  for (const int64_t rows : {int64_t{1}, device.sized(9, 300, 300)}) {
    Gather c;
    c.indices = make.indices(make.several(rows, 0, 19));
    c.add(make, kBf16, {20, 7168});
    c.add(make, kI64, {20});
    c.add(make, kF32, {20, 4});
    c.add(make, kU8, {20, 1});
    c.add(make, kBool, {21, 4099});
    c.add(make, kI16, {20, 3, 3});
    c.add(make, kI32, {25, 2, 1, 6});
    c.add(make, kF16, {20, 0});
    expect_right(device, c, {.kernel = "gather_rows/copy"});
  }
}

TIER_TEST(GatherRows, SourceNeedNotBeCompact) {
  Gather c;
  c.indices = ints({1});
  c.sources = {ints({2, 4}, sequence(0, 8)).slice(1, 0, 2)};
  c.outputs = {Tensor(kI32, {1, 2})};
  require_integers("output", check(device, c)[c.outputs[0]], {4, 5});
}

TIER_TEST(GatherRows, EachSourceHasItsOwnBound) {
  Gather c;
  c.indices = ints({2, -1, 1});
  c.sources = {ints({7, 8}), ints({4, 5, 6})};
  c.outputs = {Tensor(kI32, {3}), Tensor(kI32, {3})};
  const Outcome got = check(device, c);
  require_integers("first output", got[c.outputs[0]], {0, 0, 8});
  require_integers("second output", got[c.outputs[1]], {6, 0, 5});
  require_fault(got, IXA_OPERATOR_GATHER_ROWS, IXA_FAULT_KIND_POSITION, 0);
}

}  // namespace
}  // namespace ixa_test
