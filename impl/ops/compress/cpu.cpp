// Every entry is made, in two passes over its terms, and only then are the new tokens saved.
#include "impl/cpu/rows/rows.h"
#include "impl/cpu/runtime/threads.h"
#include "impl/cpu/simd/exponential.h"
#include "impl/ops/compress/params.h"

namespace ixa::cpu::IXA_TIER::compress {
namespace {

// Calls visit(term) for each term that is not left out.
template <typename Visit>
void for_each_term(const CompressParams& p, int64_t row, GroupToken closer, const Faults& faults,
                   const Visit& visit) {
  for (int i = 0; i < p.terms(); ++i) {
    const EntryTerm term = p.term(row, closer, i, faults);
    if (term.value != nullptr) visit(term);
  }
}

void load_logits(const CompressParams& p, const EntryTerm& term, FloatRow& logits) {
  if (p.gate) {
    widen_row(term.gate, p.gate.dtype, p.dim, logits.numbers);
  } else {
    memset(logits.numbers, 0, round_up(p.dim, kLanes) * sizeof(float));
  }
  if (!p.bias) return;
  FloatRow bias;
  widen_row(term.bias, p.bias.dtype, p.dim, bias.numbers);
  for (int i = 0; i < p.dim; i += kLanes) {
    store_vector(logits.numbers + i,
                 load_vector(logits.numbers + i) + load_vector(bias.numbers + i));
  }
}

void make_entry(const CompressParams& p, int64_t row, const Faults& faults) {
  const GroupToken token = p.token_at(row);
  if (!p.admits(token, row, faults) || !p.closes_group(token)) {
    memset(p.out.row(row), 0, p.dim * size_of(p.out.dtype));
    return;
  }
  const int dim = p.dim;
  FloatRow largest, total, entry, logits, value;
  for (int i = 0; i < dim; i += kLanes) {
    store_vector(largest.numbers + i, splat(-kInfinity));
    store_vector(total.numbers + i, Floats{});
    store_vector(entry.numbers + i, Floats{});
  }
  for_each_term(p, row, token, faults, [&](const EntryTerm& term) {
    load_logits(p, term, logits);
    for (int i = 0; i < dim; i += kLanes) {
      store_vector(largest.numbers + i,
                   maximum(load_vector(logits.numbers + i), load_vector(largest.numbers + i)));
    }
  });
  for_each_term(p, row, token, faults, [&](const EntryTerm& term) {
    load_logits(p, term, logits);
    widen_row(term.value, p.value.dtype, dim, value.numbers);
    for (int i = 0; i < dim; i += kLanes) {
      const Floats weight =
          exp2((load_vector(logits.numbers + i) - load_vector(largest.numbers + i)) * kLog2E);
      store_vector(total.numbers + i, load_vector(total.numbers + i) + weight);
      store_vector(entry.numbers + i, multiply_add(weight, load_vector(value.numbers + i),
                                                   load_vector(entry.numbers + i)));
    }
  });
  for (int i = 0; i < dim; i += kLanes) {
    store_vector(entry.numbers + i,
                 load_vector(entry.numbers + i) / load_vector(total.numbers + i));
  }
  narrow_row(entry.numbers, 1, dim, p.out.row(row), p.out.dtype);
}

void save_token(const CompressParams& p, int64_t row, const Faults& faults) {
  const auto to = p.save_target(row, faults);
  if (to.value == nullptr) return;
  memcpy(to.value, p.value.row(row), p.width() * size_of(p.value.dtype));
  if (p.gate) memcpy(to.gate, p.gate.row(row), p.width() * size_of(p.gate.dtype));
}

}  // namespace

void run(const Call& call, const CompressParams& p) {
  parallel_for(call.device, p.tokens, p.tokens * (100 + 2.0 * p.width()),
               [&](int64_t row) { make_entry(p, row, call.faults); });
  parallel_for(call.device, p.tokens, p.tokens * (50 + 0.25 * p.width()),
               [&](int64_t row) { save_token(p, row, call.faults); });
}

}  // namespace ixa::cpu::IXA_TIER::compress
