#include "call.h"

#include <algorithm>

namespace ixa::python {
namespace {

constexpr size_t kUsualResults = 16;

Reference stream_handle(const char* operation, PyObject* stream) {
  if (stream == Py_None) return Reference(Py_NewRef(stream));
  return own(PyObject_CallMethod(frameworks(), "stream_handle", "sO", operation, stream));
}

Query query_in(PyObject* workspace) {
  static constinit Import workspace_query("indexattn._queries", "WORKSPACE");
  static constinit Import kernel_query("indexattn._queries", "KERNEL");
  if (workspace == workspace_query.get()) return Query::kWorkspace;
  return workspace == kernel_query.get() ? Query::kKernel : Query::kNone;
}

}  // namespace

Call::Call(const char* operation, Scratch scratch, PyObject* workspace, PyObject* stream)
    : operation_(operation),
      scratch_(scratch),
      workspace_(workspace),
      query_(query_in(workspace)),
      stream_(stream_handle(operation, stream)) {
  results_.reserve(kUsualResults);
}

DLTensor* Call::borrow(const char* name, PyObject* value, Access access) {
  if (value == Py_None) return nullptr;
  // Ahead of the export, whose error for a tracer's own tensors would not name the remedy.
  if (!met_torch_ && !is_query() && producer_of(value).is_torch) {
    met_torch_ = true;
    refuse_torch_tracers(operation_);
  }
  Tensor& tensor = tensors_.emplace_back(Argument{operation_, name}, value, access, stream_.get());
  if (!is_query()) tensor.require_data();
  if (access == Access::kWrite && first_output_ == nullptr) first_output_ = &tensor;
  return tensor.view();
}

DLTensor* const* Call::borrow_all(const char* name, PyObject* values, Access access,
                                  int64_t& count) {
  if (PyList_Check(values) == 0 && PyTuple_Check(values) == 0) {
    raise_wrong_type(name, values, "a list or tuple of tensors");
  }
  const Reference items = own(PySequence_Tuple(values));
  count = PyTuple_Size(items.get());
  auto& views = tensor_lists_.emplace_back();
  for (int64_t i = 0; i < count; ++i) {
    views.push_back(borrow(name, PyTuple_GetItem(items.get(), i), access));
  }
  return views.data();
}

const DLTensor* Call::input(const char* name, PyObject* value) {
  return borrow(name, value, Access::kRead);
}

DLTensor* Call::output(const char* name, PyObject* value) {
  if (value != Py_None) results_.push_back(value);
  return borrow(name, value, Access::kWrite);
}

const DLTensor* const* Call::inputs(const char* name, PyObject* values, int64_t& count) {
  return borrow_all(name, values, Access::kRead, count);
}

DLTensor* const* Call::outputs(const char* name, PyObject* values, int64_t& count) {
  results_.push_back(values);
  return borrow_all(name, values, Access::kWrite, count);
}

void Call::raise_wrong_type(const char* name, PyObject* value, const char* wanted) const {
  PyErr_Clear();
  PyErr_Format(PyExc_TypeError, "%s: %s must be %s, got %R", operation_, name, wanted,
               Py_TYPE(value));
  throw PythonError{};
}

int64_t Call::integer(const char* name, PyObject* value, Need need) const {
  if (value == Py_None && need == Need::kOptional) return 0;
  int overflow = 0;
  const int64_t result = PyLong_AsLongLongAndOverflow(value, &overflow);
  if (overflow != 0) {
    raise_error(PyExc_ValueError, Argument{operation_, name}.label() + " does not fit 64 bits");
  }
  if (result == -1 && PyErr_Occurred() != nullptr) raise_wrong_type(name, value, "an integer");
  return result;
}

double Call::real(const char* name, PyObject* value, Need need) const {
  if (value == Py_None && need == Need::kOptional) return 0;
  const double result = PyFloat_AsDouble(value);
  if (result == -1 && PyErr_Occurred() != nullptr) raise_wrong_type(name, value, "a number");
  return result;
}

ixa_bool Call::flag(const char* name, PyObject* value) const {
  // Truth alone would take the string "false" for yes.
  const int truth = value == Py_None || PyNumber_Check(value) != 0 ? PyObject_IsTrue(value) : -1;
  if (truth < 0) raise_wrong_type(name, value, "True or False");
  return truth;
}

int32_t Call::choice(const char* name, PyObject* value,
                     std::initializer_list<Option> options) const {
  if (value == Py_None) return 0;
  if (PyUnicode_Check(value) == 0) raise_wrong_type(name, value, "a string");
  for (const Option& option : options) {
    if (PyUnicode_CompareWithASCIIString(value, option.name) == 0) return option.value;
  }
  std::string names;
  for (const Option& option : options) {
    names.append(names.empty() ? "'" : " or '").append(option.name).append("'");
  }
  PyErr_Format(PyExc_ValueError, "%s: %s must be %s, got %R", operation_, name, names.c_str(),
               value);
  throw PythonError{};
}

// The library names any tensor that lies where this device cannot use it.
Context Call::device_context() {
  const auto found = std::ranges::find_if(tensors_, &Tensor::on_gpu);
  if (found == tensors_.end()) return context_for({kDLCPU, 0});
  first_on_gpu_ = &*found;
  return context_for({kDLCUDA, found->view()->device.device_id});
}

// A temporary may be dropped as soon as the call returns, while its kernel has yet to run.
void Call::keep_until_done(void* stream) const {
  static constinit Import keep("indexattn._lifetimes", "keep_until_done");
  Reference owners;
  for (const Tensor& tensor : tensors_) {
    const bool gave_the_stream =
        stream_.get() == Py_None && tensor.on_gpu() && tensor.shares_framework_with(*first_on_gpu_);
    if (gave_the_stream || tensor.is_freed_after(stream)) continue;
    if (!owners) owners = own(PyList_New(0));
    append(owners.get(), tensor.owners().get());
  }
  if (!owners) return;
  keep(owners.get(), own(PyLong_FromLong(first_on_gpu_->view()->device.device_id)).get(),
       own(PyLong_FromVoidPtr(stream)).get());
}

bool Call::compact_inputs() {
  bool copied = false;
  for (Tensor& tensor : tensors_) {
    if (tensor.on_gpu() == on_gpu()) copied |= tensor.compact_rows();  // A copy is not pinned.
  }
  return copied;
}

ixa_launch Call::prepare_launch(int64_t workspace_bytes, PyObject* faults) {
  ixa_launch launch{};
  launch.struct_size = sizeof launch;
  if (stream_.get() != Py_None) {
    launch.stream = PyLong_AsVoidPtr(stream_.get());
  } else if (on_gpu()) {
    launch.stream = first_on_gpu_->current_stream();
  }
  // From an output's framework, which unlike an input's is sure to have writable tensors.
  launch.workspace =
      workspace_bytes > 0 && first_output_ != nullptr
          ? own_workspace_.emplace(first_output_->new_workspace(workspace_bytes)).view()
          : borrow("workspace", workspace_, Access::kWrite);
  launch.faults = borrow("faults", faults, Access::kWrite);
  return launch;
}

PyObject* Call::results() const {
  if (results_.size() == 1) return Py_NewRef(results_.front());
  const auto count = static_cast<Py_ssize_t>(results_.size());
  Reference tuple = own(PyTuple_New(count));
  for (Py_ssize_t i = 0; i < count; ++i) PyTuple_SetItem(tuple.get(), i, Py_NewRef(results_[i]));
  return tuple.release();
}

}  // namespace ixa::python
