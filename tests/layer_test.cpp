#include "cases/layer.h"

#include "suite.h"

namespace ixa_test {
namespace {

// Runs the steps back to back, then one at a time against the reference, for the same bytes.
void check_steps(Device& device, const Steps& layer) {
  PlacedLayer chained(device, layer);
  chained.enqueue(device.stream());
  for (const auto& step : layer.steps) {
    const Outcome outcome = check(device, *step);
    Call call;
    step->bind(call);
    if (outcome.faults.any()) fail(call.name, " reports ", outcome.faults.description());
    for (const Argument& argument : call.arguments) {
      if (!argument.written) continue;
      require_same_bytes(text("back to back, ", call.name, "'s ", argument.name),
                         chained.stage.download(argument.tensor), outcome[argument.tensor]);
      *argument.tensor.storage = *outcome[argument.tensor].storage;
    }
  }
}

void check_layer(Device& device, LayerShape shape, const Ints& totals) {
  for (const bool fused : {false, true}) {
    Maker make;
    shape.fused = fused;
    const Layer layer(make, shape);
    layer.set_lengths(totals);
    check_steps(device, layer);
  }
}

TIER_TEST(Layer, V4PrefillBesideDecode) {
  Maker make;
  const V4Layer layer(make, 2304, {device.sized(5, 9, 40), 1, 1}, device.sized(16, 16, 64));
  layer.set_lengths({2303, 0, 8});
  check_steps(device, layer);
}

TIER_TEST(Layer, Decode) {
  const int64_t longest = device.sized(2304, 4096, 8192);
  check_layer(device, {.capacity = longest, .new_tokens = {1, 1, 1}}, {longest, 0, 2049});
}

TIER_TEST(Layer, Verify) {
  check_layer(device,
              {.capacity = 2304,
               .new_tokens = {4, 4},
               .mode = LayerShape::kVerify,
               .heads = 8,
               .index_heads = 32},
              {2050, 70});
}

TIER_TEST(Layer, Prefill) {
  check_layer(device,
              {.capacity = 2304,
               .new_tokens = {device.sized(3, 10, 70), 9},
               .mode = LayerShape::kExtend,
               .heads = device.sized(16, 64, 128)},
              {2300, 9});
}

}  // namespace
}  // namespace ixa_test
