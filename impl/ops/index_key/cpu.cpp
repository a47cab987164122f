#include "impl/cpu/rows/encode.h"
#include "impl/cpu/rows/normaliser.h"
#include "impl/cpu/rows/rotator.h"
#include "impl/cpu/runtime/threads.h"
#include "impl/ops/index_key/params.h"

namespace ixa::cpu::IXA_TIER::index_key {
namespace {

void prepare_key(const IndexKeyParams& p, const Normaliser& normaliser, int64_t token,
                 const Faults& faults) {
  const DType dtype = p.key.dtype;
  const IndexKeyTarget target =
      p.target(token, p.rotation.position(token), p.slots.get(token, -1), faults);
  if (target.position < 0) {
    if (p.out) memset(p.out.row(token), 0, p.dim * size_of(dtype));
    return;
  }
  FloatRow row;
  widen_row(p.key.row(token), dtype, p.dim, row.numbers);
  normaliser.apply(row);
  Rotator(p.rotation, target.position, p.dim).apply(row);
  if (p.out) narrow_row(row.numbers, 1, p.dim, p.out.row(token), dtype);
  if (target.slot < 0) return;
  round_row(row.numbers, p.dim, dtype);
  encode_row(row, p.cache.format, p.scale_format, p.cache.at(target.slot));
}

}  // namespace

void run(const Call& call, const IndexKeyParams& p) {
  const Normaliser normaliser(p.norm, p.dim);
  parallel_for(call.device, p.tokens, p.tokens * (200 + 3.0 * p.dim),
               [&](int64_t token) { prepare_key(p, normaliser, token, call.faults); });
}

}  // namespace ixa::cpu::IXA_TIER::index_key
