// The wgmma kernel's scoring warpgroup: from Q and a tile of keys to P.
#pragma once

#include "impl/ops/sparse_attention/cuda/wgmma64/layout.cuh"

namespace ixa::cuda::sparse_attention::wgmma64 {

// Q's registers, and its products with a tile.
template <typename S>
struct Queries {
  static constexpr int kSteps = kValueDims / 16 - 1;
  static constexpr int kReleaseStep = 28;

  uint32_t held[kSteps][4];

  // Each warp takes its heads out of `stage`. A fence and a barrier follow.
  __device__ __forceinline__ Queries(Shared& shared, int stage) {
    const uint32_t copied = shared_address(shared.tiles[stage]);
    const int head = thread_id() / 2;
    const int chunk = thread_id() % 2;
    store16_shared(shared_address(shared.query_step) + SharedOperand::step_offset(head, chunk),
                   load16_shared(copied + kTailPanel - kPanelBytes + swizzled(head, 6 + chunk)));
#pragma unroll
    for (int i = 0; i < (S::kHasTail ? 4 : 0); ++i) {
      const int offset = thread_id() / kWarp * (kPanelBytes / 4) + 16 * (i * kWarp + lane_id());
      store16_shared(shared_address(shared.query_tail) + offset,
                     load16_shared(copied + kTailPanel + offset));
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      load_matrices(held[step], operand_row(copied + step / 4 * kPanelBytes, step % 4));
    }
  }

  // These two start the products. This one takes the first kNarrowDims.
  __device__ __forceinline__ void start_narrow(const Shared& shared, int stage,
                                               float (&products)[kKeys / 2]) const {
    const auto keys = SharedOperand::at(shared_address(shared.tiles[stage])).opaque();
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kNarrowDims / 16; ++step) {
      wgmma<S::kType>(products, held[step], keys + (step / 4 * kPanelBytes + step % 4 * 32),
                      step > 0);
    }
    wgmma_commit();
  }

  // Calls release() when most of the products have been issued.
  template <typename Release>
  __device__ __forceinline__ void start(const Shared& shared, int stage,
                                        float (&products)[kKeys / 2], Release release) const {
    const auto keys = SharedOperand::at(shared_address(shared.tiles[stage])).opaque();
    const auto tail = SharedOperand::at(shared_address(shared.query_tail));
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < (S::kHasTail ? kTailDims / 16 : 0); ++step) {
      wgmma<S::kType>(products, tail + 32 * step, keys + (kTailPanel + 32 * step), step > 0);
    }
    wgmma<S::kType>(products, SharedOperand::step_at(shared_address(shared.query_step)),
                    keys + (kTailPanel - kPanelBytes + 96), S::kHasTail);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step == kReleaseStep) release();
      wgmma<S::kType>(products, held[step], keys + (step / 4 * kPanelBytes + step % 4 * 32), true);
    }
    wgmma_commit();
  }
};

// Looking for a tile's largest logits takes as long as weighing it, and after the first tile seldom
// changes anything. So a block stops looking until a tile's weights come out too large. It scores
// that tile again, and looks from then on.
template <DType kType>
struct HopefulSoftmax : HeadSoftmax {
  // Of a lane's weights in a tile. They have to fit fp16; in bf16 they only leave room for values.
  static constexpr float kMaxSum = kType == DType::kF16 ? 0x1p13F : 0x1p40F;

