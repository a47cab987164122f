// The gathering kernel on Hopper's asynchronous tensor cores.
#include "impl/cuda/ptx/wgmma.cuh"

#include "impl/cuda/ptx/hopper.cuh"
#include "impl/ops/index_scores/cuda/gather/kernel.cuh"
#include "impl/ops/index_scores/cuda/gather/products.cuh"

namespace ixa::cuda::index_scores {
namespace gather {
namespace {

struct WgmmaProducts : KeysInRegisters {
  static __device__ __forceinline__ void publish_queries() { fence_async_proxy(); }

  template <typename Decoder>
  static __device__ __forceinline__ void multiply(PartProducts& products, const Keys<Decoder>& keys,
                                                  Panels queries, int /*columns*/,
                                                  bool accumulate) {
    const SharedOperand first = SharedOperand::at(queries.address);
    constexpr int kSteps =
        Keys<Decoder>::kSteps / (std::is_base_of_v<HalfMxfp4AsE5m2, Decoder> ? 2 : 1);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const SharedOperand columns = first + (step / 4 * queries.stride + step % 4 * 32);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if constexpr (Decoder::kOperand == Code::kFp8) {
          constexpr Fp8 kType = Decoder::kCode == Code::kFp4 ? Fp8::kE5m2 : Fp8::kE4m3;
          wgmma_fp8<kType>(products[i], keys.words[i][step], columns, accumulate || step > 0);
        } else {
          wgmma<static_cast<DType>(Decoder::kOperand)>(products[i], keys.words[i][step], columns,
                                                       accumulate || step > 0);
        }
      }
    }
    wgmma_commit();
  }

  static __device__ __forceinline__ void wait(PartProducts& products) {
    wgmma_wait<0>();
    pin(products[0]);
    pin(products[1]);
  }
};

template <typename Body>
auto with_decoder(const IndexScoresParams& p, Body body) {
  if (!p.full_precision) {
    const bool is_one_slab = p.dim <= kSlabDims;
    if (p.key_format.code == Code::kFp4 && is_one_slab) {
      return 2 * p.dim <= kSlabDims ? body(OneSlab<HalfMxfp4AsE5m2>{})
                                    : body(OneSlab<Mxfp4AsE5m2>{});
    }
    if (p.query.dtype == DType::kFp8 && !p.is_mx()) {
      return is_one_slab ? body(OneSlab<Plain<Code::kFp8>>{}) : body(Plain<Code::kFp8>{});
    }
  }
  return with_16_bit_decoder(p, body);
}

}  // namespace
}  // namespace gather

bool suits_wgmma_gather(const Device& device, const IndexScoresParams& p) {
  return device.has_wgmma() && p.query.dtype != DType::kF32 &&
         gather::with_decoder(
             p, [&]<typename Decoder>(Decoder) { return gather::fits<Decoder>(device, p); });
}

void run_wgmma_gather(const Call& call, const IndexScoresParams& p) {
  gather::with_decoder(p, [&]<typename Decoder>(Decoder) {
    gather::launch_scores<Decoder, gather::WgmmaProducts>(call, p);
  });
}

}  // namespace ixa::cuda::index_scores
