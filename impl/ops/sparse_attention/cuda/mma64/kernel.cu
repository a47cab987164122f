// Sparse attention for 64 heads on mma.sync, in tiles of 16 keys.
//
// The block moves in steps. In step t the scoring warps weigh tile t, while the value warps widen
// tile t + 1, start the copies of a later one, and sum tile t - 1. The sum waits for the scoring's
// products, so that it runs under their softmax.
#include "impl/cuda/runtime/launch.cuh"
#include "impl/cuda/tiles/fp8.cuh"
#include "impl/ops/sparse_attention/cuda/wide.cuh"

namespace ixa::cuda::sparse_attention {
namespace wide {
namespace {

constexpr int kKeys = 16;
constexpr int kPitch = kFloatRowBytes + 16;  // An odd number of chunks avoids bank conflicts.
constexpr int kWarpDims = kLatentDim / kValueWarps;
constexpr int kSlotTiles = 4;

// Scoring warps work in pairs, which halves their reads of keys: each scores the heads of both over
// half of the dims. Of each panel of 64 dims, a lane takes 8 adjacent ones, so that it can load
// them plainly. The queries of the last two panels wait in shared memory, for want of registers.
constexpr int kPanels = (kLatentDim + kRopeDim) / 64;
constexpr int kHeldPanels = kPanels - 2;

template <bool kBytes>
struct Shared {
  static constexpr int kStages = kBytes ? 3 : 4;

  alignas(128) std::byte tiles[kStages][kKeys][kPitch];
  alignas(16) std::byte codes[2][kKeys][kBytes ? kByteRowBytes : 16];
  uint4 query_tail[4 * (kPanels - kHeldPanels)][kScoreThreads];
  // As operands. Before that, these and `traded` carry the partial products for a warp's heads.
  uint4 weights[2][kScoreWarps][kWarp];
  uint4 traded[kScoreWarps][kWarp];
  float2 decay[2][kScoreWarps][8];
  alignas(4) uint8_t decayed[2][kScoreWarps];
  alignas(8) int slots[kSlotTiles][kKeys];
  float normalisers[kHeads];
  TileCount tile_count;

  __device__ __forceinline__ static int after(int stage) {
    return stage == kStages - 1 ? 0 : stage + 1;
  }
};

enum Barrier { kKeysRead = 1, kTraded };

// racecheck loses sight of warps that wait here while another barrier completes. So with bytes,
// when any may come first, every barrier is the whole block's, and the normalisers get a spare one.
__device__ __forceinline__ void end_step() { barrier_of_block(); }

// Scoring

struct Queries {
  // Operand 4 * panel + 2 * owner + step, where owner 0 is this warp and 1 its partner.
  uint4 held[4 * kHeldPanels];
  uint32_t first_keys;  // The lane's address in stage 0.

  __device__ __forceinline__ static int lane_offset() {
    return lane_id() % 4 * 32 + threadIdx.x / kWarp % 2 * 16;
  }

  template <bool kBytes>
  __device__ __forceinline__ Queries(const TiledAttention& task, Shared<kBytes>& shared) {
    // Through a shuffle, or each step would begin by working it out again.
    first_keys = __shfl_sync(
        kAllLanes, shared_address(shared.tiles[0][lane_id() / 4]) + lane_offset(), lane_id());
#pragma unroll
    for (int i = 4 * kPanels - 2; i >= 0; i -= 2) {
      uint4 rows[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int head = min(first_head() + (local_head(half) ^ i / 2 % 2 * 16), task.p.heads - 1);
        const std::byte* panel = i / 4 == kPanels - 1
                                     ? task.p.query_rope.row(task.row(), head)
                                     : task.p.query.row(task.row(), head) + i / 4 * 128;
        rows[half] = load<uint4>(panel + lane_offset());
      }
      const uint4 steps[2] = {{rows[0].x, rows[1].x, rows[0].y, rows[1].y},
                              {rows[0].z, rows[1].z, rows[0].w, rows[1].w}};
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        if (i < 4 * kHeldPanels) {
          held[i + step] = steps[step];
        } else {
          shared.query_tail[i + step - 4 * kHeldPanels][threadIdx.x] = steps[step];
        }
      }
    }
  }

