#include "object.h"

namespace ixa::python {

void check(ixa_status status) {
  static constinit Import fault_error("indexattn._runtime", "FaultError");
  if (status == IXA_OK) return;
  const std::string message = ixa_last_error();
  switch (status) {
    case IXA_INVALID_ARGUMENT:
    case IXA_UNSUPPORTED:
      raise_error(PyExc_ValueError, message);
    case IXA_INVALID_DTYPE:
      raise_error(PyExc_TypeError, message);
    case IXA_OUT_OF_MEMORY:
      raise_error(PyExc_MemoryError, message);
    case IXA_FAULT:
      raise_error(fault_error.get(), message);
    default:
      raise_error(PyExc_RuntimeError, message);
  }
}

PyObject* Import::load() {
  Reference found = own(PyImport_ImportModule(module_));
  if (attribute_ != nullptr) found = own(PyObject_GetAttrString(found.get(), attribute_));
  return object_ = found.release();
}

PyObject* frameworks() {
  static constinit Import module("indexattn._frameworks");
  return module.get();
}

}  // namespace ixa::python
