#include "tensor.h"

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

// A call's tensors are nearly always of one type, so the last answer is kept, with the type.
const DLPackExchangeAPI* exchange_api(PyObject* object) {
  static PyObject* last_type = nullptr;
  static const DLPackExchangeAPI* last_api = nullptr;
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  if (type == last_type) return last_api;
  const DLPackExchangeAPI* api = find_exchange_api(type);
  const Reference previous(last_type);
  last_type = Py_NewRef(type);
  last_api = api;
  return api;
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

Tensor::Tensor(Argument argument, PyObject* object, Access access, PyObject* stream)
    : argument_(argument),
      access_(access),
      stream_(stream),
      api_(exchange_api(object)),
      object_(Py_NewRef(object)) {
  if (api_ != nullptr) borrow_by_exchange_api();
  if (api_ == nullptr || is_lazy_view(object, view_)) borrow_by_capsule();
}

Tensor::Tensor(Argument argument, DLManagedTensorVersioned* managed)
    : argument_(argument), managed_(managed), view_(managed->dl_tensor) {}

void Tensor::borrow_by_exchange_api() {
  if (api_->dltensor_from_py_object_no_sync(object(), &view_) != 0) raise_export_error(argument_);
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
  if (api_ == nullptr || stream_ != Py_None) {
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
  if (api_->managed_tensor_allocator(&prototype, &managed, &reason, note_error) != 0) {
    raise_error(PyExc_MemoryError, argument.label() + " could not be allocated: " + reason);
  }
  return {argument, managed};
}

bool Tensor::compact_rows() {
  if (access_ != Access::kRead || view_.ndim < 1 || view_.strides == nullptr) return false;
  const int last = view_.ndim - 1;
  const bool takes_any_stride =
      (view_.dtype.code == kDLInt || view_.dtype.code == kDLUInt) && view_.dtype.bits >= 32;
  if (takes_any_stride || view_.shape[last] <= 1 || view_.strides[last] == 1) return false;
  const Reference copy = own(PyObject_CallMethod(frameworks(), "compact", "OO", object(), stream_));
  if (copy.get() == Py_None) return false;
  *this = Tensor(argument_, copy.get(), access_, stream_);
  return true;
}

void* Tensor::current_stream() const {
  void* stream = nullptr;
  if (api_ == nullptr) {
    const Reference handle =
        own(PyObject_CallMethod(frameworks(), "current_stream", "(O)", object()));
    stream = PyLong_AsVoidPtr(handle.get());
  } else if (api_->current_work_stream(kDLCUDA, view_.device.device_id, &stream) != 0) {
    throw PythonError{};
  }
  return stream;
}

}  // namespace ixa::python
