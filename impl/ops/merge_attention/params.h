#pragma once

#include "impl/core/views.h"
#include "impl/ops/dispatch.h"

namespace ixa {

struct MergeAttentionParams {
  static constexpr Tier kTopCpuTier = Tier::kAvx512;

  int64_t parts = 0;  // S
  int64_t rows = 0;   // R
  int heads = 0;      // H
  int value_dim = 0;  // Dv
  Rows outs;          // [S, R, H, Dv]
  FloatTable lses;    // [S, R, H]
  FloatVector sinks;

  OutRows out;
  OutTable<float> lse;

  bool empty() const { return rows == 0; }
};

IXA_DECLARE_KERNELS(merge_attention, MergeAttentionParams)

}  // namespace ixa
