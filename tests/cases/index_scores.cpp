#include "cases/index_scores.h"

#include <algorithm>
#include <cmath>
#include <set>

namespace ixa_test {
namespace {

constexpr double kScoreBound = 1e-3;
constexpr double kFullPrecisionBound = 1e-5;
constexpr int64_t kMxGroup = 32;
// With fewer products than this, a row's error does not average out.
constexpr int64_t kFewProducts = 256;

double deviation_of(Type type) { return type == kFp8 ? 100 : 1; }

Type number_type(const Tensor& tensor) { return size_of(tensor.type) == 1 ? kFp8 : tensor.type; }

bool is_fp4(const Scoring& c) { return c.index_format == IXA_INDEX_FORMAT_MXFP4; }

// Of a key in a cache of this type.
int64_t code_bytes(const Scoring& c, Type type) { return c.query.width() * size_of(type); }
int64_t scale_bytes(const Scoring& c, Type type) {
  if (c.is_mx()) return c.dim() / kMxGroup;
  return size_of(type) == 1 ? 4 : 0;
}

void fill_codes(const Scoring& c, Maker& make, const Tensor& codes) {
  const Type type = number_type(codes);
  if (!is_fp4(c)) return make.fill_normal(codes.as(type), deviation_of(type));
  for (int64_t row = 0; row < codes.rows(); ++row) {
    std::generate_n(codes.row(row), codes.width(), [&] { return make.bits(); });
  }
}

// The scales of one key, or of one head in an mx format.
void fill_scales(const Scoring& c, Maker& make, uint8_t* scales) {
  if (!c.is_mx()) return store(kF32, scales, 0.002 + 0.01 * make.uniform());
  const int64_t usual = is_fp4(c) ? 126 : 120;
  std::generate_n(scales, c.dim() / kMxGroup, [&] { return usual + make.between(-2, 2); });
}

Tensor blank_cache(const Scoring& c, Maker& make, const ScoringShape& shape, int64_t pages) {
  const Type type = shape.float_cache ? shape.type : kU8;
  const int64_t width = (code_bytes(c, type) + scale_bytes(c, type)) / size_of(type);
  Tensor flat = make.blank(type, {pages, shape.page_size * width});
  if (shape.cache_rank == 2 && !shape.float_cache) return flat;
  const Tensor split = flat.viewed({pages, shape.page_size, width}, {flat.strides[0], width, 1});
  return shape.cache_rank == 4 ? split.with_unit_dimension(2) : split;
}

void add_paged_keys(Scoring& c, Maker& make, const ScoringShape& shape) {
  const int64_t page_size = shape.page_size;
  int64_t pages = 2;
  int64_t columns = 1;
  for (const int64_t context : shape.contexts) {
    pages += ceil_div(context, page_size);
    columns = std::max(columns, ceil_div(context + shape.spare_width, page_size));
  }
  c.cache = blank_cache(c, make, shape, pages);
  fill_codes(c, make,
             c.cache.viewed({pages, page_size * c.query.width()}, {c.cache.strides[0], 1}));
  Ints unused = make.shuffled(pages);
  c.page_table = make.indices({length(shape.contexts), columns},
                              Ints(length(shape.contexts) * columns, kInt32Max));
  for (int64_t b = 0; b < length(shape.contexts); ++b) {
    for (int64_t first = 0; first < shape.contexts[b]; first += page_size, unused.pop_back()) {
      store_integer(c.page_table.type, c.page_table.at(b, first / page_size), unused.back());
      const int64_t slot = unused.back() * page_size;
      const int64_t count = std::min(page_size, shape.contexts[b] - first);
      for (int64_t i = 0; i < count && !shape.float_cache; ++i) {
        fill_scales(c, make, c.scales_at(slot + i));
      }
      const int64_t bytes = code_bytes(c, c.cache.type);
      std::memset(c.codes_at(slot) + count * bytes, poison_of(kFp8), (page_size - count) * bytes);
    }
  }
}

// Returns each request's first key.
Ints add_flat_keys(Scoring& c, Maker& make, const ScoringShape& shape) {
  Ints starts;
  int64_t count = 0;
  for (const int64_t context : shape.contexts) {
    starts.push_back(count);
    count += context;
  }
  const int64_t room = count + shape.spare_width;
  c.keys = make.blank(c.query.type, {room, c.query.width()});
  fill_codes(c, make, c.keys.slice(0, 0, count));
  c.key_scales =
      c.is_mx() ? make.blank(kU8, {room, c.dim() / kMxGroup}) : make.blank_strided(kF32, {room});
  for (int64_t j = 0; j < count; ++j) fill_scales(c, make, c.key_scales.at(j));
  return starts;
}

void add_query(Scoring& c, Maker& make, const ScoringShape& shape, int64_t rows) {
  c.query = make.blank(is_fp4(c) ? kU8 : shape.type,
                       {rows, shape.heads, is_fp4(c) ? shape.dim / 2 : shape.dim});
  fill_codes(c, make, c.query);
  c.weights = make.side_normals(kF32, {rows, shape.heads}, 0.1 / deviation_of(shape.type));
  if (!c.is_mx()) return;
  c.query_scales = make.blank(kU8, {rows, shape.heads, shape.dim / kMxGroup});
  for (int64_t i = 0; i < c.query_scales.rows(); ++i) fill_scales(c, make, c.query_scales.row(i));
}

// A key, or a head of a query.
struct Stored {
  const uint8_t* codes = nullptr;   // Null: masked.
  const uint8_t* scales = nullptr;  // Null: 1.
  Type type = kFp8;

