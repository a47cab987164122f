// Hints that a kernel may give before wait_for_inputs(), while its predecessor still runs. They
// fill L2 alone, where later writes are seen, so they change no result even if an input is
// incomplete.
#pragma once

#include "impl/core/views.h"
#include "impl/cuda/ptx/copy.cuh"

namespace ixa::cuda {

// For an input that may be absent.
__device__ __forceinline__ void prefetch_unless_null(const std::byte* at) {
  if (at != nullptr) prefetch_line(at);
}

// Fetches the lines `first`, `first + step` and so on of a range.
__device__ __forceinline__ void prefetch_lines(const std::byte* range, int bytes, int first = 0,
                                               int step = 1) {
  for (int at = first * kLineBytes; at < bytes; at += step * kLineBytes) prefetch_line(range + at);
}

// The low word of an index, read past L1. It may be stale or torn, so it may only steer a prefetch,
// and only once it is known to be in range.
__device__ __forceinline__ int32_t peek(const IntVector& vector, int64_t i) {
  return __ldcg(reinterpret_cast<const int32_t*>(vector.data + i * vector.stride));
}

}  // namespace ixa::cuda
