#pragma once

#include "impl/core/norm.h"
#include "impl/core/rotation.h"
#include "impl/formats/caches.h"
#include "impl/ops/dispatch.h"

namespace ixa {

struct IndexKeyTarget {
  int64_t position = -1;  // -1: nothing is computed, and the row of `out` is zeros.
  int64_t slot = -1;      // -1: nothing is stored.
};

struct IndexKeyParams {
  static constexpr Tier kTopCpuTier = Tier::kAvx512;

  int64_t tokens = 0;  // T
  int dim = 0;         // D
  Rows key;
  Norm norm;
  Rotation rotation;
  IntVector slots;
  ScaleFormat scale_format = ScaleFormat::kLinear;

  OutRows out;
  OutIndexCache cache;

  bool empty() const { return tokens == 0; }

  // From the token's position and slot as the caller gave them; an absent slot is -1.
  IXA_INLINE IndexKeyTarget target(int64_t token, int64_t position, int64_t slot,
                                   const Faults& faults) const {
    const auto below = [](uint64_t index, uint64_t count) { return index < count; };
    if (below(position, rotation.max_position) && below(slot, cache.slots())) [[likely]] {
      return {position, slot};
    }
    if (position < 0 || (slot < 0 && !out)) return {};
    const bool stored = slot >= 0 && faults.in_range(slot, cache.slots(), Fault::kSlot, token);
    if (!rotation.admits(position, token, faults)) return {};
    return {position, stored ? slot : -1};
  }
};

IXA_DECLARE_KERNELS(index_key, IndexKeyParams)

}  // namespace ixa
