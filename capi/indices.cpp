// The operators that turn positions into slots.
#include <indexattn/topk.h>

#include "capi/operator.h"
#include "capi/selection.h"
#include "impl/ops/map_indices/params.h"

namespace ixa::capi {
namespace {

MapIndicesParams check_map_indices(Signature& s, const ixa_map_indices_args& a) {
  Size R = Size::rows("R"), k = Size::context("k");
  MapIndicesParams p;
  p.indices = s.required("indices", a.indices, kInts, {R, k}).int_table();
  p.rows = R.value;
  require(a.page_table != nullptr, "page_table: this argument is required");
  p.map.table = check_page_table(s, a.page_table, a.row_requests, R);
  p.map.page_size = page_size(a.page_size);
  p.row_requests = s.optional("row_requests", a.row_requests, kInts, {R}).ints();
  p.slots = s.required("slots", a.slots, kInt32, {R, k}).out_table<int32_t>();
  return p;
}

}  // namespace
}  // namespace ixa::capi

IXA_DEFINE_OPERATOR(map_indices, IXA_OPERATOR_MAP_INDICES)
