// The online softmax of the attention kernels. Logits are in units of log2: scaled by kLog2E.
#pragma once

#include <cfloat>

#include "impl/core/views.h"
#include "impl/cuda/collectives/warp.cuh"
#include "impl/cuda/ptx/mma.cuh"

namespace ixa::cuda {

__device__ __forceinline__ float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// What to subtract from logits whose largest is `largest`: with no key yet, -inf - -inf is NaN.
__device__ __forceinline__ float softmax_origin(float largest) {
  return largest == -kInfinity ? 0.0F : largest;
}

// Where an attention kernel writes. Rows are [row, head].
struct AttentionOutputs {
  OutRows out;
  OutTable<float> lse;
  OutTable<float> max_logits;
  FloatVector sinks;

  // For sum = the sum of exp2(logit - largest): the factor that normalises the weighted values.
  __device__ __forceinline__ float normaliser(int head, float largest, float sum) const {
    if (sum == 0) return 0;
    return __frcp_rn(sinks ? sum + exp2f(sinks[head] * kLog2E - largest) : sum);
  }

  __device__ __forceinline__ void store_lse(int64_t row, int head, float largest, float sum) const {
    lse.row(row).set(head, (largest + __log2f(sum)) * kLn2);
  }

  __device__ __forceinline__ void store_statistics(int64_t row, int head, float largest,
                                                   float sum) const {
    store_lse(row, head, largest, sum);
    max_logits.row(row).set(head, largest * kLn2);
  }
};

// The two rows, g and g + 8, that a lane holds of an mma or wgmma accumulator: element i of such a
// fragment belongs to row half_of(i).
__device__ __forceinline__ constexpr int half_of(int i) { return i / 2 % 2; }

struct OnlineSoftmax {
  float largest[2] = {-kInfinity, -kInfinity};
  float sum[2] = {0, 0};  // This lane's share; total() has the row's.

  // `now` comes in as this lane's largest so far, and goes out as what to subtract from logits.
  __device__ __forceinline__ void raise(float (&now)[2], float (&decay)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float before = largest[half];
      largest[half] = lanes_max<1, 4>(now[half]);
      now[half] = softmax_origin(largest[half]);
      decay[half] = fast_exp2(before - now[half]);
      sum[half] *= decay[half];
    }
  }

  // Turns logits (-inf where masked) into weights, and gives the factor for what came before.
  template <int kCount>
  __device__ __forceinline__ void absorb(float (&logits)[kCount], float (&decay)[2]) {
    float now[2] = {largest[0], largest[1]};
#pragma unroll
    for (int i = 0; i < kCount; ++i) now[half_of(i)] = fmaxf(now[half_of(i)], logits[i]);
    raise(now, decay);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      logits[i] = fast_exp2(logits[i] - now[half_of(i)]);
      sum[half_of(i)] += logits[i];
    }
  }

  __device__ __forceinline__ float total(int half) const { return lanes_sum<1, 4>(sum[half]); }
};

// A softmax whose `largest` may lag up to kSlack behind the true one. After a row's first keys it
// then hardly ever moves, which spares the exchange between lanes and the rescaling of the sums.
struct LazySoftmax : OnlineSoftmax {
  static constexpr float kSlack = 8;  // Weights up to 2^8 fit fp16.

  // Finite, so that it can be subtracted from -inf.
  __device__ __forceinline__ LazySoftmax() : OnlineSoftmax{{-FLT_MAX, -FLT_MAX}} {}

  // The lane's largest logit in each row. Logits are products times a positive factor.
  template <int kCount>
  __device__ __forceinline__ static float2 peaks_of(const float (&products)[kCount], float factor) {
    float peaks[4] = {products[0], products[1], products[2], products[3]};
#pragma unroll
    for (int i = 4; i < kCount; ++i) peaks[i % 4] = fmaxf(peaks[i % 4], products[i]);
    return {fmaxf(peaks[0], peaks[1]) * factor, fmaxf(peaks[2], peaks[3]) * factor};
  }

