#include "cases/metadata.h"

#include <algorithm>
#include <numeric>

namespace ixa_test {
namespace {

constexpr ixa_operator kOp = IXA_OPERATOR_BATCH_METADATA;

struct Request {
  int64_t id = -1;
  int64_t rows = 0;
  int64_t cache_len = 0;
};

Request read_request(const Metadata& c, int64_t b, Faults& faults) {
  Request request;
  request.rows = c.extend_lens ? std::clamp<int64_t>(c.extend_lens.integer(b), 0, kInt32Max + 1)
                               : std::max<int64_t>(c.draft_tokens, 1);
  if (c.cu_extend_lens) {
    const auto sum = [&](int64_t i) { return std::max<int64_t>(c.cu_extend_lens.integer(i), 0); };
    request.rows = std::clamp<int64_t>(sum(b + 1) - sum(b), 0, kInt32Max + 1);
  }
  const int64_t id = c.request_ids.integer_or(b, b);
  if (id < 0) return request;
  if (c.req_to_token && id >= c.req_to_token.shape[0]) {
    faults.add(kOp, IXA_FAULT_KIND_REQUEST, b);
    return request;
  }
  request.id = id;
  const int64_t seq = std::max<int64_t>(c.seq_lens.integer(b), 0);
  if (seq > kInt32Max - c.draft_tokens) {
    faults.add(kOp, IXA_FAULT_KIND_OVERFLOW, b);
  } else {
    request.cache_len = seq + c.draft_tokens;
  }
  return request;
}

// R, or -1 if no output has a row for each query row.
int64_t output_rows(const Metadata& c) {
  for (const Tensor& output :
       {c.row_lens, c.selected_lens, c.row_requests, c.row_starts, c.positions, c.slots,
        c.entry_lens, c.entry_ids, c.entry_positions}) {
    if (output) return output.shape[0];
  }
  if (c.cu_selected_lens) return c.cu_selected_lens.shape[0] - 1;
  for (const Tensor& table : {c.token_table, c.page_table}) {
    if (table && c.tables_per_row) return table.shape[0];
  }
  return -1;
}

Ints prefix_sums(const Ints& values) {
  Ints sums(values.size() + 1);
  std::partial_sum(values.begin(), values.end(), sums.begin() + 1);
  return sums;
}

void require_if_passed(const char* name, const Tensor& got, const Ints& expected) {
  if (got) require_integers(name, got, expected);
}

void require_saturated(const char* name, const Tensor& got, Ints sums, Faults& faults) {
  for (int64_t& sum : sums) {
    if (sum > kInt32Max && got) faults.add(kOp, IXA_FAULT_KIND_OVERFLOW, 0);
    sum = std::min(sum, kInt32Max);
  }
  require_if_passed(name, got, sums);
}

// `owners` holds the request of each row of the table, or -1.
Ints expected_table(const Metadata& c, const Tensor& table, int64_t step, const Ints& owners,
                    const std::vector<Request>& requests, Faults& faults) {
  if (!table) return {};
  Ints entries = table.integers();
  for (int64_t row = 0; row < length(owners); ++row) {
    const Request request = owners[row] < 0 ? Request() : requests[owners[row]];
    for (int64_t column = 0; column < table.width(); ++column) {
      const int64_t position = column * step;
      if (c.trim_tables && position >= request.cache_len) break;
      const bool listed = request.id >= 0 && position < c.req_to_token.width();
      const int64_t slot = listed ? c.req_to_token.integer(request.id, position) : -1;
      if (slot / step > kInt32Max) faults.add(kOp, IXA_FAULT_KIND_OVERFLOW, owners[row]);
      entries[row * table.width() + column] =
          slot < 0 || slot / step > kInt32Max ? -1 : slot / step;
    }
  }
  return entries;
}

void require_store_outputs(const Metadata& c, const Outcome& outcome, const Ints& lens,
                           const Ints& owners, const std::vector<Request>& requests,
                           Faults& faults) {
  const int64_t m = std::max<int64_t>(c.ratio, 1);
  Ints positions, slots, entry_lens, entry_ids, entry_positions;
  for (int64_t row = 0; row < length(lens); ++row) {
    const int64_t position = lens[row] - 1;
    const bool closes = position >= 0 && position % m == m - 1;
    positions.push_back(position);
    entry_lens.push_back(lens[row] / m);
    entry_ids.push_back(closes ? position / m : -1);
    entry_positions.push_back(closes ? position / m * m : -1);
    int64_t slot = -1;
    if (c.slots && position >= c.req_to_token.width()) {
      faults.add(kOp, IXA_FAULT_KIND_POSITION, owners[row]);
    } else if (c.slots && position >= 0) {
      slot = c.req_to_token.integer(requests[owners[row]].id, position);
    }
    if (slot > kInt32Max) faults.add(kOp, IXA_FAULT_KIND_OVERFLOW, owners[row]);
    slots.push_back(slot < 0 || slot > kInt32Max ? -1 : slot);
  }
  require_if_passed("positions", outcome[c.positions], positions);
  require_if_passed("slots", outcome[c.slots], slots);
  require_if_passed("entry_lens", outcome[c.entry_lens], entry_lens);
  require_if_passed("entry_ids", outcome[c.entry_ids], entry_ids);
  require_if_passed("entry_positions", outcome[c.entry_positions], entry_positions);
}

}  // namespace

Metadata::Metadata(Maker& make, const MetadataShape& shape)
    : seq_lens(make.indices(shape.seq_lens)),
      k(shape.k),
      page_size(shape.page_size),
      draft_tokens(shape.draft_tokens),
      tables_per_row(shape.tables_per_row),
      trim_tables(shape.trim_tables) {
  const int64_t batch = length(shape.seq_lens);
  int64_t rows = batch * std::max<int64_t>(draft_tokens, 1);
  if (!shape.extend_lens.empty()) {
    extend_lens = make.indices(shape.extend_lens);
    rows = prefix_sums(shape.extend_lens).back() + shape.spare_rows;
  }
  int64_t longest = 1;
  for (const int64_t seq : shape.seq_lens) longest = std::max(longest, seq + draft_tokens);
  const int64_t pool = batch + 2;
  Ints ids = make.shuffled(pool);
  ids.resize(batch);
  request_ids = make.indices(ids);
  req_to_token = make.indices({pool, longest}, make.several(pool * longest, -1000, 1 << 20));

  cache_lens = make.blank(kI32, {batch});
  cu_cache_lens = make.blank(kI32, {batch + 1});
  cu_selected_lens = make.blank(kI32, {rows + 1});
  for (Tensor* output : {&row_lens, &selected_lens, &row_requests, &row_starts}) {
    *output = make.blank(kI32, {rows});
  }
  draft_context_lens = make.blank_if(draft_tokens > 0, kI32, {batch, draft_tokens});
  const int64_t width = shape.width > 0 ? shape.width : longest;
  token_table = make.blank(kI32, {tables_per_row ? rows : batch, width});
  page_table = make.blank(kI32, {tables_per_row ? rows : batch, ceil_div(width, page_size)});
}

void Metadata::add_store_outputs(Maker& make, int64_t tokens_in_entry) {
  ratio = tokens_in_entry;
  for (Tensor* output : {&positions, &slots, &entry_lens, &entry_ids, &entry_positions}) {
    *output = make.blank(kI32, row_lens.shape);
  }
}

Metadata Metadata::random(Maker& make) {
  const int64_t batch = make.size_up_to(80);
  MetadataShape shape = {.seq_lens = make.several(batch, 0, make.size_up_to(300)),
                         .page_size = make.pick({1, 3, 16, 64}),
                         .k = make.size_up_to(300),
                         .width = make.one_in(2) ? 0 : make.size_up_to(400),
                         .tables_per_row = make.one_in(2),
                         .trim_tables = make.one_in(2)};
  if (make.one_in(2)) {
    shape.extend_lens = make.several(batch, 0, make.size_up_to(20));
    shape.spare_rows = make.pick({0, 0, 1, 40});
  } else if (make.one_in(2)) {
    shape.draft_tokens = make.size_up_to(8);
  }
  Metadata c(make, shape);
  if (make.one_in(2)) c.add_store_outputs(make, make.pick({0, 1, 3, 4, 128}));
  if (c.extend_lens && make.one_in(2)) {
    c.cu_extend_lens = make.indices(prefix_sums(shape.extend_lens));
    c.extend_lens = {};
  }
  for (Tensor* optional :
       {&c.request_ids, &c.cache_lens, &c.row_lens, &c.selected_lens, &c.cu_cache_lens,
        &c.cu_selected_lens, &c.row_requests, &c.row_starts, &c.draft_context_lens, &c.positions,
        &c.slots, &c.entry_lens, &c.entry_ids, &c.entry_positions}) {
    if (make.one_in(3)) *optional = {};
  }
  if (make.one_in(2)) (make.one_in(2) ? c.token_table : c.page_table) = {};
  return c;
}

void Metadata::bind(Call& call) const {
  BIND(batch_metadata, INPUT(seq_lens), INPUT(request_ids), INPUT(req_to_token), INPUT(extend_lens),
       SCALAR(k), SCALAR(page_size), SCALAR(draft_tokens), SCALAR(tables_per_row),
       SCALAR(trim_tables), OUTPUT(cache_lens), OUTPUT(row_lens), OUTPUT(selected_lens),
       OUTPUT(cu_cache_lens), OUTPUT(cu_selected_lens), OUTPUT(row_requests), OUTPUT(row_starts),
       OUTPUT(draft_context_lens), OUTPUT(token_table), OUTPUT(page_table), INPUT(cu_extend_lens),
       SCALAR(ratio), OUTPUT(positions), OUTPUT(slots), OUTPUT(entry_lens), OUTPUT(entry_ids),
       OUTPUT(entry_positions));
}

Faults Metadata::verify(const Outcome& outcome) const {
  Faults faults;
  const int64_t batch = seq_lens.shape[0];
  std::vector<Request> requests;
  Ints totals;
  Ints drafts;
  for (int64_t b = 0; b < batch; ++b) {
    requests.push_back(read_request(*this, b, faults));
    totals.push_back(requests[b].cache_len);
    drafts.insert(drafts.end(), draft_tokens, requests[b].cache_len);
  }
  const Ints sums = prefix_sums(totals);

  const int64_t rows = std::max<int64_t>(output_rows(*this), 0);
  Ints owners(rows, -1);
  Ints lens(rows);
  Ints selected(rows);
  Ints starts(rows);
  int64_t first = 0;
  for (int64_t b = 0; b < batch; first += requests[b++].rows) {
    for (int64_t j = 0; j < requests[b].rows && first + j < rows; ++j) {
      owners[first + j] = b;
      lens[first + j] = std::max<int64_t>(0, totals[b] - requests[b].rows + j + 1);
      selected[first + j] = std::min(lens[first + j], k);
      starts[first + j] = sums[b];
    }
  }
  if (output_rows(*this) >= 0 && first > rows) faults.add(kOp, IXA_FAULT_KIND_ROWS, 0);

  require_if_passed("cache_lens", outcome[cache_lens], totals);
  require_if_passed("row_lens", outcome[row_lens], lens);
  require_if_passed("selected_lens", outcome[selected_lens], selected);
  require_if_passed("row_requests", outcome[row_requests], owners);
  require_if_passed("draft_context_lens", outcome[draft_context_lens], drafts);
  require_saturated("cu_cache_lens", outcome[cu_cache_lens], sums, faults);
  require_saturated("cu_selected_lens", outcome[cu_selected_lens], prefix_sums(selected), faults);
  require_saturated("row_starts", outcome[row_starts], starts, faults);
  require_store_outputs(*this, outcome, lens, owners, requests, faults);
  if (!tables_per_row) owners = sequence(0, batch);
  require_if_passed("token_table", outcome[token_table],
                    expected_table(*this, token_table, 1, owners, requests, faults));
  require_if_passed("page_table", outcome[page_table],
                    expected_table(*this, page_table, page_size, owners, requests, faults));
  return faults;
}

void Gather::add(Maker& make, Type type, const Ints& source_shape) {
  const Tensor source = make.blank_strided(type, source_shape);
  for (uint8_t& byte : *source.storage) byte = static_cast<uint8_t>(make.bits());
  sources.push_back(source);
  Ints shape = source_shape;
  shape[0] = indices.shape[0];
  outputs.push_back(make.blank_strided(type, shape));
}

Gather Gather::random(Maker& make) {
  Gather c;
  const int64_t rows = make.size_up_to(40);
  c.indices = make.indices(make.several(make.size_up_to(70), -1, rows - 1));
  for (int64_t count = make.between(1, IXA_MAX_GATHER_SOURCES); count > 0; --count) {
    Ints shape = make.several(make.between(1, 4), 1, 4);
    shape.back() = make.one_in(2) ? make.size_up_to(200) : 8 * make.size_up_to(16);
    shape[0] = rows + make.between(0, 2);
    c.add(make, make.pick({kF32, kF16, kBf16, kFp8, kI32, kI64, kU8, kI16, kBool}), shape);
  }
  return c;
}

void Gather::bind(Call& call) const {
  BIND(gather_rows, INPUT(indices), .sources = call.list("sources", sources, false),
       .sources_count = length(sources), .outputs = call.list("outputs", outputs, true),
       .outputs_count = length(outputs));
}

Faults Gather::verify(const Outcome& outcome) const {
  Faults faults;
  for (int64_t i = 0; i < length(sources); ++i) {
    const Tensor got = outcome[outputs[i]];
    const Tensor zeros = reals(got.type, got.slice(0, 0, 1).shape, {0});
    for (int64_t m = 0; m < indices.shape[0]; ++m) {
      const int64_t index = indices.integer(m);
      const bool past = index >= sources[i].shape[0];
      if (past) faults.add(IXA_OPERATOR_GATHER_ROWS, IXA_FAULT_KIND_POSITION, m);
      require_same_bytes(text("row ", m, " of output ", i), got.slice(0, m, 1),
                         index < 0 || past ? zeros : sources[i].slice(0, index, 1));
    }
  }
  return faults;
}

}  // namespace ixa_test
