#include "cases/selection.h"

#include <algorithm>
#include <cmath>
#include <set>

namespace ixa_test {
namespace {

// The best `k` of `order`, ascending. Those from `first_kept` on outrank the others.
Ints best_of(Ints order, const Reals& scores, int64_t k, const Selection& rule,
             int64_t first_kept = INT64_MAX) {
  std::erase_if(order, [&](int64_t i) {
    return rule.drop_neg_inf && i < first_kept && !(scores[i] > -kInf);
  });
  const auto beats = [&](int64_t a, int64_t b) {
    if ((a >= first_kept) != (b >= first_kept)) return a >= first_kept;
    if (scores[a] > scores[b]) return true;
    if (scores[a] < scores[b]) return false;
    if (std::isnan(scores[a]) != std::isnan(scores[b])) return std::isnan(scores[b]);
    return rule.tie_break == IXA_TIE_BREAK_LARGE ? a > b : a < b;
  };
  const int64_t count = std::min(k, length(order));
  std::nth_element(order.begin(), order.begin() + count, order.end(), beats);
  order.resize(count);
  std::sort(order.begin(), order.end());
  return order;
}

Ints winners(const Reals& scores, int64_t row, const Selection& rule) {
  Ints order = sequence(0, length(scores));
  if (rule.candidates) {
    const Ints listed = rule.candidates[row].integers();
    const std::set<int64_t> allowed(listed.begin(), listed.end());
    std::erase_if(order, [&](int64_t i) { return !allowed.contains(i / rule.block_size); });
  }
  return best_of(std::move(order), scores, rule.k, rule);
}

Ints best_blocks(const Reals& scores, const Selection& rule) {
  Reals best(ceil_div(length(scores), rule.block_size), kNan);
  for (int64_t i = 0; i < length(scores); ++i) {
    double& block = best[i / rule.block_size];
    if (std::isnan(block) || scores[i] > block) block = scores[i];
  }
  return best_of(sequence(0, length(best)), best, rule.blocks.width(), rule,
                 length(best) - rule.keep_blocks);
}

}  // namespace

Span RowRanges::span(int64_t row, int64_t extent, int64_t longest, ixa_operator op,
                     Faults& faults) const {
  const int64_t start = row_starts.integer_or(row, 0);
  const int64_t request = row_requests.integer_or(row, row);
  if (start < 0 || request < 0 || row_lens.integer_or(row, 1) <= 0) return {};
  if (page_table && request >= page_table.shape[0]) {
    faults.add(op, IXA_FAULT_KIND_REQUEST, row);
    return {};
  }
  const int64_t room = std::min(extent - start, longest);
  const int64_t wanted = row_lens.integer_or(row, room);
  if (room < 0 || wanted > room) faults.add(op, IXA_FAULT_KIND_LENGTH, row);
  return room > 0 ? Span{start, request, std::min(wanted, room)} : Span();
}

int64_t Mapping::slot(int64_t row, int64_t request, int64_t index, Faults& faults) const {
  const auto fault = [&](ixa_fault_kind kind) {
    faults.add(op, kind, row);
    return int64_t{-1};
  };
  if (!page_table) {
    const int64_t offset = offsets.integer(row);
    if (offset < 0) return -1;
    return offset > kInt32Max - index ? fault(IXA_FAULT_KIND_OVERFLOW) : offset + index;
  }
  const int64_t first = table_starts.integer_or(row, 0);
  if (first < 0) return -1;
  if (index / page_size >= page_table.width() - first) return fault(IXA_FAULT_KIND_POSITION);
  const int64_t page = page_table.integer(request, first + index / page_size);
  if (page < 0) return -1;
  if (page >= pages) return fault(IXA_FAULT_KIND_PAGE);
  if (page > (kInt32Max - index % page_size) / page_size) return fault(IXA_FAULT_KIND_OVERFLOW);
  return page * page_size + index % page_size;
}

void Selection::draw_candidates(Maker& make, int64_t rows, int64_t width, int64_t count) {
  Ints all;
  for (int64_t r = 0; r < rows; ++r) {
    const Ints order = make.shuffled(std::max(ceil_div(width, block_size) + 1, count));
    for (int64_t i = 0; i < count; ++i) all.push_back(make.one_in(9) ? -1 : order[i]);
  }
  candidates = make.indices({rows, count}, all);
}

void Selection::randomise(Maker& make, int64_t rows, int64_t width) {
  tie_break = make.pick({IXA_TIE_BREAK_SMALL, IXA_TIE_BREAK_LARGE});
  drop_neg_inf = make.one_in(3);
  if (make.one_in(2)) values = {};
  if (slots && make.one_in(2)) indices = {};
  if (!make.one_in(3)) return;
  block_size = make.pick({1, 3, 8, 8, 128});
  const int64_t count = make.size_up_to(ceil_div(width, block_size) + 2);
  if (make.one_in(2)) return draw_candidates(make, rows, width, count);
  blocks = make.blank(kI32, {rows, count});
  keep_blocks = make.pick<int64_t>({0, 1, 1, make.size_up_to(count + 2)});
  if (make.one_in(3)) indices = slots = values = {};
}

Faults Selection::verify_winners(const Outcome& outcome, const Tensor& scores,
                                 const std::vector<Span>& spans, const Mapping& mapping) const {
  const int64_t rows = length(spans);
  Ints picks(rows * k, -1);
  Ints picked_blocks(blocks ? blocks.count() : 0, -1);
  Ints mapped(slots ? rows * k : 0, -1);
  const Tensor picked_scores = values ? reals(values.type, {rows, k}, {-kInf}) : Tensor();
  std::vector<Faults> row_faults(rows);
#pragma omp parallel for schedule(dynamic) if (scores.count() > 100'000)
  for (int64_t r = 0; r < rows; ++r) {
    const Tensor row = scores[r].slice(0, spans[r].start, spans[r].length);
    const Reals numbers = row.reals();
    if (blocks)
      std::ranges::copy(best_blocks(numbers, *this), picked_blocks.data() + r * blocks.width());
    const Ints best = winners(numbers, r, *this);
    for (int64_t i = 0; i < length(best); ++i) {
      picks[r * k + i] = best[i];
      if (slots) mapped[r * k + i] = mapping.slot(r, spans[r].request, best[i], row_faults[r]);
      if (values) std::memcpy(picked_scores.at(r, i), row.at(best[i]), size_of(row.type));
    }
  }
  if (indices) require_integers("indices", outcome[indices], picks);
  if (slots) require_integers("slots", outcome[slots], mapped);
  if (values) require_same_bytes("values", outcome[values], picked_scores);
  if (blocks) require_integers("blocks", outcome[blocks], picked_blocks);
  Faults faults;
  for (const Faults& each : row_faults) faults.add(each);
  return faults;
}

}  // namespace ixa_test
