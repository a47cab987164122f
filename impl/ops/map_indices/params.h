#pragma once

#include "impl/core/slot_map.h"
#include "impl/ops/dispatch.h"

namespace ixa {

struct MapIndicesParams {
  static constexpr Tier kTopCpuTier = Tier::kPortable;

  int64_t rows = 0;  // R
  IntTable indices;  // [R, k]
  IntVector row_requests;
  SlotMap map;
  OutTable<int32_t> slots;

  bool empty() const { return rows == 0 || indices.columns == 0; }

  // A row of nothing but padding needs no request, so its request is not checked.
  IXA_INLINE int32_t slot(int64_t row, int64_t index, const Faults& faults) const {
    const int64_t request = row_requests.get(row, row);
    if (index < 0 || !faults.in_range(request, map.table.rows, Fault::kRequest, row)) return -1;
    return map.at(row, request).slot(index, faults);
  }
};

IXA_DECLARE_KERNELS(map_indices, MapIndicesParams)

}  // namespace ixa
