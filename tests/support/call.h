// An operator's argument struct with the tensor descriptions it points to, the same for all of
// them.
#pragma once

#include <indexattn/indexattn.h>

#include <cstring>
#include <list>

#include "support/tensor.h"

namespace ixa_test {

struct Argument {
  std::string name;
  Tensor tensor;
  bool written;
  DLTensor description;  // Its data is null until a Stage places the call.
};

class Call {
 public:
  Call() = default;
  Call(const Call&) = delete;  // The struct points into `arguments`.
  Call& operator=(const Call&) = delete;

  // Null for an absent tensor.
  DLTensor* tensor(const std::string& argument, const Tensor& tensor, bool written);
  DLTensor* const* list(const std::string& argument, const std::vector<Tensor>& tensors,
                        bool written);
  template <typename T>
  T scalar(const char* argument, T value) {
    note(argument, static_cast<double>(value));
    return value;
  }

  template <auto kRun, auto kWorkspace, auto kKernel, typename Args>
  void set(const char* operator_name, const Args& values) {
    name = operator_name;
    args.resize(sizeof values / sizeof(int64_t));
    std::memcpy(args.data(), &values, sizeof values);
    run = [](const ixa_context* context, const void* args, const ixa_launch* launch) {
      return kRun(context, static_cast<const Args*>(args), launch);
    };
    workspace = [](const ixa_context* context, const void* args, int64_t* least, int64_t* best) {
      return kWorkspace(context, static_cast<const Args*>(args), least, best);
    };
    kernel = [](const ixa_context* context, const void* args, const char** name) {
      return kKernel(context, static_cast<const Args*>(args), name);
    };
  }

  template <typename Args>
  void edit(void (*change)(Args&)) {
    Args values;
    std::memcpy(&values, args.data(), sizeof values);
    change(values);
    std::memcpy(args.data(), &values, sizeof values);
  }

  Argument& operator[](const std::string& argument);
  // "topk(scores f32[2, 9], k 3, ...)".
  std::string description() const { return name + "(" + signature_ + ")"; }

  std::string name;
  Ints args;  // The struct's bytes; args[0] is struct_size.
  std::list<Argument> arguments;
  ixa_status (*run)(const ixa_context*, const void*, const ixa_launch*) = nullptr;
  ixa_status (*workspace)(const ixa_context*, const void*, int64_t*, int64_t*) = nullptr;
  ixa_status (*kernel)(const ixa_context*, const void*, const char**) = nullptr;

 private:
  void note(const std::string& text);
  void note(const char* argument, double value);

  std::list<std::vector<DLTensor*>> lists_;
  std::string signature_;
};

// For Case::bind, where members are named as the struct's fields:
//   BIND(topk, INPUT(scores), SCALAR(k), OUTPUT(indices));
#define INPUT(field) .field = call.tensor(#field, field, false)
#define OUTPUT(field) .field = call.tensor(#field, field, true)
#define SCALAR(field) .field = call.scalar(#field, field)
#define BIND(op, ...)                                          \
  call.set<ixa_##op, ixa_##op##_workspace, ixa_##op##_kernel>( \
      #op, ixa_##op##_args{.struct_size = sizeof(ixa_##op##_args), __VA_ARGS__})

}  // namespace ixa_test
