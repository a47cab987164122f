#pragma once

#include "impl/core/rotation.h"
#include "impl/formats/format.h"
#include "impl/ops/dispatch.h"

namespace ixa {

// A row whose position the rotation does not admit gets zeros in every output.
struct IndexQueryParams {
  static constexpr Tier kTopCpuTier = Tier::kAvx512;

  int64_t rows = 0;  // R
  int heads = 0;     // Hi
  int dim = 0;       // D
  Rows query;
  FloatTable head_weights;
  float weight_scale = 0;
  Rotation rotation;
  ScaleFormat scale_format = ScaleFormat::kLinear;

  Format format;  // Of `out`: codes, or floats of the query's dtype.
  OutRows out;
  OutRows scales;  // Of an mx format. An fp32 scale goes into the head's weight instead.
  OutTable<float> weights;

  bool empty() const { return rows == 0; }
};

IXA_DECLARE_KERNELS(index_query, IndexQueryParams)

}  // namespace ixa
