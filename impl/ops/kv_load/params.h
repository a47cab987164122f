#pragma once

#include "impl/formats/caches.h"
#include "impl/formats/row_parts.h"
#include "impl/ops/dispatch.h"

namespace ixa {

struct KvLoadParams {
  static constexpr Tier kTopCpuTier = Tier::kAvx512;

  int64_t tokens = 0;  // T
  KvCache cache;
  IntVector slots;
  RowPartsOf<std::byte> floats;

  bool empty() const { return tokens == 0; }

  // The cache row at the token's slot. Its data is null when the token gets zeros.
  IXA_INLINE StoredRow source(int64_t token, const Faults& faults) const {
    const int64_t slot = slots[token];
    return faults.in_range(slot, cache.slots, Fault::kSlot, token) ? cache.at(slot) : StoredRow{};
  }
};

IXA_DECLARE_KERNELS(kv_load, KvLoadParams)

}  // namespace ixa
