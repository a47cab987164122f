// sparse_attention and merge_attention.
#include "cases/sparse_attention.h"

#include <cmath>

#include "suite.h"
#include "support/settings.h"

namespace ixa_test {
namespace {

// Every head count, from batches that must be split to fill a GPU to ones that need not be.
void check_model_shapes(Device& device, Type type, bool byte_cache,
                        const std::vector<Ints>& batches) {
  Maker make;
  for (const Ints& batch : batches) {
    const int64_t rows = batch[0];
    const int64_t k = batch[1];
    SparseAttention batch_inputs(make, {.rows = rows,
                                        .heads = 1,
                                        .k = k,
                                        .type = type,
                                        .byte_cache = byte_cache,
                                        .ragged = batch[2] != 0});
    for (const int64_t heads : {8, 16, 32, 64, 128}) {
      if (rows * k * heads > device.sized(40'000, 300'000, 8'000'000)) continue;
      SparseAttention c = batch_inputs;
      c.query = make.normals(type, {rows, heads, 576});
      c.out = Tensor(type, {rows, heads, 512});
      c.lse = Tensor(kF32, {rows, heads});
      c.max_logits = make.blank_if(make.one_in(2), kF32, {rows, heads});
      expect_right(device, c);
    }
  }
}

// Rows, k, and whether they are ragged.
const std::vector<Ints> kAllBatches = {{1, 2048, 0},  {2, 130, 0},  {3, 2051, 1},
                                       {20, 1024, 1}, {70, 640, 0}, {270, 200, 1}};
const std::vector<Ints> kFewBatches = {{1, 300, 0}, {2, 2048, 1}, {40, 200, 1}};

TIER_TEST(SparseAttention, Bf16OverByteCache) {
  check_model_shapes(device, kBf16, true, kAllBatches);
}

TIER_TEST(SparseAttention, Bf16OverFloatCache) {
  check_model_shapes(device, kBf16, false, kAllBatches);
}

TIER_TEST(SparseAttention, F16OverByteCache) {
  check_model_shapes(device, kF16, true, kFewBatches);
}

TIER_TEST(SparseAttention, F16OverFloatCache) {
  check_model_shapes(device, kF16, false, kFewBatches);
}

TIER_TEST(SparseAttention, EveryOptionAtEveryHeadCount) {
  Maker make(1, Layout::kPadded);
  for (const int64_t heads : {8, 16, 32, 64, 128}) {
    for (const bool byte_cache : {true, false}) {
      SparseAttention c(make, {.rows = 2,
                               .heads = heads,
                               .k = device.sized(140, 200, 400),
                               .byte_cache = byte_cache,
                               .ragged = true,
                               .two_pieces = true,
                               .sinks = true,
                               .cache_rank = byte_cache ? 4 : 3});
      c.selected_lens = {};
      for (int64_t i = 0; i < c.slots.count(); ++i) {
        if (load_integer(kI64, c.slots.element(i)) == 0)
          store_integer(kI64, c.slots.element(i), -7);
      }
      c.pad_out_of_range = true;
      c.scale *= byte_cache ? 1 : -1;
      expect_right(device, c);
    }
  }
}

TIER_TEST(SparseAttention, OtherShapes) {
  Maker make;
  const Ints sizes[] = {{16, 512, 64}, {64, 512, 0},  {1, 1, 0},    {5, 24, 8},
                        {20, 512, 64}, {96, 512, 64}, {3, 960, 64}, {130, 130, 3}};
  for (const Ints& size : sizes) {
    for (const bool byte_cache : {true, false}) {
      for (const Type type : {kBf16, kF32}) {
        expect_right(device, SparseAttention(make, {.rows = 2,
                                                    .heads = size[0],
                                                    .k = device.sized(35, 150, 150),
                                                    .value_dim = size[1],
                                                    .rope_dim = size[2],
                                                    .type = type,
                                                    .byte_cache = byte_cache}));
      }
    }
  }
}

TIER_TEST(SparseAttention, FewHeadsOverShortRowsOfFloats) {
  for (const Ints& size : {Ints{5, 64, 32}, {32, 80, 0}, {16, 192, 64}, {12, 100, 27}}) {
    for (const Layout layout : {Layout::kCompact, Layout::kMisaligned}) {
      Maker make(1, layout);
      const SparseAttention c(make, {.rows = 3,
                                     .heads = size[0],
                                     .k = device.sized(70, 140, 700),
                                     .value_dim = size[1],
                                     .rope_dim = size[2],
                                     .type = size[0] == 16 ? kF16 : kBf16,
                                     .byte_cache = false,
                                     .ragged = true,
                                     .two_pieces = size[2] > 0,
                                     .sinks = true,
                                     .cache_rank = 3});
      expect_right(device, c, {.kernel = "sparse_attention/grouped_short"});
    }
  }
}

// In bytes, the rows are multiples of 16, of 8 and of 4.
TIER_TEST(SparseAttention, RowsAtEachAlignment) {
  Maker make;
  for (const Ints& dims : {Ints{512, 32}, {256, 36}, {384, 26}}) {
    for (const bool byte_cache : {true, false}) {
      const SparseAttention c(make, {.rows = 2,
                                     .heads = 20,
                                     .k = device.sized(70, 140, 700),
                                     .value_dim = dims[0],
                                     .rope_dim = dims[1],
                                     .byte_cache = byte_cache});
      expect_right(device, c, on_tiles_of(64, device, c));
    }
  }
}

TIER_TEST(SparseAttention, CachesEightBytesOffAlignment) {
  Maker make;
  for (const ixa_cache_format format :
       {-1, +IXA_CACHE_FORMAT_FP8_BLOCKS, +IXA_CACHE_FORMAT_FP8_PLANES, +IXA_CACHE_FORMAT_NVFP4}) {
    SparseAttention c(make, {.rows = 2,
                             .heads = 20,
                             .k = device.sized(70, 140, 700),
                             .rope_dim = format > IXA_CACHE_FORMAT_FP8_BLOCKS ? 0 : 64,
                             .byte_cache = format >= 0,
                             .ragged = true,
                             .cache_rank = 3,
                             .format = format});
    const Tensor moved(c.cache.type, c.cache.shape, c.cache.strides, 8 / size_of(c.cache.type));
    std::memcpy(moved.at(), c.cache.at(), c.cache.count() * size_of(c.cache.type));
    c.cache = moved;
    expect_right(device, c, on_tiles_of(64, device, c));
  }
}

TIER_TEST(SparseAttention, LogitsThatKeepRisingOrFalling) {
  Maker make;
  for (const int64_t heads : {16, 64}) {
    for (const double scale : {1.0, -1.0}) {
      const int64_t k = device.sized(200, 1000, 1000);
      SparseAttention c(make, {.heads = heads, .k = k, .byte_cache = false});
      c.query.fill(0);
      c.query.slice(2, 575, 1).fill(1);
      for (int64_t j = 1; j <= k; ++j)
        store(kBf16, c.cache.at(j, 575), 0.3 * static_cast<double>(j));
      c.slots = ints({1, k}, sequence(1, k));
      c.scale = scale;
      for (const bool unsplit : {false, true}) {
        c.batch_invariant = unsplit;
        expect_right(device, c, {.workspace = unsplit ? Options::kMinimum : Options::kPreferred});
      }
    }
  }
}

// From the middle of an unsplit row on, one head's logits are 20 higher, which no fp16 weight holds
// unless the softmax's origin follows.
TIER_TEST(SparseAttention, OneHeadJumpsLate) {
  Maker make;
  const int64_t k = 300;
  const auto layout = ByteRow::of(IXA_CACHE_FORMAT_FP8_BLOCKS, 512, 64);
  for (const int64_t heads : {16, 64}) {
    for (const bool byte_cache : {true, false}) {
      SparseAttention c(make, {.heads = heads, .k = k, .type = kF16, .byte_cache = byte_cache});
      c.query.slice(2, 512, 1).fill(0);
      store(kF16, c.query.at(0, heads - 3, 512), 20 / c.scale);
      for (int64_t j = 1; j <= k; ++j) {
        store(byte_cache ? kBf16 : kF16,
              byte_cache ? layout.plain_at(c.cache, j) : c.cache.at(j, 512), j > k / 2 ? 1 : 0);
      }
      c.slots = ints({1, k}, sequence(1, k));
      c.batch_invariant = true;
      expect_right(device, c, {.workspace = Options::kMinimum});
    }
  }
}

// The query makes up for the factor on the scales, so the logits keep their ordinary size.
TIER_TEST(SparseAttention, AnyScaleAndSubnormalCodes) {
  Maker make;
  const auto layout = ByteRow::of(IXA_CACHE_FORMAT_FP8_BLOCKS, 512, 64);
  for (const int64_t heads : {16, 64}) {
    for (const double factor : {0x1p-60, -1.0, 0x1p60, 0x1p14}) {
      const bool subnormal = factor == 0x1p14;
      const SparseAttention c(make, {.heads = heads, .k = 70, .two_pieces = true});
      subnormal ? make.fill_normal(c.cache.as(kFp8).slice(1, 0, 512), 100 / factor)
                : make.fill_normal(c.query, 1 / factor);
      for (int64_t i = 0; i < c.cache.rows() * layout.groups(); ++i) {
        uint8_t* scale = layout.scale_at(c.cache, i / layout.groups(), i % layout.groups());
        store(kF32, scale, i % 23 == 0 ? 0 : load(kF32, scale) * factor);
      }
      expect_right(device, c);
    }
  }
}

// Past 512 rows a GPU gathers in another way, which must give the same bytes.
TEST_ON(kCuda, SparseAttention, PrefillGathersAsDecodeDoes) {
  Maker make(1, Layout::kPadded);
  const int64_t rows = 520;
  const int64_t long_rows = 6;
  for (const int64_t heads : {9, 17}) {
    for (const Type type : {kBf16, kF16}) {
      for (const bool byte_cache : {true, false}) {
        if (settings().small && (heads > 16 || type != kBf16)) continue;
        SparseAttention c(make, {.rows = rows,
                                 .heads = heads,
                                 .k = device.sized(200, 2051, 2051),
                                 .type = type,
                                 .byte_cache = byte_cache,
                                 .ragged = true,
                                 .cache_rank = byte_cache ? 4 : 2});
        Ints lens = c.selected_lens.integers();
        for (int64_t r = long_rows; r < rows; ++r) lens[r] %= device.sized(3, 40, 40);
        c.selected_lens.assign_integers(lens);
        c.batch_invariant = true;
        const Outcome whole = check(device, c);
        SparseAttention part = c.rows(0, long_rows);
        part.out = Tensor(type, part.out.shape);
        require_same_bytes("out", run(device, part)[part.out], whole[c.out].slice(0, 0, long_rows));
      }
    }
  }
}

TIER_TEST(SparseAttention, BatchInvariance) {
  Maker make;
  for (const int64_t heads : {8, 32, 128}) {
    for (const bool byte_cache : {true, false}) {
      SparseAttention whole(make, {.rows = device.sized(4, 6, heads == 128 ? 70 : 140),
                                   .heads = heads,
                                   .k = device.sized(150, 600, 2048),
                                   .byte_cache = byte_cache,
                                   .ragged = true});
      whole.batch_invariant = true;
      const Outcome expected = run(device, whole);
      for (const Ints& range : {Ints{0, 1}, {1, 3}}) {
        SparseAttention part = whole.rows(range[0], range[1]);
        part.out = Tensor(kBf16, part.out.shape);
        const Outcome got = run(device, part);
        require_same_bytes(text(heads, " heads: out"), got[part.out],
                           expected[whole.out].slice(0, range[0], range[1]));
        require_same_bytes(text(heads, " heads: lse"), got[part.lse], expected[part.lse]);
      }
    }
  }
}

// Zero queries over a cache of NaN in which slot 5 holds `value`, in each form that has a kernel.
// Only batch_invariant keeps so small a call on a GPU's kernels for 64 heads.
void for_each_form(const Ints& slots, double value,
                   const std::function<void(SparseAttention&)>& visit) {
  for (const Ints& size : {Ints{1, 1, 0}, {16, 512, 64}, {64, 512, 64}}) {
    for (const bool byte_cache : {false, true}) {
      Maker make;
      const auto layout = ByteRow::of(IXA_CACHE_FORMAT_FP8_BLOCKS, size[1], size[2]);
      SparseAttention c(make, {.heads = size[0],
                               .k = 1,
                               .value_dim = size[1],
                               .rope_dim = size[2],
                               .byte_cache = byte_cache});
      c.query.fill(0);
      c.scale = 1;
      c.slots = ints({1, length(slots)}, slots);
      c.cache.poison();
      c.cache[5].as(byte_cache ? kFp8 : kBf16).fill(value);
      for (int64_t g = 0; g < layout.groups() && byte_cache; ++g) {
        store(kF32, layout.scale_at(c.cache, 5, g), 1);
      }
      for (const bool unsplit : {false, true}) {
        SparseAttention form = c;
        form.batch_invariant = unsplit;
        visit(form);
      }
    }
  }
}

void require_out(Device& device, const SparseAttention& c, double value) {
  require_close("out", check(device, c)[c.out], Reals(c.out.count(), value), 0, 1e-30);
}

TIER_TEST(SparseAttention, MaskedNanStaysOut) {
  for_each_form({5, -1}, 2, [&](SparseAttention& c) { require_out(device, c, 2); });
  for_each_form({5, 7}, 2, [&](SparseAttention& c) {
    c.selected_lens = ints({1});
    require_out(device, c, 2);
  });
}

TIER_TEST(SparseAttention, FirstTilesFullyMasked) {
  for (const int64_t padding : {128, 2047}) {
    Ints slots(padding, -1);
    slots.push_back(5);
    for_each_form(slots, 3, [&](SparseAttention& c) { require_out(device, c, 3); });
  }
}

TIER_TEST(SparseAttention, NoKeyAtAll) {
  for (const int64_t k : {0, 2048}) {
    for_each_form(Ints(k, -1), 3, [&](SparseAttention& c) {
      if (k > 0) c.sinks = reals(kF32, {c.query.shape[1]}, {-kInf});
      const Outcome got = check(device, c);
      require_close("out", got[c.out], Reals(c.out.count(), 0), 0);
      require_close("lse", got[c.lse], Reals(c.lse.count(), -kInf), 0);
    });
  }
}

TIER_TEST(SparseAttention, ARepeatedSlotCountsTwice) {
  for_each_form({5, 5}, 1, [&](SparseAttention& c) {
    require_close("lse", check(device, c)[c.lse], Reals(c.lse.count(), std::log(2)), 1e-4);
  });
}

TIER_TEST(SparseAttention, SinksNeitherOverflowNorNeedOneDtype) {
  for (const Reals& sink_and_out : {Reals{0, 0.5}, {-kInf, 1}, {100, 0}}) {
    for_each_form({5}, 1, [&](SparseAttention& c) {
      c.sinks = reals(kF32, {c.query.shape[1]}, {sink_and_out[0]});
      require_out(device, c, sink_and_out[1]);
    });
  }
}

TIER_TEST(SparseAttention, EachKindOfFault) {
  for_each_form({5, 21}, 2, [&](SparseAttention& c) {
    require_fault(check(device, c), IXA_OPERATOR_SPARSE_ATTENTION, IXA_FAULT_KIND_SLOT, 0);
    c.pad_out_of_range = true;
    c.selected_lens = ints({3});
    require_fault(check(device, c), IXA_OPERATOR_SPARSE_ATTENTION, IXA_FAULT_KIND_LENGTH, 0);
  });
}

TIER_TEST(SparseAttention, OneRowsNanDoesNotReachTheNext) {
  Maker make;
  for (const int64_t heads : {16, 64}) {
    const SparseAttention c(make, {.rows = device.sized(4, 12, 300), .heads = heads, .k = 70});
    for (int64_t r = 0; r < c.slots.shape[0]; r += 2) store_integer(kI32, c.slots.at(r, r % 70), 0);
    for (int64_t r = 1; r < c.slots.shape[0]; r += 2) c.slots[r].slice(0, 3, 67).fill(-1);
    expect_right(device, c);
  }
}

TIER_TEST(MergeAttention, ModelShapes) {
  Maker make;
  for (const Type type : kFloatTypes) {
    for (const Ints& size : {Ints{1, 2}, {2, device.sized(3, 40, 150)}, {33, 1}, {0, 2}}) {
      expect_right(
          device,
          Merge(make, {.parts = size[0], .rows = size[1], .type = type, .sinks = make.one_in(2)}));
    }
  }
}

// Two parts of one head. A GPU has one kernel for whole vectors and one for any other width.
Merge two_parts(int64_t width, const Reals& outs, const Reals& lses) {
  Merge c;
  c.outs = Tensor(kF32, {2, 1, 1, width});
  for (const int part : {0, 1}) c.outs[part].fill(outs[part]);
  c.lses = reals(kF32, {2, 1, 1}, lses);
  c.out = Tensor(kF32, {1, 1, width});
  c.lse = Tensor(kF32, {1, 1});
  return c;
}

TIER_TEST(MergeAttention, LseIsANaturalLogarithm) {
  for (const int64_t width : {1, 512}) {
    for (const double shift : {0, 1000, -1000}) {
      const Merge c = two_parts(width, {0, 1}, {shift + std::log(2), shift + std::log(8)});
      const Outcome got = run(device, c);
      require_close("out", got[c.out], Reals(width, 0.8), shift == 0 ? 1e-5 : 1e-4);
      require_close("lse", got[c.lse], {shift + std::log(10)}, 1e-5);
    }
  }
}

TIER_TEST(MergeAttention, EmptyPartsStayOut) {
  for (const int64_t width : {1, 512}) {
    const Merge one = two_parts(width, {kNan, 3}, {-kInf, 0});
    require_close("out", check(device, one)[one.out], Reals(width, 3), 1e-6);
    const Merge marked = two_parts(width, {3, kNan}, {0, kInf});
    require_close("out", check(device, marked)[marked.out], Reals(width, 3), 1e-6);
    const Merge none = two_parts(width, {kNan, kNan}, {-kInf, -kInf});
    const Outcome got = check(device, none, {.kernel = "merge_attention/merge"});
    require_close("out", got[none.out], Reals(width, 0), 0);
    require_close("lse", got[none.lse], {-kInf}, 0);
  }
}

TIER_TEST(MergeAttention, JoinsSparseAttentionOverDisjointSlots) {
  Maker make;
  const SparseAttention whole(make, {.rows = 2, .k = 90, .type = kF32, .sinks = true});
  Merge c(make, {.parts = 3, .rows = 2, .type = kF32});
  for (int64_t s = 0; s < 3; ++s) {
    SparseAttention part = whole;
    part.sinks = {};
    part.slots = whole.slots.slice(1, 30 * s, 30);
    const Outcome got = run(device, part);
    c.outs[s].assign(got[part.out].reals());
    c.lses[s].assign(got[part.lse].reals());
  }
  c.sinks = whole.sinks;
  const Outcome expected = run(device, whole);
  const Outcome got = check(device, c);
  require_close("out", got[c.out], expected[whole.out].reals(), 1e-5, 1e-5);
  require_close("lse", got[c.lse], expected[whole.lse].reals(), 1e-5, 1e-5);
}

}  // namespace
}  // namespace ixa_test