  // Returns false if the tile has to be scored again. It is a barrier, after which no
  // warp reads the tail's panel.
  __device__ __forceinline__ bool try_weights(float (&products)[kKeys / 2], float factor,
                                              bool admitted, uint32_t (&weights)[kKeys / 16][4]) {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      products[i] = fast_exp2(fmaf(products[i], factor, -largest[half_of(i)]));
      sums[i % 4] = i < 4 ? products[i] : sums[i % 4] + products[i];
    }
    // Packing fills the gaps between the exponentials, if it is kept ahead of the barrier.
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      pack_operand<kType>(weights[step], products, step);
#pragma unroll
      for (uint32_t& pair : weights[step]) asm volatile("" : "+r"(pair));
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

// From Q's turn to the next segment's, for which it also renews `last_sign`. Over floats, a tile's
// sum is released during the scoring of the next, so that it runs under that tile's softmax rather
// than beside its products.
template <typename S>
__device__ __forceinline__ void score_segment(const TiledAttention& task, Shared& shared, int row,
                                              int row_step, Turn& turn, int& last_sign) {
  constexpr bool kDefer = !S::kDecodes;
  const Tiles tiles(task, shared.share.of_row(task, row));
  shared.filled[turn.stage].wait(turn.phase);
  const Queries<S> queries(shared, turn.stage);
  fence_async_proxy();
  shared.tile_count.find(tiles, last_sign, kScoreWarpsDone);
  const int count = shared.tile_turns(row < shared.share.last.row);
  shared.scored[turn.stage].arrive();
  turn = turn.next();
  if (row < shared.share.last.row) {
    const Tiles next(task, shared.share.of_row(task, min(row + row_step, shared.share.last.row)));
    last_sign = TileCount::fetch_last(next);
  }

  HopefulSoftmax<S::kType> softmax;
  int failed_tile = INT32_MAX;
  for (int tile = 0; tile < count;) {
    if (!kDefer || tile == 0) {
      shared.filled[turn.stage].wait(turn.phase);
      // The writers have other copies in flight, which a fence of theirs would wait for.
      fence_async_proxy();
    }
    float products[kKeys / 2];
    if (is_narrow<S>(task)) {
      queries.start_narrow(shared, turn.stage, products);
    } else {
      queries.start(shared, turn.stage, products, [&] {
        if constexpr (kDefer) {
          shared.scored[turn.last_stage()].arrive_if(tile > 0 && tile != failed_tile);
        }
      });
    }

    const auto keep_decay = [&](const float(&decay)[2]) {
      if (lane_id() % 4 == 0)
        shared.factors[turn.stage].decay[thread_id() / 4] = {decay[0], decay[1]};
    };
    keep_decay({1, 1});
    const bool looks = tile == 0 || tile >= failed_tile;
    // One branch for all that is seldom needed, decided while the products run.
    const bool unusual = __any_sync(kAllLanes, looks | (shared.present[turn.stage] != UINT64_MAX) |
                                                   softmax.always_prepares(task));
    uint32_t weights_row = operand_row(shared_address(shared.tiles[turn.stage]) + kTailPanel, 0);
    asm volatile("" : "+r"(weights_row));
    wgmma_wait<0>();
    pin(products);

    float factor = task.p.scale * kLog2E;
    if (unusual) [[unlikely]] {
      factor = softmax.prepare(task, products,
                               [&](auto& x) { mask_logits(x, shared.present[turn.stage]); });
      if (looks) softmax.admit(products, factor, keep_decay);
    }
    uint32_t weights[kKeys / 16][4];
    if (!softmax.try_weights(products, factor, looks, weights)) {
      failed_tile = tile;
      continue;
    }
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step)
      store_matrices(weights_row ^ 32 * step, weights[step]);
    // One fence then serves the next keys too, ahead of the copies that would hold it up.
    const bool last = ++tile == count;
    const Turn next = turn.next();
    if (kDefer && !last) shared.filled[next.stage].wait(next.phase);
    fence_async_proxy();
    if (!kDefer || last) shared.scored[turn.stage].arrive();
    turn = next;
  }
  shared.filled[turn.stage].wait(turn.phase);
  softmax.finish(Results(task, shared.share.of_row(task, row)),
                 shared.factors[turn.stage].normalisers,
                 [&] { shared.normalised[row == shared.share.last.row].arrive(); });
}

}  // namespace ixa::cuda::sparse_attention::wgmma64
