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
    const int64_t kept = smaller<int64_t>(range.count, p.k - count);
    for (int i = 0; i < kept; ++i) p.write(row, request, count + i, range.first + i, faults);
    count += range.count;
  };
  for (int64_t j = 0; j < p.blocks.columns; ++j)
    append(p.block_range(p.blocks.row(row)[j], length));
  append(p.last_range(length));
  for (int64_t i = count; i < p.k; ++i) p.write(row, request, i, -1, faults);
  p.write_count(row, count, faults);
}

}  // namespace

void run(const Call& call, const ExpandIndicesParams& p) {
  parallel_for(call.device, p.rows, 10.0 * p.rows * (1 + p.k + p.blocks.columns),
               [&](int64_t row) { expand_row(p, row, call.faults); });
}

}  // namespace ixa::cpu::IXA_TIER::expand_indices
