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

}  // namespace

void run_tasks(const Device& device, int64_t count, double cycles, TaskFunction function,
               const void* body) {
  // All threads or one: libgomp ends the spare threads of a smaller team, and the pool is shared.
  const int threads = count > 1 && cycles >= kParallelCycles ? thread_count(device) : 1;
  if (threads == 1) return function(body, 0, count);

  const auto batch = static_cast<int64_t>(1 + static_cast<double>(count) * kBatchCycles / cycles);
  std::atomic<int64_t> next = 0;
  std::atomic<bool> out_of_memory = false;
#pragma omp parallel num_threads(threads)
  {
    try {
      for (int64_t begin = next.fetch_add(batch); begin < count; begin = next.fetch_add(batch)) {
        function(body, begin, smaller(begin + batch, count));
      }
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
      next = count;
    }
  }
  if (out_of_memory) throw std::bad_alloc();
}

}  // namespace ixa::cpu