  // It calls loaded() after its last read of keys.
  template <DType kType, bool kBytes, typename Loaded>
  __device__ __forceinline__ void score(const Shared<kBytes>& shared, int stage,
                                        float (&products)[2][kKeys / 2], Loaded loaded) const {
    const uint32_t keys = first_keys + stage * (kKeys * kPitch);
    // Apart, the panels whose queries have to be loaded hold up the products least.
    constexpr int kOrder[kPanels] = {7, 0, 1, 2, 8, 3, 4, 5, 6};
#pragma unroll
    for (int n = 0; n < kPanels; ++n) {
      const int panel = kOrder[n];
      const uint4 octets[2] = {load16_shared(keys + panel * 128),
                               load16_shared(keys + panel * 128 + 8 * kPitch)};
      if (n == kPanels - 1) loaded();
#pragma unroll
      for (const int operand : {2, 0, 3, 1}) {
        const int i = 4 * panel + operand;
        const uint4 q =
            panel < kHeldPanels ? held[i] : shared.query_tail[i - 4 * kHeldPanels][threadIdx.x];
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const uint4& k = octets[j];
          mma<kType>(tile_of(products[operand / 2], j), {q.x, q.y, q.z, q.w},
                     operand % 2 == 0 ? k.x : k.z, operand % 2 == 0 ? k.y : k.w);
        }
      }
    }
  }
};

// Gives products[1] to the partner, and adds what it gives to products[0].
template <bool kBytes>
__device__ __forceinline__ void trade(Shared<kBytes>& shared, int tile,
                                      float (&products)[2][kKeys / 2]) {
  const int warp = threadIdx.x / kWarp;
  const auto place = [&](int owner, int j) {
    return reinterpret_cast<float4*>(j == 0 ? shared.weights[tile & 1][owner]
                                            : shared.traded[owner]) +
           lane_id();
  };
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    const auto& x = tile_of(products[1], j);
    *place(warp ^ 1, j) = {x[0], x[1], x[2], x[3]};
  }
  kBytes ? barrier_of_block() : barrier_sync(kTraded, kScoreThreads);
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    auto& x = tile_of(products[0], j);
    const float4 y = *place(warp, j);
    x[0] += y.x, x[1] += y.y, x[2] += y.z, x[3] += y.w;
  }
}

// It weighs before it knows whether the softmax has to move, and again in the rare case that it
// does.
template <DType kType, bool kBytes>
__device__ __forceinline__ void weigh_tile(Shared<kBytes>& shared, int tile, HeadSoftmax& softmax,
                                           const float (&products)[kKeys / 2], float factor) {
  const int warp = threadIdx.x / kWarp;
  const auto weigh = [&] {
    uint32_t weights[4];
    softmax.weigh<kType>(products, factor, 0, weights);
    shared.weights[tile & 1][warp][lane_id()] = {weights[0], weights[1], weights[2], weights[3]};
  };
  const HeadSoftmax before = softmax;
  const bool rises = softmax.must_rise(softmax.peaks_of(products, factor));
  weigh();
  if (__builtin_expect(rises, 0)) {
    softmax = before;
    softmax.admit(products, factor, [&](const auto& decay) {
      if (lane_id() % 4 == 0) shared.decay[tile & 1][warp][lane_id() / 4] = {decay[0], decay[1]};
      if (lane_id() == 0) shared.decayed[tile & 1][warp] = true;
    });
    weigh();
  }
}

template <DType kType, bool kBytes>
__device__ __forceinline__ void score_tiles(const TiledAttention& task, Shared<kBytes>& shared) {
  shared.tile_count.template find<kKeys>(task);
  const Queries queries(task, shared);
  if constexpr (kBytes) barrier_of_block();
  end_step();

  const int count = shared.tile_count.get();
  HeadSoftmax softmax;
#pragma unroll 1
  for (int tile = 0, stage = 0; tile < count; ++tile, stage = shared.after(stage)) {
    // Those of a lane's product i are slots[i / 4 * 8 + i % 2].
    const int* slots = shared.slots[tile & (kSlotTiles - 1)] + lane_id() % 4 * 2;
    const bool masked = (slots[0] | slots[1] | slots[8] | slots[9]) < 0;
    float products[2][kKeys / 2] = {};
    queries.score<kType>(shared, stage, products, [&] {
      if constexpr (!kBytes) barrier_arrive(kKeysRead, kThreads);
    });
    if (lane_id() == 0) shared.decayed[tile & 1][threadIdx.x / kWarp] = false;
    // One branch for all that prepare() might do, since each would lengthen the step.
    const bool unusual =
        __any_sync(kAllLanes, masked || !(task.p.scale > 0) || task.outputs.max_logits);
    trade(shared, tile, products);
    float factor = task.p.scale * kLog2E;
    if (__builtin_expect(unusual, 0)) {
      factor = softmax.prepare(task, products[0], [&](auto& x) {
        if (!masked) return;
#pragma unroll
        for (int i = 0; i < kKeys / 2; ++i) x[i] = slots[i / 4 * 8 + i % 2] < 0 ? -kInfinity : x[i];
      });
    }
    weigh_tile<kType>(shared, tile, softmax, products[0], factor);
    end_step();
  }
  kBytes ? barrier_of_block() : barrier_arrive(kKeysRead, kThreads);
  softmax.finish(task, shared.normalisers, [] { end_step(); });
  end_step();
}

