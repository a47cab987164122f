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

void convert_row(const std::byte* from, DType from_dtype, int count, std::byte* to,
                 DType to_dtype) {
  if (from_dtype == to_dtype) {
    memcpy(to, from, count * size_of(to_dtype));
    return;
  }
  FloatRow row;
  widen_row(from, from_dtype, count, row.numbers);
  narrow_row(row.numbers, 1, count, to, to_dtype);
}

void round_row(float* row, int count, DType dtype) {
  with_float_type(dtype, [=]<DType kType>() {
    for (int i = 0; i < count; i += kLanes) {
      std::byte rounded[kVectorBytes];
      store_floats<kType>(rounded, load_vector(row + i));
      store_vector(row + i, load_floats<kType>(rounded));
    }
  });
}

}  // namespace ixa::cpu::IXA_TIER
