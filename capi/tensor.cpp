#include "capi/tensor.h"

#include <algorithm>
#include <cinttypes>

#include "impl/core/error.h"

namespace ixa::capi {
namespace {

// Keeps every sum of offsets far from overflow.
constexpr int64_t kMaxSpan = int64_t{1} << 58;

alignas(256) std::byte stand_in_address;

struct KnownElement {
  Element element;
  uint8_t code;
  uint8_t bits;
  const char* name;
};

constexpr KnownElement kKnownElements[] = {
    {kBFloat16, kDLBfloat, 16, "bfloat16"},
    {kFloat16, kDLFloat, 16, "float16"},
    {kFloat32, kDLFloat, 32, "float32"},
    {kInt32, kDLInt, 32, "int32"},
    {kInt64, kDLInt, 64, "int64"},
    {kUInt32, kDLUInt, 32, "uint32"},
    {kFloat8, kDLFloat8_e4m3fn, 8, "float8_e4m3fn"},
    {kBool, kDLBool, 8, "bool"},
    {kUInt8, kDLUInt, 8, "uint8"},
    {kInt8, kDLInt, 8, "int8"},
};

Element element_of(DLDataType type) {
  for (const KnownElement& known : kKnownElements) {
    if (type.code == known.code && type.bits == known.bits && type.lanes == 1) return known.element;
  }
  return kOtherElement;
}

int64_t bounded_product(const char* name, int64_t a, int64_t b) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product) || product > kMaxSpan || product < -kMaxSpan) {
    fail(Status::kUnsupported, "%s: its shape and strides overflow 64-bit offsets", name);
  }
  return product;
}

void read_shape(const DLTensor& from, Tensor& to) {
  if (from.ndim < 0 || from.ndim > Tensor::kMaxDims) {
    fail(Status::kInvalidArgument, "%s: expected at most %d dimensions, got %d", to.name,
         Tensor::kMaxDims, from.ndim);
  }
  if (from.ndim > 0 && from.shape == nullptr) {
    fail(Status::kInvalidArgument, "%s: its shape is NULL", to.name);
  }
  to.dims = from.ndim;
  to.count = 1;
  for (int d = 0; d < to.dims; ++d) {
    to.shape[d] = from.shape[d];
    if (to.shape[d] < 0) {
      fail(Status::kInvalidArgument, "%s: dimension %d has the negative size %" PRId64, to.name, d,
           to.shape[d]);
    }
    if (to.shape[d] == 0) to.count = 0;
  }
}

int64_t stride_bytes(const Tensor& tensor, int64_t stride) {
  if (stride > kMaxSpan / tensor.element_bytes) {
    fail(Status::kUnsupported,
         "%s: its stride of %" PRId64
         " elements is past any memory; CuPy describes a reversed view so, and if this is one, "
         "copy it",
         tensor.name, stride);
  }
  return bounded_product(tensor.name, stride, tensor.element_bytes);
}

// Producers disagree on the stride of a dimension of size 1, and on all of an empty tensor's.
void read_strides(const DLTensor& from, Tensor& to) {
  int64_t compact = to.element_bytes;
  to.highest = to.element_bytes - 1;
  for (int d = to.dims - 1; d >= 0; --d) {
    if (to.shape[d] <= 1 || to.count == 0) {
      to.stride[d] = d == to.dims - 1 ? to.element_bytes : 0;
    } else {
      to.stride[d] = from.strides != nullptr ? stride_bytes(to, from.strides[d]) : compact;
      const int64_t reach = bounded_product(to.name, to.stride[d], to.shape[d] - 1);
      (reach < 0 ? to.lowest : to.highest) += reach;
    }
    compact = bounded_product(to.name, compact, larger<int64_t>(to.shape[d], 1));
  }
  if (to.count != 0) to.count = compact / to.element_bytes;
}

}  // namespace

std::string describe(Elements elements) {
  std::string text;
  int left = __builtin_popcount(elements);
  for (const KnownElement& known : kKnownElements) {
    if ((elements & known.element) == 0) continue;
    text += known.name;
    --left;
    if (left > 0) text += left == 1 ? " or " : ", ";
  }
  return text;
}

std::string describe(DLDataType type) {
  if (const Element element = element_of(type); element != kOtherElement) return describe(element);
  const std::string bits = std::to_string(type.bits);
  const std::string lanes = type.lanes == 1 ? "" : "x" + std::to_string(type.lanes);
  if (type.code == kDLInt) return "int" + bits + lanes;
  if (type.code == kDLUInt) return "uint" + bits + lanes;
  if (type.code == kDLFloat) return "float" + bits + lanes;
  return "DLPack type " + std::to_string(type.code) + " of " + bits + lanes + " bits";
}

Tensor Tensor::read(const char* name, const DLTensor& tensor) {
  Tensor result;
  result.name = name;
  result.type = tensor.dtype;
  result.element = element_of(tensor.dtype);
  const int bits = tensor.dtype.bits * tensor.dtype.lanes;
  if (bits == 0 || bits % 8 != 0) {
    fail(Status::kInvalidDtype, "%s: expected elements of whole bytes, got %s", name,
         describe(tensor.dtype).c_str());
  }
  result.element_bytes = bits / 8;
  read_shape(tensor, result);
  read_strides(tensor, result);
  if (tensor.byte_offset > kMaxSpan) {
    fail(Status::kUnsupported, "%s: its byte_offset overflows 64-bit offsets", name);
  }
  result.data = tensor.data != nullptr && result.count != 0
                    ? static_cast<std::byte*>(tensor.data) + tensor.byte_offset
                    : &stand_in_address;
  return result;
}

std::string Tensor::shape_text() const {
  std::string text = "[";
  for (int d = 0; d < dims; ++d) text += (d > 0 ? ", " : "") + std::to_string(shape[d]);
  return text + "]";
}

void Tensor::drop_dimension(int dimension) {
  --dims;
  std::copy_n(shape + dimension + 1, dims - dimension, shape + dimension);
  std::copy_n(stride + dimension + 1, dims - dimension, stride + dimension);
  shape[dims] = stride[dims] = 0;
}

DType Tensor::dtype() const {
  if (element == kFloat16) return DType::kF16;
  if (element == kBFloat16) return DType::kBF16;
  return (element & kBytes) != 0 ? DType::kFp8 : DType::kF32;
}

FloatTable Tensor::float_table() const {
  if (!*this) return {};
  return {data, {stride[0], dims == 3 ? stride[1] : 0}, stride[dims - 1], dtype()};
}

void Tensor::require_contiguous_rows() const {
  if (dims > 0 && stride[dims - 1] != element_bytes) {
    fail(Status::kInvalidArgument,
         "%s: expected a contiguous last dimension, got a stride of %" PRId64 " elements", name,
         stride[dims - 1] / element_bytes);
  }
}

OutRows Tensor::out_rows() const {
  require_contiguous_rows();
  OutRows result{data, {}, dtype()};
  for (int d = 0; d < dims - 1; ++d) result.stride[d] = stride[d];
  return result;
}

Rows Tensor::rows() const {
  const OutRows view = out_rows();
  return {view.data, {view.stride[0], view.stride[1], view.stride[2]}, view.dtype};
}

}  // namespace ixa::capi
