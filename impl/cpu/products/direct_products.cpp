#include "impl/cpu/products/direct_products.h"

#include "impl/cpu/products/register_block.h"
#include "impl/cpu/simd/convert.h"

namespace ixa::cpu::IXA_TIER {
namespace {

// With kDirectRows rows, these keys make one dot product for each lane.
constexpr int kBlockKeys = kLanes / kDirectRows;

// Lane i of the result is the sum of the lanes of x[i].
template <int kCount = kLanes>
IXA_INLINE Floats sum_each(Floats (&x)[kLanes]) {
  constexpr int kHalf = kCount / 2;
  IXA_UNROLL
  for (int i = 0; i < kHalf; ++i) {
    exchange_blocks<kHalf>(x[i], x[i + kHalf], EachLane{});
    x[i] += x[i + kHalf];
  }
  if constexpr (kHalf > 1) return sum_each<kHalf>(x);
  return x[0];
}

// kWhole: no vector passes the end of a row.
template <DType kType, bool kWhole>
IXA_INLINE Floats load_numbers(const std::byte* row, int64_t i, int dim) {
  if constexpr (kWhole) return load_floats<kType>(row + i * size_of(kType));
  return i < dim ? load_floats<kType>(row, i, dim) : Floats{};
}

template <DType kType, bool kWhole>
void multiply_keys_of(const Matrix queries, const StoredRows keys, const Matrix logits) {
  for (int first = keys.range.begin; first < keys.range.end; first += kBlockKeys) {
    Floats sums[kLanes] = {};
    for (int64_t i = 0; i < keys.dim; i += kLanes) {
      if (i * size_of(kType) % kCacheLine == 0) {
        for (int j = 0; j < kBlockKeys; ++j) prefetch(keys.upcoming[first + j], i * size_of(kType));
      }
      IXA_UNROLL
      for (int j = 0; j < kBlockKeys; ++j) {
        const Floats key = load_numbers<kType, kWhole>(keys.rows[first + j], i, keys.dim);
        IXA_UNROLL
        for (int r = 0; r < kDirectRows; ++r) {
          Floats& sum = sums[r * kBlockKeys + j];
          sum = multiply_add(load_vector(queries.row(r) + i), key, sum);
        }
      }
    }
    const Floats products = sum_each(sums);
    constexpr int kBytes = kBlockKeys * sizeof(float);
    for (int r = 0; r < kDirectRows; ++r) {
      memcpy(logits.row(r) + first, bytes_of(&products) + r * kBytes, kBytes);
    }
  }
}

template <DType kType, bool kWhole>
void add_values_of(const Matrix weights, const StoredRows values, const Matrix out) {
  for (int64_t column = 0; column < values.dim; column += kRegisterColumns) {
    RegisterBlock<kDirectRows> block;
    const int64_t offset = column * size_of(kType);
    for (int64_t j = values.range.begin; j < values.range.end; ++j) {
      for (int line = 0; line < kRegisterColumns * size_of(kType); line += kCacheLine) {
        if (offset % kCacheLine == 0) prefetch(values.upcoming[j], offset + line);
      }
      block.add(weights, j, [&](int v) {
        return load_numbers<kType, kWhole>(values.rows[j], column + v * kLanes, values.dim);
      });
    }
    block.store(out.from(0, column), true);
  }
}

}  // namespace

void multiply_keys(const Matrix& queries, int rows, const StoredRows& keys, const Matrix& logits) {
  const auto kernel = with_float_type(keys.dtype, [&]<DType kType>() {
    return keys.dim % kLanes == 0 ? multiply_keys_of<kType, true> : multiply_keys_of<kType, false>;
  });
  for (int row = 0; row < rows; row += kDirectRows)
    kernel(queries.from(row), keys, logits.from(row));
}

void add_values(const Matrix& weights, int rows, const StoredRows& values, const Matrix& sums) {
  const bool whole = values.dim % kRegisterColumns == 0;
  const auto kernel = with_float_type(values.dtype, [&]<DType kType>() {
    return whole ? add_values_of<kType, true> : add_values_of<kType, false>;
  });
  for (int row = 0; row < rows; row += kDirectRows)
    kernel(weights.from(row), values, sums.from(row));
}

}  // namespace ixa::cpu::IXA_TIER
