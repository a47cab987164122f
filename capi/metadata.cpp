#include <indexattn/metadata.h>

#include <cinttypes>

#include "capi/operator.h"
#include "impl/core/error.h"
#include "impl/ops/batch_metadata/params.h"
#include "impl/ops/gather_rows/params.h"

namespace ixa::capi {
namespace {

void check_metadata_options(const ixa_batch_metadata_args& a, const BatchMetadataParams& p) {
  require(!p.extend_lens || p.draft_tokens == 0,
          "draft_tokens: expected either it or extend_lens, got both");
  require(p.k > 0 || !(p.selected_lens || p.cu_selected_lens),
          "k: selected_lens and cu_selected_lens need a k of at least 1");
  require(a.page_size > 0 || !p.page_table, "page_size: page_table needs one of at least 1");
  require(p.req_to_token || !(p.token_table || p.page_table),
          "req_to_token: token_table and page_table need it");
  require(p.req_to_token || !p.slots, "req_to_token: slots needs it");
  require(p.has_rows || p.cache_lens || p.cu_cache_lens || p.draft_context_lens || p.token_table ||
              p.page_table,
          "outputs: expected at least one, such as row_lens");
}

BatchMetadataParams check_batch_metadata(Signature& s, const ixa_batch_metadata_args& a) {
  Size B = Size::rows("B"), R = Size::rows("R"), N = Size::any("N"), C = Size::any("C");
  Size W = Size::context("W"), Wp = Size::context("Wp");
  Size n = Size::context("n").fix("draft_tokens", a.draft_tokens);
  require(a.draft_context_lens == nullptr || n.value > 0,
          "draft_context_lens: it needs draft_tokens");

  BatchMetadataParams p;
  p.seq_lens = s.required("seq_lens", a.seq_lens, kInts, {B}).ints();
  p.request_ids = s.optional("request_ids", a.request_ids, kInts, {B}).ints();
  p.req_to_token = s.optional("req_to_token", a.req_to_token, kInts, {N, C}).int_table();
  p.extend_lens = s.optional("extend_lens", a.extend_lens, kInts, {B}).ints();
  if (a.cu_extend_lens != nullptr) {
    require(!p.extend_lens, "cu_extend_lens: expected either it or extend_lens, got both");
    require(n.value == 0, "draft_tokens: expected either it or cu_extend_lens, got both");
    p.extend_lens = s.required("cu_extend_lens", a.cu_extend_lens, kInts, {{B, 1}}).ints();
    p.extend_lens_are_sums = true;
  }
  p.ratio = Divisor::of(larger<int64_t>(bounded("ratio", a.ratio, 0, kMaxContext), 1));
  p.k = static_cast<int32_t>(bounded("k", a.k, 0, kMaxContext));
  p.page_size = Divisor::of(larger<int64_t>(bounded("page_size", a.page_size, 0, kMaxContext), 1));
  p.draft_tokens = n.value;
  p.tables_per_row = flag("tables_per_row", a.tables_per_row);
  p.trim_tables = flag("trim_tables", a.trim_tables);

  Size& table_rows = p.tables_per_row ? R : B;
  p.cache_lens = s.optional("cache_lens", a.cache_lens, kInt32, {B}).out_ints();
  p.row_lens = s.optional("row_lens", a.row_lens, kInt32, {R}).out_ints();
  p.selected_lens = s.optional("selected_lens", a.selected_lens, kInt32, {R}).out_ints();
  p.cu_cache_lens = s.optional("cu_cache_lens", a.cu_cache_lens, kInt32, {{B, 1}}).out_ints();
  p.cu_selected_lens =
      s.optional("cu_selected_lens", a.cu_selected_lens, kInt32, {{R, 1}}).out_ints();
  p.row_requests = s.optional("row_requests", a.row_requests, kInt32, {R}).out_ints();
  p.row_starts = s.optional("row_starts", a.row_starts, kInt32, {R}).out_ints();
  p.draft_context_lens =
      s.optional("draft_context_lens", a.draft_context_lens, kInt32, {B, n}).out_table<int32_t>();
  p.token_table =
      s.optional("token_table", a.token_table, kInt32, {table_rows, W}).out_table<int32_t>();
  p.page_table =
      s.optional("page_table", a.page_table, kInt32, {table_rows, Wp}).out_table<int32_t>();
  p.positions = s.optional("positions", a.positions, kInt32, {R}).out_ints();
  p.slots = s.optional("slots", a.slots, kInt32, {R}).out_ints();
  p.entry_lens = s.optional("entry_lens", a.entry_lens, kInt32, {R}).out_ints();
  p.entry_ids = s.optional("entry_ids", a.entry_ids, kInt32, {R}).out_ints();
  p.entry_positions = s.optional("entry_positions", a.entry_positions, kInt32, {R}).out_ints();
  p.has_store_outputs = p.positions || p.slots || p.entry_lens || p.entry_ids || p.entry_positions;

  p.requests = B.value;
  p.rows = R.value;
  p.has_rows = R.fixed_by != nullptr;
  check_metadata_options(a, p);
  const int64_t needed = B.value * larger<int64_t>(n.value, 1);
  if (p.has_rows && !p.extend_lens && R.value < needed) {
    fail(Status::kInvalidArgument, "%s: expected at least %" PRId64 " rows, got %" PRId64,
         R.fixed_by, needed, R.value);
  }
  return p;
}

// Folds the trailing dimensions that are compact in both tensors into one run of bytes.
GatherPair pair_up(const Tensor& source, const Tensor& output) {
  GatherPair pair = {source.data,      output.data,      source.shape[0],
                     source.stride[0], output.stride[0], source.element_bytes};
  for (int d = source.dims - 1; d >= 1; --d) {
    if (source.shape[d] == 1) continue;
    const bool source_compact = source.stride[d] == pair.run_bytes || source.count == 0;
    if (pair.dims == 0 && source_compact && output.stride[d] == pair.run_bytes) {
      pair.run_bytes *= source.shape[d];
      continue;
    }
    if (pair.dims == GatherPair::kMaxDims) {
      fail(Status::kUnsupported, "%s: more than %d trailing dimensions are not compact",
           source.name, GatherPair::kMaxDims);
    }
    pair.extent[pair.dims] = source.shape[d];
    pair.source_stride[pair.dims] = source.stride[d];
    pair.output_stride[pair.dims] = output.stride[d];
    ++pair.dims;
  }
  return pair;
}

void match_pair(const Tensor& source, const Tensor& output, int64_t rows) {
  if (source.dims == 0) {
    fail(Status::kInvalidArgument, "%s: expected shape [N, ...], got []", source.name);
  }
  if (memcmp(&source.type, &output.type, sizeof source.type) != 0) {
    fail(Status::kInvalidDtype, "%s: expected dtype %s as in %s, got %s", output.name,
         describe(source.type).c_str(), source.name, describe(output.type).c_str());
  }
  Tensor expected = source;
  expected.shape[0] = rows;
  if (output.dims != expected.dims ||
      memcmp(output.shape, expected.shape, sizeof output.shape) != 0) {
    fail(Status::kInvalidArgument, "%s: expected shape %s from indices and %s, got %s", output.name,
         expected.shape_text().c_str(), source.name, output.shape_text().c_str());
  }
}

GatherRowsParams check_gather_rows(Signature& s, const ixa_gather_rows_args& a) {
  static_assert(GatherRowsParams::kMaxPairs == IXA_MAX_GATHER_SOURCES);
  static constexpr const char* kSources[] = {"sources[0]", "sources[1]", "sources[2]",
                                             "sources[3]", "sources[4]", "sources[5]",
                                             "sources[6]", "sources[7]"};
  static constexpr const char* kOutputs[] = {"outputs[0]", "outputs[1]", "outputs[2]",
                                             "outputs[3]", "outputs[4]", "outputs[5]",
                                             "outputs[6]", "outputs[7]"};
  Size M = Size::rows("M");
  GatherRowsParams p;
  p.indices = s.required("indices", a.indices, kInts, {M}).ints();
  p.rows = M.value;
  const Size count =
      Size{"sources_count", 1, IXA_MAX_GATHER_SOURCES}.fix("sources", a.sources_count);
  require(a.outputs_count == count.value, "outputs: expected outputs_count to equal sources_count");
  require(a.sources != nullptr, "sources: this argument is required");
  require(a.outputs != nullptr, "outputs: this argument is required");
  for (int i = 0; i < count.value; ++i) {
    const Tensor source =
        s.required(kSources[i], a.sources[i], kAnyElement, {}, Place::kDeviceOrPinned);
    const Tensor output = s.required(kOutputs[i], a.outputs[i], kAnyElement);
    match_pair(source, output, M.value);
    if (output.count != 0) p.pairs[p.pair_count++] = pair_up(source, output);
  }
  return p;
}

}  // namespace
}  // namespace ixa::capi

IXA_DEFINE_OPERATOR(batch_metadata, IXA_OPERATOR_BATCH_METADATA)
IXA_DEFINE_OPERATOR(gather_rows, IXA_OPERATOR_GATHER_ROWS)
