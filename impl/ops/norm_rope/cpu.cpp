#include "impl/cpu/rows/normaliser.h"
#include "impl/cpu/rows/rotator.h"
#include "impl/cpu/runtime/threads.h"
#include "impl/ops/norm_rope/params.h"

namespace ixa::cpu::IXA_TIER::norm_rope {
namespace {

void turn_row(const NormRopeParams& p, const Normaliser& normaliser, int64_t row,
              const Faults& faults) {
  const int64_t position = p.rotation.position(row);
  if (!p.rotation.admits(position, row, faults)) {
    for (int head = 0; head < p.heads; ++head) {
      memset(p.out.row(row, head), 0, p.dim * size_of(p.out.dtype));
    }
    return;
  }
  const Rotator rotator(p.rotation, position, p.dim);
  for (int head = 0; head < p.heads; ++head) {
    FloatRow x;
    widen_row(p.input.row(row, head), p.input.dtype, p.dim, x.numbers);
    normaliser.apply(x);
    rotator.apply(x);
    narrow_row(x.numbers, 1, p.dim, p.out.row(row, head), p.out.dtype);
  }
}

}  // namespace

void run(const Call& call, const NormRopeParams& p) {
  const Normaliser normaliser(p.norm, p.dim);
  parallel_for(call.device, p.rows, p.rows * p.heads * (100.0 + p.dim),
               [&](int64_t row) { turn_row(p, normaliser, row, call.faults); });
}

}  // namespace ixa::cpu::IXA_TIER::norm_rope
