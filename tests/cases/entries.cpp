#include "cases/entries.h"

#include <algorithm>
#include <cmath>

#include "cases/caches.h"

namespace ixa_test {
namespace {

// What fp32 may lose in a softmax, relative to the largest value that it weighs.
constexpr double kSoftmaxError = 2e-6;

bool is_live(const Compress& c, int64_t row, Faults& faults) {
  const int64_t request = c.row_requests.integer(row);
  const int64_t position = c.positions.integer(row);
  if (request < 0 || position < 0) return false;
  if (request >= c.state_table.shape[0]) {
    faults.add(IXA_OPERATOR_COMPRESS, IXA_FAULT_KIND_REQUEST, row);
    return false;
  }
  if (position >= IXA_MAX_CONTEXT) faults.add(IXA_OPERATOR_COMPRESS, IXA_FAULT_KIND_POSITION, row);
  return position < IXA_MAX_CONTEXT;
}

// Whether the row `distance` after `row` continues the same request.
bool continues(const Compress& c, int64_t row, int64_t distance) {
  const int64_t other = row + distance;
  return other >= 0 && other < c.value.shape[0] &&
         c.row_requests.integer(other) == c.row_requests.integer(row) &&
         c.positions.integer(other) == c.positions.integer(row) + distance;
}

int64_t column_of(const Compress& c, int64_t position) {
  return position / (c.state_span > 0 ? c.state_span : IXA_MAX_CONTEXT);
}

// Among the rows of all of the states' pages, or -1.
int64_t state_row(const Compress& c, int64_t row, int64_t position, Faults& faults) {
  if (column_of(c, position) >= c.state_table.width()) {
    faults.add(IXA_OPERATOR_COMPRESS, IXA_FAULT_KIND_POSITION, row);
    return -1;
  }
  const int64_t page = c.state_table.integer(c.row_requests.integer(row), column_of(c, position));
  const int64_t pages = c.value_state.shape[0];
  if (page >= pages) faults.add(IXA_OPERATOR_COMPRESS, IXA_FAULT_KIND_PAGE, row);
  const int64_t rows = c.value_state.shape[1];
  return page < 0 || page >= pages ? -1 : page * rows + position % rows;
}

void require_entry(const Compress& c, int64_t row, const Tensor& got, Faults& faults) {
  const int64_t dim = got.width();
  const int64_t last = c.positions.integer(row);
  const int64_t group_start = last + 1 - c.ratio;
  std::vector<Reals> values, logits;
  for (int64_t position = c.overlap ? std::max<int64_t>(group_start - c.ratio, 0) : group_start;
       position <= last; ++position) {
    const bool is_new = continues(c, row, position - last);
    const int64_t number = is_new ? row + position - last : state_row(c, row, position, faults);
    if (number < 0) continue;
    const int64_t first = c.overlap && position >= group_start ? dim : 0;
    const auto numbers = [&](const Tensor& tensor, int64_t at) {
      Reals x(dim);
      if (tensor)
        load_row(tensor.type, tensor.row(at) + first * size_of(tensor.type), dim, x.data());
      return x;
    };
    values.push_back(numbers(is_new ? c.value : c.value_state, number));
    logits.push_back(numbers(is_new ? c.gate : c.gate_state, number));
    const Reals bias = numbers(c.bias, position % c.ratio);
    for (int64_t d = 0; d < dim; ++d) logits.back()[d] += bias[d];
  }
  for (int64_t d = 0; d < dim; ++d) {
    double top = -kInf, total = 0, sum = 0, largest = 0;
    for (const Reals& logit : logits) top = std::max(top, logit[d]);
    for (int64_t t = 0; t < length(values); ++t) {
      const double weight = std::exp(logits[t][d] - top);
      total += weight;
      sum += weight * values[t][d];
      largest = std::max(largest, std::abs(values[t][d]));
    }
    const double entry = sum / total;
    const double tolerance =
        std::abs(entry) * epsilon(got.type) / 2 + smallest(got.type) + kSoftmaxError * largest;
    if (is_close(got.real(row, d), entry, tolerance)) continue;
    fail("out[", row, ", ", d, "] is ", got.real(row, d), ", expected ", entry);
  }
}

// `saved` is each row's row of the state, or -1. One that two rows name is left unspecified.
void require_state(const char* name, const Tensor& got, const Tensor& before, const Tensor& tokens,
                   const Ints& saved) {
  const Tensor expected = copy_of(before);
  const Ints counts = occurrences(saved, before.rows());
  for (int64_t row = 0; row < length(saved); ++row) {
    if (saved[row] < 0) continue;
    std::copy_n(counts[saved[row]] == 1 ? tokens.row(row) : got.row(saved[row]),
                tokens.width() * size_of(tokens.type), expected.row(saved[row]));
  }
  require_same_bytes(name, got, expected);
}

// Calls visit(first, count) for each run of positions that a row lists.
template <typename Visit>
void for_each_run(const ExpandIndices& c, int64_t row, int64_t len, const Visit& visit) {
  if (!c.blocks) return visit(std::max<int64_t>(len - c.window, 0), std::min(len, c.window));
  for (int64_t j = 0; j < c.blocks.width(); ++j) {
    const int64_t block = c.blocks.integer(row, j);
    if (block < 0 || block >= ceil_div(len, c.block_size)) continue;
    visit(block * c.block_size, std::min(c.block_size, len - block * c.block_size));
  }
  if (c.tail) visit(len - len % c.block_size, len % c.block_size);
}

int64_t slot_of(const ExpandIndices& c, int64_t row, int64_t position, Faults& faults) {
  const auto fault = [&](ixa_fault_kind kind) {
    faults.add(IXA_OPERATOR_EXPAND_INDICES, kind, row);
    return -1;
  };
  const int64_t request = c.row_requests.integer_or(row, row);
  if (position < 0 || request < 0) return -1;
  if (request >= c.page_table.shape[0]) return fault(IXA_FAULT_KIND_REQUEST);
  if (position / c.page_size >= c.page_table.width()) return fault(IXA_FAULT_KIND_POSITION);
  const int64_t page = c.page_table.integer(request, position / c.page_size);
  if (page < 0) return -1;
  if (page == INT64_MAX) return fault(IXA_FAULT_KIND_PAGE);
  const int64_t slot = std::min(page, kInt32Max + 1) * c.page_size + position % c.page_size;
  return slot > kInt32Max ? fault(IXA_FAULT_KIND_OVERFLOW) : slot;
}

}  // namespace

Compress::Compress(Maker& make, const CompressShape& shape)
    : ratio(shape.ratio), state_span(shape.state_span), overlap(shape.overlap) {
  const int64_t batch = length(shape.starts);
  const Ints ids = make.shuffled(batch + 1);
  Ints all_positions, requests;
  int64_t columns = 1;
  for (int64_t b = 0; b < batch; ++b) {
    const Ints own = sequence(shape.starts[b], shape.counts[b]);
    all_positions.insert(all_positions.end(), own.begin(), own.end());
    requests.insert(requests.end(), shape.counts[b], ids[b]);
    columns = std::max(columns, column_of(*this, shape.starts[b] + shape.counts[b]) + 1);
  }
  const int64_t tokens = length(requests);
  const int64_t width = overlap ? 2 * shape.dim : shape.dim;
  const Ints state_shape = {(batch + 1) * columns, shape.state_rows, width};
  value = make.normals(shape.type, {tokens, width});
  value_state = make.normals(shape.type, state_shape);
  if (shape.gate) {
    gate = make.normals(shape.type, {tokens, width}, 2);
    gate_state = make.normals(shape.type, state_shape, 2);
  }
  if (shape.bias) bias = make.normals(shape.type, {ratio, width});
  positions = make.indices(all_positions);
  row_requests = make.indices(requests);
  state_table = make.indices({batch + 1, columns}, make.shuffled(state_shape[0]));
  out = make.blank(shape.type, {tokens, shape.dim});
}

Compress Compress::random(Maker& make) {
  const int64_t batch = make.size_up_to(4);
  CompressShape shape = {.dim = make.one_in(2) ? 8 * make.size_up_to(20) : make.size_up_to(70),
                         .ratio = make.pick({1, 2, 3, 4, 4, 8, 13, 40}),
                         .overlap = make.one_in(2),
                         .gate = !make.one_in(4),
                         .bias = !make.one_in(3),
                         .type = make.float_type()};
  shape.starts = make.several(batch, 0, make.size_up_to(4 * shape.ratio));
  shape.counts = make.several(batch, 0, 3 * shape.ratio);
  shape.state_rows =
      shape.ratio * (shape.overlap ? 2 : 1) + make.between(shape.ratio > 1 ? -1 : 0, 3);
  if (make.one_in(3)) {
    shape.state_span = shape.state_rows = make.size_up_to(9);
  } else if (make.one_in(2)) {
    shape.state_span = shape.state_rows + make.size_up_to(20);
  }
  Compress c(make, shape);
  c.out = make.blank(make.float_type(), c.out.shape);
  if (c.bias) c.bias = make.normals(make.float_type(), c.bias.shape);
  if (c.gate && make.one_in(3)) {
    c.gate = make.normals(make.float_type(), c.gate.shape);
    c.gate_state = make.normals(c.gate.type, c.gate_state.shape);
  }
  return c;
}

void Compress::bind(Call& call) const {
  BIND(compress, INPUT(value), INPUT(gate), INPUT(bias), SCALAR(ratio), INPUT(positions),
       INPUT(row_requests), INPUT(state_table), SCALAR(state_span), SCALAR(overlap), OUTPUT(out),
       OUTPUT(value_state), OUTPUT(gate_state));
}

Faults Compress::verify(const Outcome& outcome) const {
  Faults faults;
  const Tensor got = outcome[out];
  const int64_t ring = value_state.shape[1];
  Ints saved(value.shape[0], -1);
  for (int64_t row = 0; row < length(saved); ++row) {
    const bool live = is_live(*this, row, faults);
    const int64_t position = positions.integer(row);
    if (live && (position + 1) % ratio == 0) {
      require_entry(*this, row, got, faults);
    } else {
      require_same_bytes(text("row ", row, " of out"), got[row],
                         reals(got.type, {got.width()}, {0}));
    }
    if (!live) continue;
    const bool replaced = continues(*this, row, ring) &&
                          column_of(*this, position + ring) == column_of(*this, position);
    if (!replaced) saved[row] = state_row(*this, row, position, faults);
  }
  require_state("value_state", outcome[value_state], value_state, value, saved);
  if (gate) require_state("gate_state", outcome[gate_state], gate_state, gate, saved);
  return faults;
}

ExpandIndices::ExpandIndices(Maker& make, const ExpandShape& shape)
    : row_lens(make.indices(shape.row_lens)), window(shape.window), page_size(shape.page_size) {
  const int64_t rows = length(shape.row_lens);
  int64_t k = window;
  if (window == 0) {
    block_size = shape.block_size;
    tail = shape.tail;
    k = shape.blocks * block_size + (tail ? block_size - 1 : 0);
    Ints picks;
    for (const int64_t len : shape.row_lens) {
      Ints own = make.shuffled(tail ? len / block_size : ceil_div(len, block_size));
      own.resize(shape.blocks, -1);
      picks.insert(picks.end(), own.begin(), own.end());
    }
    blocks = make.indices({rows, shape.blocks}, picks);
  }
  int64_t columns = 1;
  for (const int64_t len : shape.row_lens) columns = std::max(columns, ceil_div(len, page_size));
  page_table = make.indices({rows + 2, columns}, make.shuffled((rows + 2) * columns));
  row_requests = make.indices(make.several(rows, 0, rows + 1));
  indices = make.blank(kI32, {rows, k});
  slots = make.blank(kI32, {rows, k});
  selected_lens = make.blank(kI32, {rows});
}

ExpandIndices ExpandIndices::random(Maker& make) {
  ExpandIndices c(make, {.row_lens = make.several(make.size_up_to(9), 0, make.size_up_to(4000)),
                         .window = make.one_in(3) ? make.size_up_to(600) : 0,
                         .blocks = make.size_up_to(700),
                         .block_size = make.pick({1, 3, 4, 4, 16}),
                         .tail = make.one_in(2),
                         .page_size = make.pick({1, 5, 64})});
  if (make.one_in(3)) {
    const Ints shape = {c.row_lens.shape[0], make.size_up_to(2 * c.indices.width())};
    c.indices = make.blank(kI32, shape);
    c.slots = make.blank(kI32, shape);
  }
  for (Tensor* optional : {&c.row_requests, &c.indices, &c.slots}) {
    if (make.one_in(3)) *optional = {};
  }
  if ((c.indices || c.slots) && make.one_in(3)) c.selected_lens = {};
  if (c.slots) return c;
  c.page_table = c.row_requests = {};
  c.page_size = 0;
  return c;
}

void ExpandIndices::bind(Call& call) const {
  BIND(expand_indices, INPUT(row_lens), SCALAR(window), INPUT(blocks), SCALAR(block_size),
       INPUT(page_table), SCALAR(page_size), INPUT(row_requests), SCALAR(tail), OUTPUT(indices),
       OUTPUT(slots), OUTPUT(selected_lens));
}

Faults ExpandIndices::verify(const Outcome& outcome) const {
  Faults faults;
  const int64_t k = indices ? indices.width() : slots ? slots.width() : 0;
  const int64_t room = indices || slots ? k : IXA_MAX_CONTEXT;
  Ints all_positions, all_slots, counts;
  for (int64_t row = 0; row < row_lens.shape[0]; ++row) {
    Ints listed(k, -1);
    int64_t count = 0;
    const int64_t len = row_lens.integer(row);
    for_each_run(*this, row, std::clamp<int64_t>(len, 0, IXA_MAX_CONTEXT),
                 [&](int64_t first, int64_t positions) {
                   for (int64_t i = 0; i < positions && count + i < k; ++i)
                     listed[count + i] = first + i;
                   count += positions;
                 });
    if (len > IXA_MAX_CONTEXT || count > room) {
      faults.add(IXA_OPERATOR_EXPAND_INDICES, IXA_FAULT_KIND_LENGTH, row);
    }
    counts.push_back(std::min(count, room));
    for (const int64_t position : listed) {
      all_positions.push_back(position);
      if (slots) all_slots.push_back(slot_of(*this, row, position, faults));
    }
  }
  if (indices) require_integers("indices", outcome[indices], all_positions);
  if (slots) require_integers("slots", outcome[slots], all_slots);
  if (selected_lens) require_integers("selected_lens", outcome[selected_lens], counts);
  return faults;
}

}  // namespace ixa_test
