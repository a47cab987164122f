// A warp's share of merging parts.
#pragma once

#include "impl/cuda/attention/partials.cuh"
#include "impl/cuda/ptx/mma.cuh"

namespace ixa::cuda::merge {

inline constexpr int kLaneDims = 4;
inline constexpr int kChunkDims = kWarp * kLaneDims;
// Parts whose loads a warp has in flight at once: merging is one trip to L2 for up to 64 parts.
inline constexpr int kBatch = 8;

// Some libraries mark a part with no key by +inf.
__device__ __forceinline__ float usual_lse(float lse) {
  return lse == kInfinity ? -kInfinity : lse;
}

__device__ __forceinline__ float load_lse(const std::byte* at) {
  return usual_lse(load<float>(at));
}

// A weighted sum of parts, for the dims of one lane. Weights are exp(lse - largest).
struct Merged {
  float largest = -kInfinity;
  float weight = 0;
  float max_logit = -kInfinity;
  float sum[kLaneDims] = {};

  __device__ void raise_to(float lse) {
    const float now = fmaxf(largest, lse);
    const float decay = expf(largest - softmax_origin(now));
    largest = now;
    weight *= decay;
#pragma unroll
    for (float& x : sum) x *= decay;
  }

  // After raise_to(lse).
  __device__ void add(float lse, float its_weight, const float (&values)[kLaneDims]) {
    if (lse == -kInfinity) return;
    const float factor = expf(lse - largest);
    weight += factor * its_weight;
#pragma unroll
    for (int i = 0; i < kLaneDims; ++i) sum[i] += factor * values[i];
  }
};

// kVector: every lane's dims are whole and aligned.
template <bool kVector>
__device__ __forceinline__ void load_dims(float (&values)[kLaneDims], const std::byte* row,
                                          DType dtype, int first, int end) {
  if constexpr (!kVector) {
#pragma unroll
    for (int i = 0; i < kLaneDims; ++i)
      values[i] = first + i < end ? load_float(row, dtype, first + i) : 0;
  } else if (dtype == DType::kF32) {
    const auto wide = load<float4>(row + first * 4);
    memcpy(values, &wide, sizeof wide);
  } else {
    const auto pairs = load<uint2>(row + first * 2);
    const float2 low = dtype == DType::kBF16 ? unpack_pair<DType::kBF16>(pairs.x)
                                             : unpack_pair<DType::kF16>(pairs.x);
    const float2 high = dtype == DType::kBF16 ? unpack_pair<DType::kBF16>(pairs.y)
                                              : unpack_pair<DType::kF16>(pairs.y);
    memcpy(values, &low, sizeof low);
    memcpy(values + 2, &high, sizeof high);
  }
}

// Adds the parts from `base`, at most kBatch and before `end`, for the dims from `first`.
template <bool kVector>
__device__ __forceinline__ void add_batch(Merged& merged, const Parts& parts, DType dtype,
                                          int64_t base, int64_t end, int64_t row, int head,
                                          int first) {
  float lses[kBatch];
  float values[kBatch][kLaneDims];
  float largest = -kInfinity;
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    lses[i] = -kInfinity;
    if (base + i >= end) continue;
    lses[i] = load<float>(parts.lses.row(base + i, row).data + head * parts.lses.column_stride);
    load_dims<kVector>(values[i], parts.outs.row(base + i, row, head), dtype, first,
                       parts.value_dim);
  }
  // No load is looked at above, since the next one would wait for it.
#pragma unroll
  for (float& lse : lses) {
    lse = usual_lse(lse);
    largest = fmaxf(largest, lse);
  }
  merged.raise_to(largest);
#pragma unroll
  for (int i = 0; i < kBatch; ++i) merged.add(lses[i], 1, values[i]);
}

// Writes the dims from `first`, and the statistics with dim 0.
template <bool kVector>
__device__ __forceinline__ void store_merged(const Merged& merged, const AttentionOutputs& outputs,
                                             int value_dim, int64_t row, int head, int first) {
  const float factor = outputs.normaliser(head, merged.largest * kLog2E, merged.weight);
#pragma unroll
  for (int i = 0; i < kLaneDims; ++i) {
    if (outputs.out && (kVector || first + i < value_dim)) {
      store_float(outputs.out.row(row, head), outputs.out.dtype, first + i, merged.sum[i] * factor);
    }
  }
  if (first == 0) {
    outputs.lse.row(row).set(head, merged.largest + logf(merged.weight));
    outputs.max_logits.row(row).set(head, merged.max_logit);
  }
}

}  // namespace ixa::cuda::merge
