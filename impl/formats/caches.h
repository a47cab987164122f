// Views of the two caches: from a slot to its data and scales.
#pragma once

#include "impl/formats/codec.h"

namespace ixa {

// A page is page_size rows of data, then as many rows of scales, at any alignment.
template <typename Byte>
struct IndexCacheOf {
  Byte* data = nullptr;
  int64_t pages = 0;
  int64_t page_stride = 0;
  Divisor page_size = {};
  int code_bytes = 0;   // The format's, at hand for the kernels' inner loops.
  int scale_bytes = 0;  // Likewise.
  Format format;

  IXA_INLINE explicit operator bool() const { return data != nullptr; }
  IXA_INLINE int64_t slots() const { return pages * page_size.value; }
  IXA_INLINE Byte* codes(int64_t page, int64_t offset = 0) const {
    return data + page * page_stride + offset * code_bytes;
  }
  IXA_INLINE Byte* scale(int64_t page, int64_t offset = 0) const {
    return codes(page, page_size.value) + offset * scale_bytes;
  }
  IXA_INLINE StoredRowOf<Byte> at(int64_t slot) const {
    const int64_t page = page_size.quotient(slot);
    const int64_t offset = slot - page * page_size.value;
    return {codes(page, offset), scale(page, offset)};
  }
  // Whether every page starts at a multiple of `bytes`.
  IXA_INLINE bool aligned(int64_t bytes) const { return all_aligned(bytes, data, page_stride); }
};

using IndexCache = IndexCacheOf<const std::byte>;
using OutIndexCache = IndexCacheOf<std::byte>;

// A slot's data lies at slot * row_stride + page * page_gap, and its scales likewise.
template <typename Byte>
struct KvCacheOf {
  Byte* data = nullptr;
  int64_t slots = 0;
  int64_t row_stride = 0;
  int64_t page_gap = 0;  // What a page's stride adds to its rows'.
  Divisor page_size = {};
  Byte* scale_data = nullptr;
  int64_t scale_stride = 0;
  int64_t scale_gap = 0;
  Format format;

  IXA_INLINE explicit operator bool() const { return data != nullptr; }
  IXA_INLINE Byte* row(int64_t slot) const {
    return data + slot * row_stride + (page_gap != 0 ? page_size.quotient(slot) * page_gap : 0);
  }
  IXA_INLINE Byte* scales(int64_t slot) const {
    return scale_data + slot * scale_stride +
           (scale_gap != 0 ? page_size.quotient(slot) * scale_gap : 0);
  }
  IXA_INLINE StoredRowOf<Byte> at(int64_t slot) const { return {row(slot), scales(slot)}; }
  // Whether every row's data starts at a multiple of `bytes`.
  IXA_INLINE bool aligned(int64_t bytes) const {
    return all_aligned(bytes, data, row_stride, page_gap);
  }
  IXA_INLINE bool scales_aligned(int64_t bytes) const {
    return all_aligned(bytes, scale_data, scale_stride, scale_gap);
  }
};

using KvCache = KvCacheOf<const std::byte>;
using OutKvCache = KvCacheOf<std::byte>;

}  // namespace ixa
