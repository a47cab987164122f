// Sparse attention for 64 heads on wgmma, in tiles of 64 keys. With Q in registers there is room
// for three stages: one loading, one scored and one summed. The turns of a block's segments follow
// one another without a break, so the next row's Q and first tile load under this row's last tiles.
//
//   scoring warpgroup                two value warpgroups, each with half of O
//   start the first segment's Q        start the first segment's tile 0
//   for each segment:                  for each segment:
//     Q -> registers                     start tiles 1 and 2, and decode 0 and 1
//     for each tile t:                   for each tile t:
//       S = Q K^T                          O = O * decay + P V
//       P = softmax weights of S           start the third turn after t, in t's stage
//       store P and decay                  decode tile t + 2 in place
//     store the normalisers              write O through the last tile's stage
//
//   Barrier          Arrives  Waits    What it guards
//   filled[s]        value    scoring  stage s holds Q, or a tile's operands and present[s]
//   kScoreWarpsDone  scoring  scoring  Q is taken out; later, all have read a tile's tail
//   scored[s]        scoring  value    Q has left stage s and tile_count is set, or s holds P
//   kValueWarpsDone  value    value    all have summed a tile, or written O: its stage is free
//   normalised[i]    scoring  value    the segment's normalisers are set
//
// For the first Q, the scoring warps arrive at filled[0] in place of the value warps.
#include "impl/cuda/ptx/bulk_store.cuh"
#include "impl/ops/sparse_attention/cuda/wgmma64/gather.cuh"
#include "impl/ops/sparse_attention/cuda/wgmma64/scoring.cuh"

namespace ixa::cuda::sparse_attention {
namespace wgmma64 {
namespace {

// Through a stage that is free, so that a warp stores whole lines. A bulk store takes longer, but
// leaves the warp free. It has the stage until wait_for_store_reads().
template <typename S>
__device__ __forceinline__ void store_output(const TiledAttention& task, const Results& results,
                                             std::byte* scratch, const float* normalisers,
                                             const float (&out)[kHalfDims / 2], bool bulk) {
  constexpr int kPitch = 2 * kHalfDims + 16;  // Shifts each row by one chunk's banks.
  auto& peaks = *reinterpret_cast<PartPeaks<2>*>(scratch + 2 * kHeads * kPitch);
  static_assert(2 * kHeads * kPitch + sizeof peaks <= kTileBytes);
  const int warp = thread_id() / kWarp - kScoreWarps;
  if (results.partial()) {
    peaks.note(warp / 4, warp % 4 * 16, out);
    barrier_sync(kValueWarpsDone, kValueThreads);
  }
  float factors[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    factors[half] =
        peaks.factor(results, warp / 4, local_head(half), normalisers[local_head(half)]);
  }
  const uint32_t rows = shared_address(scratch) + warp * 16 * kPitch;
  const auto stage = [&]<DType kOut>() {
#pragma unroll
    for (int step = 0; step < kHalfDims / 16; ++step) {
      uint32_t pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float* x = out + 8 * step + 2 * j;
        pairs[j] = pack_pair<kOut>(x[0] * factors[j % 2], x[1] * factors[j % 2]);
      }
      store_matrices(rows + lane_id() % 16 * kPitch + 32 * step + lane_id() / 16 * 16, pairs);
    }
  };
  results.partial() ? stage.template operator()<DType::kF16>()
                    : stage.template operator()<S::kType>();
  if (bulk) fence_async_proxy();
  __syncwarp();

