// Joins one query's attention over disjoint sets of keys.
#pragma once

#include "impl/core/views.h"
#include "impl/cpu/simd/tier.h"

namespace ixa::cpu::IXA_TIER {

struct AttentionParts {
  int64_t count = 0;
  int value_dim = 0;
  Rows outs;  // [count, value_dim]. The row of a part whose lse is infinite is not read.
  FloatVector lses;
};

// Writes the joined row, and returns its lse.
float merge_parts(const AttentionParts& parts, float sink, std::byte* out, DType dtype);

}  // namespace ixa::cpu::IXA_TIER
