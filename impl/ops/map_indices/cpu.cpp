#include "impl/cpu/runtime/threads.h"
#include "impl/ops/map_indices/params.h"

namespace ixa::cpu::IXA_TIER::map_indices {
namespace {

// The copies let the compiler keep the row's own look-ups out of the loop.
void map_row(const MapIndicesParams p, int64_t row, const Faults faults) {
  const IntVector indices = p.indices.row(row);
  const OutVector<int32_t> slots = p.slots.row(row);
  const int64_t request = p.map.request(row);
  for (int64_t i = 0; i < p.indices.columns; ++i) {
    slots.set(i, p.map.slot(row, request, indices[i], faults));
  }
}

}  // namespace

void run(const Call& call, const MapIndicesParams& p) {
  parallel_for(call.device, p.rows, 10.0 * p.rows * p.indices.columns,
               [&](int64_t row) { map_row(p, row, call.faults); });
}

}  // namespace ixa::cpu::IXA_TIER::map_indices
