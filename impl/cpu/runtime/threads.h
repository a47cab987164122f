// The one place where CPU kernels use more than one thread.
#pragma once

#include "impl/core/call.h"

namespace ixa::cpu {

using TaskFunction = void (*)(const void* body, int64_t begin, int64_t end);

void run_tasks(const Device& device, int64_t count, double cycles, TaskFunction function,
               const void* body);

// Calls body(i) for each i in [0, count), starting them in that order. `cycles` is a rough cost of
// them all, which keeps small calls on the calling thread and hands out cheap tasks in batches.
// Throws std::bad_alloc if any call did; `body` may throw nothing else.
template <typename Body>
void parallel_for(const Device& device, int64_t count, double cycles, const Body& body) {
  const TaskFunction function = [](const void* erased, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) (*static_cast<const Body*>(erased))(i);
  };
  run_tasks(device, count, cycles, function, &body);
}

// The last of `count` items whose first_task is at most `task`. first_task starts at 0 and never
// falls, so that is the item which the task belongs to.
template <typename Item>
const Item& owner_of(int64_t task, const Item* items, int64_t count) {
  while (count > 1) {
    const int64_t half = count / 2;
    if (items[half].first_task <= task) items += half;
    count -= half;
  }
  return *items;
}

}  // namespace ixa::cpu
