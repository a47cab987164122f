#include "cases/topk.h"

#include <algorithm>
#include <cmath>

namespace ixa_test {
namespace {

double draw_score(Maker& make, Scores distribution, int64_t column) {
  switch (distribution) {
    case Scores::kClustered:
      return 1 + 0.001 * make.uniform();
    case Scores::kFewValues:
      return make.pick({-1.0, -0.0, 0.0, 0.0, -0.0, 0.0, -0.0, 2.5});
    case Scores::kEqual:
      return -3;
    case Scores::kRising:
      return static_cast<double>(column - 1000) / 64;
    case Scores::kFalling:
      return static_cast<double>(1000 - column) / 64;
    case Scores::kMostlyMasked:
      return make.one_in(64) ? make.normal() : make.pick({-kInf, -kInf, kNan, -kNan});
    case Scores::kSpikes:
      return make.normal() + (column % 64 < 2 ? 100 : 0);
    case Scores::kTwoValues:
      return make.pick({1.0, 1 + 0x1p-20});
    case Scores::kMostlyZeros:
      return make.one_in(50) ? make.normal() : 0;
    case Scores::kRounded:
      return std::round(4 * make.normal()) / 10;
    case Scores::kFiniteMask:
      return make.one_in(8) ? std::exp(5 * make.normal()) : -1e30;
    default:
      return make.normal();
  }
}

// Pages at random, a few of them padding.
Tensor random_table(Maker& make, int64_t rows, int64_t columns) {
  return make.indices({rows, columns}, make.several(rows * columns, -20, 2000));
}

}  // namespace

void fill_scores(Maker& make, const Tensor& scores, Scores distribution) {
  const int64_t size = size_of(scores.type);
  const uint64_t seed = make.bits();
#pragma omp parallel for if (scores.count() > 100'000)
  for (int64_t r = 0; r < scores.rows(); ++r) {
    Maker random(seed + r);
    uint8_t* row = scores.row(r);
    for (int64_t c = 0, width = scores.width(); c < width; ++c) {
      if (distribution != Scores::kAnyBits) {
        store(scores.type, row + c * size, draw_score(random, distribution, c));
      } else if (random.one_in(50)) {
        store(scores.type, row + c * size, random.pick({kInf, -kInf, 0.0, -0.0}));
      } else {
        store_integer(scores.type, row + c * size, static_cast<int64_t>(random.bits()));
      }
    }
  }
}

Topk::Topk(const Tensor& scores, int64_t k) : scores(scores) {
  this->k = k;
  indices = Tensor(kI32, {scores.shape[0], k});
}

Topk::Topk(Maker& make, const TopkShape& shape)
    : scores(make.blank(shape.type, {shape.rows, shape.width})) {
  k = shape.k;
  fill_scores(make, scores, shape.distribution);
  const Ints starts = make.several(shape.rows, 0, shape.shifted ? shape.width / 2 : 0);
  if (shape.shifted) row_starts = make.indices(starts);
  Ints lens(shape.rows);
  for (int64_t r = 0; r < shape.rows; ++r) {
    const int64_t room = shape.width - starts[r];
    const int64_t wanted = make.pick({make.between(0, room), make.between(0, room), room,
                                      make.size_up_to(room), k + make.between(-1, 1)});
    lens[r] = shape.ragged ? std::min(wanted, room) : room;
    scores[r].slice(0, 0, starts[r]).fill(kInf);
    scores[r].slice(0, starts[r] + lens[r], room - lens[r]).fill(kInf);
  }
  if (shape.ragged) row_lens = make.indices(lens);
  if (shape.slots_by == SlotsBy::kOffsets) {
    offsets = make.indices(make.several(shape.rows, 0, 1 << 20));
  } else if (shape.slots_by == SlotsBy::kTable) {
    page_size = shape.page_size;
    const int64_t requests = std::min<int64_t>(shape.rows, 5);
    page_table = random_table(make, requests, ceil_div(shape.width, page_size) + 3);
    if (requests < shape.rows || shape.ragged) {
      row_requests = make.indices(make.several(shape.rows, 0, requests - 1));
    }
    if (shape.shifted) table_starts = make.indices(make.several(shape.rows, 0, 3));
  }
  indices = make.blank(kI32, {shape.rows, k});
  slots = make.blank_if(shape.slots_by != SlotsBy::kNothing, kI32, {shape.rows, k});
  values = make.blank_if(shape.values, shape.type, {shape.rows, k});
}

Topk Topk::random(Maker& make) {
  const int64_t width = make.size_up_to(make.pick({300, 6000, 40'000}));
  const auto distribution = make.between(0, static_cast<int>(Scores::kCount) - 1);
  Topk c(make, {.rows = make.size_up_to(std::min<int64_t>(60, 80'000 / width)),
                .width = width,
                .k = width > 2048 && make.one_in(2) ? 2048 : make.size_up_to(width + 9),
                .type = make.pick({kF32, kF32, kBf16, kF16}),
                .distribution = static_cast<Scores>(distribution),
                .ragged = !make.one_in(4),
                .shifted = make.one_in(3),
                .slots_by = make.pick({SlotsBy::kNothing, SlotsBy::kTable, SlotsBy::kOffsets}),
                .page_size = make.pick({1, 7, 64, 64}),
                .values = true});
  c.randomise(make, c.scores.shape[0], width);
  return c;
}

void Topk::bind(Call& call) const {
  BIND(topk, INPUT(scores), SCALAR(k), INPUT(row_lens), INPUT(row_starts), INPUT(page_table),
       SCALAR(page_size), INPUT(row_requests), INPUT(table_starts), INPUT(offsets),
       SCALAR(tie_break), SCALAR(drop_neg_inf), OUTPUT(indices), OUTPUT(slots), OUTPUT(values),
       SCALAR(block_size), SCALAR(keep_blocks), INPUT(candidates), OUTPUT(blocks));
}

Faults Topk::verify(const Outcome& outcome) const {
  Faults faults;
  std::vector<Span> spans(scores.shape[0]);
  for (int64_t r = 0; r < length(spans); ++r) {
    spans[r] = span(r, scores.width(), scores.width(), IXA_OPERATOR_TOPK, faults);
  }
  faults.add(verify_winners(outcome, scores, spans,
                            {IXA_OPERATOR_TOPK, page_table, page_size, table_starts, offsets}));
  return faults;
}

MapIndices::MapIndices(Maker& make, int64_t rows, int64_t k, int64_t page_size, int64_t columns)
    : indices(make.indices({rows, k}, make.several(rows * k, -2, columns * page_size - 1))),
      page_table(random_table(make, rows + 1, columns)),
      page_size(page_size),
      row_requests(make.indices(make.several(rows, 0, rows))),
      slots(make.blank(kI32, {rows, k})) {}

MapIndices MapIndices::random(Maker& make) {
  const Ints sizes = {make.size_up_to(40), make.size_up_to(600), make.pick({1, 5, 64}),
                      make.size_up_to(50)};
  MapIndices c(make, sizes[0], sizes[1], sizes[2], sizes[3]);
  if (make.one_in(2)) c.row_requests = {};
  return c;
}

void MapIndices::bind(Call& call) const {
  BIND(map_indices, INPUT(indices), INPUT(page_table), SCALAR(page_size), INPUT(row_requests),
       OUTPUT(slots));
}

Faults MapIndices::verify(const Outcome& outcome) const {
  Faults faults;
  const Mapping mapping = {IXA_OPERATOR_MAP_INDICES, page_table, page_size};
  Ints expected = indices.integers();
  for (int64_t i = 0; i < length(expected); ++i) {
    const int64_t row = i / indices.width();
    const int64_t request = row_requests.integer_or(row, row);
    const bool padding = expected[i] < 0 || request < 0;
    const bool past = request >= page_table.shape[0];
    if (past && !padding) faults.add(mapping.op, IXA_FAULT_KIND_REQUEST, row);
    expected[i] = padding || past ? -1 : mapping.slot(row, request, expected[i], faults);
  }
  require_integers("slots", outcome[slots], expected);
  return faults;
}

}  // namespace ixa_test
