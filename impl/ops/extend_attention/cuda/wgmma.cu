// extend_attention on sm_90a. One block stays on each multiprocessor. Its first warpgroup claims
// items and copies their tiles; each of the others takes 64 query rows through wgmma. While one of
// those is at its softmax, the others keep the tensor cores busy.
#include "impl/cuda/ptx/hopper.cuh"
#include "impl/cuda/ptx/wgmma.cuh"
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/extend_attention/cuda/fragments.cuh"
#include "impl/ops/extend_attention/cuda/kernels.cuh"

namespace ixa::cuda::extend_attention {
namespace {

constexpr int kGroupRows = 64;
constexpr int kSwizzleBytes = 1024;
constexpr int kLoaderBarrier = 1;
constexpr int kFirstTurnBarrier = 2;
// Claiming an item this many tiles before it is needed hides the wait, and hardly harms the
// balance.
constexpr int kClaimLead = 2;

// kGroups warpgroups multiply. Where a row's sums would not fit the registers of one, kValueParts
// of them share the rows, each with part of the columns.
template <int kDimension, int kValueDimension, int kKeyCount, int kGroupCount, int kStageCount,
          int kItemStageCount, int kParts = 1>
struct Shape {
  static constexpr int kDim = kDimension;
  static constexpr int kValueDim = kValueDimension;
  static constexpr int kKeys = kKeyCount;
  static constexpr int kGroups = kGroupCount;
  static constexpr int kStages = kStageCount;
  static constexpr int kItemStages = kItemStageCount;
  static constexpr int kValueParts = kParts;
  static constexpr int kColumns = kValueDim / kValueParts;
  static constexpr int kRows = kGroupRows * kGroups / kValueParts;
  static constexpr int kThreads = (1 + kGroups) * kWarpgroup;
  static constexpr int kGroupRegisters = kGroups == 3 ? 160 : 216;
  static constexpr int kLoaderRegisters = kGroups == 3 ? 32 : 72;
  using Queries = Tile<kRows, kDim>;
  using Keys = Tile<kKeys, kDim>;
  using Values = Tile<kKeys, kValueDim>;
  static constexpr int kSharedBytes =
      kItemStages * Queries::kBytes + kStages * (Keys::kBytes + Values::kBytes) + kSwizzleBytes;
};

// The barriers of kStages buffers that the loaders fill in turn. `n` counts the fillings.
template <int kStages>
struct Ring {
  Mbarrier filled[kStages];
  Mbarrier drained[kStages];

  __device__ void init(int releases) {
    for (int i = 0; i < kStages; ++i) {
      filled[i].init(kWarpgroup);
      drained[i].init(releases);
    }
  }
  __device__ __forceinline__ void wait_for_room(unsigned n) {
    drained[n % kStages].wait(n / kStages - 1);
  }
  // By every loading thread: publishes its stores, and its copies once they land.
  __device__ __forceinline__ void publish(unsigned n) {
    filled[n % kStages].hold_for_copies();
    filled[n % kStages].arrive();
  }
  __device__ __forceinline__ void wait_for_data(unsigned n) {
    filled[n % kStages].wait(n / kStages);
    __syncwarp();
    fence_async_proxy();
  }
  __device__ __forceinline__ void release_as_thread(unsigned n) { drained[n % kStages].arrive(); }
  __device__ __forceinline__ void release(unsigned n) {
    __syncwarp();
    if (elect_one()) release_as_thread(n);
  }
};

template <typename S>
struct Pipeline {
  Ring<S::kItemStages> item_ring;  // An item and its queries. One with no rows ends the work.
  Ring<S::kStages> key_ring;       // Keys and their notes.
  Ring<S::kStages> value_ring;
  Item items[S::kItemStages];
  KeyNotes notes[S::kStages];

