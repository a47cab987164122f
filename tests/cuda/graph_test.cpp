#include "cuda/graph.h"

#include <algorithm>
#include <cmath>

#include "cases/caches.h"
#include "cases/layer.h"
#include "cases/topk.h"
#include "cuda/green_stream.h"
#include "suite.h"
#include "support/settings.h"

namespace ixa_test {
namespace {

// The contents change between capture and replay, so no host code can have looked at them.
OPERATOR_TEST_ON(kCuda, FirstCallInAGraph) {
  Maker make;
  const auto c = op.typical(make, 3);
  Placed placed(device, *c);
  const Graph graph(device.stream(), [&] { placed.enqueue(device.stream()); });
  for (int replay = 0; replay < 2; ++replay) {
    graph.replay();
    require_right(*c, placed.collect());
    corrupt_indices(*c, make);
    for (const Argument& argument : placed.call.arguments) placed.stage.upload(argument.tensor);
  }
}

TEST_ON(kCuda, Topk, NoLengthIsFrozenIntoAGraph) {
  Maker make;
  Topk c(make, {.width = 131'072, .distribution = Scores::kRising});
  c.row_lens = ints({1});
  Placed placed(device, c);
  const Graph graph(device.stream(), [&] { placed.enqueue(device.stream()); });
  for (const int64_t len : {131'072, 0, 2049}) {
    c.row_lens.assign_integers({len});
    placed.stage.upload(c.row_lens);
    graph.replay();
    const int64_t count = std::min<int64_t>(len, 2048);
    require_integers("indices", placed.collect()[c.indices], sequence(len - count, count, 2048));
  }
}

// Orders what `waiter` does next after all that `other` has been given.
void wait_for_stream(void* waiter, void* other) {
  if (waiter == other) return;
  cudaEvent_t event = nullptr;
  require_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  require_cuda(cudaEventRecord(event, static_cast<cudaStream_t>(other)));
  require_cuda(cudaStreamWaitEvent(static_cast<cudaStream_t>(waiter), event));
  require_cuda(cudaEventDestroy(event));
}

// The layer cycles through a list of steps. After one cycle its stores only repeat themselves, so
// each cycle of replays must give the bytes of an eager one. The graph runs on `stream`.
void replay_layer(Device& device, const LayerShape& shape, void* stream) {
  const int64_t steps = std::min<int64_t>(settings().replays, 50);
  Maker make;
  const Layer layer(make, shape);
  std::vector<Ints> totals(steps, shape.new_tokens);
  for (Ints& step : totals) {
    for (int64_t& total : step) {
      total = make.pick<int64_t>({make.between(0, shape.capacity), make.between(2040, 2056),
                                  make.size_up_to(shape.capacity) - 1, shape.capacity});
    }
  }
  PlacedLayer placed(device, layer);
  Stage& stage = placed.stage;
  const Tensor history(kBf16, {steps, layer.out.count()});
  const auto cycle = [&](const std::function<void()>& enqueue) {
    for (int64_t step = 0; step < steps; ++step) {
      layer.set_lengths(totals[step]);
      placed.upload_lengths();
      enqueue();
      device.copy(stage.address(history[step]), stage.address(layer.out),
                  layer.out.count() * size_of(kBf16));
    }
    return stage.download(history);
  };
  const auto eagerly = [&] { placed.enqueue(device.stream()); };
  cycle(eagerly);
  const Tensor expected = cycle(eagerly);

  Placed noise(device, Topk(make, {.rows = 24, .width = 32'768}));
  const Stream busy(device);
  const Graph graph(stream, [&] { placed.enqueue(stream); });
  for (int64_t done = 0; done < settings().replays; done += steps) {
    const Tensor got = cycle([&] {
      noise.enqueue(busy.handle());
      wait_for_stream(stream, device.stream());
      graph.replay();
      wait_for_stream(device.stream(), stream);
    });
    if (*got.storage == *expected.storage) continue;
    require_same_bytes(text("after ", done, " replays, out by step"), got, expected);
  }
  const Faults faults = stage.faults();
  if (faults.any()) fail("the layer reports ", faults.description());
}

// Requests grow, take tokens back, jump and become padding. The states carry every step's effect
// to the next, so two copies of the layer go through the same steps, one of them in a graph.
TEST_ON(kCuda, Layer, V4ReplaysWithChangingLengths) {
  constexpr int64_t kCapacity = 4096;
  const Ints new_tokens = {1, 1, 3};
  Maker make;
  const V4Layer layer(make, kCapacity, new_tokens, 64);
  PlacedLayer eager(device, layer), replayed(device, layer);
  const Graph graph(device.stream(), [&] { replayed.enqueue(device.stream()); });
  Ints totals = {2040, 0, 120};
  for (int64_t step = 0; step < device.sized(4, 0, settings().replays); ++step) {
    for (int64_t b = 0; b < length(totals); ++b) {
      totals[b] = std::min(totals[b] + make.between(1, new_tokens[b]), kCapacity);
      if (make.one_in(20)) totals[b] = make.pick<int64_t>({0, make.between(0, kCapacity)});
    }
    layer.set_lengths(totals);
    eager.upload_lengths();
    eager.enqueue(device.stream());
    replayed.upload_lengths();
    graph.replay();
    const Tensor got = replayed.stage.download(layer.out);
    require_same_bytes(text("at step ", step, ", out"), got, eager.stage.download(layer.out));
    if (std::isnan(largest_magnitude(got.reals()))) fail("out is not finite at step ", step);
  }
  const Faults faults = replayed.stage.faults();
  if (faults.any()) fail("the layer reports ", faults.description());
}

TEST_ON(kCuda, Layer, DecodeReplaysWithChangingLengths) {
  replay_layer(device, {.capacity = 12'288, .new_tokens = {1, 1}, .fused = true}, device.stream());
}

TEST_ON(kCuda, Layer, DecodeReplaysOnAFewMultiprocessors) {
  const GreenStream green(8);
  replay_layer(device, {.capacity = 12'288, .new_tokens = {1, 1, 1}, .fused = true},
               green.handle());
}

TEST_ON(kCuda, Layer, VerifyReplaysWithChangingLengths) {
  replay_layer(device,
               {.capacity = 8192, .new_tokens = {2}, .mode = LayerShape::kVerify, .heads = 64},
               device.stream());
}

}  // namespace
}  // namespace ixa_test
