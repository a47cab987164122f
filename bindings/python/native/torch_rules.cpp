#include "torch_rules.h"

#include <algorithm>

namespace ixa::python {
namespace {

constexpr const char* kHooks = "indexattn._torch_hooks";

constinit Import is_jit_tracing(kHooks, "is_jit_tracing");
constinit Import is_in_dispatch_mode(kHooks, "is_in_dispatch_mode");
constinit Import refuse_tracers(kHooks, "refuse_tracers");
constinit Import is_in_forward_ad(kHooks, "is_in_forward_ad");
constinit Import refuse_tangents(kHooks, "refuse_tangents");
constinit Import increment_versions(kHooks, "increment_versions");
constinit Import forbid_backward("indexattn._gradients", "forbid_backward");

bool is_output(const Tensor& tensor) { return tensor.is_torch() && tensor.is_written(); }
bool is_input(const Tensor& tensor) { return tensor.is_torch() && !tensor.is_written(); }
bool is_float_output(const Tensor& tensor) { return is_output(tensor) && !tensor.is_integral(); }

bool requires_grad(const Tensor& tensor) {
  static PyObject* const name = PyUnicode_InternFromString("requires_grad");
  return tensor.is_torch() && !tensor.is_integral() &&
         own(PyObject_GetAttr(tensor.object(), name)).get() == Py_True;
}

Reference objects(const Tensors& tensors, bool (*wanted)(const Tensor&)) {
  Reference tuple = own(PyTuple_New(std::ranges::count_if(tensors, wanted)));
  Py_ssize_t count = 0;
  for (const Tensor& tensor : tensors) {
    if (wanted(tensor)) PyTuple_SetItem(tuple.get(), count++, Py_NewRef(tensor.object()));
  }
  return tuple;
}

}  // namespace

void refuse_torch_tracers(const char* operation) {
  if (is_jit_tracing().get() == Py_True || is_in_dispatch_mode().get() == Py_True) {
    refuse_tracers(own(PyUnicode_FromString(operation)).get());
  }
}

void refuse_torch_tangents(const char* operation, const Tensors& tensors) {
  if (std::ranges::any_of(tensors, is_float_output) && is_in_forward_ad().get() == Py_True) {
    refuse_tangents(own(PyUnicode_FromString(operation)).get(), objects(tensors, is_input).get());
  }
}

void record_torch_writes(const char* operation, const Tensors& tensors) {
  if (std::ranges::none_of(tensors, is_output)) return;
  const Reference outputs = objects(tensors, is_output);
  increment_versions(outputs.get());
  if (std::ranges::any_of(tensors, is_float_output) &&
      std::ranges::any_of(tensors, requires_grad)) {
    forbid_backward(own(PyUnicode_FromString(operation)).get(), objects(tensors, is_input).get(),
                    outputs.get());
  }
}

}  // namespace ixa::python
