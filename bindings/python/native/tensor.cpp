#include "tensor.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace ixa::python {
namespace {

// The type's table of C functions, if it has one that can lend a tensor without allocating.
const DLPackExchangeAPI* find_exchange_api(PyObject* type) {
  const Reference capsule(PyObject_GetAttrString(type, "__dlpack_c_exchange_api__"));
  auto* header = static_cast<DLPackExchangeAPIHeader*>(
      capsule ? PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api") : nullptr);
  PyErr_Clear();
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) {
    header = header->prev_api;
  }
  const auto* api = reinterpret_cast<const DLPackExchangeAPI*>(header);
  return api != nullptr && api->dltensor_from_py_object_no_sync != nullptr ? api : nullptr;
}

// Raises the producer's pending exception as a ValueError that names the argument.
[[noreturn]] void raise_export_error(Argument argument) {
  PyObject* pending[3] = {};
  PyErr_Fetch(&pending[0], &pending[1], &pending[2]);
  PyErr_NormalizeException(&pending[0], &pending[1], &pending[2]);
  const Reference type(pending[0]);
  const Reference error(pending[1]);
  const Reference traceback(pending[2]);
  const Reference text = own(PyObject_Str(error.get()));
  const char* characters = PyUnicode_AsUTF8AndSize(text.get(), nullptr);
  if (characters == nullptr) throw PythonError{};
  const std::string reason(characters, std::strcspn(characters, "\n"));  // A backtrace may follow.
  raise_error(PyExc_ValueError, argument.label() + " cannot be shared through DLPack: " + reason);
}

// Such a view is complex, or the imaginary parts of a complex tensor, so most need not be asked.
bool is_lazy_view(PyObject* object, const DLTensor& view) {
  const int last = view.ndim - 1;
  const bool may_be_imaginary = view.dtype.code == kDLFloat && last >= 0 &&
                                view.strides != nullptr &&
                                (view.strides[last] != 1 || view.shape[last] == 1);
  if (view.dtype.code != kDLComplex && !may_be_imaginary) return false;
  return own(PyObject_CallMethod(frameworks(), "is_lazy_view", "(O)", object)).get() == Py_True;
}

}  // namespace

// A program's tensors are of few types, so the last answers are kept, each with its type.
Producer producer_of(PyObject* object) {
  static constinit Import is_torch("indexattn._frameworks", "is_torch");
  struct Known {
    PyObject* type = nullptr;
    Producer producer;
  };
  static constinit std::array<Known, 4> recent;
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  for (const Known& known : recent) {
    if (known.type == type) return known.producer;
  }
  const Producer producer = {find_exchange_api(type), is_torch(object).get() == Py_True};
  const Reference forgotten(recent.back().type);
  std::shift_right(recent.begin(), recent.end(), 1);
  recent.front() = {Py_NewRef(type), producer};
  return producer;
}

Tensor::Tensor(Argument argument, PyObject* object, Access access, PyObject* stream)
    : argument_(argument),
      access_(access),
      stream_(stream),
      producer_(producer_of(object)),
      object_(Py_NewRef(object)) {
  if (producer_.api != nullptr) borrow_by_exchange_api();
  if (producer_.api == nullptr || is_lazy_view(object, view_)) borrow_by_capsule();
}

Tensor::Tensor(Argument argument, DLManagedTensorVersioned* managed)
    : argument_(argument), managed_(managed), view_(managed->dl_tensor) {}

void Tensor::borrow_by_exchange_api() {
  if (producer_.api->dltensor_from_py_object_no_sync(object(), &view_) != 0)
    raise_export_error(argument_);
}

// The capsule is held rather than consumed, so its own destructor releases the tensor.
void Tensor::borrow_by_capsule() {
  const Reference exported =
      own(PyObject_CallMethod(frameworks(), "export", "sOiO", argument_.label().c_str(), object(),
                              static_cast<int>(access_ == Access::kWrite), stream_));
  PyObject* capsule = nullptr;
  int type_code = -1;
  if (PyArg_ParseTuple(exported.get(), "Oi", &capsule, &type_code) == 0) throw PythonError{};
  capsule_.reset(Py_NewRef(capsule));

  if (PyCapsule_IsValid(capsule, "dltensor_versioned") != 0) {
    const auto* managed =
        static_cast<DLManagedTensorVersioned*>(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
    if (managed->version.major != DLPACK_MAJOR_VERSION) {
      raise_error(PyExc_ValueError, argument_.label() + " comes in an unknown version of DLPack");
    }
    constexpr uint64_t kUnwritable = DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED;
    if (access_ == Access::kWrite && (managed->flags & kUnwritable) != 0) {
      raise_error(PyExc_ValueError, argument_.label() + " is written, but it is read-only");
    }
    view_ = managed->dl_tensor;
  } else if (PyCapsule_IsValid(capsule, "dltensor") != 0) {
    view_ = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, "dltensor"))->dl_tensor;
  } else {
    raise_error(PyExc_TypeError, argument_.label() + " gave no DLPack capsule");
  }
  if (type_code >= 0) view_.dtype.code = static_cast<uint8_t>(type_code);
}

