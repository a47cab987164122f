#include "cases/operators.h"

#include <algorithm>

#include "cases/entries.h"
#include "cases/extend_attention.h"
#include "cases/index_inputs.h"
#include "cases/index_scores.h"
#include "cases/kv_store.h"
#include "cases/metadata.h"
#include "cases/sparse_attention.h"
#include "cases/topk.h"

namespace ixa_test {
namespace {

Metadata typical_metadata(Maker& make, int64_t rows) {
  Metadata c(make,
             {.seq_lens = make.several(rows, 1, 700), .draft_tokens = 2, .k = 300, .width = 702});
  c.add_store_outputs(make, 4);
  return c;
}

Gather typical_gather(Maker& make, int64_t rows) {
  Gather c;
  c.indices = make.indices(make.several(rows, 0, 9));
  c.add(make, kBf16, {10, 7168});
  c.add(make, kI64, {10});
  c.add(make, kF32, {12, 3, 5});
  return c;
}

IndexKey typical_key(Maker& make, int64_t rows) { return {make, {.rows = rows}}; }

IndexQuery typical_query(Maker& make, int64_t rows) { return {make, {.rows = rows}}; }

Scoring typical_scoring(Maker& make, int64_t rows) {
  return {make, {.contexts = {1500, 700}, .rows_each = {rows / 2, rows - rows / 2}}};
}

IndexScores typical_scores(Maker& make, int64_t rows) {
  return {make, typical_scoring(make, rows), 1500};
}

IndexSelect typical_select(Maker& make, int64_t rows) {
  return {make, typical_scoring(make, rows), 512};
}

Topk typical_topk(Maker& make, int64_t rows) {
  return {make,
          {.rows = rows,
           .width = 20'000,
           .ragged = true,
           .shifted = true,
           .slots_by = SlotsBy::kTable,
           .values = true}};
}

MapIndices typical_map(Maker& make, int64_t rows) { return {make, rows, 2048, 64, 100}; }

KvStore typical_store(Maker& make, int64_t rows) { return {make, {.tokens = rows}}; }

KvLoad typical_load(Maker& make, int64_t rows) { return {make, {.tokens = rows}}; }

// `out` has another dtype, so that it is never taken for the input itself.
NormRope typical_turn(Maker& make, int64_t rows) {
  NormRope c(
      make,
      {.rows = rows, .heads = 8, .dim = 512, .rope = IXA_ROPE_INTERLEAVED, .rope_last = true});
  c.out = make.blank(kF16, c.input.shape);
  return c;
}

// Repeating a call takes its tokens back, and the rings have room for that with a few rows.
Compress typical_compress(Maker& make, int64_t rows) {
  return {make, {.starts = {6, 99}, .counts = {rows / 2, rows - rows / 2}, .state_rows = 12}};
}

ExpandIndices typical_expand(Maker& make, int64_t rows) {
  return {make, {.row_lens = make.several(rows, 1000, 4000)}};
}

SparseAttention typical_sparse(Maker& make, int64_t rows) {
  return {make, {.rows = rows, .k = 400, .ragged = true, .two_pieces = true, .sinks = true}};
}

ExtendAttention typical_extend(Maker& make, int64_t rows) {
  ExtendShape shape = {.prefixes = make.several(rows, 300, 600),
                       .extends = Ints(rows, 1),
                       .options = kSinks | kRequestIds | kEncoderOffset | kExtendStarts};
  if (rows > 1) shape.extends[1] = 70;
  return {make, shape};
}

Merge typical_merge(Maker& make, int64_t rows) {
  return {make, {.parts = 3, .rows = rows, .sinks = true}};
}

template <auto kTypical>
Operator listed(const char* suite) {
  using Kind = decltype(kTypical(std::declval<Maker&>(), 0));
  using Pointer = std::unique_ptr<Case>;
  return {suite,
          [](Maker& make, int64_t rows) -> Pointer {
            return std::make_unique<Kind>(kTypical(make, rows));
          },
          [](Maker& make) -> Pointer { return std::make_unique<Kind>(Kind::random(make)); }};
}

int64_t hostile_value(Maker& make, const Tensor& tensor, const Ints& sizes) {
  const int64_t other =
      load_integer(tensor.type, tensor.element(make.between(0, tensor.count() - 1)));
  const int64_t size = sizes[make.between(0, length(sizes) - 1)];
  const int64_t plausible = std::clamp<int64_t>(other, 0, 1 << 20);
  if (tensor.type == kI64 && make.one_in(4)) {
    return make.pick({INT64_MAX, INT64_MIN, kInt32Max + 1, (int64_t{1} << 32) + plausible,
                      plausible - (int64_t{1} << 32), int64_t{1} << 38, int64_t{1} << 62});
  }
  if (make.one_in(3)) return size + make.pick({-1, 0, 0, 1});
  return make.pick<int64_t>({-1, -1, -2, 0, kInt32Min, kInt32Max, kInt32Max - plausible, 1 << 25,
                             1 << 30, other, plausible + 1, 2 * plausible, make.size_up_to(1000)});
}

}  // namespace

const std::vector<Operator>& operators() {
  static const std::vector<Operator> all = {listed<typical_metadata>("BatchMetadata"),
                                            listed<typical_gather>("GatherRows"),
                                            listed<typical_key>("IndexKey"),
                                            listed<typical_query>("IndexQuery"),
                                            listed<typical_scores>("IndexScores"),
                                            listed<typical_topk>("Topk"),
                                            listed<typical_select>("IndexSelect"),
                                            listed<typical_map>("MapIndices"),
                                            listed<typical_store>("KvStore"),
                                            listed<typical_sparse>("SparseAttention"),
                                            listed<typical_extend>("ExtendAttention"),
                                            listed<typical_merge>("MergeAttention"),
                                            listed<typical_load>("KvLoad"),
                                            listed<typical_turn>("NormRope"),
                                            listed<typical_compress>("Compress"),
                                            listed<typical_expand>("ExpandIndices")};
  return all;
}

void corrupt_indices(const Case& test_case, Maker& make) {
  Call call;
  test_case.bind(call);
  Ints sizes;  // Where a bound is likely to lie: a dimension, or the slots of an index cache.
  for (const Argument& argument : call.arguments) {
    sizes.insert(sizes.end(),
                 {argument.tensor.shape[0], argument.tensor.rows(), argument.tensor.width()});
    if (argument.name != "cache") continue;
    sizes.push_back(argument.tensor.count() / (call.arguments.front().tensor.width() + 4));
  }
  for (const Argument& argument : call.arguments) {
    const Tensor& tensor = argument.tensor;
    const bool holds_indices = !argument.written && (tensor.type == kI32 || tensor.type == kI64);
    if (!holds_indices || tensor.count() == 0 || make.one_in(3)) continue;
    for (int64_t n = make.size_up_to(ceil_div(tensor.count(), 2)); n > 0; --n) {
      const int64_t value = hostile_value(make, tensor, sizes);
      store_integer(tensor.type, tensor.element(make.between(0, tensor.count() - 1)), value);
    }
  }
}

}  // namespace ixa_test
