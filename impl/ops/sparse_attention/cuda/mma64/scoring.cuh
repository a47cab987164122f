// The scoring warps of the mma.sync kernel for 64 heads: from Q and a tile of keys to P.
#pragma once

#include "impl/ops/sparse_attention/cuda/mma64/layout.cuh"

namespace ixa::cuda::sparse_attention::mma64 {

struct Queries {
  // Operand 4 * panel + 2 * owner + step, where owner 0 is this warp and 1 its partner.
  uint4 held[4 * kHeldPanels];
  uint32_t first_keys;  // The lane's address in stage 0.

  __device__ __forceinline__ static int lane_offset() {
    return lane_id() % 4 * 32 + thread_id() / kWarp % 2 * 16;
  }

  template <Decoder kDecoder>
  __device__ __forceinline__ Queries(const TiledAttention& task, Shared<kDecoder>& shared,
                                     int row) {
    // Through a shuffle, or each step would begin by working it out again.
    first_keys = __shfl_sync(
        kAllLanes, shared_address(shared.tiles[0][lane_id() / 4]) + lane_offset(), lane_id());
    // For each owner and half. Aligned queries then load with no further work on addresses.
    int heads[4];
    const std::byte* values[4];
    const std::byte* tails[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      heads[j] = min(first_head() + (local_head(j % 2) ^ j / 2 * 16), task.p.heads - 1);
      values[j] = task.p.query.row(row, heads[j]) + lane_offset();
      tails[j] = task.query_tail.row(row, heads[j]) + lane_offset();
    }
    const auto load_octet = [&](int j, int panel) {
      if (kDecoder == Decoder::kAny) {
        return load_query_octet(task, row, heads[j], panel * 64 + lane_offset() / 2);
      }
      if (panel < kPanels - 1) return load<uint4>(values[j] + panel * 128);
      return task.p.dim > kValueDims ? load<uint4>(tails[j]) : uint4{};
    };
#pragma unroll
    for (int i = 4 * kPanels - 2; i >= 0; i -= 2) {
      const uint4 rows[2] = {load_octet(i % 4, i / 4), load_octet(i % 4 + 1, i / 4)};
      const uint4 steps[2] = {{rows[0].x, rows[1].x, rows[0].y, rows[1].y},
                              {rows[0].z, rows[1].z, rows[0].w, rows[1].w}};
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        if (i < 4 * kHeldPanels) {
          // In registers of their own, or each product would first move its operand together.
          const auto [x, y, z, w] = steps[step];
          held[i + step] = {unsplittable(x), unsplittable(y), unsplittable(z), unsplittable(w)};
        } else {
          shared.last_queries[i + step - 4 * kHeldPanels][thread_id()] = steps[step];
        }
      }
    }
  }

  // It calls loaded() after its last read of keys.
  template <DType kType, Decoder kDecoder, typename Loaded>
  __device__ __forceinline__ void score(const Shared<kDecoder>& shared, int stage, bool has_tail,
                                        float (&products)[2][kKeys / 2], Loaded loaded) const {
    const uint32_t keys = first_keys + stage * (kKeys * kPitch);
    // Apart, the panels whose queries have to be loaded hold up the products least. The tail comes
    // first, since no load moves across its branch.
    constexpr int kOrder[kPanels] = {8, 0, 1, 2, 7, 3, 4, 5, 6};
#pragma unroll
    for (int n = 0; n < kPanels; ++n) {
      const int panel = kOrder[n];
      if (panel == kPanels - 1 && !has_tail) continue;
      const uint4 octets[2] = {load16_shared(keys + panel * 128),
                               load16_shared(keys + panel * 128 + 8 * kPitch)};
      if (n == kPanels - 1) loaded();
#pragma unroll
      for (const int operand : {2, 0, 3, 1}) {
        const int i = 4 * panel + operand;
        const uint4 q =
            panel < kHeldPanels ? held[i] : shared.last_queries[i - 4 * kHeldPanels][thread_id()];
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
template <Decoder kDecoder>
__device__ __forceinline__ void trade(Shared<kDecoder>& shared, int tile,
                                      float (&products)[2][kKeys / 2]) {
  const int warp = thread_id() / kWarp;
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
  kDecoder != Decoder::kCopy ? barrier_of_block() : barrier_sync(kTraded, kScoreThreads);
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    auto& x = tile_of(products[0], j);
    const float4 y = *place(warp, j);
    x[0] += y.x, x[1] += y.y, x[2] += y.z, x[3] += y.w;
  }
}

// It weighs before it knows whether the softmax has to move, and again in the rare case that it
// does.
template <DType kType, Decoder kDecoder>
__device__ __forceinline__ void weigh_tile(Shared<kDecoder>& shared, int tile, HeadSoftmax& softmax,
                                           const float (&products)[kKeys / 2], float factor) {
  const int warp = thread_id() / kWarp;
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

template <DType kType, Decoder kDecoder>
__device__ __forceinline__ void score_segment(const TiledAttention& task, Shared<kDecoder>& shared,
                                              int row) {
  const Tiles tiles(task, shared.share.of_row(task, row));
  wait_for_inputs();
  release_dependents();
  const int last_sign = TileCount::fetch_last(tiles);
  const Queries queries(task, shared, row);
  shared.tile_count.find(tiles, last_sign);
  if constexpr (kDecoder != Decoder::kCopy) barrier_of_block();
  end_step();

  const int count = shared.tiles_to_do();
  HeadSoftmax softmax;
#pragma unroll 1
  for (int tile = 0, stage = 0; tile < count; ++tile, stage = shared.after(stage)) {
    // Those of a lane's product i are slots[i / 4 * 8 + i % 2].
    const int* slots = shared.slots[tile & (kSlotTiles - 1)] + lane_id() % 4 * 2;
    const bool masked = (slots[0] | slots[1] | slots[8] | slots[9]) < 0;
    float products[2][kKeys / 2] = {};
    queries.score<kType>(shared, stage, task.p.dim > kValueDims, products, [&] {
      if constexpr (kDecoder == Decoder::kCopy) barrier_arrive(kKeysRead, kThreads);
    });
    if (lane_id() == 0) shared.decayed[tile & 1][thread_id() / kWarp] = false;
    // One branch for all that prepare() might do, since each would lengthen the step.
    const bool unusual = __any_sync(kAllLanes, masked || softmax.always_prepares(task));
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
  kDecoder != Decoder::kCopy ? barrier_of_block() : barrier_arrive(kKeysRead, kThreads);
  const Results results(task, shared.share.of_row(task, row));
  softmax.finish(results, shared.normalisers, [] { end_step(); });
  end_step();
  if (results.partial()) end_step();
}

}  // namespace ixa::cuda::sparse_attention::mma64
