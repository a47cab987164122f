#pragma once

#include "impl/core/slot_map.h"
#include "impl/ops/dispatch.h"

namespace ixa {

struct MapIndicesParams {
  static constexpr Tier kTopCpuTier = Tier::kPortable;

  int64_t rows = 0;  // R
  IntTable indices;  // [R, k]
  RequestMap map;
  OutTable<int32_t> slots;

  bool empty() const { return rows == 0 || indices.columns == 0; }
};

IXA_DECLARE_KERNELS(map_indices, MapIndicesParams)

}  // namespace ixa
