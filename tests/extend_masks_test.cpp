// extend_attention under `selected`, and under a tree mask with a window.
#include <cmath>

#include "cases/extend_attention.h"
#include "suite.h"

namespace ixa_test {
namespace {

constexpr ixa_operator kOp = IXA_OPERATOR_EXTEND_ATTENTION;

// One head whose logits are all 0, and whose value at each position is the position.
ExtendAttention averaging(Type type, int64_t prefix, int64_t extend, uint32_t options) {
  Maker make;
  ExtendAttention c(make, {{prefix}, {extend}, 1, 1, 64, 64, type, options, 1000});
  c.query.fill(0);
  for (int64_t at = 0; at < prefix + extend; ++at) {
    (at < prefix ? c.value_cache[c.req_to_token.integer(0, at)] : c.value[at - prefix])
        .fill(static_cast<double>(at));
  }
  return c;
}

void require_averages(Device& device, const ExtendAttention& c, const Reals& expected) {
  require_close("out", check(device, c)[c.out].slice(2, 0, 1), expected, 4e-3);
}

TIER_TEST(ExtendAttention, SelectedCountsEachVisiblePickOnce) {
  for (const Type type : kFloatTypes) {
    ExtendAttention c = averaging(type, 8, 3, 0);
    c.selected = ints({3, 4}, {2, 2, 8, 9, -1, 9, 1, -7, -1, -1, -1, -1});
    require_averages(device, c, {5, 5, 0});
    c.window = 7;
    require_averages(device, c, {5, 9, 0});
    c.selected = ints({3, 0}, {});
    require_averages(device, c, {0, 0, 0});
  }
}

TIER_TEST(ExtendAttention, ATreesWindowCountsFromEachTokensDepth) {
  for (const Type type : kFloatTypes) {
    ExtendAttention c = averaging(type, 4, 4, kTreeMask);
    // Tokens 1 and 2 follow token 0, and token 3 follows token 2. They stand at 4, 5, 5 and 6.
    c.tree_mask.assign_integers({1, 0, 0, 0, 1, 1, 0, 0, 1, 0, 1, 0, 1, 0, 1, 1});
    c.window = 2;
    require_averages(device, c, {3.5, 4.5, 5, 6.5});
    c.window = 3;
    require_averages(device, c, {3, 4, 13.0 / 3, 17.0 / 3});
  }
}

TIER_TEST(ExtendAttention, SelectedAtTheModelsSizes) {
  Maker make;
  for (const Ints& size : {Ints{2, 2, 192, 128}, Ints{2, 2, 256, 256}, Ints{6, 2, 128, 128},
                           Ints{5, 1, 64, 64}, Ints{16, 1, 576, 512}}) {
    for (const Type type : {kBf16, kF16}) {
      const int64_t prefix = device.sized(100, 700, 5000);
      expect_right(device,
                   ExtendAttention(make, {.prefixes = {0, prefix, prefix / 2},
                                          .extends = {device.sized(70, 200, 450), 21, 1},
                                          .heads = size[0],
                                          .kv_heads = size[1],
                                          .dim = size[2],
                                          .value_dim = size[3],
                                          .type = type,
                                          .options = kSelected | kMaskedSlots,
                                          .k = device.sized(40, 100, 1100)}),
                   with_usual_kernel(device, type));
    }
  }
}

// Each token picks from two short runs of a long context, so most tiles have no pick.
ExtendAttention with_few_tiles_picked(Type type, int64_t prefix, int64_t extend, uint32_t options) {
  constexpr int64_t kPicks = 16;
  Maker make;
  ExtendAttention c(make, {{prefix}, {extend}, 2, 1, 64, 64, type, options});
  Ints picks;
  for (int64_t i = 0; i < extend * kPicks; ++i) {
    const int64_t run = i % 2 == 0 ? prefix - 50 : i / kPicks / 40 * 3001 % prefix;
    picks.push_back(run + make.between(0, 49));
  }
  c.selected = ints({extend, kPicks}, picks);
  return c;
}

TIER_TEST(ExtendAttention, SelectedInFewTilesOfALongContext) {
  for (const Type type : {kBf16, kF32}) {
    for (const uint32_t options : {0U, +kBatchInvariant}) {
      const int64_t prefix = device.sized(5000, 18'000, 37'000);
      expect_right(device, with_few_tiles_picked(type, prefix, 300, options));
    }
  }
}

// A GPU's least workspace holds the bits of 128 tokens, and a CPU's wave holds 16 MiB of them.
TIER_TEST(ExtendAttention, SelectedInSeveralPasses) {
  Maker make;
  const int64_t prefix = device.sized(300, 300'000, 3000);
  const ExtendShape shape = {.prefixes = {0, prefix, 5},
                             .extends = {150, device.sized(100, 600, 300), 70},
                             .heads = 2,
                             .kv_heads = 1,
                             .dim = device.is_cuda() ? 64 : 2,
                             .value_dim = device.is_cuda() ? 64 : 2,
                             .options = kSelected | kExtendStarts,
                             .k = 8};
  ExtendAttention c(make, shape);
  expect_right(device, c, {.workspace = Options::kMinimum});
  c.batch_invariant = true;
  require_same_outcome(c, run(device, c, {.workspace = Options::kMinimum}), check(device, c));
}

TEST_ON(kCuda, ExtendAttention, SelectedAsksForAtMost256MiB) {
  Maker make;
  const ExtendAttention c(make, {.prefixes = {9}, .extends = {7}, .options = kSelected});
  Call call;
  c.bind(call);
  for (Argument& argument : call.arguments) {
    argument.description.strides = nullptr;
    if (argument.tensor.shape[0] == 7) argument.tensor.shape[0] = 100'000;
  }
  int64_t minimum = 0;
  int64_t preferred = 0;
  require_ok(call.workspace(device.context(), call.args.data(), &minimum, &preferred));
  if (preferred != 256 << 20 || minimum > 16 << 20) {
    fail("the workspace is ", minimum, " bytes, preferably ", preferred);
  }
}

TIER_TEST(ExtendAttention, NanThatIsNotSelectedStaysOut) {
  constexpr int64_t kPrefix = 1500;
  constexpr int64_t kTokens = 200;
  for (const Type type : kFloatTypes) {
    for (const bool batch_invariant : {false, true}) {
      Maker make;
      ExtendAttention c(make, {{kPrefix}, {kTokens}, 2, 1, 192, 128, type});
      c.batch_invariant = batch_invariant;
      Ints picks;
      for (int64_t i = 0; i < kTokens; ++i) picks.insert(picks.end(), {i + 600, kPrefix + i, 0});
      c.selected = ints({kTokens, 3}, picks);
      const Tensor before = run(device, c)[c.out];
      c.value_cache[c.req_to_token.integer(0, 600 + 190)].poison();
      c.key_cache[c.req_to_token.integer(0, 600 + 191)].poison();
      c.value[192].poison();
      c.key[193].poison();
      const Tensor out = check(device, c)[c.out];
      require_same_bytes("out", out.slice(0, 0, 190), before.slice(0, 0, 190));
      require_close("out", out.slice(0, 190, 4), Reals(4 * 2 * 128, kNan), 0);
      require_same_bytes("out", out.slice(0, 194, 6), before.slice(0, 194, 6));
    }
  }
}

TIER_TEST(ExtendAttention, OnlyWhatIsSelectedCanBeAFault) {
  Maker make;
  ExtendAttention c(make, {.prefixes = {5, 100}, .extends = {1, 2}});
  store_integer(kI32, c.req_to_token.at(1, 7), kInt32Max);
  c.selected = ints({3, 2}, {0, 5, 6, 101, 8, 101});
  if (const Outcome got = check(device, c); got.faults.any()) fail(got.faults.description());
  c.selected = ints({3, 2}, {0, 5, 6, 102, 8, 101});
  require_fault(check(device, c), kOp, IXA_FAULT_KIND_POSITION, 1);
  c.selected = ints({3, 2}, {0, 5, 6, 101, 7, 101});
  require_fault(check(device, c), kOp, IXA_FAULT_KIND_SLOT, 1);
}

}  // namespace
}  // namespace ixa_test
