// Attention's two products with one tile of keys and values. The tile is packed for multiply(),
// unless so few query rows share it that the direct products are faster.
#pragma once

#include "impl/cpu/products/direct_products.h"
#include "impl/cpu/products/turned_logits.h"

namespace ixa::cpu::IXA_TIER {

// Bit j stands for key j of a tile. A longer tile spreads the cost of loading and storing the
// weighted sums, which matters with pairs; a shorter one keeps fp32 operands in cache.
#if IXA_TIER_HAS(avx512_bf16)
using KeyMask = __uint128_t;
#else
using KeyMask = uint64_t;
#endif
inline constexpr int kTileKeys = 8 * sizeof(KeyMask);

// The keys of a tile that lie in [begin, end), which may reach outside it.
IXA_INLINE KeyMask keys_between(int64_t begin, int64_t end) {
  const auto below = [](int64_t key) {
    return key >= kTileKeys ? ~KeyMask{0} : (KeyMask{1} << larger<int64_t>(key, 0)) - 1;
  };
  return below(end) & ~below(begin);
}

// The panels from the first key of a mask to its last.
Range panels_spanning(KeyMask keys);

// A key that is not present has kZeroRow for all its pointers.
struct KeyTile {
  const std::byte* keys[kTileKeys];
  const std::byte* values[kTileKeys];
  KeyMask present;
  // Of quantised keys, whose first numbers are the values. Null for floats, which have no scales.
  const Format* format = nullptr;
  const std::byte* scales[kTileKeys];
};

struct AttentionShape {
  int dim = 0;
  int value_dim = 0;
  DType dtype = DType::kF32;  // Of queries, and of keys and values unless they are quantised.
  bool quantised = false;     // Some tiles may be.
  float scale = 0;
  float logit_cap = 0;
  bool invariant = false;  // A row's bytes may not depend on how many rows there are.

  // The most query rows whose operands and sums stay in L2 beside a tile.
  IXA_INLINE int cached_rows() const {
    return smaller(512, round_up((128 << 10) / (depth_of(dim) + value_dim), 32));
  }
};

class TileProducts {
 public:
  TileProducts(const AttentionShape& shape, int rows);

  // The products compute rows in multiples of this.
  int row_step() const { return direct_ ? kDirectRows : kRowStep; }

  // The arguments must last until the next call. `next` is only prefetched. With shape.quantised,
  // `queries` must be the same in every call.
  void start(const Matrix& queries, const KeyTile& tile, const KeyTile& next);

  // `keys` covers whole panels, in both.
  void find_logits(Range rows, Range keys, const Matrix& logits);
  void add_weighted_values(const Matrix& weights, int rows, Range keys, const Matrix& sums);

  // For the caller's own long loops.
  IXA_INLINE void prefetch_some() { ahead_.step(); }

 private:
  void queue_prefetches(const KeyTile& tile);
  const std::byte* widen(int key, int row);
  void pack(int first);
  void multiply_turned(int first);

  AttentionShape shape_;
  bool direct_;
  bool turned_;
  Matrix queries_;
  const KeyTile* tile_ = nullptr;
  const KeyTile* next_ = nullptr;
  [[maybe_unused]] ProductUnit unit_;
  ScratchPanels keys_;
  ScratchPanels values_;
  ScratchMatrix widened_;  // The keys in hand, as rows of an operand.
  TurnedLogits turned_logits_;
  Prefetcher ahead_;
};

}  // namespace ixa::cpu::IXA_TIER
