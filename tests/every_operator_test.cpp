// The rules that hold for every operator.
#include <set>

#include "suite.h"
#include "support/settings.h"

namespace ixa_test {
namespace {

OPERATOR_TEST(Views) {
  for (const Layout layout : kViewLayouts) {
    Maker make(1, layout);
    expect_right(device, *op.typical(make, 3));
  }
}

OPERATOR_TEST(NoRows) {
  Maker make;
  expect_right(device, *op.typical(make, 0));
}

OPERATOR_TEST(SameBytesWithAnyWorkspaceContentsAndAlignment) {
  Maker make;
  const auto c = op.typical(make, 5);
  const Outcome first = check(device, *c);
  require_same_outcome(*c, run(device, *c, {.workspace_poison = 0}), first);
  require_same_outcome(*c, run(device, *c, {.workspace_misalignment = 1, .workspace_poison = 1}),
                       first);
  expect_right(device, *c, {.workspace = Options::kMinimum, .workspace_misalignment = 255});
}

OPERATOR_TEST_ON(kCpu, SameBytesWithAnyThreadsAndNoWorkspace) {
  for (const int64_t rows : {int64_t{1}, device.sized(4, 24, 0)}) {
    Maker make;
    const auto c = op.typical(make, rows);
    const Outcome first = run(device, *c);
    for (const int threads : {1, 3}) {
      const auto other = Device::open(device.tier(), threads);
      require_same_outcome(*c, run(*other, *c), first);
      require_same_outcome(*c, run(*other, *c, {.workspace = Options::kNone}), first);
    }
  }
}

// Grows every dimension that has this size. Returns false if that breaks another rule of the call.
bool require_growing_workspace(Device& device, const Case& test_case, int64_t original) {
  Call call;
  test_case.bind(call);
  std::vector<std::pair<int64_t*, int64_t>> dimensions;
  for (Argument& argument : call.arguments) {
    argument.description.strides = nullptr;
    const int64_t plus = argument.name.starts_with("cu_") ? 1 : 0;
    for (int64_t& size : argument.tensor.shape) {
      if (size == original + plus) dimensions.emplace_back(&size, plus);
    }
  }
  int64_t last_minimum = 0;
  int64_t last_preferred = 0;
  int64_t accepted = 0;
  for (int64_t size = 1; size < 300'000; size += 1 + size / 50) {
    for (const auto& [dimension, plus] : dimensions) *dimension = size + plus;
    int64_t minimum = -1;
    int64_t preferred = -1;
    if (call.workspace(device.context(), call.args.data(), &minimum, &preferred) != IXA_OK)
      continue;
    if (minimum < last_minimum || preferred < last_preferred || preferred < minimum) {
      fail("as the size ", original, " becomes ", size, ", the workspace goes from ", last_minimum,
           " (preferably ", last_preferred, ") to ", minimum, " (", preferred, ")\n  in ",
           call.description());
    }
    last_minimum = minimum;
    last_preferred = preferred;
    ++accepted;
  }
  return accepted > 1;
}

// The sizes that vary from step to step, where an engine allocates once for the largest.
OPERATOR_TEST(WorkspaceNeedsNoDataAndNeverShrinks) {
  Maker make;
  const auto c = op.typical(make, 7);
  Call call;
  c->bind(call);
  std::set<int64_t> sizes;
  for (const auto& [name, tensor, written, description] : call.arguments) {
    if (tensor.rank() > 1 || tensor.type == kI32) sizes.insert(tensor.shape[0]);
    if (tensor.type == kI32 || name == "scores") sizes.insert(tensor.width());
  }
  bool grown = false;
  for (const int64_t size : sizes) grown |= require_growing_workspace(device, *c, size);
  if (!grown) fail("no size could be varied: ", ixa_last_error());
}

void check_random_cases(Device& device, const Operator& op, bool hostile) {
  for (int64_t i = 0; i < settings().cases; ++i) {
    const int64_t seed = settings().first_seed + i;
    Maker make(2 * seed + (hostile ? 1 : 0), seed % 2 == 0 ? Layout::kCompact : Layout::kMixed);
    const auto c = op.random(make);
    if (hostile) corrupt_indices(*c, make);
    const Options options = {.workspace = make.pick({Options::kPreferred, Options::kMinimum}),
                             .workspace_misalignment = make.pick({0, 0, 1, 100}),
                             .workspace_poison = make.pick<uint8_t>({0xFF, 0xFF, 0x7F, 0})};
    expect_right(device, *c, options, text("IXA_TEST_SEED=", seed));
  }
}

OPERATOR_TEST(RandomCases) { check_random_cases(device, op, false); }

OPERATOR_TEST(RandomHostileCases) { check_random_cases(device, op, true); }

// Random cases are too small to reach the kernels that split rows and balance work.
OPERATOR_TEST(HostileContentsAtTheModelsSizes) {
  for (int64_t seed = 0; seed < device.sized(2, 4, 6); ++seed) {
    Maker make(seed, seed % 2 == 0 ? Layout::kCompact : Layout::kPadded);
    const auto c = op.typical(make, device.sized(3, 3 + 2 * seed, 3 + 7 * seed));
    corrupt_indices(*c, make);
    expect_right(device, *c);
  }
}

}  // namespace
}  // namespace ixa_test
