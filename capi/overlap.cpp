#include "capi/overlap.h"

#include <algorithm>
#include <cstdlib>

namespace ixa::capi {
namespace {

uintptr_t first_byte(const Tensor& t) { return reinterpret_cast<uintptr_t>(t.data) + t.lowest; }
uintptr_t last_byte(const Tensor& t) { return reinterpret_cast<uintptr_t>(t.data) + t.highest; }

// Walks toward `address` along the largest strides first; arriving proves that it is a byte of `t`.
bool holds(const Tensor& t, uintptr_t address) {
  if (address < first_byte(t) || address > last_byte(t)) return false;
  auto left = static_cast<int64_t>(address - first_byte(t));
  bool walked[Tensor::kMaxDims] = {};
  for (int round = 0; round < t.dims; ++round) {
    int widest = -1;
    for (int d = 0; d < t.dims; ++d) {
      if (walked[d]) continue;
      if (widest < 0 || std::abs(t.stride[d]) > std::abs(t.stride[widest])) widest = d;
    }
    if (widest < 0 || t.stride[widest] == 0) break;
    walked[widest] = true;
    const int64_t step = std::abs(t.stride[widest]);
    left -= step * smaller(left / step, t.shape[widest] - 1);
  }
  return left < t.element_bytes;
}

}  // namespace

bool certainly_overlap(const Tensor& a, const Tensor& b) {
  if (a.count == 0 || b.count == 0) return false;
  if (last_byte(a) < first_byte(b) || last_byte(b) < first_byte(a)) return false;
  return holds(a, first_byte(b)) || holds(a, last_byte(b)) || holds(b, first_byte(a)) ||
         holds(b, last_byte(a));
}

bool certainly_overlaps_itself(const Tensor& tensor) {
  if (tensor.count == 0) return false;
  // More bytes than the span that they lie in.
  if (tensor.count * tensor.element_bytes > tensor.highest - tensor.lowest + 1) return true;
  for (int inner = 0; inner < tensor.dims; ++inner) {
    if (tensor.shape[inner] == 1) continue;
    const int64_t step = std::abs(tensor.stride[inner]);
    if (step == 0) return true;
    for (int outer = 0; outer < tensor.dims; ++outer) {
      if (outer == inner || tensor.shape[outer] == 1) continue;
      const int64_t jump = std::abs(tensor.stride[outer]);
      if (jump >= step && jump <= step * (tensor.shape[inner] - 1) && jump % step == 0) return true;
    }
  }
  return false;
}

bool same_elements(const Tensor& a, const Tensor& b) {
  return a.data == b.data && a.element == b.element && std::ranges::equal(a.shape, b.shape) &&
         std::ranges::equal(a.stride, b.stride);
}

}  // namespace ixa::capi
