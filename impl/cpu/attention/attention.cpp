#include "impl/cpu/attention/attention.h"

#include "impl/cpu/products/operands.h"
#include "impl/cpu/rows/rows.h"
#include "impl/cpu/simd/exponential.h"

namespace ixa::cpu::IXA_TIER {
namespace {

constexpr Precision kWeightPrecision = kPerWord == 1 ? Precision::kF32 : Precision::kBF16;

// How far a logit may pass a row's reference before its sums are rescaled. Weights then reach 2^8,
// which costs no precision, and most rows never need it after their first tile.
constexpr float kHeadroom = 8;

// The reference before any key. It is finite, so that a masked logit less it is -inf and not NaN.
constexpr float kNoReference = -__FLT_MAX__;

IXA_INLINE bool has(KeyMask keys, int key) { return (keys >> key & 1) != 0; }

bool all_finite(const std::byte* row, DType dtype, int dim) {
  return with_float_type(dtype, [=]<DType kType>() {
    LaneMask found = 0;
    for (int i = 0; i < dim; i += kLanes) {
      found |=
          lanes_above(magnitudes(load_floats<kType>(row, i, dim)), magnitudes(splat(__FLT_MAX__)));
    }
    return found == 0;
  });
}

// A weight of 0 times NaN or infinity is NaN. So such a value, when some row must not see it, is
// taken out of the tile into `set_aside`, to be added to the other rows one by one.
KeyMask set_aside_non_finite(KeyTile& tile, KeyMask hidden, const AttentionShape& shape,
                             const std::byte** set_aside) {
  KeyMask found = 0;
  for (int key = 0; hidden != 0 && key < kTileKeys; ++key) {
    if (!has(hidden, key) || all_finite(tile.values[key], shape.dtype, shape.value_dim)) continue;
    set_aside[key] = tile.values[key];
    tile.values[key] = kZeroRow;
    found |= KeyMask{1} << key;
  }
  return found;
}

}  // namespace

Attention::Attention(const AttentionShape& shape, int groups, int rows)
    : shape_(shape),
      products_(shape, rows),
      rows_(rows),
      group_stride_(round_up(rows, products_.row_step())),
      softmax_(groups * group_stride_),
      queries_(groups * group_stride_, depth_of(shape.dim)),
      sums_(groups * group_stride_, round_up(shape.value_dim, kRegisterColumns)),
      weights_(kBlockRows, kTileKeys) {
  // Rows that only fill a step are computed too, and must hold no subnormals, which are slow.
  for (int group = 0; group < groups; ++group) {
    for (int row = rows; row < group_stride_; ++row) set_query(group, row, kZeroRow);
  }
}

void Attention::set_query(int group, int row, const std::byte* query) {
  row += group * group_stride_;
  pack_query(query, shape_.dtype, shape_.dim, queries_.row(row));
  memset(sums_.row(row), 0, sums_.stride * sizeof(float));
  softmax_[row] = {splat(-kInfinity), Floats{}, kNoReference};
}

void Attention::raise_reference(int row) {
  Softmax& softmax = softmax_[row];
  const float reference = largest_lane(softmax.largest);
  if (softmax.reference != kNoReference) {
    const Floats factor = exp2(splat(softmax.reference - reference));
    float* sums = sums_.row(row);
    for (int i = 0; i < shape_.value_dim; i += kLanes) {
      store_vector(sums + i, load_vector(sums + i) * factor);
    }
    softmax.total *= factor;
  }
  softmax.reference = reference;
}

// Turns a row's products with `keys` into weights. kPlain: it sees the whole tile, with no cap.
template <bool kPlain>
IXA_INLINE void Attention::weigh(int row, float* logits, Range keys, KeyMask visible) {
  if constexpr (kPlain) keys = {0, kTileKeys};
  Softmax& softmax = softmax_[row];
  const float scale = shape_.scale;
  const float cap = kPlain ? 0 : shape_.logit_cap;

  Floats largest = softmax.largest;
  IXA_UNROLL
  for (int key = keys.begin; key < keys.end; key += kLanes) {
    Floats logit = load_vector(logits + key);
    logit = cap > 0 ? tanh(logit * (scale / cap)) * cap * kLog2E : logit * (scale * kLog2E);
    if constexpr (!kPlain) {
      logit = choose(static_cast<LaneMask>(visible >> key), logit, splat(-kInfinity));
    }
    store_vector(logits + key, logit);
    largest = maximum(logit, largest);
  }
  softmax.largest = largest;
  if (lanes_at_least(largest, splat(softmax.reference + kHeadroom)) != 0) raise_reference(row);

  const float reference = softmax.reference;
  Floats total = {};
  IXA_UNROLL
  for (int key = keys.begin; key < keys.end; key += kPerVector) {
    Floats weights[kPerWord];
    for (int v = 0; v < kPerWord; ++v) {
      weights[v] = exp2<kWeightPrecision>(load_vector(logits + key + v * kLanes) - reference);
      total += weights[v];
    }
    store_vector(logits + key / kPerWord, to_operands(weights));
  }
  softmax.total += total;
}

void Attention::add_set_aside(int row, const float* weights, KeyMask keys,
                              const std::byte* const* values) {
  for (int key = 0; key < kTileKeys; ++key) {
    if (!has(keys, key)) continue;
    const float weight = load_float(bytes_of(weights), kOperandType, key);
    for (int i = 0; i < shape_.value_dim; ++i) {
      sums_.row(row)[i] += weight * load_float(values[key], shape_.dtype, i);
    }
  }
}

void Attention::attend(int group, KeyTile& tile, const Visibility& visibility,
                       const KeyTile& next) {
  const auto [masks, rows_per_mask] = visibility;
  KeyMask hidden = 0;
  for (int i = 0; i * rows_per_mask < rows_; ++i) hidden |= tile.present & ~masks[i];
  const std::byte* aside_values[kTileKeys];
  const KeyMask aside = set_aside_non_finite(tile, hidden, shape_, aside_values);
  products_.start(queries_.from(group * group_stride_), tile, next);

  for (int first = 0; first < rows_; first += kBlockRows) {
    const int count = smaller(kBlockRows, rows_ - first);
    const int row = group * group_stride_ + first;
    KeyMask any = 0;
    KeyMask all = ~KeyMask{0};
    for (int i = first / rows_per_mask; i * rows_per_mask < first + count; ++i) {
      any |= masks[i];
      all &= masks[i];
    }
    if (any == 0) continue;
    const Range keys = panels_spanning(any);

    products_.find_logits({first, first + count}, keys, weights_);
    if (all == ~KeyMask{0} && shape_.logit_cap == 0) {
      for (int i = 0; i < count; ++i) {
        products_.prefetch_some();
        weigh<true>(row + i, weights_.row(i), keys, all);
      }
    } else {
      for (int i = 0; i < count; ++i) {
        const KeyMask visible = masks[(first + i) / rows_per_mask];
        weigh<false>(row + i, weights_.row(i), keys, visible);
        if (aside != 0) add_set_aside(row + i, weights_.row(i), aside & visible, aside_values);
      }
    }
    products_.add_weighted_values(weights_, count, keys, sums_.from(row));
  }
}

RowSummary Attention::finish(int group, int row, float sink, std::byte* out, DType dtype) const {
  row += group * group_stride_;
  const Softmax& softmax = softmax_[row];
  const float total = sum_of_lanes(softmax.total);
  if (total == 0) {
    memset(out, 0, shape_.value_dim * size_of(dtype));
    return {};
  }
  const float sink_weight = __builtin_exp2f(sink * kLog2E - softmax.reference);
  narrow_row(sums_.row(row), 1 / (total + sink_weight), shape_.value_dim, out, dtype);
  return {(softmax.reference + __builtin_log2f(total)) * kLn2,
          largest_lane(softmax.largest) * kLn2};
}

}  // namespace ixa::cpu::IXA_TIER
