// Validation: tensors are matched against named sizes, so that an operator's checks read like its
// signature. Every refusal names its argument.
#pragma once

#include <indexattn/core.h>

#include <initializer_list>

#include "capi/tensor.h"
#include "impl/core/call.h"

namespace ixa::capi {

// The first argument to use a size fixes it, and the rest must agree.
struct Size {
  const char* name;
  int64_t minimum = 0;
  int64_t limit = INT64_MAX;
  int64_t value = 0;
  const char* fixed_by = nullptr;

  static Size any(const char* name) { return {name}; }
  static Size rows(const char* name) { return {name, 0, IXA_MAX_ROWS}; }
  static Size context(const char* name) { return {name, 0, IXA_MAX_CONTEXT}; }
  static Size heads(const char* name) { return {name, 1, IXA_MAX_HEADS}; }
  static Size dim(const char* name) { return {name, 1, IXA_MAX_HEAD_DIM}; }

  Size& fix(const char* argument, int64_t to);
  // For a size whose limit fits an int.
  int narrow() const { return static_cast<int>(value); }
};

// One dimension of an expected shape: a size, a size plus 1, or kOneHead.
struct Dim {
  Size* size = nullptr;
  int plus = 0;

  constexpr Dim() = default;
  Dim(Size& size, int plus = 0) : size(&size), plus(plus) {}  // NOLINT(google-explicit-constructor)
};

// A dimension of size 1 that may be left out. The checked tensor never has it.
inline constexpr Dim kOneHead;

using Shape = std::initializer_list<Dim>;

// Where a CUDA call's tensor may lie. A CPU call takes any host memory.
enum class Place { kDevice, kDeviceOrPinned };

class Signature {
 public:
  enum class Data { kNeeded, kMayBeNull };

  Signature(const Device& device, Data data) : device_(device), data_(data) {}

  // A const tensor is an input and any other an output. An empty Shape accepts every shape.
  template <typename T>
  Tensor optional(const char* name, T* tensor, Dtypes dtypes, Shape shape = {},
                  Place place = Place::kDevice) {
    return tensor != nullptr ? add(name, *tensor, !std::is_const_v<T>, dtypes, shape, place)
                             : Tensor{};
  }
  template <typename T>
  Tensor required(const char* name, T* tensor, Dtypes dtypes, Shape shape = {},
                  Place place = Place::kDevice) {
    if (tensor == nullptr) refuse_missing(name);
    return add(name, *tensor, !std::is_const_v<T>, dtypes, shape, place);
  }

  // A later output may be exactly this input, with its address, dtype and strides.
  void allow_in_place(const Tensor& input) { in_place_ = input.name; }

 private:
  static constexpr int kMaxTensors = 24;

  struct Entry {
    Tensor tensor;
    bool written;
  };

  [[noreturn]] static void refuse_missing(const char* name);
  Tensor add(const char* name, const DLTensor& raw, bool written, Dtypes dtypes, Shape shape,
             Place place);
  void check_place(const DLTensor& raw, Tensor& tensor, Place place) const;
  void map_pinned(Tensor& tensor) const;
  void check_alignment(const Tensor& tensor) const;
  void check_overlap(const Tensor& tensor, bool written);

  const Device& device_;
  Data data_;
  const char* in_place_ = nullptr;
  int count_ = 0;
  // Left unconstructed, since clearing it would cost more than all the checks.
  union Slot {
    Slot() {}  // NOLINT(modernize-use-equals-default)
    Entry entry;
  } seen_[kMaxTensors];
};

// Refuses the call with `message` unless `condition` holds.
void require(bool condition, const char* message);

// Scalars.
bool flag(const char* name, ixa_bool value);
int32_t choice(const char* name, int32_t value, int32_t count);
int64_t bounded(const char* name, int64_t value, int64_t minimum, int64_t limit);
float finite(const char* name, double value);

}  // namespace ixa::capi
