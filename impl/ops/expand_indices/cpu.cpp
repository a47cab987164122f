#include "impl/cpu/runtime/threads.h"
#include "impl/ops/expand_indices/params.h"

namespace ixa::cpu::IXA_TIER::expand_indices {
namespace {

// The copies let the compiler keep the row's own look-ups out of the loops.
void expand_row(const ExpandIndicesParams p, int64_t row, const Faults faults) {
  const int length = p.length(row, faults);
  const int64_t request = p.map.request(row);
  int64_t count = 0;
  const auto append = [&](PositionRange range) {
    p.write_range(row, request, count, range, faults);
    count += range.count;
  };
  for (int64_t j = 0; j < p.blocks.columns; ++j)
    append(p.block_range(p.blocks.row(row)[j], length));
  append(p.last_range(length));
  for (int64_t i = count; i < p.k; ++i) p.write_padding(row, i);
  p.write_count(row, count, faults);
}

}  // namespace

void run(const Call& call, const ExpandIndicesParams& p) {
  parallel_for(call.device, p.rows, p.rows * (50 + 2.0 * p.k + 30.0 * p.blocks.columns),
               [&](int64_t row) { expand_row(p, row, call.faults); });
}

}  // namespace ixa::cpu::IXA_TIER::expand_indices
