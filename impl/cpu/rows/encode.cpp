#include "impl/cpu/rows/encode.h"

#include "impl/cpu/simd/convert.h"
#include "impl/formats/codec.h"

namespace ixa::cpu::IXA_TIER {
namespace {

// As to_fp4, into kLanes / 2 bytes.
IXA_INLINE void store_fp4(std::byte* at, Floats x) {
  using Pairs = uint64_t __attribute__((vector_size(kVectorBytes)));
  using PairBytes = uint8_t __attribute__((vector_size(kLanes / 2)));
  const auto magnitude = bits_as<Floats>(magnitudes(x));
  const Floats limited = magnitude < kFp4Max ? magnitude : splat(kFp4Max);
  const Words subnormal = bits_as<Words>(limited + 0x1p22F) - (149U << 23);
  const Words normal = round_off(bits_as<Words>(limited), 22) - (126U << 1);
  const Words code = (limited < 1.0F ? subnormal : normal) | (bits_as<Words>(x) >> 28 & 8);
  const auto pairs = bits_as<Pairs>(is_nan(x) ? Words{} + 7 : code);
  store(at, __builtin_convertvector(pairs | pairs >> 28, PairBytes));
}

IXA_INLINE uint32_t largest_magnitude(const float* from, int count) {
  Ints largest = {};
  for (int i = 0; i < count; i += kLanes) {
    const Ints magnitude = magnitudes(load_vector(from + i)) & (kLaneNumbers < count - i);
    largest = magnitude > largest ? magnitude : largest;
  }
  return largest_lane(largest);
}

// A group of fp4 codes is whole vectors.
IXA_INLINE void store_group(const float* from, int count, const Format& format, float scale,
                            std::byte* codes) {
  const float inverse = 1 / scale;
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load_vector(from + i);
    const Floats quotient =
        format.scale == Scale::kFp8 ? x / scale : x * inverse;  // As unscaled().
    if (format.code == Code::kFp4) {
      store_fp4(codes + i / 2, quotient);
    } else {
      store_floats<DType::kFp8>(codes, i, count, quotient);
    }
  }
}

}  // namespace

void encode_row(const FloatRow& row, const Format& format, ScaleFormat rounding, OutStoredRow to) {
  const float* x = row.numbers;
  if (!format.quantised()) return narrow_row(x, 1, format.coded_dims, to.data, format.dtype());

  // The scales come first, so that their divisions overlap and no code waits for one.
  constexpr int kSmallestGroup = 16;
  float scales[kMaxHeadDim / kSmallestGroup];
  const Format f = format;  // A copy, which the stores of bytes are known to leave alone.
  const int groups = f.groups();
  const auto count_from = [&](int first) { return smaller(f.group, f.coded_dims - first); };
  for (int g = 0, first = 0; g < groups; ++g, first += f.group) {
    scales[g] = choose_scale(f, largest_magnitude(x + first, count_from(first)), rounding);
    store_scale(f.scale, to.scales, g, scales[g]);
  }
  clear_scale_padding(f, groups, to.scales);
  for (int g = 0, first = 0; g < groups; ++g, first += f.group) {
    store_group(x + first, count_from(first), f, scales[g], to.data + first * bits_of(f.code) / 8);
  }
  narrow_row(x + f.coded_dims, 1, f.plain_dims, to.data + f.plain_offset(), DType::kBF16);
}

}  // namespace ixa::cpu::IXA_TIER
