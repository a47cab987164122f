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
  bool reshapes;  // Whether the products are first multiplied by `inner`, and capped if there is
                  // one.
  float inner;
  float cap;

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

// Bits from..to - 1 of a word, wherever they lie.
__device__ __forceinline__ uint32_t bit_range(int from, int to) {
  return __funnelshift_lc(0, ~0U, max(from, 0)) & ~__funnelshift_lc(0, ~0U, max(to, 0));
}

// Sets to -inf the products of keys that are absent, or that their row does not see.
template <int kCount>
__device__ __forceinline__ void mask_products(const ExtendAttentionParams& p, const Plan& plan,
                                              const Item& item,
                                              const uint32_t (&present)[kLoadWarps], int first_row,
                                              int first_key, float (&products)[kCount]) {
  constexpr int kKeys = 2 * kCount;
  constexpr int kRun = KeyLoader<kKeys>::kRun;
  constexpr int kWordKeys = smaller(kKeys, 32);
  const int lane = fresh_lane_id();
  const int column = 2 * (lane % 4);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = min(item.row(plan, first_row + lane / 4 + 8 * half).token, item.last_token);
    const Interval seen = keys_seen(p, item.request, token, token);
#pragma unroll
    for (int first = 0; first < kKeys; first += kWordKeys) {
      const int key = first_key + first;
      uint32_t visible = 0;
#pragma unroll
      for (int i = 0; i < kWordKeys; i += kRun) visible |= present[(first + i) / kRun] << i;
      visible &= bit_range(seen.begin - key, seen.end - key);
      if (p.tree_mask) {
        for (uint32_t left = visible & 0x03030303U << column & bit_range(-key, 32); left != 0;
             left &= left - 1) {
          const int bit = __ffs(static_cast<int>(left)) - 1;
          if (!p.tree_mask.visible(item.b, token, key + bit)) visible ^= 1U << bit;
        }
      }
      visible >>= column;
#pragma unroll
      for (int i = 0; i < kWordKeys / 4; ++i) {
        float& product = products[(first / 8 + i / 2) * 4 + 2 * half + i % 2];
        if ((visible >> (i / 2 * 8 + i % 2) & 1) == 0) product = -kInfinity;
      }
    }
  }
}

// Normalises and writes the rows' columns from `first_column`.
template <DType kType, int kCount>
__device__ __forceinline__ void store_results(const ExtendAttentionParams& p, const Plan& plan,
                                              const Item& item, int first_row, int first_column,
                                              const LazySoftmax& softmax,
                                              const float (&sums)[kCount]) {
  const int lane = fresh_lane_id();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int r = first_row + lane / 4 + 8 * half;
    const float total = softmax.total(half);
    RowResult result = {};
    if (r < item.rows) {
      result = finish_row(p, plan, item, r, softmax.largest[half], total,
                          lane % 4 == 0 && first_column == 0);
    }
    if (__any_sync(kAllLanes, item.splits > 1)) {
      store_row<DType::kF32>(ixa::advance(result.out, 4 * first_column), sums, half, result.factor,
                             lane);
    } else {
      store_row<kType>(ixa::advance(result.out, 2 * first_column), sums, half, result.factor, lane);
    }
  }
}

}  // namespace ixa::cuda::extend_attention