  void load_numbers(const Scoring& c, double* numbers) const {
    if (!is_fp4(c)) load_row(type, codes, c.dim(), numbers);
    for (int64_t i = 0; i < c.dim() && c.is_mx(); ++i) {
      if (is_fp4(c)) numbers[i] = fp4_value(codes[i / 2] >> (i % 2 * 4));
      const int scale = scales != nullptr ? scales[i / kMxGroup] : 127;
      numbers[i] = scale == 0xFF ? kNan : std::ldexp(numbers[i], scale - 127);
    }
  }
  double score_scale(const Scoring& c) const {
    return scales != nullptr && !c.is_mx() ? load(kF32, scales) : 1;
  }
};

Stored key_at(const Scoring& c, const Span& span, int64_t position) {
  if (c.keys) {
    const int64_t j = span.start + position;
    return {c.keys.at(j), c.key_scales ? c.key_scales.at(j) : nullptr, number_type(c.keys)};
  }
  const int64_t page = c.page_table.integer(span.request, position / c.page_size());
  if (page < 0 || page >= c.cache.shape[0]) return {};
  const int64_t slot = page * c.page_size() + position % c.page_size();
  const Type type = number_type(c.cache);
  return {c.codes_at(slot), type == kFp8 ? c.scales_at(slot) : nullptr, type};
}

Reals query_numbers(const Scoring& c, int64_t row) {
  Reals numbers(c.query.shape[1] * c.dim());
  for (int64_t h = 0; h < c.query.shape[1]; ++h) {
    const uint8_t* scales = c.query_scales ? c.query_scales.at(row, h) : nullptr;
    Stored{c.query.at(row, h), scales, number_type(c.query)}.load_numbers(c, &numbers[h * c.dim()]);
  }
  return numbers;
}

// Returns whether any of the row's pages is masked.
bool note_bad_pages(const Scoring& c, int64_t row, const Span& span, ixa_operator op,
                    Faults& faults) {
  if (!c.cache) return false;
  const int64_t pages = c.cache.shape[0];
  bool masked = false;
  for (int64_t column = 0; column < ceil_div(span.length, c.page_size()); ++column) {
    const int64_t page = c.page_table.integer(span.request, column);
    if (page >= pages) faults.add(op, IXA_FAULT_KIND_PAGE, row);
    masked = masked || page < 0 || page >= pages;
  }
  return masked;
}

// index_select scores only the candidates, and only if it has to rank them.
void note_needed_pages(const IndexSelect& c, int64_t row, const Span& span, Faults& faults) {
  constexpr ixa_operator kOp = IXA_OPERATOR_INDEX_SELECT;
  const auto is_ranked = [&](int64_t count) {
    return count > c.k || c.values || c.drop_neg_inf || c.blocks;
  };
  if (!c.candidates) {
    if (is_ranked(span.length)) note_bad_pages(c, row, span, kOp, faults);
    return;
  }
  const Ints entries = c.candidates[row].integers();
  const std::set<int64_t> listed(entries.begin(), entries.end());
  int64_t count = 0;
  bool is_past_cache = false;
  for (int64_t j = 0; c.cache && j < span.length; ++j) {
    if (!listed.contains(j / c.block_size)) continue;
    ++count;
    is_past_cache |= c.page_table.integer(span.request, j / c.page_size()) >= c.cache.shape[0];
  }
  if (is_past_cache && is_ranked(count)) faults.add(kOp, IXA_FAULT_KIND_PAGE, row);
}

// Returns what is wrong with a row's scores, or nothing. Unless `every` is set, a finite score is
// compared only at the ends of the row and at one column in `interval`.
std::string row_complaint(const Scoring& c, int64_t row, const Span& span, const Reals& got,
                          int64_t interval, bool every) {
  const Reals query = query_numbers(c, row);
  const Reals weights = c.weights[row].reals();
  const int64_t dim = c.dim();
  const double floor = c.no_relu ? -kInf : 0;
  Reals numbers(dim);
  double squared_error = 0;
  double squared_size = 0;
  double worst_error = -1;
  std::string worst;
  for (int64_t j = 0; j < span.length; ++j) {
    const bool sampled = (j + row) % interval == 0 || j == 0 || j == span.length - 1;
    const bool ordinary = std::isfinite(got[j]);
    if (!sampled && ordinary && !every) continue;
    const Stored key = key_at(c, span, j);
    const double scale = key.score_scale(c);
    double expected = -kInf;
    double size = 0;
    if (key.codes != nullptr) {
      if (!sampled && ordinary) continue;
      key.load_numbers(c, numbers.data());
      expected = 0;
      for (int64_t h = 0; h < length(weights); ++h) {
        const double* head = &query[h * dim];
        const double product = std::max(dot(head, numbers.data(), dim), floor);
        expected += weights[h] * product * scale;
        size += std::abs(weights[h] * product);
        if (span.length / interval * length(weights) >= kFewProducts) continue;
        const double squared_norms =
            dot(head, head, dim) * dot(numbers.data(), numbers.data(), dim);
        size += std::abs(weights[h]) * std::sqrt(squared_norms / static_cast<double>(dim));
      }
      // What ReLU makes of NaN is unspecified; a NaN scale must come through.
      if (std::isnan(expected) && !std::isnan(scale) && !c.is_mx()) continue;
    }
    const auto entry = [&] {
      return text("the score of row ", row, ", position ", j, " is ", got[j], ", expected ",
                  expected);
    };
    if (!is_close(got[j], expected, std::numeric_limits<double>::max())) return entry();
    if (!std::isfinite(expected)) continue;
    const double error = std::abs(got[j] - expected);
    squared_error += error * error;
    squared_size += size * size * scale * scale;
    if (error > worst_error) {
      worst_error = error;
      worst = entry();
    }
  }
  const double bound = c.full_precision ? kFullPrecisionBound : kScoreBound;
  if (std::sqrt(squared_error) <= bound * std::sqrt(squared_size)) return {};
  return text(worst, "; the row's relative error is ", std::sqrt(squared_error / squared_size));
}

// The same for the columns outside [first, first + count), which are -inf or still poison.
std::string margin_complaint(const IndexScores& c, const Tensor& got, int64_t row, int64_t first,
                             int64_t count) {
  uint8_t filler[4];
  store(got.type, filler, -kInf);
  const int64_t size = size_of(got.type);
  const uint8_t* before = c.scores.at(row);
  const uint8_t* after = got.at(row);
  for (int64_t j = 0, width = got.width(); j < width; ++j) {
    if (j >= first && j < first + count) continue;
    if (std::memcmp(after + size * j, c.fill ? filler : before + size * j, size) == 0) continue;
    return text("scores[", row, ", ", j, "] is ", got.real(row, j), ", expected ",
                c.fill ? "-inf" : "untouched", " outside a row of ", count);
  }
  return {};
}

// Scores in bf16 are those in fp32, rounded.
std::string rounding_complaint(int64_t row, const Reals& got, const Reals& exact) {
  for (int64_t j = 0; j < length(got); ++j) {
    if (is_close(got[j], rounded(kBf16, exact[j]), 0)) continue;
    return text("the score of row ", row, ", position ", j, " is ", got[j], ", but ", exact[j],
                " in fp32");
  }
  return {};
}

}  // namespace

Scoring::Scoring(Maker& make, const ScoringShape& shape) : index_format(shape.format) {
  Ints lens;
  Ints owners;
  for (int64_t b = 0; b < length(shape.contexts); ++b) {
    const int64_t rows = shape.rows_each[b % length(shape.rows_each)];
    for (int64_t j = 1; j <= rows; ++j) {
      lens.push_back(std::max<int64_t>(shape.contexts[b] - rows + j, 0));
      owners.push_back(b);
    }
  }
  add_query(*this, make, shape, length(lens));
  row_lens = make.indices(lens);
  if (shape.page_size > 0) {
    add_paged_keys(*this, make, shape);
    row_requests = make.indices(owners);
  } else {
    const Ints starts = add_flat_keys(*this, make, shape);
    for (int64_t& owner : owners) owner = starts[owner];
    row_starts = make.indices(owners);
  }
}

Scoring Scoring::random(Maker& make) {
  const bool usual = make.one_in(2);
  const int64_t batch = make.size_up_to(5);
  ScoringShape shape = {
      .contexts = make.several(batch, 1, make.size_up_to(700)),
      .rows_each = make.several(batch, 1, make.pick({1, 2, 4, 9})),
      .heads = usual ? make.pick({32, 64}) : make.size_up_to(70),
      .dim = usual || make.one_in(3) ? 128 : make.size_up_to(160),
      .page_size = usual ? make.pick({0, 64, 64}) : make.pick({0, 0, 1, 5, 16, 64, 128}),
      .type = usual || make.one_in(2) ? kFp8 : make.float_type(),
      .cache_rank = make.pick({2, 3, 4}),
      .spare_width = make.pick({0, 0, 3, 200})};
  shape.float_cache = shape.type != kFp8 && make.one_in(2);
  if (shape.type == kFp8 && make.one_in(3)) {
    shape.format = make.pick({IXA_INDEX_FORMAT_MXFP8, IXA_INDEX_FORMAT_MXFP4});
    shape.dim = ceil_div(shape.dim, kMxGroup) * kMxGroup;
  }
  Scoring c(make, shape);
  c.no_relu = make.one_in(6);
  c.full_precision = make.one_in(6);
  if (make.one_in(4)) c.query_scales = {};
  if (make.one_in(3)) c.key_scales = {};
  if (c.query.shape[0] == batch && make.one_in(2)) c.row_requests = {};
  if (batch == 1 && make.one_in(2)) c.row_starts = {};
  if (make.one_in(4)) c.weights = make.side_normals(make.float_type(), c.weights.shape);
  if (shape.type == kFp8 && make.one_in(4)) c.query = c.query.as(kU8);
  return c;
}

int64_t Scoring::page_size() const {
  if (cache.rank() > 2) return cache.shape[1];
  return cache.width() / (code_bytes(*this, kU8) + scale_bytes(*this, kU8));
}

uint8_t* Scoring::codes_at(int64_t slot) const {
  return cache.at(slot / page_size()) + slot % page_size() * code_bytes(*this, cache.type);
}

uint8_t* Scoring::scales_at(int64_t slot) const {
  return cache.at(slot / page_size()) + page_size() * code_bytes(*this, cache.type) +
         slot % page_size() * scale_bytes(*this, cache.type);
}

int64_t Scoring::longest_row() const {
  int64_t longest = 1;
  for (const int64_t len : row_lens.integers()) longest = std::max(longest, len);
  return longest;
}

int64_t Scoring::extent() const { return keys ? keys.shape[0] : page_table.width() * page_size(); }

Scoring Scoring::rows(int64_t first, int64_t count) const {
  Scoring part = *this;
  for (Tensor* tensor : {&part.query, &part.query_scales, &part.weights, &part.row_lens,
                         &part.row_requests, &part.row_starts}) {
    *tensor = tensor->slice(0, first, count);
  }
  return part;
}

IndexScores::IndexScores(Maker& make, const Scoring& scoring, int64_t width, Type type)
    : Scoring(scoring), scores(make.blank(type, {query.shape[0], width})) {}

IndexScores IndexScores::random(Maker& make) {
  const Scoring scoring = Scoring::random(make);
  const bool absolute = scoring.keys && make.one_in(2);
  const int64_t needed = absolute ? scoring.extent() : scoring.longest_row();
  IndexScores c(make, scoring, needed + make.pick({0, 0, 1, 130}), make.one_in(4) ? kBf16 : kF32);
  c.absolute_columns = absolute;
  c.fill = make.one_in(2);
  return c;
}

void IndexScores::bind(Call& call) const {
  BIND(index_scores, INPUT(query), INPUT(weights), INPUT(row_lens), INPUT(cache), INPUT(page_table),
       INPUT(row_requests), INPUT(keys), INPUT(key_scales), INPUT(row_starts), SCALAR(fill),
       SCALAR(absolute_columns), OUTPUT(scores), INPUT(query_scales), SCALAR(index_format),
       SCALAR(no_relu), SCALAR(full_precision));
}

Faults IndexScores::verify(const Outcome& outcome) const {
  constexpr ixa_operator kOp = IXA_OPERATOR_INDEX_SCORES;
  const int64_t rows = query.shape[0];
  const int64_t reach = absolute_columns ? std::min(extent(), scores.width()) : extent();
  Faults faults;
  std::vector<Span> spans(rows);
  Ints masked(rows);
  int64_t products = 0;
  for (int64_t r = 0; r < rows; ++r) {
    spans[r] = span(r, reach, scores.width(), kOp, faults);
    masked[r] = note_bad_pages(*this, r, spans[r], kOp, faults) ? 1 : 0;
    products += spans[r].length * query.shape[1] * dim();
  }
  const int64_t interval = sampling_interval(*outcome.device, products * (rows < 4 ? 4 : 1));
  const Tensor got = outcome[scores];
  Tensor exact = got;
  if (got.type != kF32) {
    IndexScores wide = *this;
    wide.scores = Tensor(kF32, scores.shape);
    exact = run(*outcome.device, wide)[wide.scores];
  }
  std::vector<std::string> complaints(rows);
#pragma omp parallel for schedule(dynamic) if (products > 1'000'000)
  for (int64_t r = 0; r < rows; ++r) {
    const int64_t first = absolute_columns ? spans[r].start : 0;
    const Reals row = exact[r].slice(0, first, spans[r].length).reals();
    complaints[r] = row_complaint(*this, r, spans[r], row, interval, masked[r] != 0);
    if (complaints[r].empty() && got.type != kF32) {
      complaints[r] = rounding_complaint(r, got[r].slice(0, first, spans[r].length).reals(), row);
    }
    if (complaints[r].empty()) {
      complaints[r] = margin_complaint(*this, got, r, first, spans[r].length);
    }
  }
  require_no_complaints(complaints, "rows");
  return faults;
}

IndexSelect::IndexSelect(Maker& make, const Scoring& scoring, int64_t k) : Scoring(scoring) {
  this->k = k;
  indices = make.blank(kI32, {query.shape[0], k});
  slots = make.blank(kI32, indices.shape);
  if (keys) offsets = make.indices(make.several(query.shape[0], 0, 1 << 20));
}

IndexSelect IndexSelect::random(Maker& make) {
  const Scoring scoring = Scoring::random(make);
  IndexSelect c(make, scoring, make.size_up_to(scoring.longest_row() + 3));
  c.values = make.blank(kF32, c.indices.shape);
  if (make.one_in(4)) {
    c.slots = c.offsets = {};
  } else if (make.one_in(4)) {
    c.offsets = make.indices(make.several(c.query.shape[0], -1, 50));
  }
  if (make.one_in(3)) c.max_row_len = scoring.longest_row();
  c.randomise(make, c.query.shape[0], scoring.longest_row());
  return c;
}

void IndexSelect::bind(Call& call) const {
  BIND(index_select, INPUT(query), INPUT(weights), INPUT(row_lens), INPUT(cache), INPUT(page_table),
       INPUT(row_requests), INPUT(keys), INPUT(key_scales), INPUT(row_starts), SCALAR(k),
       SCALAR(max_row_len), INPUT(offsets), SCALAR(tie_break), SCALAR(drop_neg_inf),
       OUTPUT(indices), OUTPUT(slots), OUTPUT(values), INPUT(query_scales), SCALAR(index_format),
       SCALAR(no_relu), SCALAR(full_precision), SCALAR(block_size), SCALAR(keep_blocks),
       INPUT(candidates), OUTPUT(blocks));
}

Faults IndexSelect::verify(const Outcome& outcome) const {
  constexpr ixa_operator kOp = IXA_OPERATOR_INDEX_SELECT;
  const int64_t longest = max_row_len > 0 ? max_row_len : extent();
  Faults faults;
  std::vector<Span> spans(query.shape[0]);
  for (int64_t r = 0; r < length(spans); ++r) {
    spans[r] = span(r, extent(), longest, kOp, faults);
    note_needed_pages(*this, r, spans[r], faults);
    spans[r].start = 0;
  }
  Maker compact;
  const IndexScores scoring(compact, *this, std::min(longest, longest_row()));
  Mapping mapping = {.op = kOp, .offsets = offsets};
  if (cache && !offsets) {
    mapping = {kOp, page_table, page_size(), {}, {}, cache.shape[0]};
  }
  faults.add(
      verify_winners(outcome, run(*outcome.device, scoring)[scoring.scores], spans, mapping));
  return faults;
}

}  // namespace ixa_test
