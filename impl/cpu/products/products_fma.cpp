// multiply() on the vector units: a block of rows by one panel stays in registers.
#include "impl/cpu/products/register_block.h"

namespace ixa::cpu::IXA_TIER {
namespace {

// Their sums take three quarters of the registers; the rest hold one step of the operands.
constexpr int kRegisterRows = 6;
// The depth of a panel that stays in L1 while every block of rows passes over it.
constexpr int kCachedDepth = 128;
// The depth between two steps of the prefetcher.
constexpr int kPacedDepth = 16;

template <int kRows>
void multiply_block(const Matrix left, const float* right, int depth, const Matrix& out,
                    bool accumulate, Prefetcher& ahead) {
  RegisterBlock<kRows> block;
  int64_t d = 0;
  const auto add_until = [&](int64_t end) __attribute__((always_inline)) {
    for (; d < end; ++d) {
      block.add(left, d, [=](int v) { return load_vector(right + d * kPanel + v * kLanes); });
    }
  };
  while (d < depth && ahead.pending()) {
    ahead.step();
    add_until(smaller<int64_t>(d + kPacedDepth, depth));
  }
  add_until(depth);
  block.store(out, accumulate);
}

constexpr decltype(&multiply_block<1>) kBlockOfRows[kRegisterRows] = {
    multiply_block<1>, multiply_block<2>, multiply_block<3>,
    multiply_block<4>, multiply_block<5>, multiply_block<6>};

// The last two blocks are evened out, since a short one cannot hide the latency of its sums.
int next_block_rows(int left) {
  return left <= kRegisterRows ? left : smaller(kRegisterRows, ceil_div(left, 2));
}

}  // namespace

#if IXA_TIER_HAS(avx512_bf16)
bool is_fast() { return has_fast_pair_products(); }
#endif

void multiply(const Product& product, Prefetcher& ahead) {
  const auto& [left, right, out, rows, depth, columns, accumulate] = product;
  for (int column = columns.begin; column < columns.end; column += kPanel) {
    for (int d = depth.begin; d < depth.end; d += kCachedDepth) {
      for (int row = 0; row < rows;) {
        const int count = next_block_rows(rows - row);
        kBlockOfRows[count - 1](left.from(row, d), right.at(d, column),
                                smaller(kCachedDepth, depth.end - d), out.from(row, column),
                                accumulate || d > depth.begin, ahead);
        row += count;
      }
    }
  }
}

}  // namespace ixa::cpu::IXA_TIER
