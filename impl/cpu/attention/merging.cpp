#include "impl/cpu/attention/merging.h"

#include "impl/cpu/rows/rows.h"
#include "impl/cpu/simd/convert.h"

namespace ixa::cpu::IXA_TIER {

float merge_parts(const AttentionParts& parts, float sink, std::byte* out, DType dtype) {
  const int dim = parts.value_dim;
  float largest = -kInfinity;
  for (int64_t part = 0; part < parts.count; ++part) {
    if (!__builtin_isinf(parts.lses[part])) largest = larger(largest, parts.lses[part]);
  }

  FloatRow sums;
  memset(sums.numbers, 0, round_up(dim, kLanes) * sizeof(float));
  float total = 0;
  for (int64_t part = 0; part < parts.count; ++part) {
    if (__builtin_isinf(parts.lses[part])) continue;
    const float weight = __builtin_expf(parts.lses[part] - largest);
    const std::byte* row = parts.outs.row(part);
    total += weight;
    with_float_type(parts.outs.dtype, [&]<DType kType>() {
      for (int i = 0; i < dim; i += kLanes) {
        float* at = sums.numbers + i;
        store_vector(at,
                     multiply_add(splat(weight), load_floats<kType>(row, i, dim), load_vector(at)));
      }
    });
  }
  const float factor = total == 0 ? 0 : 1 / (total + __builtin_expf(sink - largest));
  narrow_row(sums.numbers, factor, dim, out, dtype);
  return largest + __builtin_logf(total);
}

}  // namespace ixa::cpu::IXA_TIER
