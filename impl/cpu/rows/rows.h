// Moves one row between a caller's tensor and fp32 scratch. Scratch rows are padded with zeros to
// a whole number of vectors.
#pragma once

#include "impl/core/numbers.h"
#include "impl/cpu/simd/tier.h"

namespace ixa::cpu::IXA_TIER {

struct alignas(kVectorBytes) FloatRow {
  float numbers[kMaxHeadDim + kLanes];  // A vector may start at any number.
};

void widen_row(const std::byte* from, DType dtype, int count, float* to);

// Stores from * factor.
void narrow_row(const float* from, float factor, int count, std::byte* to, DType dtype);

// Copies or converts `count` floats.
void convert_row(const std::byte* from, DType from_dtype, int count, std::byte* to, DType to_dtype);

// Rounds the numbers to `dtype` in place.
void round_row(float* row, int count, DType dtype);

}  // namespace ixa::cpu::IXA_TIER