  __device__ __forceinline__ static uint32_t tiles() {
    extern __shared__ std::byte dynamic_shared[];
    return (shared_address(dynamic_shared) + kSwizzleBytes - 1) & ~(kSwizzleBytes - 1U);
  }
  __device__ __forceinline__ static uint32_t keys(unsigned n) {
    return tiles() + n % S::kStages * S::Keys::kBytes;
  }
  __device__ __forceinline__ static uint32_t values(unsigned n) {
    return tiles() + S::kStages * S::Keys::kBytes + n % S::kStages * S::Values::kBytes;
  }
  __device__ __forceinline__ static uint32_t queries(unsigned n) {
    return values(0) + S::kStages * S::Values::kBytes + n % S::kItemStages * S::Queries::kBytes;
  }
};

template <DType kType, typename S>
__device__ __forceinline__ void load_items(const ExtendAttentionParams& p, const Plan& plan,
                                           const Faults& faults, Pipeline<S>& pipe) {
  const int warp = warp_id();
  int64_t index = blockIdx.x;  // In thread 0.
  unsigned tile = 0;
  for (unsigned n = 0;; ++n) {
    Item& item = pipe.items[n % S::kItemStages];
    // With one stage, no loader may still be reading the last item.
    if (S::kItemStages == 1) barrier_sync(kLoaderBarrier, kWarpgroup);
    pipe.item_ring.wait_for_room(n);
    if (warp == 0) {
      index = __shfl_sync(kAllLanes, index, 0);
      if (index < plan.totals->items) {
        publish_item(p, plan, index, item);
      } else if (lane_id() == 0) {
        item.rows = 0;
      }
    }
    barrier_sync(kLoaderBarrier, kWarpgroup);
    if (item.rows == 0) {
      pipe.item_ring.publish(n);
      return wait_for_all_copies();
    }
    const KeyLoader<S::kKeys> loader = {p, item, warp};
    int first_key = item.first_tile_key;
    FetchedInt slot = loader.fetch_slot(first_key);
    copy_queries<typename S::Queries>(p, plan, item, pipe.queries(n), warp);
    pipe.item_ring.publish(n);

    if (item.key_tiles < kClaimLead && threadIdx.x == 0) index = claim_item(plan);
    for (int left = item.key_tiles; left > 0; --left, ++tile, first_key += S::kKeys) {
      if (left == kClaimLead && threadIdx.x == 0) index = claim_item(plan);
      pipe.key_ring.wait_for_room(tile);
      if (item.plain.covers(first_key, S::kKeys)) {
        if (lane_id() == 0) pipe.notes[tile % S::kStages].needs_mask[warp] = 0;
        loader.template copy_plain<typename S::Keys>(pipe.keys(tile), p.key, first_key);
        pipe.key_ring.publish(tile);
        pipe.value_ring.wait_for_room(tile);
        loader.template copy_plain<typename S::Values>(pipe.values(tile), p.value, first_key);
        pipe.value_ring.publish(tile);
        continue;
      }
      const int place = loader.locate(first_key, slot, faults, pipe.notes[tile % S::kStages]);
      slot = loader.fetch_slot(first_key + S::kKeys);
      loader.template copy<typename S::Keys>(pipe.keys(tile), p.key_cache, p.key, first_key, place);
      pipe.key_ring.publish(tile);

      pipe.value_ring.wait_for_room(tile);
      loader.template copy<typename S::Values>(pipe.values(tile), p.value_cache, p.value, first_key,
                                               place);
      if (!item.even.covers(first_key, S::kKeys)) {
        wait_for_all_copies();
        loader.template scrub<kType, typename S::Values>(plan, pipe.values(tile));
      }
      pipe.value_ring.publish(tile);
    }
  }
}

template <DType kType, typename S>
__device__ __forceinline__ void start_key_product(uint32_t queries, uint32_t keys,
                                                  float (&products)[S::kKeys / 2]) {
  const SharedOperand q = SharedOperand::at(queries);
  const SharedOperand k = SharedOperand::at(keys);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < S::kDim / 16; ++step) {
    wgmma<kType>(products, q + (step / 4 * S::Queries::kPanelBytes + step % 4 * 32),
                 k + (step / 4 * S::Keys::kPanelBytes + step % 4 * 32), step > 0);
  }
  wgmma_commit();
}

template <DType kType, typename S>
__device__ __forceinline__ void multiply_values(const uint32_t (&weights)[S::kKeys / 16][4],
                                                uint32_t values, float (&sums)[S::kColumns / 2]) {
  const SharedOperand v = SharedOperand::at(values, S::Values::kPanelBytes);
  pin(sums);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < S::kKeys / 16; ++step) {
    wgmma<kType, true>(sums, weights[step], v + step * 16 * kPanelRowBytes, true);
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin(sums);
}

// The groups start their key products in rotation, which keeps their softmaxes apart.
template <int kGroups>
struct Turns {
  int group;

