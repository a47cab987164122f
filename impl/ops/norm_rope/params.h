#pragma once

#include "impl/core/norm.h"
#include "impl/core/rotation.h"
#include "impl/ops/dispatch.h"

namespace ixa {

// A row whose position the rotation does not admit gets zeros.
struct NormRopeParams {
  static constexpr Tier kTopCpuTier = Tier::kAvx512;

  int64_t rows = 0;  // R; rows * heads is at most kInt32Max.
  int heads = 0;     // H
  int dim = 0;       // D
  Rows input;
  Norm norm;  // Never LayerNorm.
  Rotation rotation;
  OutRows out;  // It may be `input`.

  bool empty() const { return rows == 0; }
};

IXA_DECLARE_KERNELS(norm_rope, NormRopeParams)

}  // namespace ixa