  const int first = first_head() + warp % 4 * 16;
  std::byte* to = results.values(first);
  if (to == nullptr) return;
  const int64_t stride = results.head_stride();
  const int count = task.p.heads - first;
  if (bulk) {
    if (lane_id() < min(count, 16)) {
      bulk_store(to + lane_id() * stride + warp / 4 * 2 * kHalfDims, rows + lane_id() * kPitch,
                 2 * kHalfDims);
    }
    return;
  }
  const bool plain = S::kDecoder != Decoder::kAny || results.partial();
  uint4 octets[16];
#pragma unroll
  for (int row = 0; row < 16; ++row)
    octets[row] = load16_shared(rows + row * kPitch + 16 * lane_id());
#pragma unroll
  for (int row = 0; row < 16; ++row, to += stride) {
    store_octet(to, warp / 4 * kHalfDims + 8 * lane_id(), octets[row],
                row >= count ? 0
                : plain      ? kValueDims
                             : task.p.value_dim,
                plain || task.aligned_out);
  }
}

// Issues O = O * decay + P V for the tile in `stage`.
template <typename S>
__device__ __forceinline__ void start_sum(Shared& shared, int stage, int half,
                                          float (&out)[kHalfDims / 2]) {
  const uint32_t address = shared_address(shared.tiles[stage]);
  const auto weights = SharedOperand::at(address + kTailPanel);
  const auto values = SharedOperand::at(address + half * (kTailPanel / 2), kPanelBytes);
  const float2 decay = shared.factors[stage].decay[thread_id() % kWarpgroup / 4];
  decay_rows(out, {decay.x, decay.y});
  pin(out);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kKeys / 16; ++step) {
    wgmma<S::kType, true>(out, weights + 32 * step, values + 16 * 128 * step, true);
  }
  wgmma_commit();
}

// Step `tile` of a segment sums that tile, gives its stage to the third turn after it, and decodes
// the second. Step -1 is Q's turn, and the steps before it only start the first tiles.
template <typename S>
__device__ __forceinline__ void sum_segments(const TiledAttention& task, Shared& shared,
                                             int row_step) {
  Gatherer<S> gatherer{task, shared, Tiles(task, shared.share.first)};
  int row = uniform(gatherer.tiles.row);
  const int last_row = uniform(shared.share.last.row);
  const int half = uniform(thread_id() / kWarpgroup - 1);
  gatherer.open(row);
  const std::byte* first_entry = gatherer.tiles.entry_at(gatherer.batch_column(0));
  settle_firmly(first_entry);
  wait_for_inputs();
  release_dependents();
  gatherer.entry = gatherer.tiles.fetch(first_entry, gatherer.batch_column(0));
  gatherer.read_lengths();

  Turn turn = {1, -1};
  typename Gatherer<S>::Note note;  // Of the tile that is to be decoded next.
  for (int segment = 0, tile = -3;; ++segment) {
    const bool has_next = row < last_row;
    // In a prefill over floats the output goes through the next Q's stage, so that the next tile 1
    // loads under its stores.
    const bool runs_on = !S::kDecodes && has_next && row_step > 1;
    float out[kHalfDims / 2] = {};
    int count = kStages;  // Until it is known.
    for (;; turn = turn.next()) {
      if (tile >= -1) shared.scored[turn.stage].wait(turn.phase);
      if (tile == -1) count = shared.tile_turns(has_next);
      if (tile >= 0 && !(half == 1 && is_narrow<S>(task)))
        start_sum<S>(shared, turn.stage, half, out);
      // The tile decoded last is released only now, so that its scoring runs under the next
      // decoding.
      if constexpr (S::kDecodes) {
        shared.filled[turn.next().stage].arrive_if(tile > 0 && tile + 1 < count);
      }
      // The stage's next turn is a later tile's, the next Q's, or a first tile's of the next
      // segment.
      const int left = count - (tile + kStages);
      const int later = left > 0 ? tile + kStages : -1 - left;
      const bool copies = left > 0 || (left == -1 && has_next) || (left == -2 && runs_on);
      typename Gatherer<S>::TileCopy copy = {.rows = {}, .note = note};
      if (copies) {
        copy = gatherer.locate(later, turn.stage);
      } else if (left == 0 && has_next) {
        // Keeps the compiler from holding that row's addresses in registers through the loop.
        int next_row = min(row + row_step, last_row);
        asm volatile("" : "+r"(next_row));
        gatherer.open(next_row);
        gatherer.entry = gatherer.tiles.fetch(gatherer.batch_column(0));
        gatherer.read_lengths();
      }
      const auto decode = [&] {
        if (left >= 0) gatherer.decode(turn.last_stage(), note);
        if (tile < 0) shared.filled[turn.last_stage()].arrive();
      };
      // This decoder mostly waits for its loads, and needs no stage for them.
      if constexpr (S::kDecoder == Decoder::kAny) {
        if (copies) gatherer.start(copy, later, turn.stage);
        if (tile >= -2) decode();
      }
      wgmma_wait<0>();
      pin(out);

      if (!S::kDecodes && tile == -1 && segment > 0) wait_for_store_reads();
      barrier_sync(kValueWarpsDone, kValueThreads);
      if (copies) {
        if constexpr (S::kDecoder != Decoder::kAny) gatherer.start(copy, later, turn.stage);
      } else if (left == 0) {
        if (has_next) {
          start_queries<S, kWarpKeys>(task, shared, gatherer.tiles.row, turn.stage,
                                      first_warp_key());
        }
        // The scoring warps wait for this turn even if no segment follows.
        shared.filled[turn.stage].arrive();
      }
      commit_copies();
      if (S::kDecoder == Decoder::kStaged && tile >= -2) {
        wait_for_copies<1>();
        decode();
      }
      note = copy.note;
      if (++tile == count) break;
    }
    shared.normalised[!has_next].wait(has_next ? segment : 0);
    const Results results(task, shared.share.of_row(task, row));
    const float* normalisers = shared.factors[turn.next().stage].normalisers;
    if (runs_on) {
      turn = turn.next();
      shared.scored[turn.stage].wait(turn.phase);
    }
    // With no tile, the output goes through Q's stage.
    store_output<S>(task, results, shared.tiles[turn.stage], normalisers, out, runs_on);
    tile = runs_on ? -1 : -2;
    if (!has_next) break;
    row = min(row + row_step, last_row);
  }
  wait_for_all_copies();
}

template <typename S>
__global__ void __launch_bounds__(kThreads, 1) attend(const __grid_constant__ TiledAttention task) {
  Shared& shared = block_shared<Shared>();
  if (thread_id() == kWarp) {
    for (Mbarrier& normalised : shared.normalised) normalised.init(kScoreThreads);
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      shared.filled[stage].init(kValueThreads);
      shared.scored[stage].init(kScoreThreads);
    }
  }
  const int row_step = take_share<kKeys>(task, shared.share, shared.estimates);
  if (shared.share.empty()) return wait_for_inputs();

