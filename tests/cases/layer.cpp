#include "cases/layer.h"

#include <numeric>

#include "cases/index_inputs.h"
#include "cases/index_scores.h"
#include "cases/kv_store.h"
#include "cases/metadata.h"
#include "cases/sparse_attention.h"
#include "cases/topk.h"

namespace ixa_test {
namespace {

constexpr int64_t kPageSize = 64;
constexpr int64_t kSelected = 2048;

Tensor token_table_of(const Tensor& page_table) {
  Ints slots;
  for (const int64_t page : page_table.integers()) {
    for (int64_t i = 0; i < kPageSize; ++i) slots.push_back(page * kPageSize + i);
  }
  return ints({page_table.shape[0], page_table.width() * kPageSize}, slots);
}

}  // namespace

Layer::Layer(Maker& make, const LayerShape& shape) : shape_(shape) {
  const int64_t batch = length(shape.new_tokens);
  const int64_t rows =
      std::accumulate(shape.new_tokens.begin(), shape.new_tokens.end(), int64_t{0});
  Scoring scoring(make, {.contexts = Ints(batch, shape.capacity), .heads = 1});
  req_to_token_ = token_table_of(scoring.page_table);

  Metadata metadata(make,
                    {.seq_lens = Ints(batch, 0),
                     .extend_lens = shape.mode == LayerShape::kExtend ? shape.new_tokens : Ints(),
                     .draft_tokens = shape.mode == LayerShape::kVerify ? shape.new_tokens[0] : 0,
                     .width = shape.capacity,
                     .trim_tables = true});
  metadata.req_to_token = req_to_token_;
  metadata.request_ids = metadata.token_table = {};
  seq_lens_ = metadata.seq_lens;
  add(metadata);

  const IndexInputShape inputs = {.rows = rows, .heads = shape.index_heads};
  IndexKey key(make, inputs);
  key.cache = scoring.cache;
  key.out = {};
  positions_ = key.positions;
  new_slots_ = key.slots;
  lengths = {seq_lens_, positions_, new_slots_};
  add(key);

  KvStore store(make, {.tokens = rows});
  const auto layout = ByteRow::of(IXA_CACHE_FORMAT_FP8_BLOCKS, 512, 64);
  store.slots = new_slots_;
  store.cache = Tensor(kU8, {scoring.cache.shape[0] * kPageSize, layout.bytes()});
  layout.fill(make, store.cache);
  add(store);

  IndexQuery query(make, inputs);
  static_cast<Rotation&>(query) = static_cast<const Rotation&>(key);
  add(query);

  scoring.query = query.codes;
  scoring.weights = query.weights;
  scoring.row_lens = metadata.row_lens;
  scoring.row_requests = metadata.row_requests;
  scoring.page_table = metadata.page_table;
  Tensor selected_slots;
  if (shape.fused) {
    const IndexSelect select(make, scoring, kSelected);
    selected_slots = select.slots;
    add(select);
  } else {
    const IndexScores scores(make, scoring, shape.capacity);
    Topk topk(scores.scores, kSelected);
    static_cast<RowRanges&>(topk) = static_cast<const RowRanges&>(scoring);
    topk.page_size = kPageSize;
    selected_slots = topk.slots = Tensor(kI32, topk.indices.shape);
    add(scores);
    add(topk);
  }

  SparseAttention attention(make, {.rows = rows, .heads = shape.heads, .k = 1, .two_pieces = true});
  attention.cache = store.cache;
  attention.slots = selected_slots;
  attention.selected_lens = metadata.selected_lens;
  out = attention.out;
  add(attention);
}

void Layer::set_lengths(const Ints& totals) const {
  Ints given = totals;
  Ints rope_rows;
  Ints slots;
  for (int64_t b = 0; b < length(totals); ++b) {
    const int64_t first = totals[b] - shape_.new_tokens[b];
    if (shape_.mode == LayerShape::kVerify) given[b] = first;
    for (int64_t position = first; position < totals[b]; ++position) {
      rope_rows.push_back(position % Rotation::kPositions);
      slots.push_back(position < 0 ? -1 : req_to_token_.integer(b, position));
    }
  }
  seq_lens_.assign_integers(given);
  positions_.assign_integers(rope_rows);
  new_slots_.assign_integers(slots);
}

PlacedLayer::PlacedLayer(Device& device, const Steps& layer) : stage(device), layer_(layer) {
  for (const auto& step : layer.steps) {
    step->bind(calls_.emplace_back());
    stage.place(calls_.back());
  }
  device.wait();
}

void PlacedLayer::upload_lengths() {
  for (const Tensor& tensor : layer_.lengths) stage.upload(tensor);
}

void PlacedLayer::enqueue(void* stream) {
  for (const Call& call : calls_) require_ok(stage.enqueue(call, stream));
}

}  // namespace ixa_test
