// The sums of a few rows of a product, held in vector registers.
#pragma once

#include "impl/cpu/products/operands.h"

namespace ixa::cpu::IXA_TIER {

template <int kRows>
class RegisterBlock {
 public:
  // Adds left[r][d] times one row of the right operand, whose vector v is right(v).
  template <typename Right>
  IXA_INLINE void add(const Matrix& left, int64_t d, const Right& right) {
    Floats columns[kVectors];
    IXA_UNROLL
    for (int v = 0; v < kVectors; ++v) columns[v] = right(v);
    IXA_UNROLL
    for (int r = 0; r < kRows; ++r) {
      IXA_UNROLL
      for (int v = 0; v < kVectors; ++v)
        sums_[r][v] = add_products(left.row(r) + d, columns[v], sums_[r][v]);
    }
  }

  // Adding a block's sums at its end, rather than starting from `out`, keeps long sums accurate.
  IXA_INLINE void store(const Matrix out, bool accumulate) const {
    IXA_UNROLL
    for (int r = 0; r < kRows; ++r) {
      IXA_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* at = out.row(r) + v * kLanes;
        store_vector(at, accumulate ? load_vector(at) + sums_[r][v] : sums_[r][v]);
      }
    }
  }

 private:
  static constexpr int kVectors = kRegisterColumns / kLanes;

  Floats sums_[kRows][kVectors] = {};
};

}  // namespace ixa::cpu::IXA_TIER
