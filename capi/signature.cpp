#include "capi/signature.h"

#include <algorithm>
#include <cinttypes>
#include <cmath>
#include <limits>
#include <new>

#include "capi/overlap.h"
#include "impl/core/error.h"
#include "impl/cuda/runtime/runtime.h"

namespace ixa::capi {
namespace {

static_assert(kMaxContext == IXA_MAX_CONTEXT && kMaxHeads == IXA_MAX_HEADS &&
              kMaxHeadDim == IXA_MAX_HEAD_DIM);

constexpr uintptr_t kFirstMappedAddress = 4096;

std::string describe(const Dim& dim) {
  if (dim.size == nullptr) return "1";
  return dim.size->name + (dim.plus != 0 ? " + " + std::to_string(dim.plus) : "");
}

std::string describe(Shape shape, bool with_head) {
  std::string text;
  for (const Dim& dim : shape) {
    if (dim.size != nullptr || with_head) text += (text.empty() ? "[" : ", ") + describe(dim);
  }
  return text + "]";
}

// The place of kOneHead in a shape, or -1.
int head_dimension(Shape shape) {
  const Dim* head = std::ranges::find(shape, nullptr, &Dim::size);
  return head != shape.end() ? static_cast<int>(head - shape.begin()) : -1;
}

// "slots: expected shape [R, k] with R = 4 from query, got [3, 8]"
[[noreturn]] void refuse_shape(const Tensor& tensor, Shape shape, const Size* culprit) {
  std::string expected = describe(shape, false);
  if (head_dimension(shape) >= 0) expected += " or " + describe(shape, true);
  if (culprit != nullptr) {
    expected += std::string(" with ") + culprit->name + " = " + std::to_string(culprit->value) +
                " from " + culprit->fixed_by;
  }
  fail(Status::kInvalidArgument, "%s: expected shape %s, got %s", tensor.name, expected.c_str(),
       tensor.shape_text().c_str());
}

void match_shape(Tensor& tensor, Shape shape) {
  if (shape.size() == 0) return;
  const int head = head_dimension(shape);
  const int sizes = static_cast<int>(shape.size()) - (head >= 0 ? 1 : 0);
  const bool has_head = head >= 0 && tensor.dims == sizes + 1 && tensor.shape[head] == 1;
  if (tensor.dims != sizes && !has_head) refuse_shape(tensor, shape, nullptr);
  const int64_t* actual = tensor.shape;
  for (const Dim& dim : shape) {
    if (dim.size == nullptr) {
      if (has_head) ++actual;
      continue;
    }
    const int64_t value = *actual++ - dim.plus;
    if (dim.size->fixed_by == nullptr) dim.size->fix(tensor.name, value);
    if (dim.size->value != value) refuse_shape(tensor, shape, dim.size);
  }
  if (has_head) tensor.drop_dimension(head);
}

// "values: expected dtype float32, got float16; its dtype follows from scores"
[[noreturn]] void refuse_dtype(const Tensor& tensor, Dtypes dtypes) {
  const std::string cause =
      dtypes.source != nullptr ? std::string("; its dtype follows from ") + dtypes.source : "";
  fail(Status::kInvalidDtype, "%s: expected dtype %s, got %s%s", tensor.name,
       capi::describe(dtypes.elements).c_str(), capi::describe(tensor.type).c_str(), cause.c_str());
}

std::string describe(DLDevice device) {
  const auto type = bits_as<int32_t>(device.device_type);
  if (type == kDLCPU) return "cpu";
  if (type == kDLCUDA) return "cuda:" + std::to_string(device.device_id);
  return "DLPack device type " + std::to_string(type);
}

}  // namespace

Size& Size::fix(const char* argument, int64_t to) {
  if (to < minimum) {
    fail(Status::kInvalidArgument, "%s: expected %s of at least %" PRId64 ", got %" PRId64,
         argument, name, minimum, to);
  }
  if (to > limit) {
    fail(Status::kUnsupported, "%s: %s = %" PRId64 " is past the limit of %" PRId64, argument, name,
         to, limit);
  }
  value = to;
  fixed_by = argument;
  return *this;
}

void Signature::refuse_missing(const char* name) {
  fail(Status::kInvalidArgument, "%s: this argument is required", name);
}

Tensor Signature::add(const char* name, const DLTensor& raw, bool written, Dtypes dtypes,
                      Shape shape, Place place) {
  Tensor tensor = Tensor::read(name, raw);
  if ((tensor.element & dtypes.elements) == 0) refuse_dtype(tensor, dtypes);
  match_shape(tensor, shape);
  if (data_ == Data::kNeeded) {
    check_place(raw, tensor, place);
    if (dtypes.elements != kAnyElement) check_alignment(tensor);
    check_overlap(tensor, written);
  }
  return tensor;
}

void Signature::check_place(const DLTensor& raw, Tensor& tensor, Place place) const {
  const auto type = bits_as<int32_t>(raw.device.device_type);  // It may be no enumerator.
  const bool on_host = type == kDLCPU || type == kDLCUDAHost;
  const bool must_be_pinned = device_.is_cuda() && on_host && place == Place::kDeviceOrPinned;
  const bool reachable =
      device_.is_cuda()
          ? (type == kDLCUDA && raw.device.device_id == device_.id) || type == kDLCUDAManaged
          : on_host;
  if (!reachable && !must_be_pinned) {
    const DLDevice expected = {device_.is_cuda() ? kDLCUDA : kDLCPU, device_.id};
    fail(Status::kInvalidArgument, "%s: expected a tensor on device %s, got %s", tensor.name,
         describe(expected).c_str(), describe(raw.device).c_str());
  }
  if (reinterpret_cast<uintptr_t>(raw.data) < kFirstMappedAddress && tensor.count != 0) {
    fail(Status::kInvalidArgument, "%s: its data is NULL%s; pass a tensor that holds its elements",
         tensor.name, raw.data != nullptr ? " plus an offset" : "");
  }
  if (must_be_pinned && tensor.count != 0) map_pinned(tensor);
}

// The driver decides what is pinned, since torch labels its pinned tensors kDLCPU.
void Signature::map_pinned(Tensor& tensor) const {
  const cuda::CurrentDevice current(device_);
  std::byte* first = cuda::pinned_address(tensor.data + tensor.lowest);
  if (first == nullptr || cuda::pinned_address(tensor.data + tensor.highest) == nullptr) {
    fail(Status::kInvalidArgument,
         "%s: expected a tensor on device cuda:%d or in pinned host memory, got cpu memory that "
         "is not pinned",
         tensor.name, device_.id);
  }
  tensor.data = first - tensor.lowest;
}

void Signature::check_alignment(const Tensor& tensor) const {
  if (device_.is_cuda() && !all_aligned(tensor.element_bytes, tensor.data)) {
    fail(Status::kInvalidArgument, "%s: CUDA needs its elements at multiples of their %d bytes",
         tensor.name, tensor.element_bytes);
  }
}

void Signature::check_overlap(const Tensor& tensor, bool written) {
  if (written && certainly_overlaps_itself(tensor)) {
    fail(Status::kInvalidArgument, "%s: the elements of an output may not overlap each other",
         tensor.name);
  }
  for (int i = 0; i < count_; ++i) {
    const Entry& other = seen_[i].entry;
    if (other.tensor.name == in_place_ && same_elements(tensor, other.tensor)) continue;
    if ((written || other.written) && certainly_overlap(tensor, other.tensor)) {
      fail(Status::kInvalidArgument, "%s: an output may not overlap %s",
           written ? tensor.name : other.tensor.name, written ? other.tensor.name : tensor.name);
    }
  }
  if (count_ == kMaxTensors) fail(Status::kInternalError, "%s: too many tensors", tensor.name);
  new (&seen_[count_++].entry) Entry{tensor, written};
}

void require(bool condition, const char* message) {
  if (!condition) fail(Status::kInvalidArgument, "%s", message);
}

bool flag(const char* name, ixa_bool value) { return choice(name, value, 2) != 0; }

int32_t choice(const char* name, int32_t value, int32_t count) {
  if (value < 0 || value >= count) {
    fail(Status::kInvalidArgument, "%s: expected a value from 0 to %d, got %d", name, count - 1,
         value);
  }
  return value;
}

int64_t bounded(const char* name, int64_t value, int64_t minimum, int64_t limit) {
  return Size{"a value", minimum, limit}.fix(name, value).value;
}

float finite(const char* name, double value) {
  if (!(std::abs(value) <= std::numeric_limits<float>::max())) {
    fail(Status::kInvalidArgument, "%s: expected a finite float32, got %g", name, value);
  }
  return static_cast<float>(value);
}

}  // namespace ixa::capi
