// The gathering kernel for fp32 queries, in fp32 products. A lane works out the same products as
// the tensor cores would give it, from keys that stay in their stage.
#include "impl/ops/index_scores/cuda/gather/kernel.cuh"
#include "impl/ops/index_scores/cuda/gather/products.cuh"

namespace ixa::cuda::index_scores {
namespace gather {
namespace {

template <Code kStored>
struct AsF32 {
  static constexpr Code kCode = kStored;
  static constexpr Code kOperand = Code::kF32;

  // Dims 4 i to 4 i + 3 of row lane / 4 + 8 * quarter.
  static __device__ __forceinline__ float4 load(Panels slab, int quarter, int i) {
    const uint32_t rows = slab.address + 8 * quarter * kPanelLine;
    if constexpr (kCode == Code::kF32) {
      return *shared_pointer<float4>(rows + i / 8 * slab.stride + swizzled(lane_id() / 4, i % 8));
    } else {
      const uint32_t codes =
          *shared_pointer<uint32_t>(rows + swizzled(lane_id() / 4, i / 4) + i % 4 * 4);
      NanWatch watch;
      watch.see(codes);
      const uint2 pairs = widen_adjacent<Widening::kSoftware>(codes);
      const float2 low = unpack_pair<DType::kF16>(watch.any() ? kNanHalf : pairs.x);
      const float2 high = unpack_pair<DType::kF16>(pairs.y);
      return {low.x, low.y, high.x, high.y};
    }
  }
};

struct FmaProducts : SynchronousProducts {
  static constexpr bool kHoldsKeys = false;
  static constexpr int kOctetsAtOnce = 4;

  template <typename Decoder>
  using Keys = Panels;

  template <typename Decoder>
  static __device__ __forceinline__ RowFactor load(Panels& keys, Panels slab, uint32_t,
                                                   const Layout&) {
    keys = slab;
    return {Decoder::kCode == Code::kFp8 ? widening_factor(Widening::kSoftware) : 1};
  }

  template <typename Decoder>
  static __device__ __forceinline__ void multiply(PartProducts& products, Panels keys,
                                                  Panels queries, int columns, bool accumulate) {
    if (!accumulate) clear(products);
#pragma unroll
    for (int first = 0; first < kPartOctets; first += kOctetsAtOnce) {
      if (first > 0 && first * kOctet >= columns) break;
#pragma unroll 2
      for (int i = 0; i < kSlabDims / 4; ++i) {
        float4 key[4];
#pragma unroll
        for (int quarter = 0; quarter < 4; ++quarter)
          key[quarter] = Decoder::load(keys, quarter, i);
#pragma unroll
        for (int j = 0; j < 2 * kOctetsAtOnce; ++j) {
          const int octet = first + j / 2;
          const float4 head = *shared_pointer<float4>(queries.address + i / 8 * queries.stride +
                                                      octet * kOctet * kPanelLine +
                                                      swizzled(lane_id() % 4 * 2 + j % 2, i % 8));
#pragma unroll
          for (int quarter = 0; quarter < 4; ++quarter) {
            float& sum = products[quarter / 2][4 * octet + quarter % 2 * 2 + j % 2];
            sum = fmaf(key[quarter].y, head.y, fmaf(key[quarter].x, head.x, sum));
            sum = fmaf(key[quarter].w, head.w, fmaf(key[quarter].z, head.z, sum));
          }
        }
      }
    }
  }
};

template <typename Body>
auto with_decoder(const IndexScoresParams& p, Body body) {
  return p.key_format.code == Code::kFp8 ? body(AsF32<Code::kFp8>{}) : body(AsF32<Code::kF32>{});
}

}  // namespace
}  // namespace gather

bool suits_fma_gather(const Device& device, const IndexScoresParams& p) {
  return p.query.dtype == DType::kF32 && gather::with_decoder(p, [&]<typename Decoder>(Decoder) {
           return gather::fits<Decoder>(device, p);
         });
}

void run_fma_gather(const Call& call, const IndexScoresParams& p) {
  gather::with_decoder(p, [&]<typename Decoder>(Decoder) {
    gather::launch_scores<Decoder, gather::FmaProducts>(call, p);
  });
}

}  // namespace ixa::cuda::index_scores
