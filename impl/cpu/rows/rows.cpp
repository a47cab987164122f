#include "impl/cpu/rows/rows.h"

#include "impl/cpu/simd/convert.h"

namespace ixa::cpu::IXA_TIER {

void widen_row(const std::byte* from, DType dtype, int count, float* to) {
  with_float_type(dtype, [=]<DType kType>() {
    for (int i = 0; i < count; i += kLanes) {
      store_vector(to + i, load_floats<kType>(from, i, count));
    }
  });
}

void narrow_row(const float* from, float factor, int count, std::byte* to, DType dtype) {
  with_type(dtype, [=]<DType kType>() {
    for (int i = 0; i < count; i += kLanes) {
      store_floats<kType>(to, i, count, load_vector(from + i) * factor);
    }
  });
}

float quantise_group(const float* from, int count, ScaleFormat format, std::byte* codes) {
  Ints largest = {};
  for (int i = 0; i < count; i += kLanes) {
    const Ints magnitude = magnitudes(load_vector(from + i));
    largest = magnitude > largest ? magnitude : largest;
  }
  const float scale = group_scale(largest_lane(largest), format);
  narrow_row(from, 1 / scale, count, codes, DType::kFp8);
  return scale;
}

}  // namespace ixa::cpu::IXA_TIER