// Summing

// Sixteen lanes serve each key from the copy to the widening, so they wait for no other warp.
template <DType kType, bool kBytes>
struct Gatherer {
  static constexpr int kChunks = (kBytes ? kByteRowBytes : kFloatRowBytes) / 16;
  static constexpr int kRounds = ceil_div(kChunks, 16);

  struct Copy {
    const std::byte* from;
    uint32_t to;  // Byte rows go to `codes` rather than to a stage.
    bool present;
  };

  const TiledAttention& task;
  Shared<kBytes>& shared;
  KeyTiles<kKeys> tiles{task};
  FetchedInt entry;  // Of the next tile to be started.

  __device__ __forceinline__ static int key() { return (threadIdx.x - kScoreThreads) / 16; }
  __device__ __forceinline__ static int part() { return threadIdx.x % 16; }

  // Reads the next entry first, or it would wait for this one's copies.
  __device__ __forceinline__ Copy locate(int tile, int stage) {
    const int slot = tiles.slot(entry, tiles.column(tile, key()));
    entry = tiles.fetch(tiles.column(tile + 1, key()));
    __syncwarp();  // Keeps the compiler to that order.
    if (part() == 0) shared.slots[tile & (kSlotTiles - 1)][key()] = slot;
    const std::byte* to = kBytes ? shared.codes[tile & 1][key()] : shared.tiles[stage][key()];
    return {task.cache_row(slot) + 16 * part(), shared_address(to) + 16 * part(), slot >= 0};
  }

  // Rounds [kFirst, kEnd) of 16 chunks.
  template <int kFirst = 0, int kEnd = kRounds>
  __device__ __forceinline__ static void start(const Copy& copy) {
#pragma unroll
    for (int chunk = 16 * kFirst; chunk < 16 * kEnd; chunk += 16) {
      if (chunk + part() < kChunks)
        copy16_async(copy.to + 16 * chunk, copy.from + 16 * chunk, copy.present);
    }
    if constexpr (kEnd == kRounds) commit_copies();
  }

  __device__ __forceinline__ void widen(int tile, int stage) const {
    const std::byte* row = shared.codes[tile & 1][key()];
    std::byte* widened = shared.tiles[stage][key()];
    wait_for_copies<1>();
    __syncwarp();
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const auto codes = load<uint2>(row + kGroupDim * group + 8 * part());
      const float scale = load<float>(row + kScalesOffset + 4 * group);
      NanWatch watch;
      watch.see(codes.x);
      watch.see(codes.y);
      const float factor = watch.any() ? NAN : scale * widening_factor(Widening::kSoftware);
      store(widened + 2 * kGroupDim * group + 16 * part(),
            widen_scaled<kType, Widening::kSoftware>(codes.x, codes.y, factor));
    }
    const auto rope = load<uint2>(row + kRopeOffset + 8 * part());
    store(widened + 2 * kLatentDim + 8 * part(),
          uint2{bf16_pair_as<kType>(rope.x), bf16_pair_as<kType>(rope.y)});
    __syncwarp();
  }

  // The work of a step, for the tile after its own, which lies in `stage`.
  __device__ __forceinline__ void prepare(int tile, int stage) {
    if constexpr (kBytes) {
      widen(tile, stage);
      start(locate(tile + 2, 0));
    } else {
      start(locate(tile + 1, shared.after(stage)));
    }
  }
};

// It calls wait() once it is ready to multiply.
template <DType kType, bool kBytes, typename Wait>
__device__ __forceinline__ void add_values(const Shared<kBytes>& shared, int tile, int stage,
                                           float (&sums)[kScoreWarps][kWarpDims / 2], Wait wait) {
  if (*reinterpret_cast<const uint32_t*>(shared.decayed[tile & 1]) != 0) [[unlikely]] {
#pragma unroll
    for (int heads = 0; heads < kScoreWarps; ++heads) {
      if (shared.decayed[tile & 1][heads] == 0) continue;
      const float2 decay = shared.decay[tile & 1][heads][lane_id() / 4];
      scale_rows(sums[heads], {decay.x, decay.y});
    }
  }
  uint32_t weights[kScoreWarps][4];
#pragma unroll
  for (int heads = 0; heads < kScoreWarps; ++heads) {
    const uint4 stored = shared.weights[tile & 1][heads][lane_id()];
    memcpy(weights[heads], &stored, sizeof stored);
  }
  const uint32_t values = shared_address(shared.tiles[stage][lane_id() % 16]) +
                          (threadIdx.x / kWarp - kScoreWarps) * kWarpDims * 2 + lane_id() / 16 * 16;
#pragma unroll
  for (int step = 0; step < kWarpDims / 16; ++step) {
    uint32_t m[4];
    load_matrices_transposed(m, values + 32 * step);
    if (step == 0) wait();
#pragma unroll
    for (int heads = 0; heads < kScoreWarps; ++heads) {
      mma<kType>(tile_of(sums[heads], 2 * step), weights[heads], m[0], m[1]);
      mma<kType>(tile_of(sums[heads], 2 * step + 1), weights[heads], m[2], m[3]);
    }
  }
}

