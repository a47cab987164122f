#include "cases/extend_attention.h"

#include <cmath>

#include "suite.h"
#include "support/settings.h"

namespace ixa_test {
namespace {

constexpr ixa_operator kOp = IXA_OPERATOR_EXTEND_ATTENTION;

// H, Hkv, D and Dv.
const Ints kTunedSizes[] = {
    {9, 3, 64, 64}, {8, 2, 128, 128}, {2, 2, 192, 128}, {4, 2, 256, 256}, {16, 1, 576, 512}};

void check_tuned_sizes(Device& device, const Ints& prefixes, const Ints& extends) {
  Maker make;
  for (const Ints& size : kTunedSizes) {
    for (const Type type : kFloatTypes) {
      if (type == kF32 && size[2] > 128) continue;
      expect_right(device,
                   ExtendAttention(make, {.prefixes = prefixes,
                                          .extends = extends,
                                          .heads = size[0],
                                          .kv_heads = size[1],
                                          .dim = size[2],
                                          .value_dim = size[3],
                                          .type = type}),
                   with_usual_kernel(device, type));
    }
  }
}

TIER_TEST(ExtendAttention, Prefill) {
  check_tuned_sizes(device, {0}, {device.sized(70, 200, 530)});
}

TIER_TEST(ExtendAttention, Decode) {
  check_tuned_sizes(device, {device.sized(300, 1500, 5000), 0, 63, 64}, {1, 1, 1, 1});
}

TIER_TEST(ExtendAttention, MixedBatch) {
  check_tuned_sizes(device, {device.sized(70, 200, 700), 0, 129, 5, 300},
                    {device.sized(35, 70, 200), 17, 1, 0, 4});
}

// A prefill, and a decode whose prefix is split.
ExtendShape of_head_size(const Device& device, const Ints& size, Type type) {
  const Ints prefixes = {0, device.sized(300, 300, 900)};
  const Ints extends = {device.sized(40, 70, 270), 1};
  return {prefixes, extends, 2, 1, size[0], size[1], type};
}

TIER_TEST(ExtendAttention, HeadsThatArePadded) {
  Maker make;
  const Ints sizes[] = {{8, 8},     {80, 80},   {96, 96},   {104, 72},  {136, 128}, {192, 192},
                        {232, 256}, {320, 256}, {320, 264}, {512, 512}, {576, 576}, {64, 1024}};
  for (const Ints& size : sizes) {
    for (const Type type : {make.pick({kBf16, kF16}), kF32}) {
      expect_right(device, ExtendAttention(make, of_head_size(device, size, type)),
                   with_usual_kernel(device, type));
    }
  }
  expect_right(device, ExtendAttention(make, of_head_size(device, {1000, 600}, kBf16)),
               {.kernel = "extend_attention/general"});
}

TIER_TEST(ExtendAttention, RowsOffAlignment) {
  Maker make(1, Layout::kMisaligned);
  const Ints sizes[] = {{3, 8},     {21, 7},    {64, 64},   {128, 128}, {190, 120},
                        {192, 100}, {255, 256}, {320, 256}, {576, 512}, {576, 515}};
  for (const Ints& size : sizes) {
    for (const uint32_t options : {0U, kSelected | kWindow}) {
      ExtendShape shape = of_head_size(device, size, make.pick({kBf16, kF16}));
      shape.options = options;
      shape.window = 500;
      ExtendAttention c(make, shape);
      expect_right(device, c, {.kernel = "extend_attention/mma"});
      if (shape.value_dim % 8 != 0) continue;
      c.out = Tensor(shape.type, c.out.shape);
      expect_right(device, c, with_usual_kernel(device, shape.type));
    }
  }
  expect_right(device, ExtendAttention(make, of_head_size(device, {160, 136}, kF32)),
               {.kernel = "extend_attention/general"});
}

// With room in the workspace they are copied into alignment, and without it the loaders shift them.
TEST_ON(kCuda, ExtendAttention, NewTokensOffAlignmentGiveTheSameBytes) {
  Maker make;
  for (const Ints& size : {Ints{72, 72}, {320, 256}, {64, 600}}) {
    ExtendAttention c(make, {{0, 0}, {device.sized(70, 0, 205), 3}, 4, 2, size[0], size[1]});
    const Outcome aligned = check(device, c);
    for (Tensor* tensor : {&c.key, &c.value, &c.query}) {
      const Tensor moved(tensor->type, tensor->shape, {}, make.between(1, 7));
      moved.assign(tensor->reals());
      *tensor = moved;
      require_same_outcome(c, run(device, c), aligned);
      require_same_outcome(c, run(device, c, {.workspace = Options::kMinimum}), aligned);
    }
  }
}

// So many items that each block takes several, and the KV heads go in sections. A NaN makes some of
// the items start again.
TEST_ON(kCuda, ExtendAttention, ManyItemsForEachBlock) {
  Maker make;
  const int64_t heads = device.sized(96, 0, 640);
  for (const int64_t dim : {8, 200}) {
    const int64_t tokens = dim == 8 ? device.sized(200, 0, 600) : 130;
    ExtendAttention c(make, {{0}, {tokens}, heads, heads, dim, 8});
    for (int64_t head = 0; head < heads; head += 3) c.value[tokens - 2][head].poison();
    expect_right(device, c);
  }
}

TIER_TEST(ExtendAttention, ThirtyTwoHeadsOverEight) {
  Maker make;
  const int64_t tokens = device.sized(20, 150, 1100);
  expect_right(device, ExtendAttention(make, {.prefixes = {0, tokens / 3},
                                              .extends = {tokens, tokens / 4},
                                              .heads = 32,
                                              .kv_heads = 8}));
  const int64_t batch = device.sized(2, 5, 24);
  expect_right(device, ExtendAttention(make, {.prefixes = make.several(batch, 0, tokens),
                                              .extends = Ints(batch, 1),
                                              .heads = 32,
                                              .kv_heads = 8}));
}

TIER_TEST(ExtendAttention, OneLongRequestAmongManyShortOnes) {
  Maker make;
  const int64_t batch = device.sized(12, 70, 1100);
  for (const int64_t extend : {int64_t{1}, device.sized(40, 150, 1000)}) {
    ExtendShape shape = {.prefixes = make.several(batch, 0, 20),
                         .extends = make.several(batch, 1, extend > 1 ? 3 : 1),
                         .heads = 4,
                         .kv_heads = 1};
    shape.prefixes[7] = device.sized(600, 3000, 20'000) / (extend > 1 ? 10 : 1);
    shape.extends[7] = extend;
    expect_right(device, ExtendAttention(make, shape));
  }
}

TIER_TEST(ExtendAttention, EveryGroupSize) {
  Maker make;
  for (const int64_t group : {1, 2, 5, 7, 16, 48, 128, 130}) {
    if (group > device.sized(16, 130, 130)) continue;
    expect_right(device, ExtendAttention(make, {.prefixes = {150, 33},
                                                .extends = {1, 19},
                                                .heads = group * (group < 16 ? 2 : 1),
                                                .kv_heads = group < 16 ? 2 : 1}));
  }
}

void check_every_pair_of_options(Device& device, ExtendShape shape) {
  Maker make;
  for (uint32_t first = 1; first <= kLastExtendOption; first *= 2) {
    for (uint32_t second = first; second <= kLastExtendOption; second *= 2) {
      shape.options = first | second;
      if (!may_combine(shape.options) || (second != first && settings().small)) continue;
      expect_right(device, ExtendAttention(make, shape));
    }
  }
}

TIER_TEST(ExtendAttention, EveryPairOfOptionsInPrefill) {
  check_every_pair_of_options(
      device,
      {.prefixes = {90, 0}, .extends = {device.sized(70, 70, 140), 3}, .heads = 2, .kv_heads = 1});
}

TIER_TEST(ExtendAttention, EveryPairOfOptionsInDecode) {
  check_every_pair_of_options(device, {.prefixes = {600, 0, 45},
                                       .extends = {1, 1, 1},
                                       .heads = 4,
                                       .kv_heads = 1,
                                       .type = kF16,
                                       .window = 300});
}

TIER_TEST(ExtendAttention, EveryPairOfOptionsOnOddShapes) {
  check_every_pair_of_options(device, {.prefixes = {70, 3},
                                       .extends = {9, 37},
                                       .heads = 6,
                                       .dim = 20,
                                       .value_dim = 9,
                                       .type = kF32,
                                       .window = 21});
}

TIER_TEST(ExtendAttention, EveryWindowEdge) {
  Maker make;
  for (const int64_t window : {1, 2, 63, 64, 65, 128, 129, 256, 100'000}) {
    expect_right(device, ExtendAttention(make, {.prefixes = {260, 0, 300},
                                                .extends = {device.sized(20, 140, 300), 66, 1},
                                                .heads = 2,
                                                .kv_heads = 1,
                                                .options = kWindow,
                                                .window = window}));
  }
}

TIER_TEST(ExtendAttention, BatchInvariance) {
  Maker make;
  for (const Ints& size : kTunedSizes) {
    const int64_t batch = device.sized(4, 6, 70);
    ExtendShape shape = {.prefixes = make.several(batch, 0, 40),
                         .extends = Ints(batch, 1),
                         .heads = size[0],
                         .kv_heads = size[1],
                         .dim = size[2],
                         .value_dim = size[3],
                         .options = kBatchInvariant | kRequestIds};
    shape.prefixes[0] = device.sized(300, 1200, 3000);
    shape.prefixes[1] = device.sized(100, 600, 600);
    shape.extends[1] = 3;
    shape.extends[2] = device.sized(20, 70, 150);
    const ExtendAttention whole(make, shape);
    const Outcome expected = run(device, whole);
    for (int64_t b = 0, first = 0; b < 3; first += shape.extends[b++]) {
      ExtendAttention c = whole;
      for (Tensor* tensor : {&c.seq_lens, &c.extend_lens, &c.request_ids}) {
        *tensor = tensor->slice(0, b, 1);
      }
      for (Tensor* tensor : {&c.query, &c.key, &c.value, &c.out, &c.lse}) {
        *tensor = tensor->slice(0, first, shape.extends[b]);
      }
      const Outcome got = run(device, c);
      const std::string name = text("D ", size[2], ", request ", b, ": ");
      require_same_bytes(name + "out", got[c.out], expected[c.out]);
      require_same_bytes(name + "lse", got[c.lse], expected[c.lse]);
    }
  }
}

TEST_ON(kCpu, ExtendAttention, BatchInvarianceAcrossChunks) {
  constexpr int64_t kTokens = 200;
  Maker make;
  const ExtendAttention whole(make,
                              {.prefixes = {0}, .extends = {kTokens}, .options = kBatchInvariant});
  const Outcome expected = run(device, whole);
  for (const Ints& chunk : {Ints{0, 3}, Ints{61, 70}, Ints{150, 1}, Ints{199, 1}}) {
    ExtendAttention c = whole;
    c.key_cache = whole.key;
    c.value_cache = whole.value;
    c.req_to_token = ints({1, kTokens}, sequence(0, kTokens));
    c.seq_lens = ints({chunk[0] + chunk[1]});
    c.extend_lens = ints({chunk[1]});
    for (Tensor* tensor : {&c.query, &c.key, &c.value, &c.out, &c.lse}) {
      *tensor = tensor->slice(0, chunk[0], chunk[1]);
    }
    const Outcome got = run(device, c);
    require_same_bytes(text("out from token ", chunk[0]), got[c.out], expected[c.out]);
    require_same_bytes(text("lse from token ", chunk[0]), got[c.lse], expected[c.lse]);
  }
}

// Every key shares a large part with the query, so that the logits are near 30 but differ little.
// The values all have one sign, so that errors in their sums do not cancel.
TIER_TEST(ExtendAttention, Fp32IsAccurateAtLargeLogits) {
  Maker make;
  for (const int64_t dim : {64, 576}) {
    ExtendAttention c(make, {{0}, {device.sized(40, 150, 300)}, 2, 1, dim, 64, kF32});
    c.scale = 30.0 / static_cast<double>(dim);
    const double deviation = std::sqrt(static_cast<double>(dim)) / 60;
    for (const Tensor& tensor : {c.query, c.key, c.value}) {
      Reals numbers(tensor.count());
      for (double& number : numbers) number = 1 + deviation * make.normal();
      tensor.assign(numbers);
    }
    expect_right(device, c);
  }
}

// Zero queries and a scale of 1, where position j of each request has the value values(j, KV head).
// Visits the general path in fp32, and tuned ones in fp16 and bf16. Only bf16 reaches AMX tiles,
// and for a few rows only with batch_invariant.
void for_each_form(ExtendShape shape, const std::function<double(int64_t, int64_t)>& values,
                   const std::function<void(ExtendAttention&)>& visit) {
  for (const Type type : {kF32, kF16, kBf16}) {
    Maker make;
    shape.type = type;
    shape.dim = shape.value_dim = type == kF32 ? 1 : (type == kF16 ? 64 : 128);
    ExtendAttention c(make, shape);
    c.batch_invariant = type == kBf16;
    c.scale = 1;
    c.query.fill(0);
    for (int64_t b = 0, row = 0; b < length(shape.prefixes); ++b) {
      for (int64_t j = 0; j < shape.prefixes[b] + shape.extends[b]; ++j) {
        const Tensor value =
            j < shape.prefixes[b] ? c.value_cache[c.req_to_token.integer(b, j)] : c.value[row++];
        for (int64_t g = 0; g < shape.kv_heads; ++g) value[g].fill(values(j, g));
      }
    }
    visit(c);
  }
}

double position(int64_t j, int64_t /*kv_head*/) { return static_cast<double>(j); }

void require_head(const Tensor& out, int64_t row, int64_t head, double expected) {
  require_close(text("out[", row, ", ", head, "]").c_str(), out[row][head],
                Reals(out.width(), expected),
                out.type == kF32 ? 1e-4 : (out.type == kF16 ? 2e-3 : 1e-2));
}

ExtendShape one_head(const Ints& prefixes, const Ints& extends, uint32_t options = 0,
                     int64_t window = 0) {
  return {prefixes, extends, 1, 1, 1, 1, kF32, options, window};
}

TIER_TEST(ExtendAttention, LogitCapIsApplied) {
  for_each_form(one_head({1}, {1}), position, [&](ExtendAttention& c) {
    c.logit_cap = 50;
    c.query.slice(2, 0, 1).fill(1);
    c.key_cache.fill(100);
    c.key.fill(60);
    require_head(run(device, c)[c.out], 0, 0, 0.0014735);
  });
}

TIER_TEST(ExtendAttention, LaterNanStaysOut) {
  for (const int64_t tokens : {2, 150}) {
    const auto values = [&](int64_t j, int64_t /*kv_head*/) { return j < tokens - 1 ? 1 : kNan; };
    for_each_form(one_head({0}, {tokens}), values, [&](ExtendAttention& c) {
      c.key[tokens - 1].poison();
      require_head(check(device, c)[c.out], tokens - 2, 0, 1);
    });
  }
}

TIER_TEST(ExtendAttention, NanOutsideTheWindowOrTreeStaysOut) {
  const auto values = [](int64_t j, int64_t /*kv_head*/) { return j <= 5 ? kNan : 1; };
  for_each_form(one_head({5}, {4}, kWindow, 3), values,
                [&](ExtendAttention& c) { require_head(check(device, c)[c.out], 3, 0, 1); });
  for_each_form(one_head({0}, {8}, kTreeMask), values, [&](ExtendAttention& c) {
    c.tree_mask[0][6].assign_integers({0, 0, 0, 0, 0, 0, 0, 1});
    require_head(check(device, c)[c.out], 6, 0, 1);
  });
}

// The token in the last row sees everything, and the token before it all but that row.
TIER_TEST(ExtendAttention, ANanThatIsSeenReachesTheResult) {
  using Pick = std::function<Tensor(const ExtendAttention&)>;
  const auto expect = [&](const Pick& pick, bool whole_head, bool earlier_token) {
    for (const ExtendShape& shape : {one_head({1500}, {2}), one_head({3}, {150})}) {
      for_each_form(shape, position, [&](ExtendAttention& c) {
        pick(c).slice(1, 0, 1).poison();
        const Tensor out = check(device, c)[c.out];
        const int64_t last = out.shape[0] - 1;
        for (int64_t i = 0; i < out.width(); ++i) {
          const bool spoilt = whole_head || i == 0;
          if (std::isnan(out.real(last, 0, i)) == spoilt &&
              std::isnan(out.real(last - 1, 0, i)) == (spoilt && earlier_token)) {
            continue;
          }
          fail("number ", i, " of the last two rows is ", out.real(last - 1, 0, i), " and ",
               out.real(last, 0, i));
        }
      });
    }
  };
  expect([](auto& c) { return c.query[c.query.shape[0] - 1]; }, true, false);
  expect([](auto& c) { return c.key[c.key.shape[0] - 1]; }, true, false);
  expect([](auto& c) { return c.value[c.value.shape[0] - 1]; }, false, false);
  expect([](auto& c) { return c.key_cache[c.req_to_token.integer(0, 1)]; }, true, true);
  expect([](auto& c) { return c.value_cache[c.req_to_token.integer(0, 1)]; }, false, true);
}

// Tensor cores take such a value out of its tile, and give it back to the rows that see it.
TEST_ON(kCuda, ExtendAttention, NanValueChangesOnlyTheRowsThatSeeIt) {
  constexpr int64_t kSpoilt = 13;
  for (const ExtendShape& shape : {one_head({1500}, {20}), one_head({70}, {400}, kWindow, 350)}) {
    for_each_form(shape, position, [&](ExtendAttention& c) {
      Maker().fill_normal(c.query, 0.1);
      const Tensor before = run(device, c)[c.out];
      c.value[kSpoilt].slice(1, 0, 1).poison();
      require_same_bytes("out", check(device, c)[c.out].slice(0, 0, kSpoilt),
                         before.slice(0, 0, kSpoilt));
    });
  }
}

TEST_ON(kCuda, ExtendAttention, NanValueOffAlignmentStaysOutOfEarlierRows) {
  Maker make(1, Layout::kMisaligned);
  ExtendAttention c(make, {.prefixes = {70}, .extends = {150}});
  c.out = Tensor(kBf16, c.out.shape);
  c.value[140].slice(1, 0, 1).poison();
  expect_right(device, c, with_usual_kernel(device, kBf16));
}

TIER_TEST(ExtendAttention, OneRequestsNanDoesNotReachTheNext) {
  const auto values = [](int64_t j, int64_t /*kv_head*/) { return static_cast<double>(j + 1); };
  for_each_form(one_head({1, 1}, {1, 1}, kWindow, 1), values, [&](ExtendAttention& c) {
    c.query[0].poison();
    require_head(check(device, c)[c.out], 1, 0, 2);
  });
}

TIER_TEST(ExtendAttention, FirstTilesFullyMasked) {
  const auto values = [](int64_t j, int64_t /*kv_head*/) { return j < 128 ? kNan : 3; };
  for_each_form(one_head({128}, {1}), values, [&](ExtendAttention& c) {
    c.req_to_token.fill(-1);
    require_head(check(device, c)[c.out], 0, 0, 3);
  });
}

TIER_TEST(ExtendAttention, NoKeyAtAll) {
  for_each_form(one_head({0}, {3}, kCross), position, [&](ExtendAttention& c) {
    const Outcome got = check(device, c);
    require_close("out", got[c.out], Reals(c.out.count(), 0), 0);
    require_close("lse", got[c.lse], Reals(3, -kInf), 0);
  });
}

TIER_TEST(ExtendAttention, CausalMaskAtEveryTileEdge) {
  for (const int64_t tokens : {256, 257, 1024, 1025, 4096, 4097}) {
    if (tokens > device.sized(257, 5000, 5000)) continue;
    for_each_form(one_head({0}, {tokens}), position, [&](ExtendAttention& c) {
      const Tensor out = run(device, c)[c.out];
      for (int64_t i = 0; i < tokens; ++i) require_head(out, i, 0, static_cast<double>(i) / 2);
      const int64_t kept = tokens / 2 + 3;
      Maker().fill_normal(c.query, 1);
      const Tensor before = run(device, c)[c.out];
      for (const Tensor& later : {c.key, c.value}) later.slice(0, kept, tokens - kept).fill(9);
      require_same_bytes("after later keys changed, out", run(device, c)[c.out].slice(0, 0, kept),
                         before.slice(0, 0, kept));
    });
  }
}

TIER_TEST(ExtendAttention, WindowIncludesTheTokenItself) {
  for_each_form(one_head({3}, {1}, kWindow, 2), position,
                [&](ExtendAttention& c) { require_head(check(device, c)[c.out], 0, 0, 2.5); });
}

TIER_TEST(ExtendAttention, PartialTileWithGroupedHeads) {
  const auto values = [](int64_t j, int64_t g) { return static_cast<double>(j + 64 * g); };
  for_each_form({.prefixes = {33}, .extends = {5}}, values, [&](ExtendAttention& c) {
    const Tensor out = check(device, c)[c.out];
    for (int i = 0; i < 5; ++i) {
      for (int h = 0; h < 8; ++h) require_head(out, i, h, (33 + i) / 2.0 + (h < 4 ? 0 : 64));
    }
  });
}

TIER_TEST(ExtendAttention, SinksNeitherOverflowNorNeedOneDtype) {
  const auto ones = [](int64_t /*j*/, int64_t /*kv_head*/) { return 1.0; };
  const ExtendShape shape = {.prefixes = {0}, .extends = {1}, .heads = 3, .kv_heads = 1};
  for_each_form(shape, ones, [&](ExtendAttention& c) {
    c.sinks = reals(kF32, {3}, {0, -kInf, 100});
    require_close("out", check(device, c)[c.out].slice(2, 0, 1), {0.5, 1, 0}, 1e-6, 1e-30);
  });
}

TIER_TEST(ExtendAttention, PaddingRequestsAreNoFault) {
  Maker make;
  ExtendAttention c(make, {.prefixes = {20, 20, 20, 20}, .extends = {2, 3, 2, 1}});
  c.seq_lens = ints({1, 23, 22, 21});
  c.request_ids = ints({1 << 30, -1, 2, 3});
  const Outcome got = check(device, c);
  require_close("lse", got[c.lse].slice(0, 0, 5), Reals(5 * 8, -kInf), 0);
  if (got.faults.any()) fail("padding is reported as ", got.faults.description());
}

TIER_TEST(ExtendAttention, EachKindOfFault) {
  Maker make;
  using Spoil = std::function<void(ExtendAttention&)>;
  const auto expect = [&](ixa_fault_kind kind, const Spoil& spoil) {
    for (const int64_t n : {1, 70}) {
      ExtendAttention c(make, {.prefixes = {0, 100, 0}, .extends = {n, n, n}});
      spoil(c);
      require_fault(check(device, c), kOp, kind, 1);
    }
  };
  expect(IXA_FAULT_KIND_LENGTH, [](auto& c) { store_integer(kI32, c.seq_lens.at(1), 500); });
  expect(IXA_FAULT_KIND_LENGTH, [](auto& c) { c.key_cache = c.value_cache = c.req_to_token = {}; });
  expect(IXA_FAULT_KIND_LENGTH, [](auto& c) { c.extend_starts = ints({0, c.out.shape[0], -1}); });
  expect(IXA_FAULT_KIND_REQUEST, [](auto& c) { c.request_ids = ints({0, 4, 2}); });
  expect(IXA_FAULT_KIND_SLOT,
         [](auto& c) { store_integer(kI32, c.req_to_token.at(1, 99), c.key_cache.shape[0]); });
  ExtendAttention c(make, {.prefixes = {9, 9, 9}, .extends = {4, 4, 4}, .options = kTreeMask});
  c.extend_lens = ints({4, 3, 4});
  require_fault(check(device, c), kOp, IXA_FAULT_KIND_ROWS, 1);
}

TEST_ON(kCuda, ExtendAttention, HalvesGetTheTiersTensorCores) {
  Maker make;
  ExtendShape shape = {.prefixes = {70}, .extends = {5}};
  const bool hopper = device.tier() == IXA_TIER_SM_90A;
  expect_right(device, ExtendAttention(make, shape),
               {.kernel = hopper ? "extend_attention/wgmma" : "extend_attention/mma"});
  shape.type = kF32;
  expect_right(device, ExtendAttention(make, shape), {.kernel = "extend_attention/general"});
}

}  // namespace
}  // namespace ixa_test
