// Sparse attention for 64 heads on wgmma, in tiles of 64 keys.
//
// One warpgroup holds the queries in registers and turns each tile into weights. Two more each hold
// half of the output; between their products they gather the keys and widen fp8. With the queries
// out of shared memory there is room for three tiles: one loading, one scored, one summed.
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/sparse_attention/cuda/wgmma64/gather.cuh"

namespace ixa::cuda::sparse_attention {
namespace wide::hopper {
namespace {

constexpr int kHalfDim = kLatentDim / 2;

// A lane's address for ldmatrix or stmatrix of columns 16 * step.. of its warp's 16 rows of a
// panel.
__device__ __forceinline__ uint32_t operand_row(uint32_t panel, int step) {
  return panel + swizzled(threadIdx.x % kWarpgroup / kWarp * 16 + lane_id() % 16,
                          2 * step + lane_id() / 16);
}

// Scoring

__device__ __forceinline__ void copy_queries(const TiledAttention& task, Shared& shared) {
  const int chunk = threadIdx.x % 8;
#pragma unroll
  for (int row = threadIdx.x / 8, i = 0; i < kHeads * 8 / kWarpgroup; ++i, row += kWarpgroup / 8) {
    const int head = min(first_head() + row, task.p.heads - 1);
    const std::byte* from = task.p.query.row(task.row(), head) + 16 * chunk;
    const uint32_t to = shared_address(shared.tiles[kQueryStage]) + swizzled(row, chunk);
#pragma unroll
    for (int panel = 0; panel < kLatentPanels; ++panel)
      copy16_async(to + panel * kPanelBytes, from + 128 * panel);
    if (chunk >= 6)
      copy16_async(shared_address(shared.query_tail) + SharedOperand::step_offset(row, chunk - 6),
                   from + 2 * kLatentDim - 128);
    copy16_async(shared_address(shared.query_rope) + swizzled(row, chunk),
                 task.p.query_rope.row(task.row(), head) + 16 * chunk);
  }
  commit_copies();
}

// The queries' registers, and their products with a tile.
template <DType kType>
struct Queries {
  static constexpr int kSteps = kLatentDim / 16 - 1;
  static constexpr int kReleaseStep = 28;

  uint32_t held[kSteps][4];

  __device__ __forceinline__ explicit Queries(const Shared& shared) {
    const uint32_t copied = shared_address(shared.tiles[kQueryStage]);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      load_matrices(held[step], operand_row(copied + step / 4 * kPanelBytes, step % 4));
    }
  }

  // Calls release() when most of the products have been issued.
  template <typename Release>
  __device__ __forceinline__ void score(const Shared& shared, int stage,
                                        float (&products)[kKeys / 2], Release release) const {
    const auto keys = SharedOperand::at(shared_address(shared.tiles[stage]));
    const auto rope = SharedOperand::at(shared_address(shared.query_rope));
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kRopeDim / 16; ++step) {
      wgmma<kType>(products, rope + 32 * step, keys + (kRopePanel + 32 * step), step > 0);
    }
    wgmma<kType>(products, SharedOperand::step_at(shared_address(shared.query_tail)),
                 keys + (kRopePanel - kPanelBytes + 96), true);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step == kReleaseStep) release();
      wgmma<kType>(products, held[step], keys + (step / 4 * kPanelBytes + step % 4 * 32), true);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(products);
  }
};

// Looking for a tile's largest logits takes as long as weighing it, and after the first tile seldom
// changes anything. So a block stops looking until a tile's weights come out too large. It scores
// that tile again, and looks from then on.
struct HopefulSoftmax : HeadSoftmax {
  static constexpr float kMaxSum = 0x1p13F;  // Of a lane's weights in a tile, so they fit fp16.

  // In place. Returns false if the tile has to be scored again. It is a barrier, after which no
  // warp reads the tile's RoPE panel.
  __device__ __forceinline__ bool try_weights(float (&products)[kKeys / 2], float factor,
                                              bool admitted) {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      products[i] = fast_exp2(fmaf(products[i], factor, -largest[half_of(i)]));
      sums[i % 4] = i < 4 ? products[i] : sums[i % 4] + products[i];
    }
    const float added[2] = {sums[0] + sums[1], sums[2] + sums[3]};
    const bool fit = admitted || (added[0] <= kMaxSum && added[1] <= kMaxSum);
    if (barrier_any(kScoreWarpsDone, kScoreThreads, !fit)) [[unlikely]]
      return false;
    sum[0] += added[0];
    sum[1] += added[1];
    return true;
  }
};

