// compress and expand_indices.
#include "cases/entries.h"

#include <algorithm>

#include "suite.h"
#include "support/refusals.h"

namespace ixa_test {
namespace {

// DeepSeek-V4's three, DeepSeek-V4.1's, GLM-5.3-Flash's and Qwen's.
std::vector<CompressShape> model_shapes() {
  return {{},
          {.dim = 128},
          {.ratio = 128, .overlap = false, .state_rows = 128},
          {.ratio = 2, .overlap = false, .bias = false, .state_rows = 2},
          {.dim = 128, .overlap = false, .state_rows = 4, .state_span = 4, .type = kBf16},
          {.dim = 128, .overlap = false, .gate = false, .bias = false, .type = kBf16}};
}

// Rows [first, first + count) of a case.
Compress rows_of(Compress c, int64_t first, int64_t count) {
  for (Tensor* tensor : {&c.value, &c.gate, &c.positions, &c.row_requests, &c.out}) {
    *tensor = tensor->slice(0, first, count);
  }
  return c;
}

TIER_TEST(Compress, ModelShapes) {
  Maker make;
  for (CompressShape shape : model_shapes()) {
    shape.starts = {0, 127, 250};
    shape.counts = {9, 1, device.sized(10, 140, 2500)};
    expect_right(device, Compress(make, shape), {.kernel = "compress/runs"});
    shape.starts = make.several(device.sized(3, 9, 20), 126, 128);
    shape.counts = Ints(shape.starts.size(), 1);
    expect_right(device, Compress(make, shape), {.kernel = "compress/runs"});
  }
  expect_right(device, Compress(make, {.starts = {3}, .counts = {9}, .dim = IXA_MAX_HEAD_DIM}));
}

TIER_TEST(Compress, EveryKernelGivesTheSameBytes) {
  for (CompressShape shape : model_shapes()) {
    Maker make;
    shape.starts = {120};
    shape.counts = {12};
    Compress c(make, shape);
    const Outcome tuned = run(device, c, {.kernel = "compress/runs"});
    const Reals numbers = c.value.reals();
    c.value = Tensor(shape.type, c.value.shape, {}, 1);
    c.value.assign(numbers);
    require_same_outcome(c, run(device, c, {.kernel = "compress/general"}), tuned);
  }
}

// Each call appends some drafts that are then rejected: they hold other numbers than the tokens.
void require_same_entries_in_pieces(Device& device, CompressShape shape, int64_t drafts) {
  Maker make;
  const int64_t tokens = 2 * shape.ratio + 24;
  shape.starts = {0};
  shape.counts = {tokens + drafts};
  Compress whole(make, shape);
  whole.value_state.poison();
  if (whole.gate) whole.gate_state.poison();
  const Tensor expected = check(device, whole)[whole.out];
  for (int64_t done = 0; done < tokens;) {
    const int64_t count = std::min(make.size_up_to(tokens / 2), tokens - done);
    Compress piece = rows_of(whole, done, count + drafts);
    const Reals numbers = piece.value.reals();
    piece.value = reals(shape.type, piece.value.shape, numbers);
    piece.value.slice(0, count, drafts).fill(kNan);
    const Outcome got = run(device, piece);
    require_same_bytes(text("from position ", done, ", out"), got[piece.out].slice(0, 0, count),
                       expected.slice(0, done, count));
    whole.value_state = got[piece.value_state];
    whole.gate_state = got[piece.gate_state];
    done += count;
  }
}

TIER_TEST(Compress, EntriesDoNotDependOnChunksOrRejectedDrafts) {
  for (CompressShape shape : model_shapes()) {
    shape.dim = 16;
    for (const int64_t drafts : {0, 3}) {
      shape.state_rows = shape.ratio * (shape.overlap ? 2 : 1) - 1 + drafts;
      for (const int64_t span : {int64_t{0}, shape.state_rows, 2 * shape.state_rows + 1}) {
        shape.state_span = span;
        require_same_entries_in_pieces(device, shape, drafts);
      }
    }
  }
}

TIER_TEST(Compress, OverlapTakesOneHalfOfEachGroup) {
  Maker make;
  Compress c(make, {.starts = {0}, .counts = {4}, .dim = 1, .ratio = 2, .bias = false});
  c.value.assign({1, 10, 3, 20, 5, 30, 7, 50});
  c.gate.fill(0);
  require_close("means", check(device, c)[c.out], {0, 15, 0, 21}, 1e-6);
  c.bias = reals(kF32, {2, 2}, {-kInf, -kInf, 0, 0});
  require_close("odd tokens", check(device, c)[c.out], {0, 20, 0, 26.5}, 1e-6);
}

TIER_TEST(Compress, ANegativePageLeavesTokensOut) {
  Maker make;
  Compress c(make, {.starts = {3}, .counts = {1}, .dim = 8, .overlap = false});
  c.state_table.assign_integers({-1, -1});
  c.value_state.poison();
  const Outcome got = check(device, c);
  require_same_bytes("out", got[c.out], c.value);
  require_same_bytes("value_state", got[c.value_state], c.value_state);
}

// The last request reads the page that the first overwrites, many rows earlier.
TIER_TEST(Compress, EveryReadComesBeforeEveryWrite) {
  Maker make;
  Compress c(make,
             {.starts = {0, 0, 7}, .counts = {8, device.sized(20, 200, 9000), 1}, .dim = 128});
  const int64_t first = c.row_requests.integer(0),
                last = c.row_requests.integer(c.out.shape[0] - 1);
  store_integer(kI32, c.state_table.at(last), c.state_table.integer(first));
  expect_right(device, c);
}

TIER_TEST(Compress, StatesMayInterleave) {
  Maker make;
  Compress c(make, {.starts = {5, 2}, .counts = {11, 2}, .dim = 64});
  const Tensor states = make.normals(kF32, {3, 8, 256});
  c.value_state = states.slice(2, 0, 128);
  c.gate_state = states.slice(2, 128, 128);
  expect_right(device, c, {.kernel = "compress/runs"});
}

TIER_TEST(Compress, Refusals) {
  Maker make;
  const Refusals<Compress> r = {device, {make, {.starts = {0}, .counts = {2}, .dim = 8}}};
  r.expect("ratio: expected ratio of at least 1", [](auto& c) { c.ratio = 0; });
  r.expect("bias: expected shape [ratio, width] with ratio = 2", [](auto& c) { c.ratio = 2; });
  r.expect("value: expected an even width", [](auto& c) { c.value = c.value.slice(1, 0, 15); });
  r.expect("out: expected shape [T, width] with width = 16", [](auto& c) { c.overlap = false; });
  r.expect("gate_state: gate needs it", [](auto& c) { c.gate_state = {}; });
  r.expect("gate_state: it needs gate", [](auto& c) { c.gate = {}; });
  r.expect("value_state: expected state_rows of at least 7 for a ring", [](auto& c) {
    c.value_state = c.value_state.slice(1, 0, 6);
    c.gate_state = c.gate_state.slice(1, 0, 6);
  });
  r.expect(
      "value_state: expected dtype float32",
      [](auto& c) { c.value_state = Tensor(kBf16, c.value_state.shape); }, IXA_INVALID_DTYPE);
}

TIER_TEST(ExpandIndices, ModelShapes) {
  Maker make;
  const Ints lens = {0, 1, 127, 128, 2047, 2051, 2052, device.sized(9001, 40'001, 40'001)};
  for (const ExpandShape& shape :
       {ExpandShape{lens, 128}, ExpandShape{lens, 8192}, ExpandShape{lens},
        ExpandShape{lens, 0, 1500}, ExpandShape{lens, 0, 16, 128, false},
        ExpandShape{lens, 0, 3, 3000, false}}) {
    expect_right(device, ExpandIndices(make, shape), {.kernel = "expand_indices/scan"});
  }
}

TIER_TEST(ExpandIndices, BlocksKeepTheirOrderAndLeaveNoGaps) {
  Maker make;
  ExpandIndices c(make, {.row_lens = {8}, .blocks = 4, .block_size = 3, .page_size = 4});
  c.blocks = ints({1, 4}, {1, -1, 9, 0});
  c.page_table = ints({1, 2}, {5, 2});
  c.row_requests = {};
  c.indices = Tensor(kI32, {1, 9});
  c.slots = Tensor(kI32, {1, 9});
  const Outcome got = check(device, c);
  require_integers("indices", got[c.indices], {3, 4, 5, 0, 1, 2, 6, 7, -1});
  require_integers("slots", got[c.slots], {23, 8, 9, 20, 21, 22, 10, 11, -1});
  require_integers("selected_lens", got[c.selected_lens], {8});
  c.tail = false;
  c.blocks = ints({1, 4}, {2, 0, -1, -1});
  require_integers("a short block", check(device, c)[c.indices], {6, 7, 0, 1, 2, -1, -1, -1, -1});
}

TIER_TEST(ExpandIndices, AWindowReadsOnlyItsOwnPages) {
  Maker make;
  ExpandIndices c(make, {.row_lens = {10}, .window = 3, .page_size = 4});
  c.page_table = ints({1, 3}, {kInt32Max, 7, 1});
  c.row_requests = {};
  const Outcome got = check(device, c);
  require_integers("slots", got[c.slots], {31, 4, 5});
  if (got.faults.any()) fail("a page outside the window was checked");
  c.window = 4;
  const Outcome cut = check(device, c);
  require_integers("indices", cut[c.indices], {6, 7, 8});
  require_fault(cut, IXA_OPERATOR_EXPAND_INDICES, IXA_FAULT_KIND_LENGTH, 0);
}

TIER_TEST(ExpandIndices, Refusals) {
  Maker make;
  const Refusals<ExpandIndices> r = {device, {make, {.row_lens = {9}, .blocks = 2}}};
  r.expect("window: expected one of window and blocks", [](auto& c) { c.window = 4; });
  r.expect("window: expected one of window and blocks", [](auto& c) { c.blocks = {}; });
  r.expect("block_size: blocks needs it", [](auto& c) { c.block_size = 0; });
  r.expect("tail: it needs blocks", [](auto& c) {
    c.blocks = {};
    c.block_size = 0;
    c.window = 4;
  });
  r.expect("page_size: page_table needs it", [](auto& c) { c.page_size = 0; });
  r.expect("slots: it needs page_table", [](auto& c) {
    c.page_table = c.row_requests = {};
    c.page_size = 0;
  });
  r.expect("outputs: expected indices",
           [](auto& c) { c.indices = c.slots = c.selected_lens = {}; });
}

}  // namespace
}  // namespace ixa_test
