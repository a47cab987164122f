// Python references and errors. Everything in this folder runs with the GIL, unless it says not.
#pragma once

#include <Python.h>

#include <indexattn/core.h>

#include <memory>
#include <string>

namespace ixa::python {

// Thrown once a Python exception has been set.
struct PythonError {};

struct DropReference {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Reference = std::unique_ptr<PyObject, DropReference>;

// Takes the new reference that a C API call returned.
inline Reference own(PyObject* result) {
  if (result == nullptr) throw PythonError{};
  return Reference(result);
}

[[noreturn]] inline void raise_error(PyObject* type, const std::string& message) {
  PyErr_SetString(type, message.c_str());
  throw PythonError{};
}

// Raises the exception that stands for a failed status, with the library's message.
void check(ixa_status status);

// A module or one of its attributes, found at its first use and kept for good. Its constructor is
// constant, since a guarded static could deadlock: an import may let another thread in.
class Import {
 public:
  constexpr explicit Import(const char* module, const char* attribute = nullptr)
      : module_(module), attribute_(attribute) {}

  PyObject* get() { return object_ != nullptr ? object_ : load(); }

  template <typename... Objects>
  Reference operator()(Objects*... arguments) {
    return own(PyObject_CallFunctionObjArgs(get(), arguments..., nullptr));
  }

 private:
  PyObject* load();

  const char* module_;
  const char* attribute_;
  PyObject* object_ = nullptr;
};

// The module indexattn._frameworks, which knows each tensor library's ways.
PyObject* frameworks();

inline void append(PyObject* list, PyObject* item) {
  if (PyList_Append(list, item) != 0) throw PythonError{};
}

// Runs work that touches no Python object and does not throw.
template <typename Work>
ixa_status without_gil(const Work& work) {
  PyThreadState* state = PyEval_SaveThread();
  const ixa_status status = work();
  PyEval_RestoreThread(state);
  return status;
}

}  // namespace ixa::python
