// The layouts of quantised rows, restated from the public headers.
#pragma once

#include <indexattn/indexattn.h>

#include "support/maker.h"

namespace ixa_test {

inline constexpr ixa_cache_format kCacheFormats[] = {
    IXA_CACHE_FORMAT_FP8_BLOCKS,   IXA_CACHE_FORMAT_FP8_PLANES, IXA_CACHE_FORMAT_MXFP8,
    IXA_CACHE_FORMAT_MXFP8_PLANES, IXA_CACHE_FORMAT_NVFP4,      IXA_CACHE_FORMAT_NVFP4_PLANES,
    IXA_CACHE_FORMAT_FP8_PLAIN};

inline constexpr ixa_index_format kIndexFormats[] = {IXA_INDEX_FORMAT_FP8, IXA_INDEX_FORMAT_MXFP8,
                                                     IXA_INDEX_FORMAT_MXFP4};

double fp4_value(int code);
// The nearest code, or of two the even one, with the sign of `value`.
int fp4_code(double value);

struct ByteRow {
  enum Scales { kNoScales, kFloatScales, kE8m0Scales, kFp8Scales };

  bool fp4 = false;
  int64_t coded_dims = 0;
  int64_t plain_dims = 0;  // bf16, after the codes.
  Scales scales = kNoScales;
  int64_t group = 0;
  int64_t scale_bytes = 0;  // With their padding.
  bool planes = false;

  static ByteRow of(ixa_cache_format format, int64_t latent_dim, int64_t rope_dim);
  static ByteRow of_index(ixa_index_format format, int64_t dim);

  int64_t groups() const { return ceil_div(coded_dims, group); }
  int64_t code_bytes() const { return fp4 ? coded_dims / 2 : coded_dims; }
  int64_t bytes() const { return code_bytes() + scale_bytes + 2 * plain_dims; }

  // Places in a cache [slots, bytes()] or [pages, P, (1,) bytes()].
  uint8_t* codes_at(const Tensor& cache, int64_t slot) const;
  uint8_t* scale_at(const Tensor& cache, int64_t slot, int64_t g = 0) const;
  uint8_t* plain_at(const Tensor& cache, int64_t slot) const;

  // From the bytes of one scale.
  double scale_value(const uint8_t* at) const;
  double code(const Tensor& cache, int64_t slot, int64_t i) const;
  double scale(const Tensor& cache, int64_t slot, int64_t g) const;
  Reals numbers(const Tensor& cache, int64_t slot) const;

  // Poisoned, with pages of `page_size` unless `rank` is 2 and the format has no planes.
  Tensor blank(Maker& make, int64_t least_slots, int rank, int64_t page_size = 16) const;
  // Random codes and scales, for numbers of about 1. Float scales are no powers of two.
  void fill(Maker& make, const Tensor& cache) const;
  // Makes the row's numbers NaN.
  void poison(const Tensor& cache, int64_t slot) const;
};

}  // namespace ixa_test
