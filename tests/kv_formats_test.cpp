// kv_store and kv_load in every cache format.
#include <algorithm>
#include <cstring>

#include "cases/kv_store.h"
#include "suite.h"
#include "support/refusals.h"

namespace ixa_test {
namespace {

struct BytesAt {
  int64_t offset;
  Ints bytes;
};

struct PinnedRow {
  ixa_cache_format format;
  int64_t data_offset;  // The row's bytes from here on are zeros, but for `nonzero`.
  int64_t data_bytes;
  std::vector<BytesAt> nonzero;
};

// The scales of a row whose first group and group `last` alone hold numbers.
Ints scales(int64_t count, int64_t first, int64_t of_zeros, int64_t last, int64_t of_last) {
  Ints bytes(count, of_zeros);
  bytes[0] = first;
  bytes[last] = of_last;
  return bytes;
}

// 3, -0.625 and 0.375 at dims 0 to 2, and 1 at dim 448, for slot 1 of a page of 2.
KvStore example_row(ixa_cache_format format) {
  KvStore c;
  c.latent = reals(kBf16, {1, 512}, {0});
  c.latent.slice(1, 0, 3).assign({3, -0.625, 0.375});
  store(kBf16, c.latent.at(0, 448), 1);
  c.slots = ints({1});
  c.cache_format = format;
  c.cache = Tensor(kU8, {1, 2, ByteRow::of(format, 512, 0).bytes()});
  return c;
}

KvLoad loading(const KvStore& stored, const Tensor& cache, Type type) {
  KvLoad c;
  c.cache = cache;
  c.slots = stored.slots;
  c.cache_format = stored.cache_format;
  c.latent = Tensor(type, stored.latent.shape);
  return c;
}

TIER_TEST(KvStore, EachFormatsBytesArePinned) {
  const Ints fp8 = {0x7C, 0xEA, 0x64}, fp4 = {0xA7, 0x02};
  const Ints mx_scales = scales(16, 0x78, 0x69, 14, 0x77),
             nv_scales = scales(32, 0x30, 1, 28, 0x23);
  const std::vector<PinnedRow> rows = {
      {IXA_CACHE_FORMAT_FP8_PLANES,
       576,
       576,
       {{576, fp8}, {1024, {0x80, 0x3F}}, {1160, scales(8, 0x78, 0x69, 7, 0)}}},
      {IXA_CACHE_FORMAT_MXFP8, 528, 512, {{528, fp8}, {976, {0x78}}, {1040, mx_scales}}},
      {IXA_CACHE_FORMAT_MXFP8_PLANES, 512, 512, {{512, fp8}, {960, {0x78}}, {1040, mx_scales}}},
      {IXA_CACHE_FORMAT_NVFP4, 288, 256, {{288, fp4}, {512, {0x07}}, {544, nv_scales}}},
      {IXA_CACHE_FORMAT_NVFP4_PLANES, 256, 256, {{256, fp4}, {480, {0x07}}, {544, nv_scales}}},
      {IXA_CACHE_FORMAT_FP8_PLAIN, 512, 512, {{512, {0x44, 0xB2, 0x2C}}, {960, {0x38}}}}};
  for (const PinnedRow& row : rows) {
    const KvStore c = example_row(row.format);
    Ints expected(c.cache.count(), poison_of(kU8));
    std::fill_n(expected.begin() + row.data_offset, row.data_bytes, 0);
    for (const auto& [offset, bytes] : row.nonzero)
      std::ranges::copy(bytes, expected.begin() + offset);
    require_integers(text("format ", row.format).c_str(), check(device, c)[c.cache], expected);

    const KvLoad back = loading(c, ints(c.cache.shape, expected, kU8), kF32);
    Reals numbers = c.latent.reals();
    if (ByteRow::of(row.format, 512, 0).fp4) {
      std::ranges::copy(Reals{3, -0.5, 0.5}, numbers.begin());
      numbers[448] = 1.03125;
    }
    require_close("latent", check(device, back)[back.latent], numbers, 0);
  }
}

template <typename Kind>
void check_every_format(Device& device, const char* tuned, const char* general) {
  for (const ixa_cache_format format : kCacheFormats) {
    Maker make, odd(1, Layout::kMisaligned);
    for (const Type type : kFloatTypes) {
      KvStoreShape shape = {.tokens = type == kBf16 ? device.sized(9, 70, 300) : 3,
                            .rope_dim = make.pick({0, 64}),
                            .type = type,
                            .cache_rank = 3,
                            .cache_format = format,
                            .page_size = make.pick({16, 64})};
      if (format != IXA_CACHE_FORMAT_FP8_BLOCKS) shape.latent_dim -= shape.rope_dim;
      expect_right(device, Kind(make, shape), {.kernel = tuned});
      shape.tokens = 3;
      expect_right(device, Kind(odd, shape), {.kernel = general});
    }
    expect_right(
        device,
        Kind(make, {.tokens = 2, .latent_dim = IXA_MAX_HEAD_DIM - 64, .cache_format = format}));
  }
}

// Aligned floats, beside a cache that starts at each kind of offset.
template <typename Kind>
void check_caches_off_alignment(Device& device, const char* kernel) {
  Maker make;
  const auto check_offsets = [&](const KvStoreShape& shape) {
    Kind c(make, shape);
    for (const int64_t lead : {0, 1, 2, 4}) {
      Tensor moved(c.cache.type, c.cache.shape, {}, lead);
      std::memcpy(moved.at(), c.cache.at(), moved.count() * size_of(moved.type));
      c.cache = moved;
      expect_right(device, c, {.kernel = kernel});
    }
  };
  for (const ixa_cache_format format : kCacheFormats) {
    check_offsets({.tokens = 9,
                   .latent_dim = 256,
                   .type = make.float_type(),
                   .cache_rank = 3,
                   .cache_format = format,
                   .page_size = 16});
  }
  for (const Type type : kFloatTypes) check_offsets({.tokens = 9, .cache_type = type});
}

TIER_TEST(KvStore, CachesOffAlignment) {
  check_caches_off_alignment<KvStore>(device, "kv_store/runs");
}

TIER_TEST(KvLoad, CachesOffAlignment) {
  check_caches_off_alignment<KvLoad>(device, "kv_load/runs");
}

TIER_TEST(KvStore, EveryFormat) {
  check_every_format<KvStore>(device, "kv_store/runs", "kv_store/general");
}

TIER_TEST(KvLoad, EveryFormat) {
  check_every_format<KvLoad>(device, "kv_load/runs", "kv_load/general");
  Maker make;
  for (const Type cache_type : kFloatTypes) {
    for (const Type type : kFloatTypes) {
      expect_right(device, KvLoad(make, {.tokens = 19, .type = type, .cache_type = cache_type}),
                   {.kernel = "kv_load/runs"});
    }
  }
}

TIER_TEST(KvStore, ExtremeGroupsHarmNoOtherInAnyFormat) {
  for (const ixa_cache_format format : kCacheFormats) {
    for (const Layout layout : {Layout::kCompact, Layout::kMisaligned}) {
      Maker make(1, layout);
      const KvStore c(make, {.tokens = 6, .rope_dim = 0, .cache_format = format});
      store(kBf16, c.latent.at(0, 77), kNan);
      store(kBf16, c.latent.at(1, 5), -kInf);
      c.latent[2].fill(-0.0);
      make.fill_normal(c.latent[3], 1e-6);
      make.fill_normal(c.latent[4], 1e-38);
      make.fill_normal(c.latent[5], 1e37);
      const KvLoad back = loading(c, check(device, c)[c.cache], kF32);
      expect_right(device, back);
    }
  }
}

TIER_TEST(KvStore, Fp4TiesGoToTheEvenCode) {
  KvStore c = example_row(IXA_CACHE_FORMAT_NVFP4);
  c.latent.slice(1, 0, 10).assign({6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.125, -5});
  require_integers("codes", check(device, c)[c.cache][0][1].slice(0, 0, 5),
                   {0x07, 0x22, 0x44, 0x66, 0xE8});
}

// Row r has the byte r in each of its scales, and every code.
TIER_TEST(KvLoad, EveryCodeAndScale) {
  for (const ixa_cache_format format : {IXA_CACHE_FORMAT_MXFP8, IXA_CACHE_FORMAT_NVFP4}) {
    Maker make;
    KvLoad c(make, {.tokens = 256, .rope_dim = 0, .type = kF32, .cache_format = format});
    const ByteRow layout = ByteRow::of(format, 512, 0);
    c.slots = ints(sequence(0, 256));
    for (int r = 0; r < 256; ++r) {
      for (int i = 0; i < layout.code_bytes(); ++i) layout.codes_at(c.cache, r)[i] = i;
      std::fill_n(layout.scale_at(c.cache, r), layout.scale_bytes, r);
    }
    expect_right(device, c);
  }
}

TIER_TEST(KvLoad, OutputsMayBeViewsOfOneTensor) {
  Maker make;
  KvLoad c(make, {.tokens = 4});
  const Tensor rows(kBf16, {4, 576});
  c.latent = rows.slice(1, 0, 512);
  c.rope_key = rows.slice(1, 512, 64);
  c.slots = ints({3, -1, c.cache.rows(), 3});
  require_fault(check(device, c, {.kernel = "kv_load/runs"}), IXA_OPERATOR_KV_LOAD,
                IXA_FAULT_KIND_SLOT, 2);
}

TIER_TEST(KvStore, FormatRefusals) {
  const Refusals<KvStore> r = {device, example_row(IXA_CACHE_FORMAT_MXFP8_PLANES)};
  r.expect("scale_format: it needs a format with float32 scales",
           [](auto& c) { c.scale_format = IXA_SCALE_FORMAT_POW2; });
  r.expect("cache: expected shape [pages, P, 528]", [](auto& c) { c.cache = c.cache[0]; });
  r.expect("cache_format: mxfp8_planes needs rows of 32 numbers",
           [](auto& c) { c.latent = c.latent.slice(1, 0, 500); });
  r.expect("cache_format: mxfp8_planes needs a cache of bytes", [](auto& c) {
    c.cache = Tensor(kBf16, {2, 512});
  });
}

TIER_TEST(KvLoad, Refusals) {
  Maker make;
  const Refusals<KvLoad> r = {device, {make, {.tokens = 2}}};
  r.expect("latent: this argument is required", [](auto& c) { c.latent = {}; });
  r.expect("cache: expected shape [slots, 528]", [](auto& c) { c.rope_key = {}; });
  r.expect(
      "rope_key: expected dtype bfloat16", [](auto& c) { c.rope_key = c.rope_key.as(kF16); },
      IXA_INVALID_DTYPE);
}

}  // namespace
}  // namespace ixa_test
