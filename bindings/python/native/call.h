// One operator call: converts its Python arguments, keeps its tensors alive, and launches it.
#pragma once

#include "runtime.h"
#include "torch_rules.h"

#include <cstddef>
#include <initializer_list>
#include <list>
#include <memory_resource>
#include <optional>
#include <vector>

namespace ixa::python {

enum class Need { kRequired, kOptional };

// Whether an operator can use a workspace. Asking for its size checks the arguments once more.
enum class Scratch { kNever, kSometimes };

// What a call asks about its operator instead of running it: see indexattn._queries.
enum class Query { kNone, kWorkspace, kKernel };

// Each converter is named after a kind of field, and turns an optional None into zero.
class Call {
 public:
  struct Option {
    const char* name;
    int32_t value;
  };

  Call(const char* operation, Scratch scratch, PyObject* workspace, PyObject* stream);

  const DLTensor* input(const char* name, PyObject* value);
  DLTensor* output(const char* name, PyObject* value);
  const DLTensor* const* inputs(const char* name, PyObject* values, int64_t& count);
  DLTensor* const* outputs(const char* name, PyObject* values, int64_t& count);
  int64_t integer(const char* name, PyObject* value, Need need) const;
  double real(const char* name, PyObject* value, Need need) const;
  ixa_bool flag(const char* name, PyObject* value) const;
  int32_t choice(const char* name, PyObject* value, std::initializer_list<Option> options) const;

  // Returns the outputs, or the answer to a query.
  template <typename Args, typename Launch, typename Measure, typename NameKernel>
  PyObject* run(const Args& args, Launch launch, Measure measure, NameKernel name_kernel,
                PyObject* faults) {
    const Context context = device_context();
    if (query_ == Query::kKernel) {
      const char* name = nullptr;
      check(attempt([&] { return name_kernel(context.get(), &args, &name); }));
      return PyUnicode_FromString(name);
    }
    int64_t minimum = 0;
    int64_t preferred = 0;
    // The CPU allocates its own scratch.
    if (is_query() || (scratch_ == Scratch::kSometimes && workspace_ == Py_None && on_gpu())) {
      check(attempt([&] { return measure(context.get(), &args, &minimum, &preferred); }));
    }
    if (is_query()) return Py_BuildValue("LL", minimum, preferred);
    refuse_torch_tangents(operation_, tensors_);
    const ixa_launch where = prepare_launch(preferred, faults);
    const ixa_status status =
        attempt([&] { return without_gil([&] { return launch(context.get(), &args, &where); }); });
    if (status == IXA_OK && on_gpu()) keep_until_done(where.stream);
    if (status == IXA_OK || status == IXA_FAULT) record_torch_writes(operation_, tensors_);
    check(status);
    return results();
  }

 private:
  // The library alone knows which inputs need contiguous rows, so they are copied once it refuses.
  template <typename Step>
  ixa_status attempt(const Step& step) {
    const ixa_status status = step();
    return status == IXA_INVALID_ARGUMENT && compact_inputs() ? step() : status;
  }

  DLTensor* borrow(const char* name, PyObject* value, Access access);
  DLTensor* const* borrow_all(const char* name, PyObject* values, Access access, int64_t& count);
  [[noreturn]] void raise_wrong_type(const char* name, PyObject* value, const char* wanted) const;
  bool is_query() const { return query_ != Query::kNone; }
  Context device_context();
  bool on_gpu() const { return first_on_gpu_ != nullptr; }
  void keep_until_done(void* stream) const;
  bool compact_inputs();
  ixa_launch prepare_launch(int64_t workspace_bytes, PyObject* faults);
  PyObject* results() const;

  const char* operation_;
  Scratch scratch_;
  PyObject* workspace_;
  Query query_;
  Reference stream_;  // An int, or None.
  bool met_torch_ = false;
  const Tensor* first_output_ = nullptr;
  Tensor* first_on_gpu_ = nullptr;  // It chooses the device and the stream.
  std::optional<Tensor> own_workspace_;

  // Enough that no ordinary call allocates.
  std::byte arena_bytes_[4096];
  std::pmr::monotonic_buffer_resource arena_{arena_bytes_, sizeof arena_bytes_};
  // Lists, since the argument struct points into them.
  Tensors tensors_{&arena_};
  std::pmr::list<std::pmr::vector<DLTensor*>> tensor_lists_{&arena_};
  std::pmr::vector<PyObject*> results_{&arena_};
};

}  // namespace ixa::python
