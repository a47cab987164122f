// A DLTensor that has been read and found sound, and its conversion to the views of impl/.
#pragma once

#include <dlpack/dlpack.h>

#include <string>

#include "impl/core/views.h"

namespace ixa::capi {

// One bit for each element type that an operator tells apart.
enum Element : uint32_t {
  kFloat32 = 1U << 0,
  kFloat16 = 1U << 1,
  kBFloat16 = 1U << 2,
  kFloat8 = 1U << 3,
  kUInt8 = 1U << 4,
  kInt8 = 1U << 5,
  kBool = 1U << 6,
  kInt32 = 1U << 7,
  kInt64 = 1U << 8,
  kUInt32 = 1U << 9,
  kOtherElement = 1U << 10,
};

using Elements = uint32_t;
inline constexpr Elements kFloats = kFloat32 | kFloat16 | kBFloat16;
inline constexpr Elements kInts = kInt32 | kInt64 | kUInt32;  // uint32 is read as int32's bits.
inline constexpr Elements kCodes = kFloat8 | kUInt8;
inline constexpr Elements kBytes = kFloat8 | kUInt8 | kInt8;
inline constexpr Elements kMask = kBool | kUInt8;
inline constexpr Elements kAnyElement = ~Elements{0};

// The element types that an argument may have, and the argument that they follow from, if any.
struct Dtypes {
  Elements elements;
  const char* source;

  // NOLINTNEXTLINE(google-explicit-constructor)
  Dtypes(Elements elements, const char* source = nullptr) : elements(elements), source(source) {}
  Dtypes operator|(Elements others) const { return {elements | others, source}; }
};

// "bfloat16, float16 or float32"
std::string describe(Elements elements);
// "float64"
std::string describe(DLDataType type);

// False when its argument was not passed, and every view of it is then false too.
struct Tensor {
  static constexpr int kMaxDims = 8;

  const char* name = nullptr;
  std::byte* data = nullptr;  // A stand-in address when the DLTensor has none.
  DLDataType type = {};
  Element element = kOtherElement;
  int element_bytes = 0;
  int dims = 0;
  int64_t count = 0;
  int64_t shape[kMaxDims] = {};
  int64_t stride[kMaxDims] = {};  // In bytes, and as impl/core/views.h wants them.
  int64_t lowest = 0;             // The offsets from `data` of the first and last bytes.
  int64_t highest = 0;

  // Refuses a description that is malformed, or whose offsets overflow.
  static Tensor read(const char* name, const DLTensor& tensor);

  explicit operator bool() const { return data != nullptr; }
  std::string shape_text() const;
  // For an argument that must share this tensor's number format.
  Dtypes alike() const { return {(element & kBytes) != 0 ? kCodes : Elements{element}, name}; }
  // Removes a dimension of size 1 other than the last.
  void drop_dimension(int dimension);
  DType dtype() const;

  IntVector ints() const { return {data, stride[0], element == kInt64}; }
  IntTable int_table() const {
    return {data, shape[0], shape[1], stride[0], stride[1], element == kInt64};
  }
  FloatVector floats() const { return {data, stride[0], dtype()}; }
  FloatTable float_table() const;
  OutVector<int32_t> out_ints() const { return {data, stride[0]}; }
  template <typename T>
  OutTable<T> out_table() const {
    return {data, shape[1], stride[0], stride[1]};
  }

  // These refuse a last dimension that is not contiguous.
  void require_contiguous_rows() const;
  OutRows out_rows() const;
  Rows rows() const;
};

}  // namespace ixa::capi
