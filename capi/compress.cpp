#include <indexattn/rows.h>

#include <cinttypes>

#include "capi/operator.h"
#include "impl/core/error.h"
#include "impl/ops/compress/params.h"

namespace ixa::capi {
namespace {

// A smaller ring would overwrite tokens of a group that is still open.
void require_room_in_rings(const CompressParams& p) {
  const bool wraps = p.state_span.value > p.state_rows.value;
  if (!wraps || p.state_rows.value >= p.terms() - 1) return;
  fail(Status::kInvalidArgument,
       "value_state: expected state_rows of at least %d for a ring, which holds the tokens before "
       "the one that closes a group, got %" PRId64,
       p.terms() - 1, p.state_rows.value);
}

CompressParams check_compress(Signature& s, const ixa_compress_args& a) {
  CompressParams p;
  p.overlap = flag("overlap", a.overlap);
  choice("reserved", a.reserved, 1);
  const int halves = p.overlap ? 2 : 1;
  Size T = Size::rows("T"), width = {"width", 1, halves * kMaxHeadDim};
  Size B = Size::any("B"), columns = Size::any("columns"), pages = Size::any("pages");
  Size state_rows = {"state_rows", 1, kMaxContext};
  Size ratio = Size{"ratio", 1, CompressParams::kMaxRatio}.fix("ratio", a.ratio);

  const Tensor value = s.required("value", a.value, kFloats, {T, width});
  if (width.value % halves != 0) {
    fail(Status::kInvalidArgument, "value: expected an even width with overlap, got %d",
         width.narrow());
  }
  const Tensor gate = s.optional("gate", a.gate, kFloats, {T, width});
  p.value = value.rows();
  p.gate = gate.rows();
  p.bias = s.optional("bias", a.bias, kFloats, {ratio, width}).rows();
  p.positions = s.required("positions", a.positions, kInts, {T}).ints();
  p.row_requests = s.required("row_requests", a.row_requests, kInts, {T}).ints();
  p.state_table = s.required("state_table", a.state_table, kInts, {B, columns}).int_table();
  const int64_t span = bounded("state_span", a.state_span, 0, kMaxContext);
  p.state_span = Divisor::of(span > 0 ? span : kMaxContext);

  Size D = Size::dim(p.overlap ? "width / 2" : "width").fix("value", width.value / halves);
  p.out = s.required("out", a.out, kFloats, {T, D}).out_rows();
  const Shape state = {pages, state_rows, width};
  p.value_state = s.required("value_state", a.value_state, value.alike(), state).out_rows();
  require(a.gate_state != nullptr || !gate, "gate_state: gate needs it");
  require(a.gate_state == nullptr || gate, "gate_state: it needs gate");
  if (gate) p.gate_state = s.required("gate_state", a.gate_state, gate.alike(), state).out_rows();

  p.tokens = T.value;
  p.dim = D.narrow();
  p.ratio = Divisor::of(ratio.value);
  p.state_pages = pages.value;
  p.state_rows = Divisor::of(state_rows.value);
  require_room_in_rings(p);
  return p;
}

}  // namespace
}  // namespace ixa::capi

IXA_DEFINE_OPERATOR(compress, IXA_OPERATOR_COMPRESS)
