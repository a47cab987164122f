#include "impl/cpu/products/fp4_products.h"

#include "impl/cpu/simd/convert.h"

namespace ixa::cpu::avx512 {
namespace {

constexpr int kGroupBytes = 16;
constexpr int kSlabGroups = kVectorBytes / kGroupBytes;  // The groups in a vector of codes.
constexpr int kVectors = Fp4Products::kKeys / kLanes;
// Their integer and float sums take three quarters of the registers.
constexpr int kRegisterRows = 3;
constexpr int8_t kKeyOffset = 12;
constexpr uint32_t kMagnitudeBits = 0x77777777;

using SixteenBytes = int8_t __attribute__((vector_size(kGroupBytes)));
constexpr SixteenBytes kDoubled = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// The doubled codes, plus `offset`, of the low half of each byte.
IXA_INLINE Ints doubled(Words codes, int8_t offset) {
  const __m512i table = _mm512_broadcast_i32x4(bits_as<__m128i>(kDoubled + offset));
  return bits_as<Ints>(_mm512_shuffle_epi8(table, bits_as<__m512i>(codes & 0x0f0f0f0f)));
}

// In assembly, since the rest of this tier must not need VNNI.
IXA_INLINE void add_byte_products(Ints& sums, Ints unsigned_bytes, Ints signed_bytes) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
}

// from_e8m0(), but 0 for a group of zeros, whose least scale would make for slow subnormals.
IXA_INLINE Floats group_scales(Words bytes, Words any_codes) {
  const Words exact = bytes == 0 ? Words{} + (1U << 22) : bytes << 23;
  const Words finite = (any_codes & kMagnitudeBits) == 0 ? Words{} : exact;
  return bits_as<Floats>(bytes == 0xff ? Words{} + kF32NanBits : finite);
}

}  // namespace

bool Fp4Products::is_available() { return __builtin_cpu_supports("avx512vnni") != 0; }

Fp4Products::Fp4Products(const Format& query_format, const Format& key_format, int rows)
    : query_scale_(query_format.scale),
      key_scale_(key_format.scale),
      groups_(key_format.groups()),
      queries_(int64_t{rows} * groups_),
      keys_(groups_) {}

void Fp4Products::set_query(int row, StoredRow query) {
  for (int g = 0; g < groups_; ++g) {
    const auto codes = bits_as<Words>(
        _mm512_zextsi128_si512(load<__m128i>(query.data + int64_t{g} * kGroupBytes)));
    const Ints halves[] = {doubled(codes, 0), doubled(codes >> 4, 0)};
    Ints offsets = {};
    for (const Ints half : halves) add_byte_products(offsets, doubled(Words{}, kKeyOffset), half);
    QueryGroup& group = queries_[int64_t{row} * groups_ + g];
    for (int i = 0; i < kGroupWords; ++i) group.words[i] = halves[i % 2][i / 2];
    group.start = -(offsets[0] + offsets[1] + offsets[2] + offsets[3]);
    const uint32_t scale = query_scale_ == Scale::kNone ? 127 : load<uint8_t>(query.scales + g);
    const uint32_t any = codes[0] | codes[1] | codes[2] | codes[3];
    group.scale = group_scales(Words{} + scale, Words{} + any)[0];
  }
}

// kLanes keys, and a vector of the codes of each.
void Fp4Products::set_slab(int first_group, int first_key, const std::byte* const* codes,
                           const std::byte* const* scales) {
  const int groups = smaller(kSlabGroups, groups_ - first_group);
  const auto words = static_cast<__mmask16>(first_lanes(groups * kGroupBytes / 4));
  const auto scale_bytes =
      static_cast<__mmask16>(key_scale_ == Scale::kNone ? 0 : first_lanes(groups));
  Floats block[kLanes];
  int32_t slab_scales[kLanes];
  IXA_UNROLL
  for (int key = 0; key < kLanes; ++key) {
    block[key] = _mm512_maskz_loadu_ps(words, codes[key] + first_group * kGroupBytes);
    slab_scales[key] = _mm_cvtsi128_si32(
        _mm_mask_loadu_epi8(_mm_set1_epi8(127), scale_bytes, scales[key] + first_group));
  }
  transpose(block);
  for (int g = 0; g < groups; ++g) {
    KeyGroup& group = keys_[first_group + g];
    Words any = {};
    for (int i = 0; i < kGroupWords; i += 2) {
      const auto stored = bits_as<Words>(block[(g * kGroupWords + i) / 2]);
      store_vector(group.words[i] + first_key, doubled(stored, kKeyOffset));
      store_vector(group.words[i + 1] + first_key, doubled(stored >> 4, kKeyOffset));
      any |= stored;
    }
    const Words bytes = bits_as<Words>(load_vector(slab_scales)) >> (8 * g) & 0xff;
    store_vector(group.scales + first_key, group_scales(bytes, any));
  }
}

void Fp4Products::set_keys(const std::byte* const* codes, const std::byte* const* scales,
                           Prefetcher& ahead) {
  for (int key = 0; key < kKeys; key += kLanes) {
    ahead.step();
    for (int g = 0; g < groups_; g += kSlabGroups) set_slab(g, key, codes + key, scales + key);
  }
}

template <int kRows>
void Fp4Products::multiply_block(int first, const Matrix& out, Prefetcher& ahead) const {
  ahead.step();
  const int64_t groups = groups_;
  const QueryGroup* queries = &queries_[first * groups];
  Floats totals[kRows][kVectors] = {};
  for (int g = 0; g < groups; ++g, ++queries) {
    const KeyGroup& keys = keys_[g];
    Ints sums[kRows][kVectors];
    IXA_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i / kVectors][i % kVectors] = splat(queries[i / kVectors * groups].start);
    }
    IXA_UNROLL
    for (int word = 0; word < kGroupWords; ++word) {
      IXA_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        const int r = i / kVectors;
        const int v = i % kVectors;
        add_byte_products(sums[r][v], load_vector(keys.words[word] + v * kLanes),
                          splat(queries[r * groups].words[word]));
      }
    }
    IXA_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      const int r = i / kVectors;
      const int v = i % kVectors;
      const Floats scales = load_vector(keys.scales + v * kLanes) * queries[r * groups].scale;
      totals[r][v] =
          multiply_add(__builtin_convertvector(sums[r][v], Floats), scales, totals[r][v]);
    }
  }
  IXA_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    store_vector(out.row(i / kVectors) + i % kVectors * kLanes,
                 totals[i / kVectors][i % kVectors] * 0.25F);
  }
}

void Fp4Products::multiply(int first, int rows, const Matrix& out, Prefetcher& ahead) const {
  int row = 0;
  for (; row + kRegisterRows <= rows; row += kRegisterRows) {
    multiply_block<kRegisterRows>(first + row, out.from(row), ahead);
  }
  if (rows - row == 2) multiply_block<2>(first + row, out.from(row), ahead);
  if (rows - row == 1) multiply_block<1>(first + row, out.from(row), ahead);
}

}  // namespace ixa::cpu::avx512
