#include "impl/cpu/products/turned_logits.h"

#include "impl/cpu/simd/vector.h"

namespace ixa::cpu::IXA_TIER {

TurnedLogits::TurnedLogits(int dim, int rows, int tile_keys)
    : dim_(dim),
      rows_(rows),
      queries_(depth_of(dim), rows),
      logits_(rows > 0 ? tile_keys : 0, round_up(rows, kPanel)) {}

void TurnedLogits::set_queries(const Matrix& queries, Prefetcher& ahead) {
  for (int first = 0; first < round_up(rows_, kPanel); first += kLanes) {
    const std::byte* rows[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      rows[i] = first + i < rows_ ? bytes_of(queries.row(first + i)) : kZeroRow;
    }
    pack_keys(rows, kOperandType, dim_, queries_, first, ahead);
  }
}

void TurnedLogits::multiply_keys(const Matrix& keys, int first, Prefetcher& ahead) {
  const Range columns = {0, round_up(rows_, kPanel)};
  multiply({keys, queries_, logits_.from(first), kPanel, {0, depth_of(dim_)}, columns}, ahead);
}

void TurnedLogits::read(Range rows, Range keys, const Matrix& logits) const {
  for (int key = keys.begin; key < keys.end; key += kLanes) {
    for (int row = 0; row < rows.size(); row += kLanes) {
      Floats block[kLanes];
      IXA_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        block[i] = load_vector(logits_.row(key + i) + rows.begin + row);
      }
      transpose(block);
      IXA_UNROLL
      for (int i = 0; i < kLanes; ++i) store_vector(logits.row(row + i) + key, block[i]);
    }
  }
}

}  // namespace ixa::cpu::IXA_TIER
