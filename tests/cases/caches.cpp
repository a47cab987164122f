#include "cases/caches.h"

#include <algorithm>
#include <cmath>

namespace ixa_test {
namespace {

// A code's place among the fp8 numbers; both zeros are 0.
int step_of(uint8_t code) { return (code & 0x80) != 0 ? -(code & 0x7F) : code; }

int fp4_step_of(int code) { return (code & 8) != 0 ? -(code & 7) : code; }

// The scale of a format that leaves no choice.
double fixed_scale(const ByteRow& layout, double largest) {
  if (layout.scales == ByteRow::kNoScales) return 1;
  if (std::isnan(largest)) return kNan;
  if (!layout.fp4) return scale_for(largest, IXA_SCALE_FORMAT_POW2);
  if (layout.scales == ByteRow::kFp8Scales) {
    return rounded(kFp8, std::clamp(rounded(kF32, largest / 6), 0x1p-9, 448.0));
  }
  return std::exp2(std::ceil(std::log2(std::max(largest / 6, 0x1p-126))));
}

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

void CodeCheck::fixed_group(const std::string& where, const ByteRow& layout, const Reals& group,
                            double scale, const uint8_t* got) {
  const double largest = largest_magnitude(group);
  if (!is_close(scale, fixed_scale(layout, largest * (1 - slack_)), 0) &&
      !is_close(scale, fixed_scale(layout, largest * (1 + slack_)), 0)) {
    fail("the scale of ", where, " is ", scale, ", expected ", fixed_scale(layout, largest));
  }
  if (std::isnan(scale)) return;
  for (int64_t i = 0; i < length(group); ++i) {
    const double quotient = rounded(kF32, group[i] / scale);
    uint8_t expected = 0;
    store(kFp8, &expected, quotient);
    if (layout.fp4) expected = fp4_code(quotient);
    const uint8_t code = layout.fp4 ? got[i / 2] >> (i % 2 * 4) & 0xF : got[i];
    const int distance = std::abs(layout.fp4 ? fp4_step_of(code) - fp4_step_of(expected)
                                             : step_of(code) - step_of(expected));
    if (slack_ == 0 ? code != expected : distance > 1) {
      fail("code ", i, " of ", where, " is ", code, ", expected ", expected);
    }
    ++total_;
    unequal_ += distance;
  }
}

void CodeCheck::row(const std::string& where, const ByteRow& layout, const Reals& numbers,
                    const uint8_t* codes, const uint8_t* scales) {
  const bool fixed = layout.scales != ByteRow::kFloatScales;
  const int64_t scale_size = fixed ? 1 : 4;
  for (int64_t g = 0; g < layout.groups(); ++g) {
    const int64_t first = g * layout.group;
    const Reals group(numbers.begin() + first,
                      numbers.begin() + std::min(first + layout.group, layout.coded_dims));
    const std::string name = text(where, ", group ", g);
    const double got = layout.scale_value(scales + g * scale_size);
    if (fixed) {
      fixed_group(name, layout, group, got, codes + (layout.fp4 ? first / 2 : first));
    } else {
      scale(name, group, got);
      this->codes(name, group, got, codes + first);
    }
  }
  for (int64_t i = layout.groups() * scale_size; i < layout.scale_bytes; ++i) {
    if (scales[i] != 0) fail("byte ", i, " of the scales of ", where, " is not zero");
  }
}

void copy_row(const ByteRow& layout, const Tensor& from, const Tensor& to, int64_t slot) {
  std::copy_n(layout.codes_at(from, slot), layout.code_bytes(), layout.codes_at(to, slot));
  std::copy_n(layout.scale_at(from, slot), layout.scale_bytes, layout.scale_at(to, slot));
  std::copy_n(layout.plain_at(from, slot), 2 * layout.plain_dims, layout.plain_at(to, slot));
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
