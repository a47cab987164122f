#pragma once

#include "impl/formats/caches.h"
#include "impl/formats/row_parts.h"
#include "impl/ops/dispatch.h"

namespace ixa {

struct KvStoreParams {
  static constexpr Tier kTopCpuTier = Tier::kAvx512;

  int64_t tokens = 0;  // T
  RowPartsOf<const std::byte> floats;
  IntVector slots;
  ScaleFormat scale_format = ScaleFormat::kLinear;
  OutKvCache cache;

  bool empty() const { return tokens == 0; }

  // The cache row at the token's slot. Its data is null when the store is skipped.
  IXA_INLINE OutStoredRow target(int64_t token, int64_t slot, const Faults& faults) const {
    return faults.in_range(slot, cache.slots, Fault::kSlot, token) ? cache.at(slot)
                                                                   : OutStoredRow{};
  }
};

IXA_DECLARE_KERNELS(kv_store, KvStoreParams)

}  // namespace ixa
