// One warp's share of the mma.sync kernel.
//
// fp8 codes are multiplied as they are, in fp16. A group's scale goes onto the warp's logits and
// weights instead, which are far fewer.
#pragma once

#include <cfloat>

#include "impl/cuda/ptx/mma.cuh"
#include "impl/cuda/runtime/launch.cuh"
#include "impl/cuda/tiles/fp8.cuh"
#include "impl/ops/sparse_attention/cuda/tiles.cuh"

namespace ixa::cuda::sparse_attention {

// A new origin gives the largest weight 2^kLog2PeakWeight: later ones may be 100 times larger
// before it has to move, and ones 2^23 times smaller keep all of fp16's precision.
inline constexpr float kLog2PeakWeight = 9;
inline constexpr float kMaxWeight = 60000;
inline constexpr float kSmallestScale = 0x1p-80F;  // Bounds the softmax's sum.

// A power of two and its inverse that bring `largest` into [2^14, 2^15). Numbers up to 2^28 times
// smaller then keep all of fp16's precision, whatever their own range was.
struct Fp16Unit {
  float to = 1;
  float from = 1;

  __device__ __forceinline__ static Fp16Unit of(float largest) {
    const uint32_t exponent = min(max(__float_as_uint(largest) >> 23, 20U), 254U);
    return {__uint_as_float((268 - exponent) << 23), __uint_as_float((exponent - 14) << 23)};
  }
};

// One warp's attention for 16 heads, over its group of dims and a quarter of the RoPE dims. S is an
// MmaShape.
template <typename S>
struct GroupAttention {
  static constexpr int kSteps = kGroupDim / 16;
  using Logits = float[S::kKeys / 2];
  using Scales = float[S::kKeys / 4];

  const TiledAttention& task;
  int group;
  uint32_t query[kSteps][4];
  uint32_t query_rope[4];
  OnlineSoftmax softmax;
  float out[8 * kSteps] = {};
  // With a byte cache: what undoes the query's Fp16Unit, and this lane's largest logit.
  float query_unit[2];
  float max_logit[2];

  // Among a lane's scales, that of the key of its logit i.
  __device__ __forceinline__ static constexpr int key_of(int i) { return i / 4 * 2 + i % 2; }

  __device__ __forceinline__ static int head(int half) {
    return static_cast<int>(blockIdx.x) * S::kHeads + 8 * half + lane_id() / 4;
  }
  __device__ __forceinline__ bool bf16_query() const { return task.p.query.dtype == DType::kBF16; }

  // Where the lane's dims of its two heads begin.
  struct QueryRows {
    const std::byte* latent[2];
    const std::byte* rope[2];
  };

  // ldmatrix gives a lane four adjacent codes, so over a byte cache its dims are adjacent too.
  __device__ __forceinline__ QueryRows query_rows() const {
    const int quad_lane = lane_id() % 4;
    QueryRows rows;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int source = min(head(half), task.p.heads - 1);
      rows.latent[half] = task.p.query.row(task.row(), source) + group * kGroupDim * 2 +
                          (S::kQuantised ? 8 : 4) * quad_lane;
      rows.rope[half] = task.p.query_rope.row(task.row(), source) + 32 * group + 4 * quad_lane;
      settle_firmly(rows.latent[half]);
      settle_firmly(rows.rope[half]);
    }
    return rows;
  }

  __device__ __forceinline__ void load_query(const QueryRows& rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const std::byte* at = rows.latent[half] + 32 * step;
        const uint2 pairs =
            S::kQuantised ? load<uint2>(at) : uint2{load<uint32_t>(at), load<uint32_t>(at + 16)};
        query[step][half] = pairs.x;
        query[step][half + 2] = pairs.y;
      }
      query_rope[half] = load<uint32_t>(rows.rope[half]);
      query_rope[half + 2] = load<uint32_t>(rows.rope[half] + 16);
    }
  }

  __device__ __forceinline__ void query_to_fp16() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      query_unit[half] = widening_factor(S::kWidening);
      max_logit[half] = -kInfinity;
      if (!bf16_query()) continue;
      float largest = 0;
