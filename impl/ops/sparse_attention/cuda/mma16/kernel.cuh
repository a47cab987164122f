// Sparse attention for 16 heads on mma.sync. Each of four warps owns one group of 128 dims, so that
// its share of the queries and of the output stays in registers. Only the partial logits cross
// between warps.
#pragma once

#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/sparse_attention/cuda/mma16/warp.cuh"

namespace ixa::cuda::sparse_attention {

// Slots are read this many at a time, into shared memory. A load from global memory inside the loop
// would return only after the copies before it, and so leave just one tile in flight.
inline constexpr int kWindow = 32 * kWarp;

template <DType kCacheType, Widening kWideningKind = Widening::kSoftware>
struct MmaShape {
  static constexpr DType kCache = kCacheType;
  static constexpr Widening kWidening = kWideningKind;
  static constexpr bool kQuantised = kCache == DType::kFp8;
  static constexpr DType kProduct = kQuantised ? DType::kF16 : kCache;
  static constexpr int kHeads = 16;
  static constexpr int kThreads = kGroups * kWarp;
  // Three blocks fill a multiprocessor's registers and shared memory.
  static constexpr int kResident = 3;
  static constexpr int kStages = 3;
  static constexpr int kKeys = kQuantised ? 32 : 16;
  static constexpr int kRuns = kKeys / 16;
  static constexpr int kRowBytes = kQuantised ? kByteRowBytes : kFloatRowBytes;
  // An odd number of 16-byte chunks keeps ldmatrix clear of bank conflicts.
  static constexpr int kPitch = kRowBytes | 16;

  using Mask = std::conditional_t<kKeys == 32, uint32_t, uint16_t>;

  struct Shared {
    alignas(128) std::byte tiles[kStages][kKeys * kPitch];
    float4 logits[kGroups][kKeys / 8][kWarp];
    int slots[kWindow];
    uint32_t present[kWindow / 32];
    uint64_t barriers[kStages];  // For the loader.
  };
};

// Reads the window of slots that begins with tile `first`. `entry` is this thread's first of them.
// Returns its tiles up to the last that holds a key, so that trailing padding costs nothing.
template <typename S>
__device__ __forceinline__ int read_window(const KeyTiles<S::kKeys>& tiles,
                                           typename S::Shared& shared, int first,
                                           FetchedInt entry) {
  constexpr int kRounds = kWindow / S::kThreads;
  const int column = tiles.column(first + threadIdx.x / S::kKeys, threadIdx.x % S::kKeys);
  const int step = tiles.task.splits * S::kThreads;
  const auto keep = [&](int round, FetchedInt fetched) {
    const int slot = tiles.slot(fetched, column + round * step);
    const int i = round * S::kThreads + threadIdx.x;
    const uint32_t present = __ballot_sync(kAllLanes, slot >= 0);
    shared.slots[i] = slot;
    if (lane_id() == 0) shared.present[i / 32] = present;
  };
  const bool short_window = tiles.column(first) + step >= tiles.task.p.pools[0].k;
  if (short_window) {
    keep(0, entry);
  } else {
    FetchedInt entries[kRounds] = {entry};
#pragma unroll
    for (int round = 1; round < kRounds; ++round)
      entries[round] = tiles.fetch(column + round * step);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) keep(round, entries[round]);
  }
  __syncthreads();
  const uint32_t present =
      short_window && lane_id() >= S::kThreads / 32 ? 0 : shared.present[lane_id()];
  const int keys =
      __reduce_max_sync(kAllLanes, present == 0 ? 0 : 32 * (lane_id() + 1) - __clz(present));
  return ceil_div(static_cast<unsigned>(keys), S::kKeys);
}

// Brings in the window's tiles with cp.async. Other loaders have the same methods.
template <typename S>
class ThreadLoader {
 public:
  __device__ __forceinline__ ThreadLoader(const TiledAttention& task, typename S::Shared& shared)
      : task_(task), shared_(shared) {}

