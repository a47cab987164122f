#include "impl/cpu/runtime/threads.h"
#include "impl/ops/gather_rows/params.h"

namespace ixa::cpu::IXA_TIER::gather_rows {
namespace {

void gather_row(const GatherPair& pair, int64_t row, int64_t index, const Faults& faults) {
  const bool found = faults.in_range(index, pair.source_rows, Fault::kPosition, row);
  for (int64_t piece = 0, pieces = pair.pieces(); piece < pieces; ++piece) {
    const GatherPair::Offsets offsets = pair.piece(piece);
    std::byte* to = pair.output + row * pair.output_row_stride + offsets.output;
    if (found) {
      memcpy(to, pair.source + index * pair.source_row_stride + offsets.source, pair.run_bytes);
    } else {
      memset(to, 0, pair.run_bytes);
    }
  }
}

}  // namespace

void run(const Call& call, const GatherRowsParams& p) {
  double row_cycles = 0;
  for (int i = 0; i < p.pair_count; ++i) {
    row_cycles += p.pairs[i].pieces() * (20 + p.pairs[i].run_bytes / 8.0);
  }
  parallel_for(call.device, p.rows, p.rows * row_cycles, [&](int64_t row) {
    for (int i = 0; i < p.pair_count; ++i) gather_row(p.pairs[i], row, p.indices[row], call.faults);
  });
}

}  // namespace ixa::cpu::IXA_TIER::gather_rows
