// sparse_attention over every format of cache, one or two at a time.
#include <algorithm>

#include "cases/sparse_attention.h"
#include "suite.h"

namespace ixa_test {
namespace {

constexpr ixa_cache_format kFloats = -1;

SparseShape shape_of(Device& device, int64_t heads, ixa_cache_format format, int64_t rope_dim = 0) {
  return {.rows = 2,
          .heads = heads,
          .k = device.sized(70, 140, 700),
          .rope_dim = rope_dim,
          .byte_cache = format != kFloats,
          .cache_rank = 3,
          .format = format};
}

// batch_invariant keeps so small a call on the kernel for its number of heads.
void expect_right_on(int tile_heads, Device& device, SparseAttention c) {
  c.batch_invariant = true;
  expect_right(device, c, on_tiles_of(tile_heads, device, c));
}

TIER_TEST(SparseAttention, RowsOf512InEveryFormat) {
  Maker make;
  for (ixa_cache_format format = kFloats; format <= IXA_CACHE_FORMAT_FP8_PLAIN; ++format) {
    for (const int heads : {16, 64}) {
      for (const Type type : {kBf16, kF16}) {
        SparseShape shape = shape_of(device, heads, format);
        shape.type = type;
        shape.ragged = type == kF16;
        expect_right_on(heads, device, {make, shape});
      }
    }
  }
}

TIER_TEST(SparseAttention, RowsOf528AsAViewOf656) {
  Maker make;
  for (const int heads : {16, 64}) {
    SparseAttention c(make, shape_of(device, heads, IXA_CACHE_FORMAT_FP8_BLOCKS, 64));
    c.query = c.query.slice(2, 0, 512);
    c.cache = c.cache.slice(2, 0, 528);
    expect_right_on(heads, device, c);
  }
}

TIER_TEST(SparseAttention, RowsOf576InPlainFp8) {
  Maker make;
  for (const int heads : {16, 64}) {
    for (const Type type : {kBf16, kF16}) {
      SparseShape shape = shape_of(device, heads, IXA_CACHE_FORMAT_FP8_PLAIN, 64);
      shape.type = type;
      expect_right_on(heads, device, {make, shape});
    }
  }
}

struct Pools {
  ixa_cache_format first;
  ixa_cache_format second;
  bool one_family;  // So that the kernel for 16 heads serves them.
};

constexpr Pools kPools[] = {{kFloats, kFloats, true},
                            {IXA_CACHE_FORMAT_FP8_BLOCKS, IXA_CACHE_FORMAT_FP8_BLOCKS, true},
                            {IXA_CACHE_FORMAT_FP8_PLANES, IXA_CACHE_FORMAT_FP8_PLANES, true},
                            {IXA_CACHE_FORMAT_MXFP8, IXA_CACHE_FORMAT_NVFP4, true},
                            {IXA_CACHE_FORMAT_NVFP4_PLANES, IXA_CACHE_FORMAT_MXFP8_PLANES, true},
                            {IXA_CACHE_FORMAT_FP8_PLANES, IXA_CACHE_FORMAT_NVFP4_PLANES, false},
                            {kFloats, IXA_CACHE_FORMAT_FP8_PLANES, false}};

SparseShape shape_of(Device& device, int64_t heads, const Pools& pools) {
  SparseShape shape = shape_of(device, heads, pools.first);
  shape.extra_k = shape.k;
  shape.k = 75;
  shape.byte_extra = pools.second != kFloats;
  shape.extra_format = pools.second;
  shape.sinks = true;
  return shape;
}

TIER_TEST(SparseAttention, TwoPools) {
  Maker make;
  for (const Pools& pools : kPools) {
    for (const int heads : {8, 128}) {
      SparseShape shape = shape_of(device, heads, pools);
      shape.rows = device.sized(2, 2, 5);
      shape.page_size = heads == 8 ? 2 : 64;
      expect_right(device, SparseAttention(make, shape));
      shape.ragged = true;
      expect_right_on(pools.one_family ? heads : 64, device, {make, shape});
    }
  }
}

TIER_TEST(SparseAttention, EitherPoolMayHaveNoEntries) {
  Maker make;
  for (const int heads : {16, 64}) {
    const SparseAttention whole(make, shape_of(device, heads, kPools[2]));
    for (Tensor SparseAttention::*list : {&SparseAttention::slots, &SparseAttention::extra_slots}) {
      SparseAttention c = whole;
      c.*list = (c.*list).slice(1, 0, 0);
      expect_right_on(heads, device, c);
    }
  }
}

TEST_ON(kCuda, SparseAttention, PrefillOverEveryFamilyOfFormats) {
  Maker make;
  const bool hopper = device.tier() == IXA_TIER_SM_90A;
  for (const Pools& pools : kPools) {
    if (!pools.one_family) continue;
    SparseShape shape = shape_of(device, 3, pools);
    shape.rows = 520;
    shape.k = device.sized(3, 75, 75);
    shape.extra_k = device.sized(5, 130, 130);
    shape.ragged = true;
    const bool transposes = shape.byte_cache && pools.first <= IXA_CACHE_FORMAT_FP8_PLANES;
    for (const Type type : {kBf16, kF16}) {
      if (type == kF16 && !(hopper && transposes)) continue;
      shape.type = type;
      const SparseAttention c(make, shape);
      const bool bulk = hopper && (type == kF16 || !transposes);
      expect_right(
          device, c,
          bulk ? Options{.kernel = "sparse_attention/mma16_bulk"} : on_tiles_of(16, device, c));
    }
  }
}

// Row r keeps one key of each list, past a stretch of padding, and every other row its last one.
TIER_TEST(SparseAttention, LoneKeysAmidPadding) {
  Maker make;
  const Ints columns = {0, 1, 63, 66, 257, 322, 599};
  for (const Pools& pools : {kPools[1], kPools[2]}) {
    SparseShape shape = shape_of(device, 16, pools);
    shape.rows = length(columns);
    shape.k = shape.extra_k = 700;
    const SparseAttention c(make, shape);
    for (int64_t r = 0; r < shape.rows; ++r) {
      for (const Tensor& list : {c.slots[r], c.extra_slots[r]}) {
        list.slice(0, 0, columns[r]).fill(-1);
        list.slice(0, columns[r] + 1, shape.k - columns[r] - 1 - r % 2).fill(-1);
      }
    }
    expect_right_on(16, device, c);
    expect_right(device, c, {.workspace = Options::kMinimum});
  }
}

// Each group gets a scale of its own size, and one key's scale is NaN.
TIER_TEST(SparseAttention, ScalesFarApartOrNan) {
  Maker make;
  for (const ixa_cache_format format :
       {IXA_CACHE_FORMAT_FP8_PLANES, IXA_CACHE_FORMAT_MXFP8, IXA_CACHE_FORMAT_NVFP4}) {
    const auto layout = ByteRow::of(format, 512, 0);
    for (const int heads : {16, 64}) {
      SparseAttention c(make, shape_of(device, heads, format));
      for (int64_t slot = 1; slot + 1 < c.cache.rows(); ++slot) {
        for (int64_t g = 0; g < layout.groups(); ++g) {
          *layout.scale_at(c.cache, slot, g) =
              layout.fp4 ? make.between(0, 48) : make.between(95, 122);
        }
      }
      expect_right_on(heads, device, c);
      *layout.scale_at(c.cache, c.slots.integer(0, 7), 3) = layout.fp4 ? 0x7F : 0xFF;
      expect_right_on(heads, device, c);
    }
  }
}

// 256 times such a scale is past fp32, though its product with a small code is not.
TIER_TEST(SparseAttention, HugeScalesOverTinyCodes) {
  Maker make;
  const auto layout = ByteRow::of(IXA_CACHE_FORMAT_MXFP8, 512, 0);
  SparseAttention c(make, shape_of(device, 16, IXA_CACHE_FORMAT_MXFP8));
  c.query.fill(0);
  const int64_t slot = c.slots.integer(0, 7);
  std::fill_n(layout.codes_at(c.cache, slot), 512, 1);
  for (int64_t g = 0; g < layout.groups(); ++g) *layout.scale_at(c.cache, slot, g) = 248;
  expect_right_on(16, device, c);
}

TIER_TEST(SparseAttention, ANanCodeReachesTheResult) {
  Maker make;
  for (const ixa_cache_format format : kCacheFormats) {
    const auto layout = ByteRow::of(format, 512, 0);
    for (const int heads : {16, 64}) {
      const SparseAttention c(make, shape_of(device, heads, format));
      if (layout.fp4) continue;
      layout.codes_at(c.cache, c.slots.integer(0, 9))[300] = 0x7F;
      require_close("out", check(device, c)[c.out][0], Reals(heads * 512, kNan), 0);
    }
  }
}

TIER_TEST(SparseAttention, PagesOfAnySize) {
  Maker make(1, Layout::kPadded);
  for (const int64_t page_size : {3, 192}) {
    for (const int heads : {16, 64}) {
      SparseShape shape = shape_of(device, heads, IXA_CACHE_FORMAT_FP8_BLOCKS, 64);
      shape.page_size = page_size;
      expect_right_on(heads, device, {make, shape});
    }
  }
}

TIER_TEST(SparseAttention, NarrowOrMisalignedRowsStayOnTensorCores) {
  for (const Ints& dims : {Ints{256, 64}, {512, 64}, {128, 0}, {100, 27}}) {
    for (ixa_cache_format format = kFloats; format <= IXA_CACHE_FORMAT_FP8_PLAIN; ++format) {
      if (dims[0] == 100 && format > 0 && format != IXA_CACHE_FORMAT_FP8_PLAIN) continue;
      Maker make(1, dims[0] == 256 ? Layout::kCompact : Layout::kMisaligned);
      SparseShape shape = shape_of(device, format % 2 == 0 ? 5 : 70, format, dims[1]);
      shape.value_dim = dims[0];
      shape.type = dims[0] == 128 ? kF16 : kBf16;
      shape.two_pieces = format % 2 == 0;
      const SparseAttention c(make, shape);
      expect_right(device, c, on_tiles_of(64, device, c));
    }
  }
}

TIER_TEST(SparseAttention, Fp32OverEveryFormat) {
  Maker make;
  for (const Pools& pools : kPools) {
    SparseShape shape = shape_of(device, 5, pools);
    shape.type = kF32;
    shape.ragged = true;
    expect_right(device, SparseAttention(make, shape), {.kernel = "sparse_attention/general"});
  }
}

TIER_TEST(SparseAttention, LseAlone) {
  Maker make;
  for (const int heads : {16, 64}) {
    for (const Options::Workspace workspace : {Options::kPreferred, Options::kMinimum}) {
      SparseAttention c(make, shape_of(device, heads, IXA_CACHE_FORMAT_FP8_BLOCKS, 64));
      c.out = c.max_logits = {};
      c.batch_invariant = true;
      expect_right(device, c, {.workspace = workspace});
    }
  }
}

TIER_TEST(SparseAttention, FormatsAreNeverGuessed) {
  Maker make;
  const SparseAttention good(make, shape_of(device, 4, kPools[2]));
  const auto refuse = [&](const std::string& words, const auto& change) {
    SparseAttention c = good;
    change(c);
    Placed(device, c).require_refusal(IXA_INVALID_ARGUMENT, words);
  };
  refuse("cache: expected shape [slots, 528] or", [](auto& c) { c.cache_format = 0; });
  refuse("extra_cache_format", [](auto& c) { c.extra_cache_format = 7; });
  refuse("cache: expected shape [pages, P, 584]", [](auto& c) {
    c.cache = Tensor(kU8, {32, 584});
  });
  refuse("extra_cache: expected the bytes of each page to be contiguous", [](auto& c) {
    c.extra_cache = Tensor(kU8, {2, 16, 600}).slice(2, 0, 584);
  });
  refuse("cache_format: fp8_planes needs a cache of bytes", [](auto& c) {
    c.cache = Tensor(kBf16, {32, 512});
  });
  refuse("cache_format: fp8_planes needs rows of 128 numbers, or more in steps of 64", [](auto& c) {
    c.query = c.query.slice(2, 0, 500);
    c.value_dim = 500;
  });
  refuse("extra_slots: extra_cache needs it", [](auto& c) { c.extra_slots = {}; });
  refuse("out: it is required unless lse is passed", [](auto& c) { c.out = c.lse = {}; });
}

}  // namespace
}  // namespace ixa_test
