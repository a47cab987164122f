// The operators that turn positions into slots.
#include <indexattn/topk.h>

#include "capi/operator.h"
#include "capi/selection.h"
#include "impl/ops/expand_indices/params.h"
#include "impl/ops/map_indices/params.h"

namespace ixa::capi {
namespace {

template <typename Args>
RequestMap check_request_map(Signature& s, const Args& a, Size& R) {
  RequestMap map;
  map.pages.table = check_page_table(s, a.page_table, a.row_requests, R);
  require(map.pages.table || a.page_size == 0, "page_size: it needs page_table");
  if (map.pages.table) map.pages.page_size = page_size(a.page_size);
  map.row_requests = s.optional("row_requests", a.row_requests, kInts, {R}).ints();
  return map;
}

MapIndicesParams check_map_indices(Signature& s, const ixa_map_indices_args& a) {
  Size R = Size::rows("R"), k = Size::context("k");
  MapIndicesParams p;
  p.indices = s.required("indices", a.indices, kInts, {R, k}).int_table();
  p.rows = R.value;
  require(a.page_table != nullptr, "page_table: this argument is required");
  p.map = check_request_map(s, a, R);
  p.slots = s.required("slots", a.slots, kInt32, {R, k}).out_table<int32_t>();
  return p;
}

ExpandIndicesParams check_expand_indices(Signature& s, const ixa_expand_indices_args& a) {
  Size R = Size::rows("R"), c = Size::context("c"), k = Size::context("k");
  ExpandIndicesParams p;
  p.row_lens = s.required("row_lens", a.row_lens, kInts, {R}).ints();
  p.rows = R.value;
  p.window = bounded("window", a.window, 0, INT64_MAX);
  p.blocks = s.optional("blocks", a.blocks, kInts, {R, c}).int_table();
  p.tail = flag("tail", a.tail);
  choice("reserved", a.reserved, 1);
  require((p.window > 0) != (a.blocks != nullptr), "window: expected one of window and blocks");
  if (p.blocks) {
    require(a.block_size != 0, "block_size: blocks needs it");
    p.block_size = Divisor::of(bounded("block_size", a.block_size, 1, kMaxContext));
  } else {
    require(a.block_size == 0, "block_size: it needs blocks");
    require(!p.tail, "tail: it needs blocks");
  }
  p.map = check_request_map(s, a, R);
  p.indices = s.optional("indices", a.indices, kInt32, {R, k}).out_table<int32_t>();
  p.slots = s.optional("slots", a.slots, kInt32, {R, k}).out_table<int32_t>();
  p.selected_lens = s.optional("selected_lens", a.selected_lens, kInt32, {R}).out_ints();
  require(p.indices || p.slots || p.selected_lens,
          "outputs: expected indices, slots or selected_lens");
  require(!p.slots || p.map.pages.table, "slots: it needs page_table");
  p.k = k.narrow();
  return p;
}

}  // namespace
}  // namespace ixa::capi

IXA_DEFINE_OPERATOR(map_indices, IXA_OPERATOR_MAP_INDICES)
IXA_DEFINE_OPERATOR(expand_indices, IXA_OPERATOR_EXPAND_INDICES)
