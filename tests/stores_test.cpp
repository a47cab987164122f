// index_key, index_query and kv_store.
#include "cases/index_inputs.h"
#include "cases/index_scores.h"
#include "cases/kv_store.h"
#include "cases/sparse_attention.h"
#include "suite.h"

namespace ixa_test {
namespace {

constexpr ixa_scale_format kScaleFormats[] = {IXA_SCALE_FORMAT_LINEAR, IXA_SCALE_FORMAT_POW2};

template <typename Kind>
void check_model_shapes(Device& device, int64_t many_rows) {
  Maker make;
  for (const Type type : kFloatTypes) {
    for (int variant = 0; variant < 8; ++variant) {
      const bool glm = (variant & 1) != 0;
      expect_right(device,
                   Kind(make, {.rows = variant == 7 || variant == 2 ? many_rows : 1 + variant,
                               .heads = glm ? 32 : 64,
                               .type = type,
                               .side_type = make.pick({kF32, type}),
                               .rope = glm ? IXA_ROPE_INTERLEAVED : IXA_ROPE_HALF,
                               .hadamard = (variant & 2) != 0,
                               .scale_format = kScaleFormats[variant / 4],
                               .cache_rank = 2 + variant % 3}));
    }
    expect_right(device, Kind(make, {.rows = 3, .type = type, .quantised = false}));
    expect_right(device,
                 Kind(make, {.rows = 2, .heads = 3, .dim = IXA_MAX_HEAD_DIM, .type = type}));
    expect_right(device, Kind(make, {.rows = 2, .dim = 1, .rope_dim = 0, .type = type}));
  }
}

// Stores rows as they are, from slot 0.
IndexKey plain_keys(const Tensor& key, int64_t page_size, ixa_scale_format format) {
  IndexKey c;
  c.key = key;
  c.slots = ints(sequence(0, key.shape[0]));
  c.scale_format = format;
  c.cache = Tensor(kU8, {1, (key.width() + 4) * page_size});
  return c;
}

KvStore plain_rows(const Tensor& latent, const Tensor& rope_key, ixa_scale_format format) {
  KvStore c;
  c.latent = latent;
  c.rope_key = rope_key;
  c.slots = ints(sequence(0, latent.shape[0]));
  c.scale_format = format;
  const auto layout =
      ByteRow::of(IXA_CACHE_FORMAT_FP8_BLOCKS, latent.width(), rope_key ? rope_key.width() : 0);
  c.cache = Tensor(kU8, {latent.shape[0], layout.bytes()});
  return c;
}

// `count` of one code, then the bytes of a scale.
Ints group_bytes(int64_t count, int64_t code, const Ints& scale) {
  Ints bytes(count, code);
  bytes.insert(bytes.end(), scale.begin(), scale.end());
  return bytes;
}

// Rows 1 to 5 get one NaN, one inf, zeros, numbers below the floor of a scale, and huge ones.
void spoil_groups(const Tensor& rows) {
  store(rows.type, rows.at(1, 77), kNan);
  store(rows.type, rows.at(2, 5), -kInf);
  rows[3].fill(0);
  Maker().fill_normal(rows[4], 1e-6);
  Maker().fill_normal(rows[5], 1e30);
}

TIER_TEST(IndexKey, ModelShapes) {
  check_model_shapes<IndexKey>(device, device.sized(70, 300, 600));
}

TIER_TEST(IndexQuery, ModelShapes) {
  check_model_shapes<IndexQuery>(device, device.sized(5, 20, 40));
}

TIER_TEST(IndexKey, LongPrefill) {
  Maker make;
  expect_right(device, IndexKey(make, {.rows = device.sized(200, 3000, 9000)}));
}

TIER_TEST(IndexQuery, LongPrefill) {
  Maker make;
  expect_right(device, IndexQuery(make, {.rows = device.sized(10, 100, 600)}));
}

// For x[i] = i, turned by a right angle.
template <typename Kind>
void require_each_pairing(Device& device, Kind c) {
  const auto sampled_outputs = [&](ixa_rope rope) {
    c.rope = rope;
    const Reals out = check(device, c)[c.out].reals();
    return reals(kF32, {4}, {out[0], out[1], out[2], out[32]});
  };
  require_close("half", sampled_outputs(IXA_ROPE_HALF), {-32, -33, -34, 0}, 0);
  require_close("interleaved", sampled_outputs(IXA_ROPE_INTERLEAVED), {-1, 0, -3, -33}, 0);
}

TIER_TEST(IndexKey, EachModelsRopePairing) {
  Maker make;
  IndexKey c(make, {.type = kF32, .hadamard = false, .quantised = false});
  c.gamma.fill(0);
  for (int i = 0; i < 128; ++i) store(kF32, c.beta.at(i), i);
  c.cos_sin.slice(1, 0, 32).fill(0);
  c.cos_sin.slice(1, 32, 32).fill(1);
  require_each_pairing(device, c);
}

TIER_TEST(IndexQuery, EachModelsRopePairing) {
  Maker make;
  for (const Type type : {kF32, kBf16}) {
    IndexQuery c(make, {.heads = 1, .type = type, .hadamard = false, .quantised = false});
    for (int i = 0; i < 128; ++i) store(type, c.query.at(0, 0, i), i);
    c.cos_sin.slice(1, 0, 32).fill(0);
    c.cos_sin.slice(1, 32, 32).fill(1);
    require_each_pairing(device, c);
  }
}

TIER_TEST(IndexKey, HadamardSignsFollowThePopcount) {
  IndexKey c;
  c.key = reals(kF32, {2, 4}, {0, 2, 0, 0, 0, 0, 0, 2});
  c.hadamard = true;
  c.out = Tensor(kF32, {2, 4});
  require_close("out", check(device, c)[c.out], {1, -1, 1, -1, 1, -1, -1, 1}, 1e-6);
}

TIER_TEST(IndexKey, NormSurvivesALargeMean) {
  Maker make;
  IndexKey c(make, {.rope_dim = 0, .type = kF32, .hadamard = false, .quantised = false});
  Reals expected(128);
  for (int i = 0; i < 128; ++i) {
    expected[i] = i % 2 == 0 ? 1 : -1;
    store(kF32, c.key.at(0, i), 16'384 + expected[i]);
  }
  c.gamma.fill(1);
  c.beta = {};
  require_close("out", check(device, c)[c.out], expected, 1e-5);
}

TIER_TEST(IndexKey, PaddingSlotIsNotWritten) {
  Maker make;
  IndexKey c(make, {.rows = 2});
  c.out = {};
  c.slots = ints({-1, 65});
  c.positions = ints({1 << 30, 0});
  const Outcome got = check(device, c);
  if (got.faults.any()) fail("a padding row's position was checked");
  const Bytes bytes = got[c.cache].bytes();
  for (int64_t i = 0; i < length(bytes); ++i) {
    const bool may_change = (i >= 8576 && i <= 8703) || (i >= 16'644 && i <= 16'647);
    if (!may_change && bytes[i] != poison_of(kU8)) fail("byte ", i, " of the cache changed");
  }
}

TIER_TEST(IndexKey, WideSlotsAndPositionsAreFaults) {
  Maker make;
  IndexKey c(make, {.rows = 1});
  for (const int64_t slot : {c.cache.shape[0] * 64, int64_t{1} << 38}) {
    c.slots = ints({1}, {slot}, kI64);
    const Outcome got = check(device, c);
    require_same_bytes("cache", got[c.cache], c.cache);
    require_fault(got, IXA_OPERATOR_INDEX_KEY, IXA_FAULT_KIND_SLOT, 0);
  }
  c.slots = ints({0});
  for (const int64_t position : {Rotation::kPositions, int64_t{1} << 32}) {
    c.positions = ints({1}, {position}, kI64);
    require_fault(check(device, c), IXA_OPERATOR_INDEX_KEY, IXA_FAULT_KIND_POSITION, 0);
  }
}

TIER_TEST(IndexQuery, BadPositionsGiveZeros) {
  Maker make;
  IndexQuery c(make, {.rows = 4});
  c.positions = ints({0, c.cos_sin.shape[0], -1, 1});
  require_fault(check(device, c), IXA_OPERATOR_INDEX_QUERY, IXA_FAULT_KIND_POSITION, 1);
}

TIER_TEST(IndexKey, ScaleFormatsOnAGroupOfOnes) {
  const Tensor ones = reals(kBf16, {1, 128}, {1});
  const IndexKey linear = plain_keys(ones, 1, IXA_SCALE_FORMAT_LINEAR);
  require_integers("linear", check(device, linear)[linear.cache],
                   group_bytes(128, 0x7E, {0x25, 0x49, 0x12, 0x3B}));
  const IndexKey pow2 = plain_keys(ones, 1, IXA_SCALE_FORMAT_POW2);
  require_integers("pow2", check(device, pow2)[pow2.cache],
                   group_bytes(128, 0x78, {0x00, 0x00, 0x80, 0x3B}));
}

TIER_TEST(KvStore, ScaleFormatsOnAGroupOfOnes) {
  const Tensor ones = reals(kBf16, {1, 128}, {1});
  const KvStore linear = plain_rows(ones, {}, IXA_SCALE_FORMAT_LINEAR);
  require_integers("linear", check(device, linear)[linear.cache],
                   group_bytes(128, 0x7E, {0x25, 0x49, 0x12, 0x3B}));
  const KvStore pow2 = plain_rows(ones, {}, IXA_SCALE_FORMAT_POW2);
  require_integers("pow2", check(device, pow2)[pow2.cache],
                   group_bytes(128, 0x78, {0x00, 0x00, 0x80, 0x3B}));
}

TIER_TEST(IndexKey, OnesReadBackInEitherScaleFormat) {
  Maker make;
  for (const ixa_scale_format format : kScaleFormats) {
    const IndexKey stored = plain_keys(reals(kBf16, {1, 128}, {1}), 64, format);
    Scoring scoring;
    scoring.query = reals(kFp8, {1, 1, 128}, {1});
    scoring.weights = reals(kF32, {1, 1}, {1.0 / 128});
    scoring.cache = run(device, stored)[stored.cache];
    scoring.page_table = ints({1, 1}, {0});
    scoring.row_lens = ints({1});
    const IndexScores c(make, scoring);
    require_close("scores", run(device, c)[c.scores], {1}, 1e-5);
  }
}

TIER_TEST(KvStore, OnesReadBackInEitherScaleFormat) {
  Maker make;
  for (const ixa_scale_format format : kScaleFormats) {
    const KvStore stored =
        plain_rows(reals(kBf16, {1, 512}, {1}), reals(kBf16, {1, 64}, {1}), format);
    for (const int64_t heads : {16, 64}) {
      SparseAttention c(make, {.heads = heads, .k = 1});
      c.cache = run(device, stored)[stored.cache];
      c.slots = ints({1, 1}, {0});
      c.batch_invariant = true;  // Or a GPU would give 64 heads to the kernel for 16.
      require_close("out", run(device, c)[c.out], Reals(c.out.count(), 1), 0);
    }
  }
}

TIER_TEST(IndexKey, ExtremeGroupsHarmNoOther) {
  Maker make;
  for (const ixa_scale_format format : kScaleFormats) {
    const IndexKey c = plain_keys(make.normals(kBf16, {6, 128}), 64, format);
    spoil_groups(c.key);
    require_integers("the zero group", check(device, c)[c.cache].slice(1, 3 * 128, 128), Ints(128));
  }
}

TIER_TEST(IndexQuery, ExtremeGroupsHarmNoOther) {
  Maker make;
  for (const ixa_scale_format format : kScaleFormats) {
    const IndexQuery c(make, {.rows = 2, .scale_format = format});
    spoil_groups(c.query[0]);
    expect_right(device, c);
  }
}

TIER_TEST(KvStore, ExtremeGroupsHarmNoOther) {
  Maker make;
  for (const ixa_scale_format format : kScaleFormats) {
    const KvStore c(make, {.tokens = 6, .scale_format = format});
    spoil_groups(c.latent);
    expect_right(device, c);
  }
}

// Ties go to the even code, and what is below the smallest subnormal's half goes to zero.
TIER_TEST(IndexKey, PinnedBytes) {
  const IndexKey c =
      plain_keys(reals(kF32, {2, 4}, {448, -17, 19, 0x1p-9, 0x1p-12, 0.5, -896, 0x3p-9}), 2,
                 IXA_SCALE_FORMAT_LINEAR);
  require_integers("cache", check(device, c)[c.cache],
                   {0x7E, 0xD8, 0x5A, 0x01, 0x00, 0x28, 0xFE, 0x02,    // Two rows of codes.
                    0x00, 0x00, 0x80, 0x3F, 0x00, 0x00, 0x00, 0x40});  // Scales 1 and 2.
}

TIER_TEST(KvStore, PinnedBytes) {
  const Tensor latent(kBf16, {1, 512});
  Ints expected;
  const double numbers[] = {448, -1, 3, 1000};
  const int64_t codes[] = {0x7E, 0xF8, 0x7C, 0x78};
  for (int g = 0; g < 4; ++g) {
    latent.slice(1, 128 * g, 128).fill(numbers[g]);
    expected.insert(expected.end(), 128, codes[g]);
  }
  // The scales 1, 2^-8, 2^-7 and 4, then -1.5 in bf16.
  expected.insert(expected.end(),
                  {0, 0, 0x80, 0x3F, 0, 0, 0x80, 0x3B, 0, 0, 0, 0x3C, 0, 0, 0x80, 0x40});
  for (int i = 0; i < 64; ++i) expected.insert(expected.end(), {0xC0, 0xBF});
  const KvStore c = plain_rows(latent, reals(kBf16, {1, 64}, {-1.5}), IXA_SCALE_FORMAT_POW2);
  require_integers("cache", check(device, c)[c.cache], expected);
}

TIER_TEST(KvStore, ModelShapes) {
  Maker make;
  for (const Type type : kFloatTypes) {
    for (const Type cache_type : {kU8, kFp8, kBf16, kF16, kF32}) {
      expect_right(device, KvStore(make, {.tokens = make.pick({1, 7, 67}),
                                          .type = type,
                                          .cache_type = cache_type,
                                          .scale_format = kScaleFormats[cache_type == kFp8 ? 1 : 0],
                                          .cache_rank = make.pick({2, 3, 4})}));
    }
  }
  expect_right(device, KvStore(make, {.tokens = device.sized(100, 1000, 2100)}));
  expect_right(device, KvStore(make, {.tokens = 3, .rope_dim = 0}));
  expect_right(device, KvStore(make, {.tokens = 3, .latent_dim = IXA_MAX_HEAD_DIM - 64}));
}

TIER_TEST(KvStore, PaddingIsSkippedAndWideSlotsAreFaults) {
  Maker make;
  KvStore c(make, {.tokens = 3});
  c.slots = ints({3}, {c.cache.rows(), int64_t{1} << 38, -1}, kI64);
  const Outcome got = check(device, c);
  require_same_bytes("cache", got[c.cache], c.cache);
  require_fault(got, IXA_OPERATOR_KV_STORE, IXA_FAULT_KIND_SLOT, 1);
}

}  // namespace
}  // namespace ixa_test
