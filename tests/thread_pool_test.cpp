// CPU calls on a host's own threads.
#include <gtest/gtest.h>

#include <thread>

#include "suite.h"

namespace ixa_test {
namespace {

// Lends at most `idle` threads to each run, and never the caller's.
struct Pool {
  int32_t idle = 0;
  int32_t most_asked = 0;

  static void run(void* erased, int32_t threads, ixa_task task, void* work) {
    Pool& pool = *static_cast<Pool*>(erased);
    pool.most_asked = std::max(pool.most_asked, threads);
    std::vector<std::jthread> workers(std::min(threads, pool.idle));
    for (std::jthread& worker : workers) worker = std::jthread(task, work);
  }

  ixa_context_options options(ixa_tier tier) {
    return {.struct_size = sizeof(ixa_context_options),
            .max_tier = tier,
            .num_threads = kThreads,
            .run_on_pool = run,
            .pool = this};
  }

  static constexpr int32_t kThreads = 3;
};

OPERATOR_TEST_ON(kCpu, SameBytesOnAHostsPoolHoweverBusy) {
  Maker make;
  const auto c = op.typical(make, device.sized(4, 24, 0));
  const Outcome expected = run(device, *c);
  for (const int32_t idle : {0, Pool::kThreads}) {
    Pool pool = {idle};
    const ixa_context_options options = pool.options(device.tier());
    ixa_context* context = nullptr;
    require_ok(ixa_context_create(&options, &context));
    Device hosted(context, device.tier());
    require_same_outcome(*c, run(hosted, *c), expected);
    EXPECT_LE(pool.most_asked, Pool::kThreads);
  }
}

TEST(Library, AnIncompletePoolIsRefusedByName) {
  const auto require_refusal = [](void (*spoil)(ixa_context_options&), const std::string& name) {
    Pool pool;
    ixa_context_options options = pool.options(IXA_TIER_BEST);
    spoil(options);
    ixa_context* context = nullptr;
    require_error(ixa_context_create(&options, &context), IXA_INVALID_ARGUMENT,
                  "context_create: " + name + ": ");
  };
  require_refusal([](ixa_context_options& o) { o.num_threads = 0; }, "num_threads");
  require_refusal([](ixa_context_options& o) { o.run_on_pool = nullptr; }, "pool");
  require_refusal([](ixa_context_options& o) { o.device_type = kDLCUDA; }, "run_on_pool");
}

}  // namespace
}  // namespace ixa_test
