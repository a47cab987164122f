#include <numeric>

#include "cases/entries.h"
#include "cases/index_inputs.h"
#include "cases/index_scores.h"
#include "cases/kv_store.h"
#include "cases/layer.h"
#include "cases/metadata.h"
#include "cases/sparse_attention.h"
#include "cases/topk.h"

namespace ixa_test {
namespace {

constexpr int64_t kDim = 512;
constexpr int64_t kRatio = 4;
constexpr int64_t kWindow = 128;
constexpr int64_t kSelected = 512;
constexpr int64_t kTokensInPage = 256;
constexpr int64_t kEntriesInPage = kTokensInPage / kRatio;
constexpr ixa_cache_format kFormat = IXA_CACHE_FORMAT_FP8_PLANES;

Rotation rotation_at(const Tensor& cos_sin, const Tensor& positions) {
  Rotation rotation;
  rotation.cos_sin = cos_sin;
  rotation.positions = positions;
  rotation.rope = IXA_ROPE_INTERLEAVED;
  rotation.rope_last = true;
  return rotation;
}

NormRope turn(const Tensor& input, const Rotation& rotation, const Tensor& gamma) {
  NormRope c;
  static_cast<Rotation&>(c) = rotation;
  c.input = input;
  c.rms = !rotation.inverse;
  c.gamma = gamma;
  c.eps = 1e-6;
  c.out = Tensor(kBf16, input.shape);
  return c;
}

KvStore storing(Maker& make, const Tensor& rows, const Tensor& slots, int64_t pages,
                int64_t page_size) {
  const ByteRow layout = ByteRow::of(kFormat, kDim, 0);
  KvStore c;
  c.latent = rows;
  c.slots = slots;
  c.cache_format = kFormat;
  c.cache = layout.blank(make, pages * page_size, 3, page_size);
  layout.fill(make, c.cache);
  return c;
}

Compress compressing(Maker& make, const Metadata& metadata, const Ints& new_tokens, int64_t dim) {
  Compress c(make, {.starts = Ints(new_tokens.size(), 0), .counts = new_tokens, .dim = dim});
  c.positions = metadata.positions;
  c.row_requests = metadata.row_requests;
  return c;
}

Metadata metadata_of(Maker& make, const Tensor& page_table, const Ints& new_tokens) {
  Ints slots;
  for (const int64_t page : page_table.integers()) {
    for (int64_t i = 0; i < kTokensInPage; ++i) slots.push_back(page * kTokensInPage + i);
  }
  Metadata c(make, {.seq_lens = Ints(new_tokens.size(), 0),
                    .extend_lens = new_tokens,
                    .page_size = kTokensInPage,
                    .width = page_table.width() * kTokensInPage});
  c.add_store_outputs(make, kRatio);
  c.req_to_token = ints({length(new_tokens), c.token_table.width()}, slots);
  c.request_ids = c.token_table = {};
  return c;
}

}  // namespace

// One page table serves the tokens, the entries and the index keys.
V4Layer::V4Layer(Maker& make, int64_t capacity, const Ints& new_tokens, int64_t heads) {
  const int64_t rows = std::accumulate(new_tokens.begin(), new_tokens.end(), int64_t{0});
  Scoring scoring(make, {.contexts = Ints(new_tokens.size(), capacity / kRatio),
                         .heads = 1,
                         .page_size = kEntriesInPage});
  const int64_t pages = scoring.cache.shape[0];
  const Metadata metadata = metadata_of(make, scoring.page_table, new_tokens);
  lengths = {metadata.seq_lens};
  add(metadata);
  const Tensor cos_sin = make.normals(kF32, {capacity, 64}, 0.7);
  const Tensor gamma = make.normals(kBf16, {kDim});
  const Rotation at_tokens = rotation_at(cos_sin, metadata.positions);
  const Rotation at_entries = rotation_at(cos_sin, metadata.entry_positions);

  const NormRope query = turn(make.normals(kBf16, {rows, heads, kDim}), at_tokens, {});
  const NormRope token = turn(make.normals(kBf16, {rows, kDim}), at_tokens, gamma);
  const KvStore tokens = storing(make, token.out, metadata.slots, pages, kTokensInPage);
  ExpandIndices window(make,
                       {.row_lens = Ints(rows), .window = kWindow, .page_size = kTokensInPage});
  window.row_lens = metadata.row_lens;
  window.page_table = metadata.page_table;
  window.row_requests = metadata.row_requests;
  add(query);
  add(token);
  add(tokens);
  add(window);

  MapIndices places;
  places.indices = metadata.entry_ids.with_unit_dimension(1);
  places.page_table = metadata.page_table;
  places.page_size = kEntriesInPage;
  places.row_requests = metadata.row_requests;
  places.slots = Tensor(kI32, {rows, 1});
  const Tensor entry_slots = places.slots.viewed({rows}, {1});
  const Compress pooled = compressing(make, metadata, new_tokens, kDim);
  const NormRope entry = turn(pooled.out, at_entries, gamma);
  const KvStore entries = storing(make, entry.out, entry_slots, pages, kEntriesInPage);
  add(places);
  add(pooled);
  add(entry);
  add(entries);

  const Compress pooled_keys = compressing(make, metadata, new_tokens, scoring.dim());
  IndexKey key(make, {.rows = rows, .rms = true});
  static_cast<Rotation&>(key) = at_entries;
  key.key = pooled_keys.out;
  key.slots = entry_slots;
  key.cache = scoring.cache;
  key.out = {};
  IndexQuery index_query(make, {.rows = rows});
  static_cast<Rotation&>(index_query) = at_tokens;
  scoring.query = index_query.codes;
  scoring.weights = index_query.weights;
  scoring.row_lens = metadata.entry_lens;
  scoring.row_requests = metadata.row_requests;
  scoring.page_table = metadata.page_table;
  const IndexSelect select(make, scoring, kSelected);
  add(pooled_keys);
  add(key);
  add(index_query);
  add(select);

  SparseAttention attention(make,
                            {.rows = rows, .heads = heads, .k = 1, .rope_dim = 0, .sinks = true});
  attention.query = query.out;
  attention.cache = tokens.cache;
  attention.slots = window.slots;
  attention.selected_lens = window.selected_lens;
  attention.extra_cache = entries.cache;
  attention.extra_slots = select.slots;
  attention.cache_format = attention.extra_cache_format = kFormat;
  Rotation back = at_tokens;
  back.inverse = true;
  const NormRope result = turn(attention.out, back, {});
  out = result.out;
  add(attention);
  add(result);
}

}  // namespace ixa_test
