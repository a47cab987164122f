// What runs beside or just before a call, and a call that only a GPU can afford.
#include "cases/extend_attention.h"
#include "cases/index_scores.h"
#include "cases/topk.h"
#include "cuda/graph.h"
#include "cuda/green_stream.h"
#include "cuda/producer.h"
#include "suite.h"
#include "support/settings.h"

namespace ixa_test {
namespace {

// Until the producer ends, every tensor holds other bytes; then it resets the outputs as well.
OPERATOR_TEST_ON(kCuda, TouchesNothingBeforeItsProducerEnds) {
  for (const int64_t rows : {1, 6}) {
    Maker make;
    const auto c = op.typical(make, rows);
    Placed placed(device, *c);
    const Outcome expected = placed.finish();
    Stage originals(device);
    LateCopies work = {};
    for (const Argument& argument : placed.call.arguments) {
      const Tensor& tensor = argument.tensor;
      work.copies[work.count] = {placed.stage.address(tensor) - tensor.origin,
                                 originals.address(tensor) - tensor.origin,
                                 length(*tensor.storage)};
      const LateCopies::Copy& copy = work.copies[work.count++];
      require_cuda(
          cudaMemsetAsync(copy.to, 0, copy.bytes, static_cast<cudaStream_t>(device.stream())));
    }
    require_cuda(copy_late(work, device.stream()));
    require_same_outcome(*c, placed.finish(), expected);
  }
}

TEST_ON(kCuda, ExtendAttention, TwoStreamsShareNoScratch) {
  Maker make;
  const ExtendAttention decode(make, {.prefixes = {3000, 500}, .extends = {1, 1}});
  const ExtendAttention prefill(make, {.prefixes = {2000}, .extends = {40}});
  for (const Tensor& values : {decode.value, decode.value_cache}) values.fill(1);
  for (const Tensor& values : {prefill.value, prefill.value_cache}) values.fill(2);
  for (const Tensor& query : {decode.query, prefill.query}) query.fill(0);
  Placed replayed(device, decode);
  Placed eager(device, prefill);
  const Stream other(device);
  const Graph graph(device.stream(), [&] { replayed.enqueue(device.stream()); });
  for (int64_t round = device.sized(1, 0, 5); round > 0; --round) {
    for (int i = 0; i < 4; ++i) {
      graph.replay();
      eager.enqueue(other.handle());
    }
    other.wait();
    require_close("decode", replayed.collect()[decode.out], Reals(decode.out.count(), 1), 0);
    require_close("prefill", eager.collect()[prefill.out], Reals(prefill.out.count(), 2), 0);
  }
}

TEST_ON(kCuda, Topk, DirtyWorkspaceBesideABusyStream) {
  const int64_t calls = device.sized(5, 0, 1000);
  Maker make;
  Topk c(make, {.width = 131'072, .distribution = Scores::kRising});
  const Tensor every_call(kI32, {calls, 2048});
  c.indices = every_call.slice(0, 0, 1);
  c.block_size = 128;  // Candidates take a workspace at every tier. These are all the blocks.
  c.candidates = ints({1, 1024}, make.shuffled(1024));
  Placed placed(device, c);
  Placed noise(device, Topk(make, {.rows = 24, .width = 32'768}));
  const Stream busy(device);
  const DLTensor* workspace = placed.stage.launch(nullptr).workspace;
  if (workspace == nullptr) fail("the call has no workspace to dirty");
  for (int64_t i = 0; i < calls; ++i) {
    require_cuda(cudaMemsetAsync(workspace->data, i % 2 == 0 ? 0xFF : 0x7F, workspace->shape[0],
                                 static_cast<cudaStream_t>(device.stream())));
    placed.call["indices"].description.byte_offset = i * 2048 * 4;
    noise.enqueue(busy.handle());
    placed.enqueue(device.stream());
  }
  const Tensor got = placed.stage.download(every_call);
  for (int64_t i = 0; i < calls; ++i) {
    require_integers(text("indices of call ", i).c_str(), got[i], sequence(129'024, 2048));
  }
}

TEST_ON(kCuda, Topk, OnAPartOfTheGpu) {
  Maker make;
  const Topk c(make, {.rows = 4, .width = 131'072, .slots_by = SlotsBy::kTable});
  for (const unsigned multiprocessors : {8, 16, 24, 64, 120}) {
    const GreenStream green(multiprocessors);
    for (const bool in_graph : {false, true}) {
      Placed placed(device, c);
      device.wait();
      if (in_graph) {
        Graph(green.handle(), [&] { placed.enqueue(green.handle()); }).replay();
      } else {
        placed.enqueue(green.handle());
      }
      green.wait();
      require_right(c, placed.collect());
    }
  }
}

// The kernel guesses a row's extent from what it can read before its producer ends.
TEST_ON(kCuda, Topk, LengthsThatChangeJustBeforeTheCall) {
  Maker make;
  const TopkShape shape = {.rows = 6,
                           .width = device.sized(20'000, 0, 270'000),
                           .ragged = true,
                           .shifted = true,
                           .slots_by = SlotsBy::kTable};
  const Topk c(make, shape);
  Placed placed(device, c);
  Stage originals(device);
  for (const Tensor& numbers : {c.row_lens, c.row_starts, c.row_requests, c.table_starts}) {
    const LateCopies work = {
        .copies = {{placed.stage.address(numbers), originals.address(numbers), 4 * shape.rows}},
        .count = 1};
    Ints stale = numbers.integers();
    for (int64_t& number : stale) number /= 2;
    const Tensor staged = ints(stale);
    device.copy(placed.stage.address(numbers), staged.at(0), 4 * shape.rows);
    require_cuda(copy_late(work, device.stream()));
    require_right(c, placed.finish());
  }
}

TEST_ON(kCuda, IndexSelect, ALongPrefillOverAMillionKeysIn256MiB) {
  if (settings().small) skip("too large for IXA_TEST_SMALL");
  constexpr int64_t kRows = 4096;
  constexpr int64_t kKeys = 1 << 20;
  constexpr int64_t kSamples = 4;
  Maker make;
  // The table lists each page about eight times, which keeps the cache small.
  Scoring scoring(make, {.contexts = {kKeys / 8}, .rows_each = {kRows}, .heads = 32});
  const Ints pages = scoring.page_table.integers();
  Ints table = make.several(kKeys / 64, 0, length(pages) - 1);
  for (int64_t& page : table) page = pages[page];
  scoring.page_table = ints({1, length(table)}, table);
  scoring.row_lens = ints(sequence(kKeys - kRows + 1, kRows));
  IndexSelect whole(make, scoring, 2048);
  whole.slots = {};
  const Tensor got = run(
      device, whole, {.workspace = Options::kExactly, .workspace_bytes = 256 << 20})[whole.indices];

  const auto sampled = [](Tensor tensor) {
    tensor.shape[0] = kSamples;
    tensor.strides[0] *= (kRows - 1) / (kSamples - 1);
    return tensor;
  };
  for (Tensor* tensor :
       {&scoring.query, &scoring.weights, &scoring.row_lens, &scoring.row_requests}) {
    *tensor = sampled(*tensor);
  }
  const IndexSelect few(make, scoring, 2048);
  require_same_bytes("sampled indices", sampled(got), check(device, few)[few.indices]);
}

}  // namespace
}  // namespace ixa_test
