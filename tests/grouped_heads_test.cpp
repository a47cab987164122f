// sparse_attention with separate values, and the splitting that its general kernel shares.
#include "cases/sparse_attention.h"
#include "suite.h"

namespace ixa_test {
namespace {

constexpr Options kGrouped = {.kernel = "sparse_attention/grouped"};
constexpr Options kGeneral = {.kernel = "sparse_attention/general"};

SparseShape grouped(int64_t rows, int64_t k, int64_t kv_heads, int64_t group, int64_t dim,
                    int64_t value_dim) {
  return {.rows = rows,
          .heads = kv_heads * group,
          .k = k,
          .value_dim = value_dim,
          .rope_dim = dim - value_dim,
          .kv_heads = kv_heads};
}

TIER_TEST(SparseAttention, GroupedHeadsOfTheModels) {
  Maker make;
  for (const Ints& size : {Ints{4, 16, 128}, Ints{2, 12, 256}}) {
    for (const Ints& batch : {Ints{1, 2048}, Ints{3, 2051}, Ints{300, 200}}) {
      if (batch[0] * batch[1] > device.sized(2048, 7000, 60'000)) continue;
      for (const bool list_per_head : {false, true}) {
        SparseShape shape = grouped(batch[0], batch[1], size[0], size[1], size[2], size[2]);
        shape.type = make.pick({kBf16, kF16});
        shape.ragged = batch[0] > 1;
        shape.sinks = make.one_in(2);
        shape.cache_rank = make.pick({2, 3});
        shape.list_per_head = list_per_head;
        expect_right(device, SparseAttention(make, shape), kGrouped);
      }
    }
  }
}

TIER_TEST(SparseAttention, GroupedHeadsOfAnySizeAndAlignment) {
  // The heads of a group, D and value_dim.
  const Ints sizes[] = {{1, 64, 64},   {17, 96, 80},   {40, 192, 128}, {3, 128, 136},
                        {8, 576, 512}, {5, 264, 1000}, {2, 21, 7}};
  for (const Layout layout : {Layout::kPadded, Layout::kMisaligned}) {
    Maker make(1, layout);
    for (const Ints& size : sizes) {
      SparseShape shape = grouped(2, device.sized(140, 300, 700), 2, size[0], size[1], size[2]);
      shape.type = make.pick({kBf16, kF16});
      shape.ragged = shape.two_pieces = layout == Layout::kPadded;
      SparseAttention c(make, shape);
      if (make.one_in(2)) c.max_logits = {};
      expect_right(device, c, kGrouped);
    }
  }
}

// For the grouped kernel, and for the general one over separate values and over latents.
void for_each_splitting_kernel(Device& device,
                               const std::function<void(SparseAttention&, const Options&)>& visit) {
  Maker make;
  SparseShape shape = grouped(3, device.sized(400, 1000, 2048), 2, 16, 128, 128);
  shape.ragged = true;
  SparseAttention c(make, shape);
  visit(c, kGrouped);
  shape.type = kF32;
  c = SparseAttention(make, shape);
  visit(c, kGeneral);
  c = SparseAttention(make, {.rows = 3, .k = shape.k, .type = kF32, .byte_cache = false});
  visit(c, kGeneral);
}

TIER_TEST(SparseAttention, EvenSplitsNeedNoWorkspaceAndNoOut) {
  for_each_splitting_kernel(device, [&](SparseAttention& c, Options options) {
    expect_right(device, c, options);
    SparseAttention statistics = c;
    statistics.out = {};
    expect_right(device, statistics, options);
    options.workspace = Options::kNone;
    expect_right(device, c, options);
    expect_right(device, statistics, options);
  });
}

TIER_TEST(SparseAttention, EvenSplitsKeepBatchInvariance) {
  for_each_splitting_kernel(device, [&](SparseAttention& whole, const Options& options) {
    whole.batch_invariant = true;
    const Outcome expected = check(device, whole, options);
    const SparseAttention part = whole.rows(1, 1);
    const Outcome got = run(device, part, options);
    require_same_bytes("out", got[part.out], expected[part.out]);
    require_same_bytes("lse", got[part.lse], expected[part.lse]);
  });
}

TIER_TEST(SparseAttention, EvenSplitsOfHostileLists) {
  for_each_splitting_kernel(device, [&](SparseAttention& c, const Options& options) {
    Maker make;
    for (int round = 0; round < 3; ++round) {
      corrupt_indices(c, make);
      expect_right(device, c, options);
    }
  });
}

}  // namespace
}  // namespace ixa_test
