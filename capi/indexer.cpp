#include <indexattn/indexer.h>

#include "capi/caches.h"
#include "capi/operator.h"
#include "capi/selection.h"
#include "impl/core/error.h"
#include "impl/ops/index_select/params.h"

namespace ixa::capi {
namespace {

// The inputs that index_scores and index_select have in common.
template <typename Args>
IndexScoresParams check_scoring(Signature& s, const Args& a, Size& R) {
  Size Hi = Size::heads("Hi"), D = Size::dim("D"), N = Size::any("N");
  const Tensor query = s.required("query", a.query, kFloats | kCodes, {R, Hi, D});
  IndexScoresParams p;
  p.rows = R.value;
  p.heads = Hi.narrow();
  p.dim = D.narrow();
  p.query = query.rows();
  p.weights = s.required("weights", a.weights, kFloats, {R, Hi}).float_table();
  p.spans.lens = s.required("row_lens", a.row_lens, kInts, {R}).ints();
  require((a.cache != nullptr) != (a.keys != nullptr), "keys: expected one of cache and keys");

  p.cache = index_cache<const std::byte>(s.optional("cache", a.cache, kBytes), IXA_INDEX_FORMAT_FP8,
                                         p.dim);
  p.page_table = check_page_table(s, a.page_table, a.row_requests, R);
  p.spans.requests = s.optional("row_requests", a.row_requests, kInts, {R}).ints();
  p.keys = s.optional("keys", a.keys, query.alike(), {N, D}).rows();
  p.key_count = N.value;
  p.key_scales = s.optional("key_scales", a.key_scales, kFloat32, {N}).floats();
  p.spans.starts = s.optional("row_starts", a.row_starts, kInts, {R}).ints();
  if (p.cache) {
    require(a.page_table != nullptr, "page_table: cache needs it");
    require(!p.key_scales, "key_scales: it goes with keys, not with cache");
    require(!p.spans.starts, "row_starts: it goes with keys, not with cache");
    p.spans.extent = p.page_table.columns * p.cache.page_size.value;
    p.spans.request_count = p.page_table.rows;
  } else {
    require(!p.page_table, "page_table: it goes with cache, not with keys");
    p.spans.extent = p.key_count;
  }
  p.spans.max_length = smaller(p.spans.extent, kMaxContext);
  return p;
}

IndexScoresParams check_index_scores(Signature& s, const ixa_index_scores_args& a) {
  Size R = Size::rows("R"), W = Size::context("W");
  IndexScoresParams p = check_scoring(s, a, R);
  p.fill = flag("fill", a.fill);
  p.absolute_columns = flag("absolute_columns", a.absolute_columns);
  require(p.keys || !p.absolute_columns, "absolute_columns: it goes with keys, not with cache");
  p.scores = s.required("scores", a.scores, kFloat32, {R, W}).out_rows();
  p.width = W.value;
  if (p.absolute_columns) p.spans.extent = smaller(p.spans.extent, p.width);
  p.spans.max_length = smaller(p.spans.max_length, p.width);
  return p;
}

IndexSelectParams check_index_select(Signature& s, const ixa_index_select_args& a) {
  Size R = Size::rows("R");
  IndexScoresParams scoring = check_scoring(s, a, R);
  if (const int64_t bound = bounded("max_row_len", a.max_row_len, 0, kMaxContext); bound > 0) {
    scoring.spans.max_length = smaller(scoring.spans.max_length, bound);
  }
  scoring.width = scoring.spans.max_length;

  TopkParams selection = check_selection(s, a, R, kFloat32);
  selection.spans = scoring.spans;
  selection.starts_are_columns = false;
  if (scoring.cache && !selection.map.offsets) {
    selection.map = {scoring.page_table, scoring.cache.page_size, scoring.cache.pages, {}, {}};
  }
  if (!selection.values && !selection.drop_neg_inf) scoring.skip_up_to = selection.k;
  return {scoring, selection};
}

}  // namespace
}  // namespace ixa::capi

IXA_DEFINE_OPERATOR(index_scores, IXA_OPERATOR_INDEX_SCORES)
IXA_DEFINE_OPERATOR(index_select, IXA_OPERATOR_INDEX_SELECT)
