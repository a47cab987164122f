// The gathering kernel on the tensor cores of any GPU.
#include "impl/ops/index_scores/cuda/gather/kernel.cuh"
#include "impl/ops/index_scores/cuda/gather/products.cuh"

namespace ixa::cuda::index_scores {
namespace gather {
namespace {

struct MmaProducts : KeysInRegisters, SynchronousProducts {
  static constexpr int kOctetsAtOnce = 4;

  template <typename Decoder>
  static __device__ __forceinline__ void multiply(PartProducts& products, const Keys<Decoder>& keys,
                                                  Panels queries, int columns, bool accumulate) {
    constexpr auto kType = static_cast<DType>(Decoder::kOperand);
    if (!accumulate) clear(products);
    const uint32_t lane_row = queries.address + swizzled(lane_id() % 8, lane_id() / 8);
#pragma unroll
    for (int first = 0; first < kPartOctets; first += kOctetsAtOnce) {
      if (first > 0 && first * kOctet >= columns) break;
#pragma unroll
      for (int step = 0; step < keys.kSteps; step += 2) {
        const uint32_t row = (lane_row ^ step % 4 * 32) + step / 4 * queries.stride;
        uint32_t b[kOctetsAtOnce][4];
#pragma unroll
        for (int j = 0; j < kOctetsAtOnce; ++j) {
          load_matrices(b[j], row + (first + j) * kOctet * kPanelLine);
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
#pragma unroll
          for (int j = 0; j < 2 * kOctetsAtOnce; ++j) {
            mma<kType>(tile_of(products[j % 2], first + j / 2), keys.words[j % 2][step + half],
                       b[j / 2][2 * half], b[j / 2][2 * half + 1]);
          }
        }
      }
    }
  }
};

}  // namespace
}  // namespace gather

bool suits_mma_gather(const Device& device, const IndexScoresParams& p) {
  return p.query.dtype != DType::kF32 &&
         gather::with_16_bit_decoder(
             p, [&]<typename Decoder>(Decoder) { return gather::fits<Decoder>(device, p); });
}

void run_mma_gather(const Call& call, const IndexScoresParams& p) {
  gather::with_16_bit_decoder(p, [&]<typename Decoder>(Decoder) {
    gather::launch_scores<Decoder, gather::MmaProducts>(call, p);
  });
}

}  // namespace ixa::cuda::index_scores
