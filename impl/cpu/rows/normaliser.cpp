#include "impl/cpu/rows/normaliser.h"

#include "impl/cpu/simd/vector.h"

namespace ixa::cpu::IXA_TIER {
namespace {

template <typename Function>
IXA_INLINE float mean_of(const float* x, int dim, const Function& function) {
  Floats sum = {};
  for (int i = 0; i < dim; i += kLanes) {
    sum += choose(first_lanes(dim - i), function(load_vector(x + i)), Floats{});
  }
  return sum_of_lanes(sum) / static_cast<float>(dim);
}

}  // namespace

Normaliser::Normaliser(const Norm& norm, int dim) : norm_(norm), dim_(dim) {
  if (!norm) return;
  for (int i = 0; i < round_up(dim, kLanes); ++i) {
    gamma_.numbers[i] = i < dim ? norm.gamma.get(i, 1) : 0;
    beta_.numbers[i] = i < dim ? norm.beta.get(i, 0) : 0;
  }
}

void Normaliser::apply(FloatRow& row) const {
  if (!norm_) return;
  float* x = row.numbers;
  const float mean = norm_.rms ? 0 : mean_of(x, dim_, [](Floats v) { return v; });
  const float variance = mean_of(x, dim_, [=](Floats v) { return (v - mean) * (v - mean); });
  const float factor = 1 / __builtin_sqrtf(variance + norm_.eps);
  for (int i = 0; i < dim_; i += kLanes) {
    const Floats normal = (load_vector(x + i) - mean) * factor;
    store_vector(x + i, normal * load_vector(gamma_.numbers + i) + load_vector(beta_.numbers + i));
  }
}

}  // namespace ixa::cpu::IXA_TIER