  // Reads the slots of the tile to be started next, which may lie past the window.
  __device__ __forceinline__ void look_up(int tile) {
#pragma unroll
    for (int run = 0; run < S::kRuns; ++run) {
      slots_[run] = shared_.slots[(tile * S::kKeys & (kWindow - 1)) + 16 * run + threadIdx.x / 8];
    }
  }

  // Called for each tile in turn, and for kStages - 1 more that do not exist.
  __device__ __forceinline__ void start(int stage, bool exists) const {
    if (exists) {
      task_.with_key_policy([&](auto... policy) {
#pragma unroll
        for (int run = 0; run < S::kRuns; ++run) {
          const auto row =
              RowCopy<S::kQuantised>::of(task_.cache_row(slots_[run]), slots_[run] >= 0);
          const int key = 16 * run + threadIdx.x / 8;
          row.start(shared_address(shared_.tiles[stage]) + key * S::kPitch + 16 * row.first, 128,
                    policy...);
        }
      });
    }
    commit_copies();
  }

  // Returns once the oldest tile has landed, and every warp has left the one before.
  __device__ __forceinline__ void wait(int /*stage*/) const {
    wait_for_copies<S::kStages - 2>();
    __syncthreads();
  }

 private:
  const TiledAttention& task_;
  typename S::Shared& shared_;
  int slots_[S::kRuns];
};

template <typename S, typename Loader>
__global__ void __launch_bounds__(S::kThreads, S::kResident)
    mma_attention_kernel(const __grid_constant__ TiledAttention task) {
  extern __shared__ __align__(128) std::byte dynamic_shared[];
  auto& shared = *reinterpret_cast<typename S::Shared*>(dynamic_shared);
  constexpr int kAhead = S::kStages - 1;
  KeyTiles<S::kKeys> tiles{task};
  GroupAttention<S> warp{task, warp_id()};
  Loader loader(task, shared);
  const auto first_entry = [&](int first) {
    return tiles.entry_at(tiles.column(first + threadIdx.x / S::kKeys, threadIdx.x % S::kKeys));
  };
  const std::byte* very_first_entry = first_entry(0);
  settle_firmly(very_first_entry);
  const auto query_rows = warp.query_rows();
  wait_for_inputs();
  release_dependents();

  FetchedInt entry = tiles.fetch(very_first_entry);
  warp.load_query(query_rows);
  tiles.read_length();
  for (int first = 0;;) {
    const int count = read_window<S>(tiles, shared, first, entry);
#pragma unroll 1
    for (int tile = 0; tile < kAhead; ++tile) {
      loader.look_up(tile);
      loader.start(tile, tile < count);
    }
    if (S::kQuantised && first == 0) warp.query_to_fp16();
    for (int tile = 0, stage = 0, free_stage = kAhead; tile < count; ++tile) {
      loader.look_up(tile + kAhead);
      const auto present = reinterpret_cast<const typename S::Mask*>(shared.present)[tile];
      loader.wait(stage);
      // Reads of shared memory queue behind the copies, so the longer tiles start them midway.
      if (!S::kQuantised) loader.start(free_stage, tile + kAhead < count);
      warp.attend(shared, stage, present, [&] {
        if (S::kQuantised) loader.start(free_stage, tile + kAhead < count);
      });
      free_stage = stage;
      stage = stage == kAhead ? 0 : stage + 1;
    }
    first += kWindow / S::kKeys;
    if (tiles.column(first) >= tiles.selected) break;
    entry = tiles.fetch(first_entry(first));
    __syncthreads();
  }
  warp.store(task.output_row());
}

namespace {

template <typename S, typename Loader = ThreadLoader<S>>
TiledKernel describe_mma_kernel() {
  static_assert(sizeof(typename S::Shared) <= kSm80SharedBytes);
  return {S::kHeads, S::kKeys, S::kResident, [](const Call& call, const TiledAttention& task) {
            const int bytes = spreading_bytes(call.device, task.grid(), sizeof(typename S::Shared));
            launch<mma_attention_kernel<S, Loader>>(call, {task.grid(), S::kThreads, bytes}, task);
          }};
}

}  // namespace
}  // namespace ixa::cuda::sparse_attention
