#include <indexattn/topk.h>

#include "capi/operator.h"
#include "capi/selection.h"

namespace ixa::capi {
namespace {

TopkParams check_topk(Signature& s, const ixa_topk_args& a) {
  Size R = Size::rows("R"), W = Size::context("W");
  const Tensor scores = s.required("scores", a.scores, kFloats, {R, W});
  TopkParams p = check_selection(s, a, R, scores.alike());
  p.scores = scores.rows();
  p.spans.lens = s.optional("row_lens", a.row_lens, kInts, {R}).ints();
  p.spans.starts = s.optional("row_starts", a.row_starts, kInts, {R}).ints();
  p.spans.requests = s.optional("row_requests", a.row_requests, kInts, {R}).ints();
  p.spans.extent = p.spans.max_length = W.value;
  p.map.table = check_page_table(s, a.page_table, a.row_requests, R);
  p.map.table_starts = s.optional("table_starts", a.table_starts, kInts, {R}).ints();
  require(p.map.table || !p.map.table_starts, "table_starts: it needs page_table");
  if (p.map.table) {
    require(!p.map.offsets, "offsets: expected either it or page_table, got both");
    p.map.page_size = page_size(a.page_size);
    p.spans.request_count = p.map.table.rows;
  } else {
    require(a.page_size == 0, "page_size: it needs page_table");
  }
  return p;
}

}  // namespace
}  // namespace ixa::capi

IXA_DEFINE_OPERATOR(topk, IXA_OPERATOR_TOPK)
