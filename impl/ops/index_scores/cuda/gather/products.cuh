// What the products of a gathering kernel provide, and the part of it that tensor cores share.
//
//   Keys<Decoder>, load()   the first operand, from a slab in a stage
//   kHoldsKeys              whether that leaves the stage free
//   publish_queries()       between a thread's writes of queries and the block's barrier
//   multiply(products, keys, queries, columns, accumulate), then wait(products)
//                           one slab by one part, of which only the first `columns` matter
#pragma once

#include "impl/ops/index_scores/cuda/gather/sink.cuh"

namespace ixa::cuda::index_scores::gather {

struct KeysInRegisters {
  static constexpr bool kHoldsKeys = true;

  template <typename Decoder>
  using Keys = Fragments<Decoder::kOperand>;

  template <typename Decoder>
  static __device__ __forceinline__ RowFactor load(Keys<Decoder>& keys, Panels slab,
                                                   uint32_t own_scales, const Layout& layout) {
    return Decoder::load(keys, slab, own_scales, layout.has_fp8_conversion);
  }
};

struct SynchronousProducts {
  static __device__ __forceinline__ void publish_queries() {}
  static __device__ __forceinline__ void wait(PartProducts&) {}

  static __device__ __forceinline__ void clear(PartProducts& products) {
#pragma unroll
    for (int i = 0; i < kPartColumns / 2; ++i) products[0][i] = products[1][i] = 0;
  }
};

}  // namespace ixa::cuda::index_scores::gather
