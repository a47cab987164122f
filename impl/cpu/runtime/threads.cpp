#include "impl/cpu/runtime/threads.h"

#include <atomic>
#include <new>

#include "impl/cpu/runtime/processor.h"

namespace ixa::cpu {
namespace {

// Below this, waking the other threads costs more than they save.
constexpr double kParallelCycles = 60'000;
// A batch of tasks should dwarf the contended increment that claims it.
constexpr double kBatchCycles = 10'000;

// The tasks of one parallel_for, which any number of threads may share.
struct Work {
  TaskFunction function;
  const void* body;
  int64_t count;
  int64_t batch;
  std::atomic<int64_t> next = 0;
  std::atomic<bool> out_of_memory = false;
};

// Runs batches of tasks until all have been claimed.
void take_part(void* erased) noexcept {
  auto& [function, body, count, batch, next, out_of_memory] = *static_cast<Work*>(erased);
  try {
    for (int64_t begin = next.fetch_add(batch); begin < count; begin = next.fetch_add(batch)) {
      function(body, begin, smaller(begin + batch, count));
    }
  } catch (const std::bad_alloc&) {
    out_of_memory = true;
    next = count;
  }
}

}  // namespace

void run_tasks(const Device& device, int64_t count, double cycles, TaskFunction function,
               const void* body) {
  // All threads or one: libgomp ends the spare threads of a smaller team, and the pool is shared.
  const int threads = count > 1 && cycles >= kParallelCycles ? thread_count(device) : 1;
  if (threads == 1) return function(body, 0, count);

  const auto batch = static_cast<int64_t>(1 + static_cast<double>(count) * kBatchCycles / cycles);
  Work work = {function, body, count, batch};
  if (const HostPool& host = device.host_pool; host.run != nullptr) {
    host.run(host.pool, static_cast<int32_t>(smaller<int64_t>(threads, count)), take_part, &work);
    take_part(&work);  // A busy pool may have left it all.
  } else {
#pragma omp parallel num_threads(threads)
    take_part(&work);
  }
  if (work.out_of_memory) throw std::bad_alloc();
}

}  // namespace ixa::cpu