#pragma unroll
      for (int j = 0; j < 2 * kSteps; ++j) {
        const float2 x = unpack_pair<DType::kBF16>(query[j / 2][half + j % 2 * 2]);
        largest = fmaxf(largest, fmaxf(fabsf(x.x), fabsf(x.y)));
      }
      const Fp16Unit unit = Fp16Unit::of(lanes_max<1, 4>(largest));
      query_unit[half] *= unit.from;
#pragma unroll
      for (int j = 0; j < 2 * kSteps; ++j) {
        uint32_t& pair = query[j / 2][half + j % 2 * 2];
        const float2 x = unpack_pair<DType::kBF16>(pair);
        pair = pack_pair<DType::kF16>(x.x * unit.to, x.y * unit.to);
      }
    }
  }

  // A lane's addresses for ldmatrix over 32 bytes of the 16 keys from 16 * run. For logits,
  // matrices 0 and 1 hold the first 8 keys; for values, the first 16 bytes.
  __device__ __forceinline__ static uint32_t key_row(const std::byte* keys, int run, int offset) {
    return shared_address(keys) + (16 * run + lane_id() / 16 * 8 + lane_id() % 8) * S::kPitch +
           lane_id() / 8 % 2 * 16 + offset;
  }
  __device__ __forceinline__ static uint32_t value_row(const std::byte* keys, int run, int offset) {
    return shared_address(keys) + (16 * run + lane_id() % 16) * S::kPitch + lane_id() / 16 * 16 +
           offset;
  }

  template <DType kType>
  __device__ __forceinline__ static void add_logits(Logits& logits, int run, const uint32_t (&a)[4],
                                                    const uint32_t (&m)[4]) {
    mma<kType>(tile_of(logits, 2 * run), a, m[0], m[1]);
    mma<kType>(tile_of(logits, 2 * run + 1), a, m[2], m[3]);
  }

  __device__ __forceinline__ void float_logits(const std::byte* keys, Logits& logits) const {
#pragma unroll
    for (int step = 0; step <= kSteps; ++step) {
      const bool rope = step == kSteps;
      const int offset = rope ? 2 * kLatentDim + 32 * group : 2 * kGroupDim * group + 32 * step;
#pragma unroll
      for (int run = 0; run < S::kRuns; ++run) {
        uint32_t m[4];
        load_matrices(m, key_row(keys, run, offset));
        add_logits<S::kProduct>(logits, run, rope ? query_rope : query[step % kSteps], m);
      }
    }
  }

  __device__ __forceinline__ void code_logits(const std::byte* keys, Logits& logits,
                                              Scales& scales) const {
    NanWatch watches[2 * S::kRuns];
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
#pragma unroll
      for (int run = 0; run < S::kRuns; ++run) {
        uint32_t m[4];
        load_matrices(m, key_row(keys, run, kGroupDim * group + 16 * step));
#pragma unroll
        for (const int i : {0, 2, 1, 3}) {
          const int octet = 2 * run + i / 2;
          const uint2 b = widen_adjacent<S::kWidening>(m[i]);
          if constexpr (S::kWidening == Widening::kSoftware) watches[octet].see(m[i]);
          mma<DType::kF16>(tile_of(logits, octet), query[step + i % 2], b.x, b.y);
        }
      }
    }
    uint32_t ropes[S::kRuns][4];
#pragma unroll
    for (int run = 0; run < S::kRuns; ++run) {
      load_matrices(ropes[run], key_row(keys, run, kRopeOffset + 32 * group));
      // A NaN code that widening lost comes back here, as a NaN among its key's RoPE dims.
      if (watches[2 * run].any()) ropes[run][0] = ~0U;
      if (watches[2 * run + 1].any()) ropes[run][2] = ~0U;
    }
#pragma unroll
    for (int i = 0; i < S::kKeys / 4; ++i) {
      const int key = i / 2 * 8 + lane_id() % 4 * 2 + i % 2;
      scales[i] = load<float>(keys + key * S::kPitch + kScalesOffset + 4 * group);
    }
