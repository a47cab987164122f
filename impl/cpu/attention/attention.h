// Online-softmax attention for a block of query rows, one tile of keys at a time. Sparse and dense
// attention differ only in how they find a tile's rows and masks.
#pragma once

#include "impl/cpu/products/tile_products.h"

namespace ixa::cpu::IXA_TIER {

// Each mask serves rows_per_mask rows, and holds only keys that are present.
struct Visibility {
  const KeyMask* masks = nullptr;
  int rows_per_mask = 1;
};

struct RowSummary {
  float lse = -kInfinity;
  float max_logit = -kInfinity;
};

class Attention {
 public:
  // Each of the `groups` of `rows` rows has keys of its own.
  Attention(const AttentionShape& shape, int groups, int rows);

  // Starts a row, with no key yet.
  void set_query(int group, int row, const std::byte* query);

  // Keys that a row does not see leave no trace in it, whatever they hold. `next` is prefetched.
  void attend(int group, KeyTile& tile, const Visibility& visibility, const KeyTile& next);

  RowSummary finish(int group, int row, float sink, std::byte* out, DType dtype) const;

 private:
  // Logits are in base 2, and a key's weight is 2^(logit - reference).
  struct Softmax {
    Floats largest;  // Lane by lane, as is `total`.
    Floats total;
    float reference;
  };

  template <bool kPlain>
  void weigh(int row, float* logits, Range keys, KeyMask visible);
  void raise_reference(int row);
  void add_set_aside(int row, const float* weights, KeyMask keys, const std::byte* const* values);

  AttentionShape shape_;
  TileProducts products_;
  int rows_;
  int group_stride_;  // In rows of softmax_, queries_ and sums_.
  Scratch<Softmax> softmax_;
  ScratchMatrix queries_;
  ScratchMatrix sums_;     // Of weight * value.
  ScratchMatrix weights_;  // One block of rows: their logits, then in place their weights.
};

}  // namespace ixa::cpu::IXA_TIER
