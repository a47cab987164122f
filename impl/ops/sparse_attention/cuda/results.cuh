// Where a segment's results go: to the call's outputs, or to the PartialRows.
#pragma once

#include "impl/ops/sparse_attention/cuda/keys.cuh"

namespace ixa::cuda::sparse_attention {

// A power of two and its inverse that bring `largest` into [2^14, 2^15). Numbers up to 2^28 times
// smaller then keep all of fp16's precision, whatever their own range was.
struct Fp16Unit {
  float to = 1;
  float from = 1;

  __device__ __forceinline__ static Fp16Unit of(float largest) {
    const uint32_t exponent = min(max(__float_as_uint(largest) >> 23, 20U), 254U);
    return {__uint_as_float((268 - exponent) << 23), __uint_as_float((exponent - 14) << 23)};
  }
};

// The largest magnitude in one of the two rows of an accumulator.
template <int kCount>
__device__ __forceinline__ float row_peak(const float (&fragment)[kCount], int half) {
  float peaks[2] = {};
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) {
    peaks[i % 2] = fmaxf(peaks[i % 2], fabsf(fragment[i / 2 * 4 + 2 * half + i % 2]));
  }
  return lanes_max<1, 4>(fmaxf(peaks[0], peaks[1]));
}

// Writes what lies before value_dim of the octet from `dim` of a row of the output.
__device__ __forceinline__ void store_octet(std::byte* row, int dim, uint4 octet, int value_dim,
                                            bool aligned) {
  if (aligned) {
    if (dim < value_dim) store(row + 2 * dim, octet);
    return;
  }
  uint16_t numbers[8];
  memcpy(numbers, &octet, sizeof octet);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (dim + i < value_dim) store(row + 2 * (dim + i), numbers[i]);
  }
}

struct Results {
  const TiledAttention& task;
  int row;
  int first;  // A part's first result among the PartialRows, or negative.

  __device__ __forceinline__ Results(const TiledAttention& task, const Segment& segment)
      : task(task), row(segment.row), first(segment.part * task.p.heads) {}

  __device__ __forceinline__ bool partial() const { return first >= 0; }

  // Null if the head does not exist, or its values are not wanted.
  __device__ __forceinline__ std::byte* part_values(int head) const {
    if (head >= task.p.heads) return nullptr;
    return task.partials.values + int64_t{first + head} * (2 * kValueDims);
  }
  __device__ __forceinline__ std::byte* out(int head) const {
    return head < task.p.heads && task.outputs.out ? task.outputs.out.row(row, head) : nullptr;
  }
  __device__ __forceinline__ std::byte* values(int head) const {
    return partial() ? part_values(head) : out(head);
  }

  __device__ __forceinline__ int64_t head_stride() const {
    return partial() ? 2 * kValueDims : task.outputs.out.stride[1];
  }

  // For sum = the sum of exp2(logit - origin). The sink counts in the merge, if there is one.
  __device__ __forceinline__ float normaliser(int head, float origin, float sum) const {
    if (partial()) return sum == 0 ? 0 : __fdividef(1, sum);
    return task.outputs.normaliser(min(head, task.p.heads - 1), origin, sum);
  }

  // By one thread for each head. `max_logit` is in base 2.
  __device__ __forceinline__ void store_statistics(int head, float origin, float sum,
                                                   float max_logit) const {
    if (head >= task.p.heads) return;
    if (partial()) {
      task.partials.statistics[first + head].x = (origin + __log2f(sum)) * kLn2;
      task.partials.max_logits[first + head] = max_logit * kLn2;
    } else {
      task.outputs.store_lse(row, head, origin, sum);
      task.outputs.max_logits.row(row).set(head, max_logit * kLn2);
    }
  }

  // The factor on a part's sums, whose largest normalised magnitude is `peak`. One thread for each
  // head `leads`, and stores the unit.
  __device__ __forceinline__ float partial_factor(int head, float normaliser, float peak,
                                                  bool leads) const {
    const Fp16Unit unit = Fp16Unit::of(peak);
    if (leads && head < task.p.heads) task.partials.statistics[first + head].y = unit.from;
    return fminf(normaliser * unit.to, FLT_MAX);
  }
};

}  // namespace ixa::cuda::sparse_attention
