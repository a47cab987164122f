// Sparse attention for 64 heads on mma.sync, in tiles of 16 keys, so that four fit in 99 KiB. The
// block moves in steps. In step t of a segment:
//
//   4 scoring warps, in pairs             8 value warps, each with 64 dims of O
//     S = Q K^T for tile t, half the dims   decode tile t + 1, and start the copy of a later one
//     add the partner's half of S           wait for the scoring's products
//     P = softmax weights of S              O = O * decay + P V for tile t - 1
//
//   Barrier    Arrives  Waits    What it guards
//   kKeysRead  scoring  value    nothing: it puts the sum under the softmax, not the products
//   kTraded    scoring  scoring  the partner's half of S is written
//   end_step   all      all      the next tile holds operands, and P and decay are written
//
// With a decoder, one barrier of the whole block stands for the first two.
#include "impl/ops/sparse_attention/cuda/mma64/gather.cuh"
#include "impl/ops/sparse_attention/cuda/mma64/scoring.cuh"

namespace ixa::cuda::sparse_attention {
namespace mma64 {
namespace {

constexpr int kWarpDims = kValueDims / kValueWarps;
constexpr int kLaneHeads = 2 * kScoreWarps;

// It calls wait() once it is ready to multiply.
template <DType kType, Decoder kDecoder, typename Wait>
__device__ __forceinline__ void add_values(const Shared<kDecoder>& shared, int tile, int stage,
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
                          (thread_id() / kWarp - kScoreWarps) * kWarpDims * 2 + lane_id() / 16 * 16;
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

template <DType kType, Decoder kDecoder>
__device__ __forceinline__ void store_sums(const TiledAttention& task, Shared<kDecoder>& shared,
                                           const float (&sums)[kScoreWarps][kWarpDims / 2],
                                           const Results& results) {
  const int slice = thread_id() / kWarp - kScoreWarps;
  const int first_dim = slice * kWarpDims;
  if (results.partial()) {
#pragma unroll
    for (int i = 0; i < kScoreWarps; ++i) shared.peaks.note(slice, 16 * i, sums[i]);
    end_step();
  }
  // The branches stand outside the loops, since a segment's code is too long for the caches.
  float factors[kLaneHeads];
#pragma unroll
  for (int i = 0; i < kLaneHeads; ++i) factors[i] = shared.normalisers[8 * i + lane_id() / 4];
  if (results.partial()) {
#pragma unroll
    for (int i = 0; i < kLaneHeads; ++i) {
      factors[i] = shared.peaks.factor(results, slice, 8 * i + lane_id() / 4, factors[i]);
    }
  }
  const int head = first_head() + lane_id() / 4;
  std::byte* first = ixa::advance(results.values(head), 2 * first_dim);
  const int heads = first != nullptr ? task.p.heads - head : 0;
  const auto row_of = [&](int i) {
    return 8 * i < heads ? first + 8 * i * results.head_stride() : nullptr;
  };
  const auto store_rows = [&]<DType kOut>() {
#pragma unroll
    for (int i = 0; i < kLaneHeads; ++i) {
      store_row<kOut>(row_of(i), sums[i / 2], i % 2, factors[i], lane_id());
    }
  };
  if (results.partial()) {
    store_rows.template operator()<DType::kF16>();
  } else if constexpr (kDecoder != Decoder::kAny) {
    store_rows.template operator()<kType>();
  } else {
#pragma unroll
    for (int i = 0; i < kLaneHeads; ++i) {
#pragma unroll
      for (int j = 0; j < kWarpDims / 4; ++j) {
        const int dim = j / 2 * 8 + lane_id() % 4 * 2 + j % 2;
        if (8 * i >= heads || first_dim + dim >= task.p.value_dim) continue;
        store_float(row_of(i), kType, dim, sums[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2] * factors[i]);
      }
    }
  }
}

template <DType kType, bool kLone, Decoder kDecoder>
__device__ __forceinline__ void sum_segment(const TiledAttention& task, Shared<kDecoder>& shared,
                                            int row) {
  constexpr bool kDecodes = kDecoder != Decoder::kCopy;
  Gatherer<kType, kDecoder, kLone> gatherer{task, shared,
                                            Tiles(task, uniform(shared.share.of_row(task, row)))};
  wait_for_inputs();
  release_dependents();
  gatherer.entry = gatherer.tiles.fetch(gatherer.batch_column(0));
  gatherer.tiles.read_lengths();
  gatherer.tiles.end = uniform(gatherer.tiles.end);
  gatherer.tiles.first_end = uniform(gatherer.tiles.first_end);
  gatherer.start(gatherer.locate(0, 0));
  if constexpr (kDecodes) gatherer.start(gatherer.locate(1, 0));
#pragma unroll(kDecodes ? 1 : 2)
  for (int tile = 0; tile < 2; ++tile) {
    gatherer.prepare(tile, tile);
    if constexpr (kDecodes) {
      barrier_of_block();
    } else {
      if (tile == 1) barrier_sync(kKeysRead, kThreads);
      wait_for_copies<1>();
    }
    end_step();
  }

  const int count = uniform(shared.tiles_to_do());
  float sums[kScoreWarps][kWarpDims / 2] = {};
#pragma unroll 1
  for (int tile = 0, stage = 0; tile < count; ++tile, stage = shared.after(stage)) {
    const int later_stage = shared.after(shared.after(stage));
    if constexpr (kDecodes) {
      gatherer.prepare(tile + 2, later_stage);
      add_values<kType>(shared, tile, stage, sums, [] { barrier_of_block(); });
    } else {
      // Copies hold up the scoring's reads of shared memory, and least when they come in two parts.
      constexpr int kEarlyRounds = 2;
      auto copy = gatherer.locate(tile + 3, shared.after(later_stage));
      add_values<kType>(shared, tile, stage, sums, [&] {
        // Keeps the compiler from putting the work on these addresses after the barrier.
        asm volatile("" : "+l"(copy.from), "+r"(copy.to));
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
  store_sums<kType>(task, shared, sums, Results(task, shared.share.of_row(task, row)));
}

template <DType kType, Decoder kDecoder, bool kLone>
__global__ void __launch_bounds__(kThreads, 1) attend(const __grid_constant__ TiledAttention task) {
  auto& shared = block_shared<Shared<kDecoder>>();
  take_share<kKeys>(task, shared.share, shared.estimates);
  if (__any_sync(kAllLanes, shared.share.empty())) return wait_for_inputs();
  const auto for_each_row = [&](auto attend_to) {
    const int first = uniform(shared.share.first.row);
    for (int row = first; row <= uniform(shared.share.last.row); ++row) {
      if (row > first) end_step();
      attend_to(row);
    }
  };
  if (warp_id() < kScoreWarps) {
    for_each_row([&](int row) { score_segment<kType>(task, shared, row); });
  } else {
    for_each_row([&](int row) { sum_segment<kType, kLone>(task, shared, row); });
  }
}

template <DType kType, Decoder kDecoder>
struct Instance {
  static constexpr int kBytes = sizeof(Shared<kDecoder>);
  static_assert(kBytes <= kSm80SharedBytes);

  template <bool kLone>
  static void enqueue(const Call& call, const TiledAttention& task) {
    launch<attend<kType, kDecoder, kLone>>(call, {task.grid(), kThreads, kBytes}, task);
  }
  static TiledKernel describe(const TileContents& contents) {
    constexpr bool kStaged = kDecoder == Decoder::kStaged;
    const bool lone = contents.formats[0] == kLoneFormat && contents.formats[1] == kLoneFormat;
    return {kHeads, kKeys, 1, kBytes, lone ? enqueue<kStaged> : enqueue<false>};
  }
};

}  // namespace
}  // namespace mma64

TiledKernel mma64_kernel(const TileContents& contents) {
  return heads64::describe_for<mma64::Instance>(contents);
}

}  // namespace ixa::cuda::sparse_attention