// With kDefer, a tile's sum is released during the scoring of the next, so that it runs under that
// tile's softmax rather than beside its products.
template <DType kType, bool kDefer>
__device__ __forceinline__ void score_tiles(const TiledAttention& task, Shared& shared) {
  copy_queries(task, shared);
  shared.tile_count.find<kKeys>(task);
  wait_for_copies<0>();
  fence_async_proxy();
  barrier_sync(kScoreWarpsDone, kScoreThreads);
  const int count = shared.tile_count.get();
  const Queries<kType> queries(shared);
  shared.queries_read.arrive();

  HopefulSoftmax softmax;
  int failed_tile = INT32_MAX;
  for (Turn turn; turn.tile < count;) {
    if (!kDefer || turn.tile == 0) {
      shared.keys_ready[turn.stage].wait(turn.phase);
      fence_async_proxy();  // Here rather than in the writers, which have other copies in flight.
    }
    float products[kKeys / 2];
    queries.score(shared, turn.stage, products, [&] {
      if constexpr (kDefer) {
        shared.weights_ready[turn.last_stage()].arrive_if(turn.tile > 0 &&
                                                          turn.tile != failed_tile);
      }
    });

    const auto keep_decay = [&](const float(&decay)[2]) {
      if (lane_id() % 4 == 0) shared.decay[turn.stage][threadIdx.x / 4] = {decay[0], decay[1]};
    };
    keep_decay({1, 1});
    const float factor = softmax.prepare(
        task, products, [&](auto& x) { mask_logits(x, shared.present[turn.stage]); });
    const bool looks = turn.tile == 0 || turn.tile >= failed_tile;
    if (looks) softmax.admit(products, factor, keep_decay);
    if (!softmax.try_weights(products, factor, looks)) {
      failed_tile = turn.tile;
      continue;
    }
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      uint32_t weights[4];
      pack_operand<kType>(weights, products, step);
      store_matrices(operand_row(shared_address(shared.tiles[turn.stage]) + kRopePanel, step),
                     weights);
    }
    // One fence then serves the next keys too, ahead of the copies that would hold it up.
    const bool last = turn.tile + 1 == count;
    if (kDefer && !last) shared.keys_ready[turn.next_stage()].wait(turn.next_phase());
    fence_async_proxy();
    if (!kDefer || last) shared.weights_ready[turn.stage].arrive();
    turn.advance();
  }
  softmax.finish(task, shared.normalisers, [&] { shared.normalisers_ready.arrive(); });
}

// Summing

// Through the tiles, which are free by now, so that a warp stores whole lines.
template <DType kOut>
__device__ __forceinline__ void store_output(const TiledAttention& task, Shared& shared,
                                             float (&out)[kHalfDim / 2]) {
  constexpr int kBytes = kHalfDim * size_of(kOut);
  constexpr int kPitch = kBytes + 8 * size_of(kOut);  // Shifts each row by one quad's banks.
  const int warp = threadIdx.x / kWarp - kWarpgroup / kWarp;
  std::byte* rows = shared.tiles[0] + warp * 16 * kPitch;
  const float factor[2] = {shared.normalisers[local_head(0)], shared.normalisers[local_head(1)]};
#pragma unroll
  for (int i = 0; i < kHalfDim / 2; i += 2) {
    store_pair<kOut>(rows + (8 * half_of(i) + lane_id() / 4) * kPitch,
                     i / 4 * 8 + lane_id() % 4 * 2, out[i] * factor[half_of(i)],
                     out[i + 1] * factor[half_of(i)]);
  }
  __syncwarp();
  const int first = first_head() + warp % 4 * 16;
  std::byte* to = task.outputs.out.row(task.output_row(), first) + warp / 4 * kBytes;
#pragma unroll 4
  for (int row = 0; row < 16; ++row, to += task.outputs.out.stride[1]) {
#pragma unroll
    for (int i = 0; i < kBytes / (16 * kWarp); ++i) {
      const int offset = 16 * (i * kWarp + lane_id());
      const auto chunk = load<uint4>(rows + row * kPitch + offset);
      if (first + row < task.p.heads) store(to + offset, chunk);
    }
  }
}

