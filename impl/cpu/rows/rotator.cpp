#include "impl/cpu/rows/rotator.h"

#include "impl/cpu/simd/vector.h"

namespace ixa::cpu::IXA_TIER {
namespace {

// Pair i is (a[i * kStep], b[i * kStep]).
template <int kStep>
IXA_INLINE void turn_pairs(float* __restrict a, float* __restrict b, const float* cos_sin,
                           int pairs) {
  for (int i = 0; i < pairs; ++i) {
    const float x = a[i * kStep];
    const float y = b[i * kStep];
    a[i * kStep] = x * cos_sin[i] - y * cos_sin[pairs + i];
    b[i * kStep] = x * cos_sin[pairs + i] + y * cos_sin[i];
  }
}

// The Hadamard stages that pair lanes of one vector.
template <int kDistance = 1>
IXA_INLINE Floats butterflies(Floats x, int dim) {
  if constexpr (kDistance < kLanes) {
    if (kDistance < dim) {
      const Floats signs = (kLaneNumbers & kDistance) != 0 ? splat(-1.0F) : splat(1.0F);
      const Floats other = swap_lanes<kDistance>(x, EachLane{});
      return butterflies<2 * kDistance>(multiply_add(x, signs, other), dim);
    }
  }
  return x;
}

void hadamard(float* row, int dim) {
  for (int i = 0; i < dim; i += kLanes) {
    store_vector(row + i, butterflies(load_vector(row + i), dim));
  }
  for (int distance = kLanes; distance < dim; distance *= 2) {
    for (int block = 0; block < dim; block += 2 * distance) {
      for (int i = block; i < block + distance; i += kLanes) {
        const Floats a = load_vector(row + i);
        const Floats b = load_vector(row + i + distance);
        store_vector(row + i, a + b);
        store_vector(row + i + distance, a - b);
      }
    }
  }
  const float norm = 1 / __builtin_sqrtf(static_cast<float>(dim));
  for (int i = 0; i < dim; i += kLanes) store_vector(row + i, load_vector(row + i) * norm);
}

}  // namespace

Rotator::Rotator(const Rotation& rotation, int64_t position, int dim)
    : rotation_(rotation), dim_(dim) {
  if (!rotation.cos_sin) return;
  widen_row(rotation.cos_sin.row(position), rotation.cos_sin.dtype, 2 * rotation.pairs,
            cos_sin_.numbers);
  if (!rotation.inverse) return;
  float* sines = cos_sin_.numbers + rotation.pairs;
  for (int i = 0; i < rotation.pairs; ++i) sines[i] = -sines[i];
}

void Rotator::apply(FloatRow& row) const {
  float* x = row.numbers + rotation_.first_dim;
  if (rotation_.cos_sin && rotation_.interleaved) {
    turn_pairs<2>(x, x + 1, cos_sin_.numbers, rotation_.pairs);
  } else if (rotation_.cos_sin) {
    turn_pairs<1>(x, x + rotation_.pairs, cos_sin_.numbers, rotation_.pairs);
  }
  if (rotation_.hadamard) hadamard(row.numbers, dim_);
}

}  // namespace ixa::cpu::IXA_TIER