Tensor Tensor::new_workspace(int64_t bytes) const {
  const Argument argument{argument_.operation, "workspace"};
  // The exchange API allocates for the current stream, so it cannot serve another.
  if (producer_.api == nullptr || stream_ != Py_None) {
    const Reference scratch =
        own(PyObject_CallMethod(frameworks(), "new_workspace", "sOLO", argument.label().c_str(),
                                object(), static_cast<long long>(bytes), stream_));
    return {argument, scratch.get(), Access::kWrite, stream_};
  }
  DLTensor prototype{nullptr, view_.device, 1, {kDLUInt, 8, 1}, &bytes, nullptr, 0};
  DLManagedTensorVersioned* managed = nullptr;
  std::string reason;
  const auto note_error = [](void* text, const char* /*kind*/, const char* message) {
    *static_cast<std::string*>(text) = message;
  };
  if (producer_.api->managed_tensor_allocator(&prototype, &managed, &reason, note_error) != 0) {
    raise_error(PyExc_MemoryError, argument.label() + " could not be allocated: " + reason);
  }
  return {argument, managed};
}

bool Tensor::compact_rows() {
  if (access_ != Access::kRead || view_.ndim < 1 || view_.strides == nullptr) return false;
  const int last = view_.ndim - 1;
  const bool takes_any_stride = is_integral() && view_.dtype.bits >= 32;
  if (takes_any_stride || view_.shape[last] <= 1 || view_.strides[last] == 1) return false;
  const Reference copy = own(PyObject_CallMethod(frameworks(), "compact", "OO", object(), stream_));
  if (copy.get() == Py_None) return false;
  Tensor compact(argument_, copy.get(), access_, stream_);
  view_ = compact.view_;
  copy_ = std::move(compact.object_);
  capsule_ = std::move(compact.capsule_);
  return true;
}

void Tensor::require_data() const {
  // No storage is this large, and most addresses are higher, so torch is seldom asked.
  constexpr uint64_t kLargestOffset = uint64_t{1} << 40;
  static constinit Import require_storage("indexattn._torch_hooks", "require_storage");
  const uint64_t address = reinterpret_cast<uintptr_t>(view_.data) + view_.byte_offset;
  if (address >= kLargestOffset || !is_torch()) return;
  static PyObject* const method = PyUnicode_InternFromString("storage_offset");
  const Reference offset = own(PyObject_CallMethodObjArgs(object(), method, nullptr));
  if (PyLong_Check(offset.get()) != 0 &&  // That of a traced tensor may be symbolic.
      PyLong_AsUnsignedLongLong(offset.get()) * view_.dtype.bits / 8 != address) {
    return;
  }
  require_storage(own(PyUnicode_FromString(argument_.label().c_str())).get(), object());
}

bool Tensor::shares_framework_with(const Tensor& other) const {
  return (is_torch() && other.is_torch()) || Py_TYPE(object()) == Py_TYPE(other.object());
}

bool Tensor::is_freed_after(void* stream) const {
  static constinit Import is_current_stream("indexattn._frameworks", "is_current_stream");
  if (!on_gpu()) return false;
  if (producer_.api != nullptr) return current_stream() == stream;
  return is_current_stream(object(), own(PyLong_FromVoidPtr(stream)).get()).get() == Py_True;
}

Reference Tensor::owners() const {
  const auto or_none = [](const Reference& held) { return held ? held.get() : Py_None; };
  return own(PyTuple_Pack(3, object(), or_none(copy_), or_none(capsule_)));
}

void* Tensor::current_stream() const {
  void* stream = nullptr;
  if (producer_.api == nullptr) {
    const Reference handle =
        own(PyObject_CallMethod(frameworks(), "current_stream", "(O)", object()));
    stream = PyLong_AsVoidPtr(handle.get());
  } else if (producer_.api->current_work_stream(kDLCUDA, view_.device.device_id, &stream) != 0) {
    throw PythonError{};
  }
  return stream;
}

}  // namespace ixa::python
