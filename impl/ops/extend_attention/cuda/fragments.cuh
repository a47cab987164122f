// What the tensor-core kernels do to 16 query rows held as fragments: from products to weights,
// and from sums of values to results. `first_row` is the first of them within the item.
#pragma once

#include "impl/ops/extend_attention/cuda/tiles.cuh"

namespace ixa::cuda::extend_attention {

__device__ __forceinline__ float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// How products become logits in units of log2.
struct LogitRule {
  float factor;   // Positive, so that it keeps the order and the masks; applied last.
  bool reshapes;  // Whether the products are first multiplied by `inner`, and then capped.
  float inner;
  float cap;  // 0: none.

  static LogitRule of(const ExtendAttentionParams& p) {
    if (p.logit_cap > 0) return {kLog2E, true, 2 * kLog2E * p.scale / p.logit_cap, p.logit_cap};
    if (p.scale > 0) return {p.scale * kLog2E, false, 0, 0};
    return {kLog2E, true, p.scale, 0};
  }

  template <int kCount>
  __device__ __forceinline__ void reshape(float (&products)[kCount]) const {
    if (!reshapes) return;
#pragma unroll
    for (float& x : products) x *= inner;
    if (cap == 0) return;
      // tanh(x) = 1 - 2 / (exp(2x) + 1)
#pragma unroll
    for (float& x : products) x = fmaf(-2 * cap, fast_reciprocal(fast_exp2(x) + 1), cap);
  }
};

// Bits from..to - 1 of a word, for numbers from 0 to 32.
__device__ __forceinline__ uint32_t bit_range(int from, int to) {
  return __funnelshift_lc(0, ~0U, from) & ~__funnelshift_lc(0, ~0U, to);
}

// For each of a lane's two rows, a bit for each of its products, in their order.
struct Visible {
  uint32_t bits[2];
};

// Rows past the item's take its last token.
__device__ __forceinline__ int token_of_lane(const Plan& plan, const Item& item, int first_row,
                                             int lane, int half) {
  return min(item.row(plan, first_row + lane / 4 + 8 * half).token, item.last_token);
}

// The bit mask's words for a tile. Loads return in order, behind any copies in flight, so kernels
// fetch these well before they need them.
template <int kKeys>
struct MaskWords {
  uint32_t words[2] = {};

  // For an item that has tiles. One past its last stands for the last.
  __device__ __forceinline__ void fetch(const Plan& plan, const Item& item, int first_row,
                                        int tile) {
    if (!plan.mask) return;
    tile = min(tile, item.key_tiles - 1);
    const int lane = fresh_lane_id();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = plan.mask_row(item.request, token_of_lane(plan, item, first_row, lane, half));
      words[half] = plan.mask.word(row, item.position_of(tile * kKeys), lane % 4);
    }
  }
  __device__ __forceinline__ Visible visible(const Item& item, int tile) const {
    const unsigned shift = item.position_of(tile * kKeys) % BitMask::kCellKeys / 4;
    return {{words[0] >> shift, words[1] >> shift}};
  }
};

// By the causal rule, the window and the tree mask, among the keys that are present. present(w)
// gives KeyNotes::present of loading warp w.
template <int kKeys, typename Present>
__device__ __forceinline__ Visible visible_by_rules(const ExtendAttentionParams& p,
                                                    const Plan& plan, const Item& item,
                                                    const Present& present, int first_row,
                                                    int first_key) {
  constexpr int kRun = KeyLoader<kKeys>::kRun;
  constexpr int kWordKeys = smaller(kKeys, 32);
  const int lane = fresh_lane_id();
  const int column = 2 * (lane % 4);
  uint32_t own_present = 0;
#pragma unroll
  for (int first = 0; first < kKeys; first += kWordKeys) {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < kWordKeys; i += kRun) word |= present((first + i) / kRun) << i;
    own_present |= keys_of_lane(word, lane) << first / 4;
  }
  // How many of the lane's keys lie before `key`.
  const auto before = [&](int key) {
    const int offset = min(max(key, first_key), first_key + kKeys) - first_key;
    return offset / 8 * 2 + min(max(offset % 8 - column, 0), 2);
  };
  Visible visible;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = token_of_lane(plan, item, first_row, lane, half);
    const Interval seen = keys_seen(p, item.request, token, token);
    uint32_t& bits = visible.bits[half] =
        own_present & bit_range(before(seen.begin), before(seen.end));
    if (!p.tree_mask) continue;
    for (uint32_t left = bits & bit_range(before(0), 32); left != 0; left &= left - 1) {
      const int bit = __ffs(static_cast<int>(left)) - 1;
      const int key = first_key + bit / 2 * 8 + column + bit % 2;
      if (!p.tree_mask.visible(item.b, token, key)) bits ^= 1U << bit;
    }
  }
  return visible;
}

