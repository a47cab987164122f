// What torch expects of code that reads and writes its tensors behind its dispatcher.
#pragma once

#include "tensor.h"

#include <list>
#include <memory_resource>

namespace ixa::python {

using Tensors = std::pmr::list<Tensor>;

// Refuses a tracer that would miss the call.
void refuse_torch_tracers(const char* operation);

// Refuses an input with a forward-mode tangent, which a float output would lose.
void refuse_torch_tangents(const char* operation, const Tensors& tensors);

// Counts a launch's writes in torch's versions, and makes a backward pass through them raise.
void record_torch_writes(const char* operation, const Tensors& tensors);

}  // namespace ixa::python
