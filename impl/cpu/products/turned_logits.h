// A tile's logits with the keys as rows and the queries as columns. Keys that are dequantised are
// then an operand as they stand, and it is the logits that are transposed. Each sum has the same
// terms in the same order as in the usual product.
#pragma once

#include "impl/cpu/products/products.h"

namespace ixa::cpu::IXA_TIER {

class TurnedLogits {
 public:
  // With no more rows than this, the logits are well under the keys' size.
  IXA_INLINE static int row_limit(int dim) { return depth_of(dim) / 2; }

  TurnedLogits(int dim, int rows, int tile_keys);

  void set_queries(const Matrix& queries, Prefetcher& ahead);

  // kPanel rows of `keys`, which are the tile's from `first`.
  void multiply_keys(const Matrix& keys, int first, Prefetcher& ahead);

  // Row i of `logits` gets query rows.begin + i, up to a multiple of kLanes rows.
  void read(Range rows, Range keys, const Matrix& logits) const;

 private:
  int dim_;
  int rows_;
  ScratchPanels queries_;
  ScratchMatrix logits_;
};

}  // namespace ixa::cpu::IXA_TIER
