#include "cases/caches.h"

#include <algorithm>
#include <cmath>

namespace ixa_test {
namespace {

// A code's place among the fp8 numbers; both zeros are 0.
int step_of(uint8_t code) { return (code & 0x80) != 0 ? -(code & 0x7F) : code; }

}  // namespace

double scale_for(double largest, ixa_scale_format format) {
  const double scale = std::max(largest, 1e-4) / 448;
  return format == IXA_SCALE_FORMAT_POW2 ? std::exp2(std::ceil(std::log2(scale))) : scale;
}

double largest_magnitude(const Reals& group) {
  double largest = 0;
  for (const double x : group) {
    if (!std::isfinite(x)) return kNan;
    largest = std::max(largest, std::abs(x));
  }
  return largest;
}

void CodeCheck::scale(const std::string& where, const Reals& group, double got) const {
  const double largest = largest_magnitude(group);
  const double low = scale_for(largest * (1 - slack_), format_);
  const double high = scale_for(largest * (1 + slack_), format_);
  const double rounding = 2 * epsilon(kF32);
  const bool right = format_ == IXA_SCALE_FORMAT_POW2
                         ? got == low || got == high
                         : got >= low * (1 - rounding) && got <= high * (1 + rounding);
  if (std::isnan(largest) ? !std::isnan(got) : !right) {
    fail("the scale of ", where, " is ", got, ", expected ", scale_for(largest, format_));
  }
}

void CodeCheck::codes(const std::string& where, const Reals& group, double scale,
                      const uint8_t* got) {
  if (std::isnan(scale)) return;
  const float reciprocal = 1 / static_cast<float>(scale);
  for (int64_t i = 0; i < length(group); ++i) {
    uint8_t expected = 0;
    store(kFp8, &expected, static_cast<float>(group[i]) * reciprocal);
    const int distance = std::abs(step_of(got[i]) - step_of(expected));
    if (distance > 1 || std::isnan(load(kFp8, got + i))) {
      fail("code ", i, " of ", where, " is ", load(kFp8, got + i), ", expected ",
           load(kFp8, &expected));
    }
    ++total_;
    unequal_ += distance;
  }
}

void CodeCheck::finish() const {
  if (unequal_ > ceil_div(total_, 100)) fail(unequal_, " of ", total_, " codes are a step off");
}

IndexCache IndexCache::blank(Maker& make, int64_t pages, int64_t page_size, int64_t dim, int rank) {
  Tensor bytes = make.blank(kU8, {pages, (dim + 4) * page_size});
  if (rank > 2) bytes = bytes.viewed({pages, page_size, dim + 4}, {bytes.strides[0], dim + 4, 1});
  return {rank > 3 ? bytes.with_unit_dimension(2) : bytes, dim};
}

uint8_t* IndexCache::codes(int64_t slot) const {
  return bytes.at(slot / page_size()) + slot % page_size() * dim;
}

uint8_t* IndexCache::scale(int64_t slot) const {
  return bytes.at(slot / page_size()) + page_size() * dim + slot % page_size() * 4;
}

Tensor blank_kv_cache(Maker& make, Type type, int64_t least_slots, int64_t width, int rank) {
  if (rank == 2) return make.blank(type, {least_slots, width});
  Tensor paged = make.blank(type, {ceil_div(least_slots, kKvPageSize), kKvPageSize, width});
  return rank == 3 ? paged : paged.with_unit_dimension(2);
}

Ints occurrences(const Ints& slots, int64_t count) {
  Ints counts(count);
  for (const int64_t slot : slots) {
    if (slot >= 0 && slot < count) ++counts[slot];
  }
  return counts;
}

Tensor copy_of(const Tensor& tensor) {
  Tensor copy = tensor;
  copy.storage = std::make_shared<Bytes>(*tensor.storage);
  return copy;
}

}  // namespace ixa_test