template <int kCount>
__device__ __forceinline__ void hide(float (&products)[kCount], const Visible& visible) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int bit = 0; bit < kCount / 2; ++bit) {
      float& product = products[bit / 2 * 4 + 2 * half + bit % 2];
      if ((visible.bits[half] & 1U << bit) == 0) product = -kInfinity;
    }
  }
}

// A value that is not finite spoils its column in every row, even at weight 0, so one row tells.
template <int kCount>
__device__ __forceinline__ bool values_were_finite(const float (&sums)[kCount]) {
  float zeros[2] = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (half_of(i) == 0) zeros[i % 2] = fmaf(sums[i], 0, zeros[i % 2]);
  }
  return zeros[0] == zeros[1];
}

// store_row() for any number of columns at any alignment.
template <DType kType, int kCount>
__device__ __forceinline__ void store_numbers(std::byte* row, const float (&sums)[kCount], int half,
                                              float factor, int lane, int columns) {
  const int first = 2 * (lane % 4);
  const int left = row != nullptr ? columns - first : 0;
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) {
    const int column = i / 2 * 8 + i % 2;
    if (column >= left) continue;
    store_float(row, kType, first + column, sums[i / 2 * 4 + 2 * half + i % 2] * factor);
  }
}

// Normalises and writes the rows' columns from `first_column`.
template <DType kType, int kCount>
__device__ __forceinline__ void store_results(const ExtendAttentionParams& p, const Plan& plan,
                                              const Item& item, int first_row, int first_column,
                                              const LazySoftmax& softmax,
                                              const float (&sums)[kCount], bool aligned) {
  const int lane = fresh_lane_id();
  const int columns = p.value_dim - first_column;
  const bool split = __any_sync(kAllLanes, item.splits > 1);
  const AttentionOutputs& outputs = split ? plan.partials.outputs : plan.outputs;
  // The tensor cores wait for this, so it has no branches, and the two rows' steps interleave.
  std::byte* out[2];
  float factor[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int r = first_row + lane / 4 + 8 * half;
    const auto [row, head] = result_place(p, plan, item, min(r, item.rows - 1));
    const float total = softmax.total(half);
    const float largest = softmax.largest[half];
    const float sink = outputs.sinks ? fast_exp2(outputs.sinks[head] * kLog2E - largest) : 0;
    factor[half] = total == 0 ? 0 : fast_reciprocal(total + sink);
    const int bytes = first_column * (split ? sizeof(float) : kNumberBytes);
    out[half] = r < item.rows ? outputs.out.row(row, head) + bytes : nullptr;
    if (outputs.lse && r < item.rows && lane % 4 == 0 && first_column == 0) {
      outputs.store_lse(row, head, largest, total);
    }
  }
  const auto for_both_rows = [&](auto store) {
    store(out[0], sums, 0, factor[0], lane, columns);
    store(out[1], sums, 1, factor[1], lane, columns);
  };
  if (split) return for_both_rows([](auto&&... row) { store_row<DType::kF32>(row...); });
  if (aligned) return for_both_rows([](auto&&... row) { store_row<kType>(row...); });
  for_both_rows([](auto&&... row) { store_numbers<kType>(row...); });
}

}  // namespace ixa::cuda::extend_attention
