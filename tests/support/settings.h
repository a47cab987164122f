// What the environment asks of the suite; docs/internals/testing.md lists the variables.
#pragma once

#include <cstdint>

namespace ixa_test {

struct Settings {
  bool small;          // IXA_TEST_SMALL: only sizes that sanitizers and emulators can afford.
  bool unfenced;       // IXA_TEST_UNFENCED: exact allocations, so a sanitizer sees every overrun.
  bool require_gpu;    // IXA_TEST_REQUIRE_GPU: a missing GPU is a failure, not a skip.
  int64_t cases;       // IXA_TEST_CASES: the cases of each property test.
  int64_t first_seed;  // IXA_TEST_SEED: the seed of its first case.
  int64_t replays;     // IXA_TEST_REPLAYS: the graph replays of the layer.
};

const Settings& settings();

}  // namespace ixa_test
