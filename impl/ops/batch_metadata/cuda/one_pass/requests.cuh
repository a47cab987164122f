// What the blocks that write vectors and those that write tables have in common.
#pragma once

#include "impl/cuda/collectives/block.cuh"
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/batch_metadata/params.h"

namespace ixa::cuda::batch_metadata {

inline constexpr int kThreads = 256;
inline constexpr int kWarps = kThreads / kWarp;
inline constexpr int64_t kSaturated = kInt32Max + 1;

// The spare rows belong to a request number B, which has no length and no end.
__device__ __forceinline__ MetadataRequest request_or_spare(const BatchMetadataParams& p, int64_t b,
                                                            const Faults& faults) {
  return b < p.requests ? p.request(b, faults) : MetadataRequest{.rows = kSaturated};
}

inline int within(int64_t wanted, int64_t most) {
  return larger<int64_t>(1, smaller(wanted, most));
}

}  // namespace ixa::cuda::batch_metadata
