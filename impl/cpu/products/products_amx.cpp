// multiply() on AMX: two by two tiles of sums, fed by two tiles of each operand.
#include "impl/cpu/products/amx.h"
#include "impl/cpu/products/products.h"
#include "impl/cpu/runtime/processor.h"

namespace ixa::cpu::amx {
namespace {

constexpr int kTile = 16;
enum : int { kUpperSums = 0, kLowerSums = 2, kUpperLeft = 4, kLowerLeft = 5, kRight = 6 };
// A larger right operand comes from L2 for every block of rows, and should leave L1 to the left
// one.
constexpr int kCachedWords = 8 << 10;

// These three work on the two tiles that span a panel.
template <int kSums>
IXA_INLINE void start_sums(const Matrix& out, bool accumulate) {
  if (accumulate) {
    load_tile<kSums>(out.data, out.stride);
    load_tile<kSums + 1>(out.data + kTile, out.stride);
  } else {
    zero_tile<kSums>();
    zero_tile<kSums + 1>();
  }
}

template <int kSums, int kLeft>
IXA_INLINE void add_to_sums() {
  multiply_tiles<kSums, kLeft, kRight>();
  multiply_tiles<kSums + 1, kLeft, kRight + 1>();
}

template <int kSums>
IXA_INLINE void store_sums(const Matrix& out) {
  store_tile<kSums>(out.data, out.stride);
  store_tile<kSums + 1>(out.data + kTile, out.stride);
}

// Over a block's first steps, this brings the next panel's sums into L1.
template <int kRows>
IXA_INLINE void prefetch_next_sums(const Matrix& out, int step) {
  constexpr int kStepRows = 8;
  for (int row = step * kStepRows; row < smaller((step + 1) * kStepRows, kRows); ++row) {
    prefetch_for_writing(out.row(row) + kPanel, kPanel * sizeof(float));
  }
}

template <bool kHasLower>
IXA_INLINE void multiply_block(const Matrix left, const float* right, int depth, const Matrix out,
                               bool accumulate, bool streams, Prefetcher& ahead) {
  start_sums<kUpperSums>(out, accumulate);
  if constexpr (kHasLower) start_sums<kLowerSums>(out.from(kTile), accumulate);
  for (int d = 0; d < depth; d += kTile) {
    load_tile<kUpperLeft>(left.data + d, left.stride);
    if (streams) {
      stream_tile<kRight>(right + d * kPanel, kPanel);
      stream_tile<kRight + 1>(right + d * kPanel + kTile, kPanel);
      if (accumulate) prefetch_next_sums<(kHasLower ? 2 : 1) * kTile>(out, d / kTile);
    } else {
      load_tile<kRight>(right + d * kPanel, kPanel);
      load_tile<kRight + 1>(right + d * kPanel + kTile, kPanel);
    }
    add_to_sums<kUpperSums, kUpperLeft>();
    if constexpr (kHasLower) {
      load_tile<kLowerLeft>(left.row(kTile) + d, left.stride);
      add_to_sums<kLowerSums, kLowerLeft>();
    }
    ahead.step();
  }
  store_sums<kUpperSums>(out);
  if constexpr (kHasLower) store_sums<kLowerSums>(out.from(kTile));
}

}  // namespace

bool obtain() { return obtain_tiles(); }

ProductUnit::ProductUnit() { configure_tiles(); }
ProductUnit::~ProductUnit() { release_tiles(); }

void multiply(const Product& product, Prefetcher& ahead) {
  const auto [left, right, out, rows, depth, columns, accumulate] = product;
  const bool streams = depth.size() * columns.size() > kCachedWords;
  for (int row = 0; row < rows; row += 2 * kTile) {
    const Matrix block = left.from(row, depth.begin);
    for (int column = columns.begin; column < columns.end; column += kPanel) {
      const float* panel = right.at(depth.begin, column);
      if (rows - row > kTile) {
        multiply_block<true>(block, panel, depth.size(), out.from(row, column), accumulate, streams,
                             ahead);
      } else {
        multiply_block<false>(block, panel, depth.size(), out.from(row, column), accumulate,
                              streams, ahead);
      }
    }
  }
}

}  // namespace ixa::cpu::amx