#pragma unroll
    for (int i = 0; i < S::kKeys / 2; ++i) {
      logits[i] = logits[i] * query_unit[half_of(i)] * scales[key_of(i)];
    }
    bf16_query() ? add_rope_logits<DType::kBF16>(ropes, logits)
                 : add_rope_logits<DType::kF16>(ropes, logits);
  }

  template <DType kType>
  __device__ __forceinline__ void add_rope_logits(uint32_t (&ropes)[S::kRuns][4],
                                                  Logits& logits) const {
#pragma unroll
    for (int run = 0; run < S::kRuns; ++run) {
#pragma unroll
      for (uint32_t& pair : ropes[run]) pair = bf16_pair_as<kType>(pair);
      add_logits<kType>(logits, run, query_rope, ropes[run]);
    }
  }

  // Over a byte cache a weight is exp2(logit - origin) x its key's scale, which has to fit fp16. So
  // the origin follows the largest such product rather than the largest logit, and moves only when
  // a weight would overflow. It is kept in softmax.largest.
  __device__ __forceinline__ void raise_origin(const Logits& logits, float factor,
                                               const Scales& scales) {
    float now[2] = {softmax.largest[0], softmax.largest[1]};
#pragma unroll
    for (int i = 0; i < S::kKeys / 2; ++i) {
      const float size = __log2f(fmaxf(fabsf(scales[key_of(i)]), kSmallestScale));
      now[half_of(i)] = fmaxf(now[half_of(i)], fmaf(logits[i], factor, size - kLog2PeakWeight));
    }
    float decay[2];
    softmax.raise(now, decay);
    scale_rows(out, decay);
  }

  // Whether the weights and their sums came out in range. NaN passes, and reaches the result.
  __device__ __forceinline__ bool try_weights(const Logits& logits, float factor,
                                              const Scales& scales, Logits& weights,
                                              float (&sums)[2]) const {
    float peaks[2] = {};
#pragma unroll
    for (int i = 0; i < S::kKeys / 2; ++i) {
      const float weight =
          fast_exp2(fmaf(logits[i], factor, -fmaxf(softmax.largest[half_of(i)], -FLT_MAX)));
      sums[half_of(i)] = i < 4 && i % 2 == 0 ? weight : sums[half_of(i)] + weight;
      weights[i] = weight * scales[key_of(i)];
      peaks[i % 2] = fmaxf(peaks[i % 2], fabsf(weights[i]));
    }
    return !__any_sync(kAllLanes, fmaxf(peaks[0], peaks[1]) > kMaxWeight ||
                                      fmaxf(sums[0], sums[1]) > kMaxWeight / kSmallestScale);
  }

  // The logits have yet to be multiplied by `factor`.
  __device__ __forceinline__ void weigh_codes(Logits& logits, float factor, const Scales& scales) {
    if (task.outputs.max_logits) {
#pragma unroll
      for (int i = 0; i < S::kKeys / 2; ++i)
        max_logit[half_of(i)] = fmaxf(max_logit[half_of(i)], logits[i] * factor);
    }
    Logits weights;
    float sums[2];
    if (!try_weights(logits, factor, scales, weights, sums)) [[unlikely]] {
      raise_origin(logits, factor, scales);
      try_weights(logits, factor, scales, weights, sums);
    }
    softmax.sum[0] += sums[0];
    softmax.sum[1] += sums[1];
    memcpy(logits, weights, sizeof weights);
  }

  // Over a byte cache, tiles 2j and 2j + 1 of `out` are the even and the odd of 16 dims.
  __device__ __forceinline__ void add_values(const std::byte* keys, const Logits& weights) {
    constexpr int kGroupBytes = kGroupDim * size_of(S::kCache);
#pragma unroll
    for (int run = 0; run < S::kRuns; ++run) {
      uint32_t a[4];
      pack_operand<S::kProduct>(a, weights, run);
#pragma unroll
      for (int chunk = 0; chunk < kGroupBytes / 16; chunk += 2) {
        uint32_t m[4];
        load_matrices_transposed(m, value_row(keys, run, kGroupBytes * group + 16 * chunk));
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if constexpr (S::kQuantised) {
            const uint2 early = widen_alternate<S::kWidening>(m[2 * i]);
            const uint2 late = widen_alternate<S::kWidening>(m[2 * i + 1]);
            mma<S::kProduct>(tile_of(out, 2 * (chunk + i)), a, early.x, late.x);
            mma<S::kProduct>(tile_of(out, 2 * (chunk + i) + 1), a, early.y, late.y);
          } else {
            mma<S::kProduct>(tile_of(out, chunk + i), a, m[2 * i], m[2 * i + 1]);
          }
        }
      }
    }
  }

  __device__ __forceinline__ void sum_over_groups(typename S::Shared& shared,
                                                  Logits& logits) const {
    constexpr int kQuads = S::kKeys / 8;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const auto& x = tile_of(logits, i);
      shared.logits[group][i][lane_id()] = {x[0], x[1], x[2], x[3]};
    }
    __syncthreads();
