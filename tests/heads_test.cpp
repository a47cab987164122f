// norm_rope, and the norms, rotations and formats that index_key and index_query share with it.
#include <algorithm>

#include "cases/index_inputs.h"
#include "suite.h"
#include "support/refusals.h"

namespace ixa_test {
namespace {

// The same numbers, one element off every boundary.
Tensor misaligned(const Tensor& tensor) {
  Tensor copy(tensor.type, tensor.shape, {}, 1);
  copy.assign(tensor.reals());
  return copy;
}

TIER_TEST(NormRope, EveryKernelGivesTheSameBytes) {
  Maker make;
  for (const int64_t dim : {64, 128, 192, 256, 512, 576, 1024}) {
    for (int variant = 0; variant < 4; ++variant) {
      NormRope c(make, {.rows = 3,
                        .heads = make.pick({0, 1, 5}),
                        .dim = dim,
                        .type = make.float_type(),
                        .side_type = make.float_type(),
                        .rope = variant % 2 == 0 ? IXA_ROPE_HALF : IXA_ROPE_INTERLEAVED,
                        .rope_last = variant >= 2});
      c.inverse = make.one_in(2);
      if (make.one_in(2)) c.gamma = {};
      const Outcome tuned = check(device, c, {.kernel = "norm_rope/warps"});
      c.input = misaligned(c.input);
      require_same_outcome(c, run(device, c, {.kernel = "norm_rope/warps"}), tuned);
      NormRope staged = c;
      staged.out = Tensor(c.out.type, c.out.shape, {}, 1);
      require_same_bytes("out", run(device, staged, {.kernel = "norm_rope/warps"})[staged.out],
                         tuned[c.out]);
      c.cos_sin = misaligned(c.cos_sin);
      require_same_outcome(c, run(device, c, {.kernel = "norm_rope/general"}), tuned);
    }
  }
}

TIER_TEST(NormRope, ManyHeadsInPlace) {
  Maker make;
  NormRope c(make, {.rows = device.sized(3, 9, 70),
                    .dim = 512,
                    .rope = IXA_ROPE_INTERLEAVED,
                    .rope_last = true});
  c.gamma = {};
  c.out = c.input;
  store_integer(kI32, c.positions.at(1), -1);
  expect_right(device, c, {.kernel = "norm_rope/warps"});
}

TIER_TEST(NormRope, TurnsTheLastDimsAndBack) {
  NormRope c;
  c.input = reals(kF32, {1, 4}, {2, -2, 2, 2});
  c.gamma = reals(kF32, {4}, {1, 2, 3, 4});
  c.rms = c.rope_last = true;
  c.cos_sin = reals(kF32, {1, 2}, {0, 1});
  c.positions = ints({0});
  c.rope = IXA_ROPE_INTERLEAVED;
  c.out = Tensor(kBf16, {1, 4});
  require_close("turned", check(device, c)[c.out], {1, -2, -4, 3}, 0);
  c.inverse = true;
  require_close("turned back", check(device, c)[c.out], {1, -2, 4, -3}, 0);
}

TIER_TEST(NormRope, Refusals) {
  Maker make;
  const Refusals<NormRope> r = {device, {make, {.rows = 2, .heads = 2}}};
  const auto without_rope = [](NormRope& c) {
    c.cos_sin = c.positions = {};
    c.rope = IXA_ROPE_UNSET;
  };
  r.expect("gamma: it needs rms", [](auto& c) { c.rms = false; });
  r.expect("inverse: it needs cos_sin", [&](auto& c) { without_rope(c), c.inverse = true; });
  r.expect("rope_last: it needs cos_sin", [&](auto& c) { without_rope(c), c.rope_last = true; });
  r.expect("out: expected shape [R, H, D]", [](auto& c) { c.out = c.out[0]; });
  r.expect("out: an output may not overlap input", [](auto& c) { c.out = c.input.as(kF16); });
  r.expect("out: an output may not overlap input", [](auto& c) {
    c.out = c.input.viewed(c.input.shape, {128, 256, 1});
  });
}

template <typename Kind>
void check_every_index_format(Device& device, Tensor Kind::*input, const char* tuned,
                              const char* general) {
  Maker make;
  for (const ixa_index_format format : kIndexFormats) {
    for (int variant = 0; variant < 6; ++variant) {
      Kind c(make, {.rows = variant == 0 ? device.sized(5, 9, 140) : 3,
                    .heads = 32,
                    .dim = variant < 4    ? 128
                           : variant == 4 ? 64
                                          : 256,
                    .type = variant < 3 ? kBf16 : make.float_type(),
                    .rope = variant == 1 ? IXA_ROPE_HALF : IXA_ROPE_INTERLEAVED,
                    .hadamard = variant % 2 != 0,
                    .rms = variant != 1,
                    .rope_last = variant < 5,
                    .index_format = format});
      const Outcome first = check(device, c, {.kernel = tuned});
      c.*input = misaligned(c.*input);
      require_same_outcome(c, run(device, c, {.kernel = general}), first);
    }
  }
}

TIER_TEST(IndexKey, EveryFormatAndKernel) {
  check_every_index_format(device, &IndexKey::key, "index_key/warps", "index_key/general");
}

TIER_TEST(IndexQuery, EveryFormatAndKernel) {
  check_every_index_format(device, &IndexQuery::query, "index_query/warps", "index_query/general");
}

TIER_TEST(IndexKey, FloatCaches) {
  Maker make;
  for (const Type type : kFloatTypes) {
    for (const Type cache_type : kFloatTypes) {
      expect_right(device, IndexKey(make, {.rows = 70, .type = type, .cache_type = cache_type}),
                   {.kernel = "index_key/warps"});
    }
  }
}

struct PinnedHead {
  ixa_index_format format;
  Ints codes;
  Ints scales;
};

// Of 3, -0.625 and 0.375, and then 125 zeros.
std::vector<PinnedHead> pinned_heads() {
  std::vector<PinnedHead> heads = {
      {IXA_INDEX_FORMAT_MXFP8, {0x7C, 0xEA, 0x64}, {0x78, 0x69, 0x69, 0x69}},
      {IXA_INDEX_FORMAT_MXFP4, {0xA7, 0x02}, {0x7E, 0x01, 0x01, 0x01}}};
  heads[0].codes.resize(128);
  heads[1].codes.resize(64);
  return heads;
}

Tensor example_head() {
  Tensor head = reals(kBf16, {1, 128}, {0});
  head.slice(1, 0, 3).assign({3, -0.625, 0.375});
  return head;
}

TIER_TEST(IndexKey, MxBytesArePinned) {
  for (const auto& [format, codes, scales] : pinned_heads()) {
    IndexKey c;
    c.key = example_head();
    c.slots = ints({1});
    c.index_format = format;
    c.cache = Tensor(kU8, {1, 2 * (length(codes) + 4)});
    Ints page(c.cache.count(), poison_of(kU8));
    std::ranges::copy(codes, page.begin() + length(codes));
    std::ranges::copy(scales, page.end() - 4);
    require_integers("cache", check(device, c)[c.cache], page);
  }
}

TIER_TEST(IndexQuery, MxBytesArePinned) {
  for (const auto& [format, codes, scales] : pinned_heads()) {
    Maker make;
    IndexQuery c(make, {.heads = 1, .rope_dim = 0, .hadamard = false, .index_format = format});
    c.query = example_head().with_unit_dimension(1);
    c.head_weights.fill(3);
    c.weight_scale = 0.5;
    const Outcome got = check(device, c);
    require_integers("codes", got[c.codes].as(kU8), codes);
    require_integers("query_scales", got[c.query_scales], scales);
    require_close("weights", got[c.weights], {1.5}, 0);
  }
}

TIER_TEST(IndexKey, FormatRefusals) {
  Maker make;
  const Refusals<IndexKey> r = {device,
                                {make, {.rows = 2, .index_format = IXA_INDEX_FORMAT_MXFP4}}};
  r.expect("beta: it goes with LayerNorm", [](auto& c) { c.rms = true; });
  r.expect("scale_format: it needs a format with float32 scales",
           [](auto& c) { c.scale_format = IXA_SCALE_FORMAT_POW2; });
  r.expect("index_format: it needs cache", [](auto& c) { c.cache = c.slots = {}; });
  r.expect("index_format: mxfp4 needs a cache of bytes", [](auto& c) {
    c.cache = Tensor(kBf16, {1, 64, 128});
  });
  r.expect("cache: expected shape [pages, P, 128] or [pages, P, 1, 128] for float keys",
           [](auto& c) {
             c.index_format = IXA_INDEX_FORMAT_FP8;
             c.cache = Tensor(kBf16, {64, 128});
           });
}

TIER_TEST(IndexQuery, FormatRefusals) {
  Maker make;
  const Refusals<IndexQuery> r = {device, {make, {.index_format = IXA_INDEX_FORMAT_MXFP8}}};
  r.expect("query_scales: an mx index_format needs it", [](auto& c) { c.query_scales = {}; });
  r.expect("query_scales: it needs an mx index_format",
           [](auto& c) { c.index_format = IXA_INDEX_FORMAT_FP8; });
  r.expect("codes: expected shape [R, Hi, D / 2] with D / 2 = 64 from query", [](auto& c) {
    c.index_format = IXA_INDEX_FORMAT_MXFP4;
    c.codes = c.codes.as(kU8);
  });
  r.expect("index_format: it needs codes", [](auto& c) {
    c.out = Tensor(kBf16, c.query.shape);
    c.codes = {};
  });
}

}  // namespace
}  // namespace ixa_test
