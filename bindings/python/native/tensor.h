// A Python tensor seen as a DLTensor, for the length of one call.
#pragma once

#include "object.h"

namespace ixa::python {

// Names an argument in messages.
struct Argument {
  const char* operation;
  const char* name;

  std::string label() const { return std::string(operation) + ": " + name; }
};

enum class Access { kRead, kWrite };

// What a tensor's Python type offers.
struct Producer {
  const DLPackExchangeAPI* api = nullptr;
  bool is_torch = false;
};

Producer producer_of(PyObject* object);

// `stream` is the caller's stream as an int, or None for the framework's current one.
class Tensor {
 public:
  Tensor(Argument argument, PyObject* object, Access access, PyObject* stream);

  // Bytes from this tensor's framework, on its device, which may be dropped once work is enqueued.
  Tensor new_workspace(int64_t bytes) const;

  // Views a compact copy of an input whose rows are strided. Tells whether it now does.
  bool compact_rows();

  // Refuses a torch tensor that has no storage, whose address is NULL plus its offset.
  void require_data() const;

  void* current_stream() const;
  // Whether its framework lets no one else use its memory until `stream` has done its work so far.
  bool is_freed_after(void* stream) const;
  // A new reference that keeps its memory alive.
  Reference owners() const;

  bool shares_framework_with(const Tensor& other) const;
  bool on_gpu() const {
    return view_.device.device_type == kDLCUDA || view_.device.device_type == kDLCUDAManaged;
  }
  bool is_torch() const { return producer_.is_torch; }
  bool is_written() const { return access_ == Access::kWrite; }
  bool is_integral() const {
    return view_.dtype.code == kDLInt || view_.dtype.code == kDLUInt || view_.dtype.code == kDLBool;
  }
  DLTensor* view() { return &view_; }
  PyObject* object() const { return object_.get(); }

 private:
  struct CallDeleter {
    void operator()(DLManagedTensorVersioned* managed) const {
      if (managed->deleter != nullptr) managed->deleter(managed);
    }
  };

  Tensor(Argument argument, DLManagedTensorVersioned* managed);
  void borrow_by_exchange_api();
  void borrow_by_capsule();

  Argument argument_;
  Access access_ = Access::kWrite;
  PyObject* stream_ = nullptr;
  Producer producer_;
  Reference object_;
  Reference copy_;
  Reference capsule_;
  std::unique_ptr<DLManagedTensorVersioned, CallDeleter> managed_;
  DLTensor view_{};
};

}  // namespace ixa::python