#pragma unroll
    for (int other = 1; other < kGroups; ++other) {
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        auto& x = tile_of(logits, i);
        const float4 y = shared.logits[group ^ other][i][lane_id()];
        x[0] += y.x, x[1] += y.y, x[2] += y.z, x[3] += y.w;
      }
    }
  }

  // It calls meanwhile() where it has no use for shared memory for a while.
  template <typename Meanwhile>
  __device__ __forceinline__ void attend(typename S::Shared& shared, int stage,
                                         typename S::Mask present, Meanwhile meanwhile) {
    const std::byte* keys = shared.tiles[stage];
    Logits logits = {};
    [[maybe_unused]] Scales scales;
    if constexpr (S::kQuantised) {
      code_logits(keys, logits, scales);
    } else {
      float_logits(keys, logits);
    }
    sum_over_groups(shared, logits);
    meanwhile();
    float factor = task.p.scale * kLog2E;
    if (!S::kQuantised || present != static_cast<typename S::Mask>(~0U)) {
      scale_rows(logits, {factor, factor});
      mask_logits(logits, present);
      factor = 1;
    }
    if constexpr (S::kQuantised) {
      weigh_codes(logits, factor, scales);
    } else {
      float decay[2];
      softmax.absorb(logits, decay);
      decay_rows(out, decay);
    }
    add_values(keys, logits);
  }

  template <DType kOut>
  __device__ __forceinline__ void store_values(std::byte* row, int half, float factor) const {
    const float* x = out + 2 * half;
#pragma unroll
    for (int step = 0; step < kSteps; ++step, x += 8) {
      const int dim = kGroupDim * group + 16 * step;
      if constexpr (S::kQuantised) {
        store_quad<kOut>(row, dim + lane_id() % 4 * 4,
                         {x[0] * factor, x[4] * factor, x[1] * factor, x[5] * factor});
      } else {
        store_pair<kOut>(row, dim + lane_id() % 4 * 2, x[0] * factor, x[1] * factor);
        store_pair<kOut>(row, dim + lane_id() % 4 * 2 + 8, x[4] * factor, x[5] * factor);
      }
    }
  }

  __device__ __forceinline__ void store(int64_t row) const {
    const AttentionOutputs& outputs = task.outputs;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float largest = softmax.largest[half];
      const float sum = softmax.total(half);
      const float top = S::kQuantised ? lanes_max<1, 4>(max_logit[half]) : largest;
      const int h = head(half);
      if (h >= task.p.heads) continue;
      if (group == 0 && lane_id() % 4 == 0) {
        outputs.store_lse(row, h, largest, sum);
        outputs.max_logits.row(row).set(h, top * kLn2);
      }
      float factor = outputs.normaliser(h, largest, sum);
      if constexpr (S::kQuantised) factor *= widening_factor(S::kWidening);
      if (outputs.out.dtype == DType::kF32) {
        store_values<DType::kF32>(outputs.out.row(row, h), half, factor);
      } else if (S::kQuantised ? bf16_query() : S::kCache == DType::kBF16) {
        store_values<DType::kBF16>(outputs.out.row(row, h), half, factor);
      } else {
        store_values<DType::kF16>(outputs.out.row(row, h), half, factor);
      }
    }
  }
};

}  // namespace ixa::cuda::sparse_attention
