// Caches of floats, the index cache, and the quantisation rule, restated from the public headers.
#pragma once

#include "cases/formats.h"
#include "support/case.h"

namespace ixa_test {

// The scale of a group whose largest magnitude is `largest`.
double scale_for(double largest, ixa_scale_format format);
// NaN if the group holds NaN or inf.
double largest_magnitude(const Reals& group);

// Holds codes to the accuracy rule: each within one step, and 99% of them equal.
class CodeCheck {
 public:
  // `slack` is the relative error that the numbers may have before they are quantised.
  CodeCheck(ixa_scale_format format, double slack) : format_(format), slack_(slack) {}

  // The codes and the scales of a row. With no slack, a format that fixes its scales must be exact.
  void row(const std::string& where, const ByteRow& layout, const Reals& numbers,
           const uint8_t* codes, const uint8_t* scales);
  void codes(const std::string& where, const Reals& group, double scale, const uint8_t* got);
  void finish() const;

 private:
  void scale(const std::string& where, const Reals& group, double got) const;
  void fixed_group(const std::string& where, const ByteRow& layout, const Reals& group,
                   double scale, const uint8_t* got);

  ixa_scale_format format_;
  double slack_;
  int64_t total_ = 0;
  int64_t unequal_ = 0;
};

struct IndexCache {
  Tensor bytes;  // Of rank 2, 3 or 4.
  int64_t dim = 0;

  static IndexCache blank(Maker& make, int64_t pages, int64_t page_size, int64_t dim, int rank = 2);
  int64_t pages() const { return bytes.shape[0]; }
  int64_t page_size() const {
    return bytes.rank() == 2 ? bytes.width() / (dim + 4) : bytes.shape[1];
  }
  uint8_t* codes(int64_t slot) const;
  uint8_t* scale(int64_t slot) const;
};

// A KV cache of rank 2, or of rank 3 or 4 with pages of kKvPageSize. Tensor::row takes a slot.
inline constexpr int64_t kKvPageSize = 16;
Tensor blank_kv_cache(Maker& make, Type type, int64_t least_slots, int64_t width, int rank);

// From one cache to another of the same shape.
void copy_row(const ByteRow& layout, const Tensor& from, const Tensor& to, int64_t slot);

// How many times each of `count` slots occurs. One that occurs twice is left unspecified.
Ints occurrences(const Ints& slots, int64_t count);

// A tensor with storage of its own.
Tensor copy_of(const Tensor& tensor);

}  // namespace ixa_test
