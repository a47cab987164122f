#pragma once

#include "impl/core/views.h"
#include "impl/formats/caches.h"
#include "impl/ops/dispatch.h"

namespace ixa {

struct KvStoreParams {
  static constexpr Tier kTopCpuTier = Tier::kAvx512;

  int64_t tokens = 0;  // T
  int latent_dim = 0;  // Dv
  int rope_dim = 0;    // Dr
  Rows latent;
  Rows rope_key;  // Of the latent's dtype; absent when Dr is 0.
  IntVector slots;
  ScaleFormat scale_format = ScaleFormat::kLinear;
  OutKvCache cache;  // Of any dtype.

  bool empty() const { return tokens == 0; }

  // The token's cache row, or null when the store is skipped.
  IXA_INLINE std::byte* target(int64_t token, const Faults& faults) const {
    const int64_t slot = slots[token];
    return faults.in_range(slot, cache.slots, Fault::kSlot, token) ? cache.row(slot) : nullptr;
  }
};

IXA_DECLARE_KERNELS(kv_store, KvStoreParams)

}  // namespace ixa
