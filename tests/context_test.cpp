// Contexts, fault records, threads and processes.
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <thread>

#include "cases/index_scores.h"
#include "cases/kv_store.h"
#include "cases/topk.h"
#include "suite.h"
#include "support/settings.h"

namespace ixa_test {
namespace {

ixa_status try_context(const ixa_context_options& options) {
  ixa_context* context = nullptr;
  const ixa_status status = ixa_context_create(&options, &context);
  ixa_context_destroy(context);
  return status;
}

// Whether `body` returns true in a forked child, rather than failing or hanging.
bool holds_in_child(const std::function<bool()>& body) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(300);
    try {
      std::_Exit(body() ? EXIT_SUCCESS : EXIT_FAILURE);
    } catch (...) {
      std::_Exit(EXIT_FAILURE);
    }
  }
  int status = -1;
  return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

Topk topk_with_long_row(int64_t row) {
  Topk c(reals(kF32, {3, 4}, {1}), 2);
  c.row_lens = ints({3}, {4});
  store_integer(kI32, c.row_lens.at(row), 5);
  return c;
}

TEST(Library, VersionMatchesTheHeader) {
  EXPECT_EQ(ixa_version(), text(IXA_VERSION_MAJOR, ".", IXA_VERSION_MINOR, ".", IXA_VERSION_PATCH));
}

TEST(Library, NullOptionsMeanTheCpu) {
  ixa_context* context = nullptr;
  ASSERT_EQ(ixa_context_create(nullptr, &context), IXA_OK);
  ixa_context_info info = {.struct_size = sizeof info};
  EXPECT_EQ(ixa_context_describe(context, &info), IXA_OK);
  EXPECT_EQ(info.device_type, kDLCPU);
  EXPECT_GE(info.processors, 1);
  EXPECT_STRNE(info.name, "");
  ixa_context_info shorter = {.struct_size = offsetof(ixa_context_info, tier), .tier = -1};
  EXPECT_EQ(ixa_context_describe(context, &shorter), IXA_OK);
  EXPECT_EQ(shorter.tier, -1);
  ixa_context_destroy(context);
}

TEST(Library, BadOptionsAreRefusedByName) {
  constexpr int64_t kSize = sizeof(ixa_context_options);
  require_error(try_context({.struct_size = kSize, .device_type = kDLOpenCL}), IXA_INVALID_ARGUMENT,
                "context_create: device_type: ");
  require_error(try_context({.struct_size = kSize, .max_tier = IXA_TIER_SM_80}),
                IXA_INVALID_ARGUMENT, "context_create: max_tier: expected a CPU tier");
  require_error(try_context({.struct_size = kSize, .num_threads = -1}), IXA_INVALID_ARGUMENT,
                "context_create: num_threads: ");
  require_error(try_context({.struct_size = kSize, .device_type = kDLCUDA, .device_id = 999}),
                IXA_DEVICE_UNAVAILABLE, "context_create: ");
}

TEST(Library, TheEnvironmentCapsTheTier) {
  EXPECT_TRUE(holds_in_child([] {
    setenv("IXA_MAX_TIER", "sm_80,portable", 1);
    return Device::open(IXA_TIER_BEST)->tier() == IXA_TIER_PORTABLE;
  }));
  EXPECT_TRUE(holds_in_child([] {
    setenv("IXA_MAX_TIER", "fastest", 1);
    return try_context({.struct_size = sizeof(ixa_context_options)}) == IXA_INVALID_ARGUMENT;
  }));
}

TEST(Library, ARecordIsPutInWords) {
  Faults faults;
  EXPECT_STREQ(ixa_faults_describe(faults.words), "no faults");
  faults.add(IXA_OPERATOR_KV_STORE, IXA_FAULT_KIND_SLOT, 7);
  EXPECT_STREQ(ixa_faults_describe(faults.words),
               "fault in kv_store, row 7: a slot is past its cache (check slots)");
  const int64_t garbage[] = {-1, -1};
  EXPECT_TRUE(
      std::string(ixa_faults_describe(garbage)).starts_with("fault in an unknown operator"));
}

TIER_TEST(Faults, ARecordIsStickyAndIndependentOfOrder) {
  Maker make;
  KvStore store(make, {});
  store.slots = ints({kInt32Max});
  const Topk faulty = topk_with_long_row(2);
  const Topk sound(faulty.scores, 1);
  using Order = std::vector<const Case*>;
  for (const Order& order : {Order{&faulty, &store, &sound}, Order{&store, &faulty, &faulty}}) {
    Stage stage(device);
    for (const Case* c : order) {
      Call call;
      c->bind(call);
      stage.place(call);
      require_ok(stage.enqueue(call, device.stream()));
    }
    const Faults faults = stage.faults();
    EXPECT_EQ(faults.words[0], 0b100010);
    EXPECT_EQ(faults.words[1], 0x0905'0000'0000'0000);
  }
}

TIER_TEST(Faults, WithoutARecordTheyBecomeAStatus) {
  const Topk c = topk_with_long_row(1);
  Placed placed(device, c, {.record_faults = false});
  ixa_status status = placed.stage.enqueue(placed.call, device.stream());
  if (device.is_cuda()) {
    require_ok(status);
    status = ixa_faults_check(device.context(), device.stream());
  }
  require_error(status, IXA_FAULT,
                text(device.is_cuda() ? "faults_check: fault in topk, " : "topk: fault in ",
                     "row 1: a length or start runs past its tensor (check row_lens"));
  require_ok(ixa_faults_check(device.context(), device.stream()));
  require_integers("indices", placed.collect()[c.indices], {0, 1, 0, 1, 0, 1});
}

TIER_TEST(Context, AFailedAllocationIsAStatus) {
  if (settings().unfenced) skip("sanitizers report a failed allocation as an error");
  void* data = &data;
  require_error(ixa_device_allocate(device.context(), int64_t{1} << 60, &data), IXA_OUT_OF_MEMORY,
                "device_allocate: ");
  EXPECT_EQ(data, nullptr);
  expect_right(device, topk_with_long_row(0));
}

TEST_ON(kCpu, Context, ScratchThatCannotBeAllocatedIsAStatus) {
  if (settings().small || settings().unfenced)
    skip("sanitizers and emulators ignore memory limits");
  Maker make;
  IndexSelect c(make, Scoring(make, {.contexts = {9}, .page_size = 0}), 2);
  c.keys = c.keys.viewed({IXA_MAX_CONTEXT, 128}, {0, 1});
  c.key_scales = {};
  Placed placed(device, c, {.workspace = Options::kNone});
  EXPECT_TRUE(holds_in_child([&] {
    const rlimit limit = {1 << 30, 1 << 30};
    setrlimit(RLIMIT_AS, &limit);
    return placed.stage.enqueue(placed.call, nullptr) == IXA_OUT_OF_MEMORY;
  }));
}

TEST(Library, EachThreadHasItsOwnLastError) {
  ixa_topk(nullptr, nullptr, nullptr);
  std::thread([] { ixa_kv_store(nullptr, nullptr, nullptr); }).join();
  EXPECT_TRUE(std::string(ixa_last_error()).starts_with("topk: context: ")) << ixa_last_error();
}

OPERATOR_TEST(ManyThreadsOnOneContext) {
  constexpr int kThreads = 4;
  std::vector<std::unique_ptr<Case>> cases;
  std::list<Placed> placed;
  std::list<Stream> streams;
  std::vector<std::thread> threads;
  for (int t = 0; t < kThreads; ++t) {
    Maker make(t);
    placed.emplace_back(device, *cases.emplace_back(op.typical(make, 1 + t)));
  }
  for (Placed& each : placed) {
    threads.emplace_back([&each, &device, stream = streams.emplace_back(device).handle()] {
      for (int64_t n = device.sized(1, 3, 30); n > 0; --n) {
        EXPECT_EQ(each.stage.enqueue(each.call, stream), IXA_OK) << ixa_last_error();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (const Stream& stream : streams) stream.wait();
  for (const auto& c : cases) {
    require_same_outcome(*c, placed.front().collect(), run(device, *c));
    placed.pop_front();
  }
}

// The parent's OpenMP workers do not exist in the child, which would wait for them for ever.
OPERATOR_TEST_ON(kCpu, WorksAfterFork) {
  const auto threaded = Device::open(device.tier(), 2);
  Maker make;
  const auto c = op.typical(make, device.sized(4, 24, 0));
  const Outcome in_parent = run(*threaded, *c);
  EXPECT_TRUE(holds_in_child([&] {
    require_same_outcome(*c, run(*threaded, *c), in_parent);
    return true;
  }));
}

}  // namespace
}  // namespace ixa_test
