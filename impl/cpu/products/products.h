// The matrix products of scoring and attention, with fp32 sums.
//
// As a rule queries are rows, and keys (or a value's dims) columns, so any number of heads fills
// the vectors. Operands are stored as 32-bit words: one fp32, or with AVX512-BF16 two bf16 that
// are neighbours along the summed dimension. That dimension is the depth, and counts words.
//
// An element's arithmetic does not depend on the other rows or columns of its product.
#pragma once

#include "impl/cpu/simd/prefetcher.h"
#include "impl/formats/caches.h"

namespace ixa::cpu::IXA_TIER {

// The columns of a RegisterBlock, for 32 vector registers or for 16.
#if IXA_TIER_HAS(avx512) || defined(__aarch64__)
inline constexpr int kRegisterColumns = 4 * kLanes;
#else
inline constexpr int kRegisterColumns = 2 * kLanes;
#endif

inline constexpr DType kOperandType = IXA_TIER_HAS(avx512_bf16) ? DType::kBF16 : DType::kF32;

#if IXA_TIER_HAS(amx)
inline constexpr int kPanel = 32;      // The columns that one register block spans.
inline constexpr int kRowStep = 16;    // A product reads and writes rows in multiples of this.
inline constexpr int kBlockRows = 32;  // The rows to multiply at once, so that results stay in L1.
#else
inline constexpr int kPanel = kRegisterColumns;
inline constexpr int kRowStep = 1;
inline constexpr int kBlockRows = 48;
#endif

inline constexpr int kPerWord = 4 / size_of(kOperandType);
inline constexpr int kPerVector = kPerWord * kLanes;
inline constexpr int kLineWords = kCacheLine / 4;

// The depth of a row of `dim` numbers, which zeros pad to whole vectors.
IXA_INLINE constexpr int depth_of(int dim) { return ceil_div(dim, kPerVector) * kLanes; }

// Products of pairs round nothing that the caller stored: other formats go to those of fp32.
IXA_INLINE bool is_exact_in_bf16(DType dtype) {
  return dtype == DType::kBF16 || dtype == DType::kFp8;
}

// A rough cost of packing one column of `dim` numbers and multiplying `rows` rows with it.
IXA_INLINE double cycles_per_column(int64_t rows, int dim) {
  constexpr int kTileGain = IXA_TIER_HAS(amx) ? 4 : 1;
  return (10.0 * kTileGain + rows) * dim / (2 * kPerVector * kTileGain);
}

struct Range {
  int begin = 0;
  int end = 0;

  IXA_INLINE int size() const { return end - begin; }
};

// Row-major words: a left operand, or fp32 results.
struct Matrix {
  float* data = nullptr;
  int64_t stride = 0;

  IXA_INLINE float* row(int64_t i) const { return data + i * stride; }
  IXA_INLINE Matrix from(int64_t i, int column = 0) const { return {row(i) + column, stride}; }
};

// A right operand: panels of kPanel columns, each laid out [depth][kPanel].
struct Panels {
  float* data = nullptr;
  int64_t stride = 0;

  IXA_INLINE float* at(int word, unsigned column) const {
    return data + column / kPanel * stride + word * kPanel + column % kPanel;
  }
};

// Both pad their strides by a cache line, which spreads rows and panels over L1's sets.
class ScratchMatrix : public Matrix {
 public:
  IXA_INLINE ScratchMatrix(int64_t rows, int columns)
      : Matrix{nullptr, round_up(columns, kLineWords) | kLineWords},
        words_(round_up(rows, kRowStep) * stride) {
    data = words_.data();
  }

 private:
  Scratch<float> words_;
};

class ScratchPanels : public Panels {
 public:
  IXA_INLINE ScratchPanels(int depth, int columns)
      : Panels{nullptr, depth * kPanel + kLineWords}, words_(ceil_div(columns, kPanel) * stride) {
    data = words_.data();
  }

 private:
  Scratch<float> words_;
};

// Stands in for a key or value that is masked, in any format.
alignas(kCacheLine) inline constexpr std::byte kZeroRow[4 * kMaxHeadDim] = {};

// One row of a left operand.
void pack_query(const std::byte* from, DType dtype, int dim, float* to);

// One row of a byte cache as numbers of kOperandType. `to` needs a vector to spare.
void dequantise_row(StoredRow from, const Format& format, std::byte* to);

// kLanes keys become the columns from `first`, with their dims as the depth.
void pack_keys(const std::byte* const* keys, DType dtype, int dim, const Panels& to, int first,
               Prefetcher& ahead);

// kLanes values become the depth from key `first`, with their dims as the columns.
void pack_values(const std::byte* const* values, DType dtype, int dim, const Panels& to, int first,
                 Prefetcher& ahead);

// out[0..rows)[columns] = left[0..rows)[depth] * right[depth][columns], or += with `accumulate`.
// `columns` covers whole panels, and `depth` whole vectors and at least one.
struct Product {
  Matrix left;
  Panels right;
  Matrix out;
  int rows = 0;
  Range depth;
  Range columns;
  bool accumulate = false;
};

void multiply(const Product& product, Prefetcher& ahead);

// multiply() may be called only while one of these lives on the thread.
class ProductUnit {
 public:
#if IXA_TIER_HAS(amx)
  ProductUnit();
  ~ProductUnit();
#endif
};

}  // namespace ixa::cpu::IXA_TIER
