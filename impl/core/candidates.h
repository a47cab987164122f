// The blocks of positions that each row selects among.
#pragma once

#include "impl/core/base.h"

namespace ixa {

// In 32 bits, which a GPU divides far faster than 64. The divisor must fit them too.
IXA_INLINE int narrow_quotient(uint32_t x, const Divisor& by) {
  return static_cast<int>(by.shift >= 0 ? x >> by.shift : x / static_cast<uint32_t>(by.value));
}

// Each row's candidate blocks that hold a position, ascending and distinct. Their positions side by
// side make a compact row, which has no gaps since only a row's last block may be short.
struct Candidates {
  Divisor block_size = {};
  int64_t columns = 0;
  int32_t* blocks = nullptr;  // [R, columns] Entries past the compact row's end are undefined.

  IXA_INLINE explicit operator bool() const { return columns > 0; }

  // The position in the whole row of entry i of the compact one.
  IXA_INLINE int position(int64_t row, int i) const {
    const int column = narrow_quotient(i, block_size);
    return static_cast<int>(i + (blocks[row * columns + column] - column) * block_size.value);
  }

  // Whether a compact row of `length` skips some positions. If not, it is the whole row's start.
  IXA_INLINE bool has_gaps(int64_t row, int length) const {
    return columns > 0 && length > 0 && position(row, length - 1) != length - 1;
  }
};

}  // namespace ixa
