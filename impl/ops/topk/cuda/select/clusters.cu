// Top-k with a cluster of blocks for each row.
#include "impl/cuda/ptx/hopper.cuh"
#include "impl/ops/topk/cuda/select/kernel.cuh"

namespace ixa::cuda::topk {
namespace {

// Stores `value` at the same place in another block, and counts its bytes at that block's `landed`.
template <typename T>
__device__ __forceinline__ void send(const T& place, T value, Mbarrier& landed, int part) {
  const uint32_t to = in_block(shared_address(&place), part);
  const uint32_t barrier = in_block(shared_address(&landed), part);
#define IXA_SEND "st.async.shared::cluster.mbarrier::complete_tx::bytes"
  if constexpr (std::is_same_v<T, int4>) {
    asm volatile(IXA_SEND ".v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(to), "r"(barrier),
                 "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
                 : "memory");
  } else if constexpr (std::is_same_v<T, uint64_t>) {
    asm volatile(IXA_SEND ".b64 [%0], %2, [%1];" ::"r"(to), "r"(barrier), "l"(value) : "memory");
  } else {
    asm volatile(IXA_SEND ".b32 [%0], %2, [%1];" ::"r"(to), "r"(barrier), "r"(value) : "memory");
  }
#undef IXA_SEND
}

__device__ __forceinline__ void arrive_unfenced() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

// The first parts() blocks of a cluster; the row's length decides how many. SoloTeam describes the
// methods.
//
// Blocks push messages to each other and count the bytes that arrive. That takes one trip across
// the cluster, where a cluster barrier takes a fence and two.
class ClusterTeam {
 public:
  const int rank;
  int part_bits = 0;

  __device__ __forceinline__ ClusterTeam(Shared& shared, const Plan& plan)
      : rank(static_cast<int>(blockIdx.x) & ((1 << plan.team_bits) - 1)), shared_(shared) {
    if (thread_id() == 0) {
      totals_landed().init(1);
      round_ended().init(1);
      fence_barrier_init();
    }
    arrive_unfenced();
    cluster_wait();
  }

  __device__ __forceinline__ int parts() const { return 1 << part_bits; }

  __device__ __forceinline__ bool join(int length, const Plan& plan) {
    part_bits = part_bits_for(length, plan);
    return rank < parts();
  }

  __device__ __forceinline__ void share_group_totals(int4 totals) const {
    if (part_bits == 0) return SoloTeam(shared_, {}).share_group_totals(totals);
    // The totals tell the others that they may read this block's histogram.
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    if (lane_id() < parts()) {
      send(shared_.group_totals[rank][threadIdx.x / kWarp], totals, totals_landed(), lane_id());
    }
    receive(totals_landed(), parts() * kGroups * sizeof(int));
  }

  __device__ __forceinline__ int read_bin(int part, int bin) const {
    int count;
    asm volatile("ld.shared::cluster.b32 %0, [%1];"
                 : "=r"(count)
                 : "r"(in_block(shared_address(shared_.histogram + bin), part))
                 : "memory");
    return count;
  }

  __device__ __forceinline__ void publish(int first, int end) const {
    if (part_bits == 0) return;
    __syncwarp();
    const int warp_first = __shfl_sync(kAllLanes, first, 0);
    const int warp_end = __shfl_sync(kAllLanes, end, kWarp - 1);
    const int part = lane_id() & (parts() - 1);
#pragma unroll 1
    for (int i = warp_first + (lane_id() >> part_bits); i < warp_end; i += kWarp >> part_bits) {
      if (part != rank) send(shared_.candidates[i], shared_.candidates[i], round_ended(), part);
    }
  }

  __device__ __forceinline__ void report(int count) const {
    if (part_bits > 0 && thread_id() < parts()) {
      send(shared_.reports[rank], count, round_ended(), thread_id());
    }
  }

  __device__ __forceinline__ void end_round(int foreign_candidates) {
    if (part_bits > 0) {
      receive(round_ended(), parts() * sizeof(int) + foreign_candidates * sizeof(uint64_t));
    }
    ++round_;
    __syncthreads();
  }

  // The blocks without a slice have ended, and so count as arrived.
  __device__ __forceinline__ void meet() const {
    __syncthreads();
    start_leaving();
    leave();
  }

  __device__ __forceinline__ void start_leaving() const {
    if (part_bits > 0) arrive_unfenced();
  }

  __device__ __forceinline__ void leave() const {
    __syncwarp();
    if (part_bits > 0) cluster_wait();
  }

  __device__ __forceinline__ int reported_before() const {
    return warp_total(lane_id() < rank ? shared_.reports[lane_id()] : 0);
  }

 private:
  __device__ __forceinline__ Mbarrier& totals_landed() const {
    return reinterpret_cast<Mbarrier&>(shared_.mailboxes[0]);
  }
  __device__ __forceinline__ Mbarrier& round_ended() const {
    return reinterpret_cast<Mbarrier&>(shared_.mailboxes[1]);
  }

  // Only warp 0 waits.
  __device__ __forceinline__ void receive(Mbarrier& landed, uint32_t bytes) const {
    if (thread_id() == 0) landed.arrive_expecting(bytes);
    if (thread_id() < kWarp) landed.wait(round_);
    asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
    __syncwarp();
  }

  Shared& shared_;
  int round_ = 0;
};

}  // namespace

void launch_clusters(const Call& call, const RankingParams& p, const Plan& plan) {
  launch_teams<ClusterTeam>(call, p, plan);
}

}  // namespace ixa::cuda::topk