// Starts the first three tiles, and makes two ready. Returns the count of tiles, and in `shift`
// that of the third.
template <DType kType, bool kBytes>
__device__ __forceinline__ int fill_stages(Gatherer<kType, kBytes>& gatherer, int& shift) {
  Shared& shared = gatherer.shared;
  gatherer.entry = gatherer.tiles.fetch(gatherer.lane_column(0));
  gatherer.tiles.read_length();
  int count = kQueryStage;  // Until it is known.
#pragma unroll 1
  for (int tile = 0; tile < kStages; ++tile) {
    const auto copy = gatherer.locate(tile, tile);
    if (tile == kQueryStage) {
      shared.queries_read.wait(0);
      count = shared.tile_count.get();
    }
    if (tile < count) gatherer.start(copy, tile);
    commit_copies();
    if (kBytes && tile > 0 && tile <= count) {
      wait_for_copies<1>();
      gatherer.widen(tile - 1, shift);
      shared.keys_ready[tile - 1].arrive();
    }
    shift = copy.shift;
  }
  return count;
}

template <DType kType, bool kBytes>
__device__ __forceinline__ void sum_tiles(const TiledAttention& task, Shared& shared) {
  Gatherer<kType, kBytes> gatherer{task, shared};
  int shift = 0;
  const int count = fill_stages(gatherer, shift);
  const int half = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup - 1, 0);
  float out[kHalfDim / 2] = {};
  for (Turn turn; turn.tile < count; turn.advance()) {
    const auto [tile, stage, phase] = turn;
    const uint32_t address = shared_address(shared.tiles[stage]);
    const auto weights = SharedOperand::at(address + kRopePanel);
    const auto values = SharedOperand::at(address + half * kHalfPanels * kPanelBytes, kPanelBytes);
    shared.weights_ready[stage].wait(phase);
    const float2 decay = shared.decay[stage][threadIdx.x % kWarpgroup / 4];
    decay_rows(out, {decay.x, decay.y});
    pin(out);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      wgmma<kType, true>(out, weights + 32 * step, values + 16 * 128 * step, true);
    }
    wgmma_commit();
    // The tile widened last is released only now, so that its scoring runs under the next widening.
    if constexpr (kBytes) {
      shared.keys_ready[turn.next_stage()].arrive_if(tile > 0 && tile + 1 < count);
    }
    const auto copy = gatherer.locate(tile + kStages, stage);
    wgmma_wait<0>();
    pin(out);

    if (tile + kStages < count) {
      barrier_sync(kValueWarpsDone, kValueThreads);
      gatherer.start(copy, stage);
    }
    commit_copies();
    if (kBytes && tile + 2 < count) {
      wait_for_copies<1>();
      gatherer.widen(turn.last_stage(), shift);
    }
    shift = copy.shift;
  }

  wait_for_copies<0>();
  barrier_sync(kValueWarpsDone, kValueThreads);
  shared.normalisers_ready.wait(0);
  if (task.splits > 1) {
    store_output<DType::kF32>(task, shared, out);
  } else {
    store_output<kType>(task, shared, out);
  }
}

template <DType kType, bool kBytes>
__global__ void __launch_bounds__(kThreads, 1)
    wgmma_attention_kernel(const __grid_constant__ TiledAttention task) {
  extern __shared__ __align__(1024) std::byte dynamic_shared[];
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
  const bool scores = warp_id() < kScoreWarps;
  if (threadIdx.x == 0) {
    shared.queries_read.init(kScoreThreads);
    shared.normalisers_ready.init(kScoreThreads);
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      shared.keys_ready[stage].init(kValueThreads);
      shared.weights_ready[stage].init(kScoreThreads);
    }
  }
  __syncthreads();

  if (scores) {
    grow_registers<184>();
    wait_for_inputs();
    release_dependents();
    score_tiles<kType, !kBytes>(task, shared);
  } else {
    shrink_registers<160>();
    wait_for_inputs();
    release_dependents();
    sum_tiles<kType, kBytes>(task, shared);
  }
}

template <DType kType, bool kBytes>
void launch_wgmma(const Call& call, const TiledAttention& task) {
  static_assert(sizeof(Shared) <= kSm90SharedBytes);
  launch<wgmma_attention_kernel<kType, kBytes>>(call, {task.grid(), kThreads, sizeof(Shared)},
                                                task);
}

template <DType kType>
TiledKernel describe(bool bytes) {
  return {kHeads, kKeys, 1, bytes ? launch_wgmma<kType, true> : launch_wgmma<kType, false>};
}

}  // namespace
}  // namespace wide::hopper

TiledKernel wgmma_kernel(DType query, bool bytes) {
  return query == DType::kBF16 ? wide::hopper::describe<DType::kBF16>(bytes)
                               : wide::hopper::describe<DType::kF16>(bytes);
}

}  // namespace ixa::cuda::sparse_attention
