// Moves one row between a caller's tensor and fp32 scratch. Scratch rows are padded with zeros to
// a whole number of vectors.
#pragma once

#include "impl/core/numbers.h"
#include "impl/cpu/simd/tier.h"

namespace ixa::cpu::IXA_TIER {

struct alignas(kVectorBytes) FloatRow {
  float numbers[kMaxHeadDim];
};

void widen_row(const std::byte* from, DType dtype, int count, float* to);

// Stores from * factor.
void narrow_row(const float* from, float factor, int count, std::byte* to, DType dtype);

// Stores `count` numbers as fp8 codes, and returns their one scale.
float quantise_group(const float* from, int count, ScaleFormat format, std::byte* codes);

}  // namespace ixa::cpu::IXA_TIER
