#include <indexattn/indexer.h>

#include <iterator>

#include "capi/caches.h"
#include "capi/operator.h"
#include "capi/selection.h"
#include "impl/core/error.h"
#include "impl/formats/catalogue.h"
#include "impl/ops/index_select/params.h"

namespace ixa::capi {
namespace {

// The last dimensions of a query or of flat keys, and of their mx scales.
struct RowSizes {
  Size codes = Size::dim("D");
  Size groups = Size::dim("D / 32");
};

template <typename Args>
Tensor check_query(Signature& s, const Args& a, Size& R, RowSizes& row, IndexScoresParams& p) {
  const bool mx = choice("index_format", a.index_format, std::size(kIndexFormatNames)) != 0;
  const bool fp4 = a.index_format == IXA_INDEX_FORMAT_MXFP4;
  if (fp4) row.codes = {"D / 2", 1, kMaxHeadDim / 2};
  const Dtypes codes = {fp4 ? Elements{kUInt8} : kCodes, "index_format"};
  Size Hi = Size::heads("Hi");
  const Tensor query =
      s.required("query", a.query, mx ? codes : Dtypes(kFloats | kCodes), {R, Hi, row.codes});
  p.rows = R.value;
  p.heads = Hi.narrow();
  p.dim = row.codes.narrow() * (fp4 ? 2 : 1);
  p.query = query.rows();
  p.query_format = mx ? index_format(a.index_format, p.dim) : Format::of(query.dtype(), p.dim);
  p.weights = s.required("weights", a.weights, kFloats, {R, Hi}).float_table();
  require(mx || a.query_scales == nullptr,
          "query_scales: it needs an index_format of mxfp8 or mxfp4");
  row.groups.fix("query", p.query_format.groups());
  p.query_scales = s.optional("query_scales", a.query_scales, kUInt8, {R, Hi, row.groups}).rows();
  if (!p.query_scales) p.query_format.scale = Scale::kNone;
  return query;
}

template <typename Args>
void check_keys(Signature& s, const Args& a, const Tensor& query, RowSizes& row,
                IndexScoresParams& p) {
  require((a.cache != nullptr) != (a.keys != nullptr), "keys: expected one of cache and keys");
  const Dtypes cached = {kBytes | (query.element & kFloats), "query"};
  p.cache =
      index_cache<const std::byte>(s.optional("cache", a.cache, cached), a.index_format, p.dim);
  Size N = Size::any("N");
  const bool fp4 = p.query_format.code == Code::kFp4;
  const Dtypes flat = fp4 ? Dtypes(kUInt8, "index_format") : query.alike();
  p.keys = s.optional("keys", a.keys, flat, {N, row.codes}).rows();
  p.key_count = N.value;
  const bool mx = a.index_format != IXA_INDEX_FORMAT_FP8;
  if (mx) {
    const Dtypes e8m0 = {kUInt8, "index_format"};
    p.key_scales = s.optional("key_scales", a.key_scales, e8m0, {N, row.groups}).rows();
  } else {
    const FloatVector scales = s.optional("key_scales", a.key_scales, kFloat32, {N}).floats();
    p.key_scales = {scales.data, {scales.stride}};
  }
  p.key_format = p.cache ? p.cache.format : p.query_format;
  if (p.keys) p.key_format.scale = !p.key_scales ? Scale::kNone : mx ? Scale::kE8m0 : Scale::kF32;
}

// The inputs that index_scores and index_select have in common.
template <typename Args>
IndexScoresParams check_scoring(Signature& s, const Args& a, Size& R) {
  IndexScoresParams p;
  RowSizes row;
  const Tensor query = check_query(s, a, R, row, p);
  p.spans.lens = s.required("row_lens", a.row_lens, kInts, {R}).ints();
  check_keys(s, a, query, row, p);
  p.relu = !flag("no_relu", a.no_relu);
  p.full_precision = flag("full_precision", a.full_precision);
  choice("reserved", a.reserved, 1);

  p.page_table = check_page_table(s, a.page_table, a.row_requests, R);
  p.spans.requests = s.optional("row_requests", a.row_requests, kInts, {R}).ints();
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
  p.scores = s.required("scores", a.scores, kFloat32 | kBFloat16, {R, W}).out_rows();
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
  if (!selection.values && !selection.drop_neg_inf && !selection.blocks) {
    scoring.skip_up_to = selection.k;
  }
  return {scoring, selection};
}

}  // namespace
}  // namespace ixa::capi

IXA_DEFINE_OPERATOR(index_scores, IXA_OPERATOR_INDEX_SCORES)
IXA_DEFINE_OPERATOR(index_select, IXA_OPERATOR_INDEX_SELECT)