  // In any row of the warp.
  __device__ __forceinline__ bool must_rise(float2 peaks) const {
    return __any_sync(kAllLanes, peaks.x > largest[0] + kSlack || peaks.y > largest[1] + kSlack);
  }

  // If the logits make `largest` rise, it calls rescale(decay) with the factors for what came
  // before.
  template <int kCount, typename Rescale>
  __device__ __forceinline__ void admit(const float (&products)[kCount], float factor,
                                        Rescale rescale) {
    const float2 peaks = peaks_of(products, factor);
    if (must_rise(peaks)) {
      const float decay[2] = {raise(0, peaks.x), raise(1, peaks.y)};
      rescale(decay);
    }
  }

  // Then, the weights of keys 16 step..16 step + 15, as the left operand of a product.
  template <DType kType, int kCount>
  __device__ __forceinline__ void weigh(const float (&products)[kCount], float factor, int step,
                                        uint32_t (&weights)[4]) {
#pragma unroll
    for (int i = 8 * step; i < 8 * step + 8; i += 2) {
      const float low = fast_exp2(fmaf(products[i], factor, -largest[half_of(i)]));
      const float high = fast_exp2(fmaf(products[i + 1], factor, -largest[half_of(i)]));
      sum[half_of(i)] += low + high;
      weights[i / 2 % 4] = pack_pair<kType>(low, high);
    }
  }

 private:
  // A row moves for its own logits alone, so that its bytes do not depend on its neighbours.
  __device__ __forceinline__ float raise(int half, float peak) {
    peak = lanes_max<1, 4>(peak);
    if (!(peak > largest[half] + kSlack)) return 1;
    const float decay = fast_exp2(largest[half] - peak);
    largest[half] = peak;
    sum[half] *= decay;
    return decay;
  }
};

template <int kCount>
__device__ __forceinline__ void scale_rows(float (&fragment)[kCount], const float (&factor)[2]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) fragment[i] *= factor[half_of(i)];
}

// The same, skipped when it would change nothing in the warp, as is usual late in a row.
template <int kCount>
__device__ __forceinline__ void decay_rows(float (&fragment)[kCount], const float (&decay)[2]) {
  if (__any_sync(kAllLanes, decay[0] != 1 || decay[1] != 1)) scale_rows(fragment, decay);
}

// Writes one of a lane's two rows of an accumulator, times `factor`, to an aligned `row`. Every
// lane takes part, and those whose row does not exist pass null. It writes `columns`, rounded up
// to a multiple of 8.
template <DType kOut, int kCount>
__device__ __forceinline__ void store_row(std::byte* row, const float (&fragment)[kCount], int half,
                                          float factor, int lane, int columns = 2 * kCount) {
  const int in_row = lane % 4;
  const auto pair = [&](int eighth) {
    return float2{fragment[4 * eighth + 2 * half] * factor,
                  fragment[4 * eighth + 2 * half + 1] * factor};
  };
  if constexpr (kOut == DType::kF32) {
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) {
      if (row != nullptr && 8 * i < columns) store(row + 8 * in_row + 32 * i, pair(i));
    }
  } else {
    // Neighbouring lanes trade pairs, so that a row's four lanes write a whole 32-byte sector.
    const bool odd = in_row % 2 != 0;
    const int offset = 16 * odd + in_row / 2 * 8;
#pragma unroll
    for (int i = 0; i < kCount / 4; i += 2) {
      const uint32_t left = pack_pair<kOut>(pair(i).x, pair(i).y);
      const uint32_t right = pack_pair<kOut>(pair(i + 1).x, pair(i + 1).y);
      const uint32_t traded = __shfl_xor_sync(kAllLanes, odd ? left : right, 1);
      if (row != nullptr && 8 * i < (odd ? columns - 8 : columns))
        store(row + offset + 16 * i, odd ? uint2{traded, right} : uint2{left, traded});
    }
  }
}

}  // namespace ixa::cuda
