// The kernel for 16 heads on Hopper, which widens fp8 in hardware and has bulk copies.
#include "impl/cuda/ptx/hopper.cuh"
#include "impl/ops/sparse_attention/cuda/mma16/kernel.cuh"

namespace ixa::cuda::sparse_attention {
namespace {

__device__ const uint4 kAbsentRow[kFloatRowBytes / 16] = {};

// One bulk copy for each key, which leaves the path to shared memory free for the warps' reads.
// From L2 that beats ThreadLoader, and from DRAM it does not.
template <typename S>
class BulkLoader {
 public:
  // The barrier of the first window of slots follows.
  __device__ __forceinline__ BulkLoader(const TiledAttention& task, typename S::Shared& shared)
      : task_(task), shared_(shared), first_key_(warp_id() * kWarpKeys) {
    if (threadIdx.x != 0) return;
#pragma unroll
    for (int stage = 0; stage < S::kStages; ++stage) landed(stage).init(kGroups);
    fence_async_proxy();
  }

  __device__ __forceinline__ void look_up(int tile) {
    slot_ = shared_.slots[(tile * S::kKeys & (kWindow - 1)) + first_key_ + lane_id() % kWarpKeys];
  }

  __device__ __forceinline__ void start(int stage, bool exists) const {
    if (!exists) return;
    const auto own = slot_ >= 0 ? reinterpret_cast<uint64_t>(task_.cache_row(slot_))
                                : reinterpret_cast<uint64_t>(kAbsentRow);
    const void* rows[kWarpKeys];
#pragma unroll
    for (int key = 0; key < kWarpKeys; ++key) {
      rows[key] = reinterpret_cast<const void*>(__shfl_sync(kAllLanes, own, key));
    }
    const uint32_t to = shared_address(shared_.tiles[stage]) + first_key_ * S::kPitch;
    if (elect_one()) {
      landed(stage).arrive_expecting(kWarpKeys * S::kRowBytes);
#pragma unroll
      for (int key = 0; key < kWarpKeys; ++key) {
        bulk_copy(to + key * S::kPitch, rows[key], S::kRowBytes, landed(stage));
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void wait(int stage) {
    landed(stage).wait(phases_ >> stage);
    phases_ ^= 1 << stage;
    __syncthreads();
  }

 private:
  static constexpr int kWarpKeys = S::kKeys / kGroups;

  __device__ __forceinline__ Mbarrier& landed(int stage) const {
    return reinterpret_cast<Mbarrier&>(shared_.barriers[stage]);
  }

  const TiledAttention& task_;
  typename S::Shared& shared_;
  const int first_key_;
  int slot_ = 0;
  int phases_ = 0;  // A bit for each stage.
};

template <typename S>
TiledKernel with_bulk_copies() {
  return describe_mma_kernel<S, BulkLoader<S>>();
}

}  // namespace

TiledKernel hopper_mma_kernel(DType cache, bool streaming) {
  using Bytes = MmaShape<DType::kFp8, Widening::kHardware>;
  if (streaming) return cache == DType::kFp8 ? describe_mma_kernel<Bytes>() : mma_kernel(cache);
  if (cache == DType::kFp8) return with_bulk_copies<Bytes>();
  return cache == DType::kBF16 ? with_bulk_copies<MmaShape<DType::kBF16>>()
                               : with_bulk_copies<MmaShape<DType::kF16>>();
}

}  // namespace ixa::cuda::sparse_attention