  if (warp_id() < kScoreWarps) {
    grow_registers<184>();
    wait_for_inputs();
    release_dependents();
    int last_sign = TileCount::fetch_last(Tiles(task, shared.share.first));
    constexpr int kWarpHeads = kHeads / kScoreWarps;
    start_queries<S, kWarpHeads>(task, shared, shared.share.first.row, 0,
                                 thread_id() / kWarp * kWarpHeads);
    shared.filled[0].arrive(kValueThreads / kScoreThreads);
    Turn turn;
    const int step = uniform(row_step);
    for (int row = shared.share.first.row;; row = min(row + step, shared.share.last.row)) {
      score_segment<S>(task, shared, row, step, turn, last_sign);
      if (row == shared.share.last.row) break;
    }
  } else {
    shrink_registers<160>();
    sum_segments<S>(task, shared, uniform(row_step));
  }
}

template <DType kType, Decoder kDecoder>
struct Instance {
  static_assert(sizeof(Shared) <= kSm90SharedBytes);

  template <bool kHasTail>
  static void enqueue(const Call& call, const TiledAttention& task) {
    launch<attend<Shape<kType, kDecoder, kHasTail>>>(call, {task.grid(), kThreads, sizeof(Shared)},
                                                     task);
  }
  static TiledKernel describe(const TileContents& contents) {
    constexpr bool kPads = kDecoder == Decoder::kAny;
    return {kHeads, kKeys, 1, sizeof(Shared), contents.has_tail ? enqueue<true> : enqueue<kPads>,
            true};
  }
};

}  // namespace
}  // namespace wgmma64

TiledKernel wgmma64_kernel(const TileContents& contents) {
  return heads64::describe_for<wgmma64::Instance>(contents);
}

}  // namespace ixa::cuda::sparse_attention