  __device__ __forceinline__ void wait() const {
    barrier_sync(kFirstTurnBarrier + group, 2 * kWarpgroup);
  }
  __device__ __forceinline__ void pass() const {
    barrier_arrive(kFirstTurnBarrier + (group + 1 == kGroups ? 0 : group + 1), 2 * kWarpgroup);
  }
};

template <DType kType, typename S>
__device__ __forceinline__ void attend_items(const ExtendAttentionParams& p, const Plan& plan,
                                             const LogitRule& rule, Pipeline<S>& pipe) {
  const int warp = warp_id();
  const int group = warp / 4 - 1;
  const int group_row = group / S::kValueParts * kGroupRows;
  const int first_row = group_row + warp % 4 * 16;
  const int first_column = group % S::kValueParts * S::kColumns;
  const Turns<S::kGroups> turns = {group};
  if (group == S::kGroups - 1) turns.pass();
  unsigned tile = 0;
  for (unsigned n = 0;; ++n) {
    pipe.item_ring.wait_for_data(n);
    const Item& item = pipe.items[n % S::kItemStages];
    const int rows = __shfl_sync(kAllLanes, item.rows, 0);
    if (rows == 0) break;
    const unsigned end = tile + __shfl_sync(kAllLanes, item.key_tiles, 0);

    if (group_row >= rows) {
#pragma unroll 1
      for (; tile != end; ++tile) {
        pipe.key_ring.wait_for_data(tile);
        turns.wait();
        turns.pass();
        pipe.key_ring.release(tile);
        pipe.value_ring.wait_for_data(tile);
        pipe.value_ring.release(tile);
      }
      pipe.item_ring.release_as_thread(n);
      continue;
    }

    LazySoftmax softmax;
    float sums[S::kColumns / 2] = {};
    for (; tile != end; ++tile) {
      float products[S::kKeys / 2];
      pipe.key_ring.wait_for_data(tile);
      turns.wait();
      start_key_product<kType, S>(pipe.queries(n) + group_row * kPanelRowBytes, pipe.keys(tile),
                                  products);
      turns.pass();
      // Only the lane that will release the notes reads them, so that racecheck can see the order.
      const KeyNotes& notes = pipe.notes[tile % S::kStages];
      const bool masked = __any_sync(kAllLanes, elect_one() && notes.any_masked());
      wgmma_wait<0>();
      pin(products);
      rule.reshape(products);
      if (masked) {
        const int first_key = item.first_tile_key + (item.key_tiles + tile - end) * S::kKeys;
        uint32_t present[kLoadWarps];
#pragma unroll
        for (int i = 0; i < kLoadWarps; ++i) {
          present[i] = __reduce_or_sync(kAllLanes, elect_one() ? notes.present[i] : 0);
        }
        mask_products(p, plan, item, present, first_row, first_key, products);
      }
      pipe.key_ring.release(tile);

      uint32_t weights[S::kKeys / 16][4];
      softmax.admit(products, rule.factor, [&](const auto& decay) { scale_rows(sums, decay); });
#pragma unroll
      for (int step = 0; step < S::kKeys / 16; ++step) {
        softmax.weigh<kType>(products, rule.factor, step, weights[step]);
      }
      pipe.value_ring.wait_for_data(tile);
      multiply_values<kType, S>(
          weights, pipe.values(tile) + first_column / kPanelColumns * S::Values::kPanelBytes, sums);
      pipe.value_ring.release(tile);
    }
    store_results<kType>(p, plan, item, first_row, first_column, softmax, sums);
    pipe.item_ring.release_as_thread(n);
  }
  if (group == 0) turns.wait();
}

template <DType kType, typename S>
__global__ void __launch_bounds__(S::kThreads, 1)
    extend_sm90(const __grid_constant__ ExtendAttentionParams p, const __grid_constant__ Plan plan,
                const LogitRule rule, const Faults faults) {
  __shared__ Pipeline<S> pipe;
  static_assert(S::kSharedBytes + sizeof pipe <= kSm90SharedBytes);
  if (threadIdx.x == 0) {
    pipe.item_ring.init(kWarpgroup * S::kGroups);
    pipe.key_ring.init(4 * S::kGroups);
    pipe.value_ring.init(4 * S::kGroups);
  }
  __syncthreads();
  wait_for_inputs();
  release_dependents();
  if (warp_id() < kLoadWarps) {
    shrink_registers<S::kLoaderRegisters>();
    load_items<kType>(p, plan, faults, pipe);
  } else {
    grow_registers<S::kGroupRegisters>();
    attend_items<kType>(p, plan, rule, pipe);
  }
}

template <DType kType, typename S>
struct Kernel {
  static void enqueue(const Call& call, const ExtendAttentionParams& p, const Plan& plan) {
    launch<extend_sm90<kType, S>>(call, {plan_blocks(p, plan.tiling), S::kThreads, S::kSharedBytes},
                                  p, plan, LogitRule::of(p), call.faults);
  }
};

}  // namespace

ExtendKernel sm90_extend_kernel(const Device& device, const ExtendAttentionParams& p) {
  return kernel_among<Kernel, 1, Shape<64, 64, 128, 3, 4, 2>, Shape<128, 128, 128, 3, 2, 2>,
                      Shape<192, 128, 64, 3, 2, 2>, Shape<256, 256, 64, 2, 2, 1>,
                      Shape<576, 512, 32, 2, 2, 1, 2>>(device, p);
}

}  // namespace ixa::cuda::extend_attention
