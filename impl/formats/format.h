// How a row of numbers lies in a cache. A Format is a value, and may be a template argument.
#pragma once

#include "impl/core/numbers.h"

namespace ixa {

// fp8 is e4m3fn. fp4 is e2m1, with number 2i in the low half of byte i.
enum class Code : int32_t { kF32, kF16, kBF16, kFp8, kFp4 };
enum class Scale : int32_t { kNone, kF32, kE8m0, kFp8 };

IXA_INLINE constexpr int bits_of(Code code) {
  switch (code) {
    case Code::kF32:
      return 32;
    case Code::kF16:
    case Code::kBF16:
      return 16;
    case Code::kFp8:
      return 8;
    case Code::kFp4:
      return 4;
  }
  __builtin_unreachable();
}

IXA_INLINE constexpr int size_of(Scale scale) {
  switch (scale) {
    case Scale::kNone:
      return 0;
    case Scale::kF32:
      return 4;
    case Scale::kE8m0:
    case Scale::kFp8:
      return 1;
  }
  __builtin_unreachable();
}

// A row is `coded_dims` codes, then `plain_dims` bf16. A coded number is its code times the scale
// of its group. The scales follow the codes, or with `planes` they follow the page's last row.
struct Format {
  Code code = Code::kF32;
  int coded_dims = 0;
  Scale scale = Scale::kNone;
  int group = kMaxHeadDim;  // The codes that share a scale.
  int plain_dims = 0;
  bool planes = false;
  int scale_padding = 1;  // Zeros bring a row's scales to a multiple of this many bytes.

  // Rows of a tensor's own elements.
  IXA_INLINE static constexpr Format of(DType dtype, int dims) {
    return {static_cast<Code>(dtype), dims};
  }

  IXA_INLINE constexpr bool quantised() const { return bits_of(code) <= 8; }
  // Of the codes, which may not be fp4.
  IXA_INLINE constexpr DType dtype() const { return static_cast<DType>(code); }
  IXA_INLINE constexpr int dims() const { return coded_dims + plain_dims; }
  IXA_INLINE constexpr int groups() const { return ceil_div(coded_dims, group); }

  IXA_INLINE constexpr int code_bytes() const { return coded_dims * bits_of(code) / 8; }
  IXA_INLINE constexpr int scale_bytes() const {
    return round_up(groups() * size_of(scale), scale_padding);
  }
  IXA_INLINE constexpr int plain_offset() const {
    return code_bytes() + (planes ? 0 : scale_bytes());
  }
  // The part of a row that is contiguous.
  IXA_INLINE constexpr int data_bytes() const { return plain_offset() + 2 * plain_dims; }
  IXA_INLINE constexpr int bytes() const { return code_bytes() + scale_bytes() + 2 * plain_dims; }

  constexpr bool operator==(const Format& other) const = default;
};

static_assert(Format::of(DType::kF32, 1).code == Code::kF32 &&
              Format::of(DType::kF16, 1).code == Code::kF16 &&
              Format::of(DType::kBF16, 1).code == Code::kBF16 &&
              Format::of(DType::kFp8, 1).code == Code::kFp8);

// Where one row lies, at any alignment.
template <typename Byte>
struct StoredRowOf {
  Byte* data = nullptr;
  Byte* scales = nullptr;
};

using StoredRow = StoredRowOf<const std::byte>;
using OutStoredRow = StoredRowOf<std::byte>;

}  // namespace ixa