// Writes a value warp's sums: the block's 16 heads from `heads`, and the dims from `dims`.
template <DType kType, int kCount>
__device__ __forceinline__ void store_sums(const TiledAttention& task, const float (&sums)[kCount],
                                           const float* normalisers, int heads, int dims) {
  const OutRows& out = task.outputs.out;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int head = heads + 8 * half + lane_id() / 4;
    std::byte* row = first_head() + head < task.p.heads
                         ? out.row(task.output_row(), first_head() + head)
                         : nullptr;
    if (task.splits > 1) {
      store_row<DType::kF32>(ixa::advance(row, 4 * dims), sums, half, normalisers[head], lane_id());
    } else {
      store_row<kType>(ixa::advance(row, 2 * dims), sums, half, normalisers[head], lane_id());
    }
  }
}

template <DType kType, bool kBytes>
__device__ __forceinline__ void sum_tiles(const TiledAttention& task, Shared<kBytes>& shared) {
  Gatherer<kType, kBytes> gatherer{task, shared};
  gatherer.entry = gatherer.tiles.fetch(gatherer.tiles.column(0, gatherer.key()));
  gatherer.tiles.read_length();
  gatherer.start(gatherer.locate(0, 0));
  if constexpr (kBytes) gatherer.start(gatherer.locate(1, 0));
#pragma unroll(kBytes ? 1 : 2)
  for (int tile = 0; tile < 2; ++tile) {
    gatherer.prepare(tile, tile);
    if constexpr (kBytes) {
      barrier_of_block();
    } else {
      if (tile == 1) barrier_sync(kKeysRead, kThreads);
      wait_for_copies<1>();
    }
    end_step();
  }

  const int count = shared.tile_count.get();
  float sums[kScoreWarps][kWarpDims / 2] = {};
#pragma unroll 1
  for (int tile = 0, stage = 0; tile < count; ++tile, stage = shared.after(stage)) {
    const int later_stage = shared.after(shared.after(stage));
    if constexpr (kBytes) {
      gatherer.prepare(tile + 2, later_stage);
      add_values<kType>(shared, tile, stage, sums, [] { barrier_of_block(); });
    } else {
      // Copies hold up the scoring's reads of shared memory, and least when they come in two parts.
      constexpr int kEarlyRounds = 2;
      auto copy = gatherer.locate(tile + 3, shared.after(later_stage));
      add_values<kType>(shared, tile, stage, sums, [&] {
        asm volatile("" : "+l"(copy.from), "+r"(copy.to));  // Not after the wait.
        gatherer.template start<0, kEarlyRounds>(copy);
        barrier_sync(kKeysRead, kThreads);
      });
      gatherer.template start<kEarlyRounds>(copy);
      wait_for_copies<1>();
    }
    end_step();
  }
  wait_for_copies<0>();
  end_step();
#pragma unroll
  for (int heads = 0; heads < kScoreWarps; ++heads) {
    store_sums<kType>(task, sums[heads], shared.normalisers, 16 * heads,
                      (threadIdx.x / kWarp - kScoreWarps) * kWarpDims);
  }
}

template <DType kType, bool kBytes>
__global__ void __launch_bounds__(kThreads, 1)
    wide_mma_attention_kernel(const __grid_constant__ TiledAttention task) {
  extern __shared__ __align__(128) std::byte dynamic_shared[];
  auto& shared = *reinterpret_cast<Shared<kBytes>*>(dynamic_shared);
  wait_for_inputs();
  release_dependents();
  warp_id() < kScoreWarps ? score_tiles<kType>(task, shared) : sum_tiles<kType>(task, shared);
}

template <DType kType, bool kBytes>
void launch_wide(const Call& call, const TiledAttention& task) {
  static_assert(sizeof(Shared<kBytes>) <= kSm80SharedBytes);
  launch<wide_mma_attention_kernel<kType, kBytes>>(
      call, {task.grid(), kThreads, sizeof(Shared<kBytes>)}, task);
}

template <DType kType>
TiledKernel describe(bool bytes) {
  return {kHeads, kKeys, 1, bytes ? launch_wide<kType, true> : launch_wide<kType, false>};
}

}  // namespace
}  // namespace wide

TiledKernel wide_mma_kernel(DType query, bool bytes) {
  return query == DType::kBF16 ? wide::describe<DType::kBF16>(bytes)
                               : wide::describe<DType::kF16>(bytes);
}

}  // namespace ixa::cuda::sparse_attention
