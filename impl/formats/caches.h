// The layouts of the two caches. Users keep these bytes, so a layout never changes.
#pragma once

#include "impl/core/numbers.h"

namespace ixa {

// A page is page_size rows of `dim` fp8 codes, then page_size fp32 scales, at any alignment.
template <typename Byte>
struct IndexCacheOf {
  Byte* data = nullptr;
  int64_t pages = 0;
  int64_t page_stride = 0;
  Divisor page_size;
  int dim = 0;

  IXA_INLINE explicit operator bool() const { return data != nullptr; }
  IXA_INLINE int64_t slots() const { return pages * page_size.value; }
  IXA_INLINE Byte* codes(int64_t page, int64_t offset = 0) const {
    return data + page * page_stride + offset * dim;
  }
  IXA_INLINE Byte* scale(int64_t page, int64_t offset = 0) const {
    return codes(page, page_size.value) + offset * 4;
  }
  // Whether every page starts at a multiple of `bytes`.
  IXA_INLINE bool aligned(int64_t bytes) const { return all_aligned(bytes, data, page_stride); }
};

using IndexCache = IndexCacheOf<const std::byte>;
using OutIndexCache = IndexCacheOf<std::byte>;

// A quantised KV row: latent_dim codes, an fp32 scale for each group of them, then rope_dim bf16.
struct Fp8BlocksRow {
  static constexpr int kGroup = 128;

  int latent_dim = 0;
  int rope_dim = 0;

  IXA_INLINE constexpr int groups() const { return ceil_div(latent_dim, kGroup); }
  IXA_INLINE constexpr int scales_offset() const { return latent_dim; }
  IXA_INLINE constexpr int rope_offset() const { return latent_dim + 4 * groups(); }
  IXA_INLINE constexpr int bytes() const { return rope_offset() + 2 * rope_dim; }

  // Number `i` of the row, from any alignment.
  IXA_INLINE float element(const std::byte* row, int64_t i) const {
    if (i >= latent_dim) {
      return from_bf16(load_unaligned<uint16_t>(row + rope_offset() + 2 * (i - latent_dim)));
    }
    return load_float(row, DType::kFp8, i) *
           load_unaligned<float>(row + scales_offset() + 4 * (i / kGroup));
  }
};

// Rows of floats, or of Fp8BlocksRow when dtype is kFp8.
template <typename Byte>
struct KvCacheOf {
  Byte* data = nullptr;
  int64_t slots = 0;
  int64_t row_stride = 0;
  int64_t page_gap = 0;  // What a page's stride adds to its rows'; usually 0.
  Divisor page_size;
  DType dtype = DType::kF32;

  IXA_INLINE bool quantised() const { return dtype == DType::kFp8; }
  IXA_INLINE Byte* row(int64_t slot) const {
    return data + slot * row_stride + (page_gap != 0 ? page_size.quotient(slot) * page_gap : 0);
  }
  // Whether every row starts at a multiple of `bytes`.
  IXA_INLINE bool aligned(int64_t bytes) const {
    return all_aligned(bytes, data, row_stride, page_gap);
  }
};

using KvCache = KvCacheOf<const std::byte>;
using OutKvCache = KvCacheOf<std::byte>;

}  // namespace ixa
