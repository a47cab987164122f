// Each operator lists its CUDA kernels in one table, from which a call's kernel is chosen.
#pragma once

#include <span>

#include "impl/core/call.h"

namespace ixa::cuda {

template <typename Params>
struct Kernel {
  // Callers see it. That of a kernel which is not tuned starts with "general".
  const char* name;
  void (*launch)(const Call& call, const Params& p);
  // Null for the table's last kernel, which serves every call.
  bool (*suits)(const Device& device, const Params& p) = nullptr;
  // The expected time, for kernels whose order depends on the call's sizes.
  float (*cost)(const Call& call, const Params& p) = nullptr;
};

template <typename Params>
using KernelTable = std::span<const Kernel<Params>>;

// The first kernel that suits, or if that one has a cost, the cheapest that suits.
template <typename Params>
const Kernel<Params>& choose(KernelTable<Params> table, const Call& call, const Params& p) {
  const Kernel<Params>* best = nullptr;
  float least = 0;
  for (const Kernel<Params>& kernel : table) {
    if (kernel.suits != nullptr && !kernel.suits(call.device, p)) continue;
    if (kernel.cost == nullptr) return best != nullptr ? *best : kernel;
    const float cost = kernel.cost(call, p);
    if (best != nullptr && cost >= least) continue;
    best = &kernel;
    least = cost;
  }
  return best != nullptr ? *best : table.back();
}

}  // namespace ixa::cuda
