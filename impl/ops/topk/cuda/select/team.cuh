// A block's shared memory, and the team of blocks that ranks one row.
#pragma once

#include "impl/cuda/collectives/block.cuh"
#include "impl/cuda/ptx/hopper.cuh"
#include "impl/ops/topk/cuda/select/output.cuh"
#include "impl/ops/topk/cuda/select/sample.cuh"

namespace ixa::cuda::topk {

// The bin that holds the k-th highest score, and counts of the row's scores around it.
struct alignas(16) Located {
  int bin;
  int above;
  int inside;
  int one_value;     // Whether the scores inside are known to be equal.
  int above_before;  // These two count only the slices before the block's.
  int inside_before;
};

// What a block has seen of the scores in the located bin, as order_of gives them.
struct alignas(16) Members {
  int first_place = INT32_MAX;
  int first = INT32_MIN;  // Only the block that has the row's first sets it.
  int lowest = INT32_MAX;
  int highest = INT32_MIN;
};

template <int kThreads>
struct alignas(128) Shared {
  static constexpr int kMaxParts = kThreads == kWideThreads ? 1 << kMaxPartBits : 1;
  static constexpr int kMaxFinalists = kThreads;  // Each thread clears one, and may rank one.

  int histogram[kBins];
  int2 group_totals[kMaxParts][kWarp];
  uint2 finalists[kMaxFinalists];
  union {
    SampleScratch<kThreads> sample;
    uint32_t losers[kMaxFinalists];
  };
  uint32_t warp_totals[kThreads / kWarp];
  Mbarrier totals_landed;
  Mbarrier finalists_landed;
  LinearBinning opening;
  int guess_was_wrong;
  Extent extent;
  Located located;
  Members members;
  RowOutput output;

  __device__ __forceinline__ void clear_histogram() {
#pragma unroll
    for (int first = 0; first < kBins / 4; first += kThreads) {
      reinterpret_cast<int4*>(histogram)[first + threadIdx.x] = {};
    }
  }
};

#if __CUDA_ARCH__ >= 900
inline constexpr bool kHasClusters = true;
#else
inline constexpr bool kHasClusters = false;
#endif

// The first parts() blocks of a cluster, each with a slice and a histogram of its own. The row's
// length decides how many.
//
// Blocks push messages to each other and count the bytes that arrive. That takes one trip across
// the cluster, where a cluster barrier takes a fence and two.
template <int kThreads>
class Team {
 public:
  static constexpr int kMaxBits = kHasClusters && kThreads == kWideThreads ? kMaxPartBits : 0;

  const int rank;
  int part_bits = 0;

  __device__ __forceinline__ Team(Shared<kThreads>& shared, const Plan& plan)
      : rank(kMaxBits > 0 ? static_cast<int>(blockIdx.x) & ((1 << plan.team_bits) - 1) : 0),
        shared_(shared) {
    if (!in_cluster(plan)) return;
    if (thread_id() == 0) {
      shared.totals_landed.init(1);
      shared.finalists_landed.init(1);
      fence_barrier_init();
    }
    arrive_unfenced();
  }

  // Every block calls it once. After it the others' barriers are ready for messages.
  __device__ __forceinline__ void finish_forming(const Plan& plan) const {
    if (in_cluster(plan)) wait_for_cluster();
  }

  __device__ __forceinline__ int parts() const { return 1 << part_bits; }
  __device__ __forceinline__ bool split() const { return kMaxBits > 0 && part_bits > 0; }

  // Returns whether this block has a slice of an extent of this length.
  __device__ __forceinline__ bool join(int length, const Plan& plan) {
    if constexpr (kMaxBits > 0) part_bits = plan.part_bits(length);
    return rank < parts();
  }

  // By warp 0. When this returns, it can see every part's totals, and may read their histograms.
  template <int kParts>
  __device__ __forceinline__ void share_totals(int2 totals, int round) const {
    release_shared_memory();
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      send(shared_.group_totals[rank][lane_id()], totals, shared_.totals_landed, part);
    }
    receive(shared_.totals_landed, kParts * sizeof shared_.group_totals[0], round);
  }

  // The same word of shared memory in another block.
  __device__ __forceinline__ static int read(const void* word, int part) {
    int value;
    asm volatile("ld.shared::cluster.b32 %0, [%1];"
                 : "=r"(value)
                 : "r"(in_block(shared_address(word), part))
                 : "memory");
    return value;
  }

  // Stores it in every block of the team.
  __device__ __forceinline__ void publish_finalist(int i, uint2 finalist) const {
    shared_.finalists[i] = finalist;
    if (!split()) return;
#pragma unroll 1
    for (int other = parts() - 1; other > 0; --other) {
      send(shared_.finalists[i], finalist, shared_.finalists_landed, rank ^ other);
    }
  }

  // A barrier over the block, after which the other blocks' `count` finalists are here.
  __device__ __forceinline__ void receive_finalists(int count, int warp) const {
    if (split() && warp == 0) receive(shared_.finalists_landed, count * sizeof(uint2), 0);
    __syncthreads();
  }

  // A barrier over the team. The blocks without a slice have ended, and so count as arrived.
  __device__ __forceinline__ void meet() const {
    __syncthreads();
    if (!split()) return;
    release_shared_memory();
    arrive_unfenced();
    cluster_wait();
  }

  // The halves of a last barrier, so that no block ends while another uses its shared memory.
  __device__ __forceinline__ void start_leaving() const {
    if (split()) arrive_unfenced();
  }
  __device__ __forceinline__ void leave() const {
    if (split()) wait_for_cluster();
  }

 private:
  __device__ __forceinline__ static bool in_cluster(const Plan& plan) {
    return kMaxBits > 0 && plan.team_bits > 0;
  }

  __device__ __forceinline__ static void arrive_unfenced() {
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  }

  __device__ __forceinline__ static void wait_for_cluster() {
    __syncwarp();
    cluster_wait();
  }

  // A fence on shared memory alone, which costs far less than one on all memory.
  __device__ __forceinline__ static void release_shared_memory() {
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  }

  // Stores two words at the same place in another block, and counts their bytes at its `landed`.
  template <typename Pair>
  __device__ __forceinline__ static void send(const Pair& place, Pair value, Mbarrier& landed,
                                              int part) {
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%2, %3}, [%1];" ::"r"(
            in_block(shared_address(&place), part)),
        "r"(in_block(shared_address(&landed), part)), "r"(value.x), "r"(value.y)
        : "memory");
  }

  // By one warp.
  __device__ __forceinline__ static void receive(Mbarrier& landed, uint32_t bytes, int phase) {
    if (lane_id() == 0) landed.arrive_expecting(bytes);
    landed.wait(phase);
    asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
    __syncwarp();
  }

  Shared<kThreads>& shared_;
};

}  // namespace ixa::cuda::topk
