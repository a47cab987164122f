// The products for 16 heads on mma.sync. Each of four warps owns a quarter of the dims, so that its
// share of Q and of O stays in registers, beside its own copy of the softmax. Only the partial
// logits cross between warps, at one barrier for each tile.
#pragma once

#include "impl/ops/sparse_attention/cuda/mma16/shape.cuh"
#include "impl/ops/sparse_attention/cuda/results.cuh"

namespace ixa::cuda::sparse_attention::mma16 {

template <DType kType>
using Type = std::integral_constant<DType, kType>;

// What does not depend on how keys are stored. S is a Shape.
template <typename S>
struct WarpAttention {
  static constexpr int kSteps = S::kSteps;
  static constexpr int kTailDim = S::kTailDim;
  using Logits = float[S::kKeys / 2];

  const TiledAttention& task;
  typename S::Shared& shared;
  int warp = warp_id();
  uint32_t query[kSteps][4];
  uint32_t query_tail[4];  // Zeros if the rows have no tail.
  OnlineSoftmax softmax;
  float out[kValueDims / kWarps / 2] = {};

  __device__ __forceinline__ WarpAttention(const TiledAttention& task, typename S::Shared& shared)
      : task(task), shared(shared) {}

  __device__ __forceinline__ static int head(int half) {
    return static_cast<int>(blockIdx.x) * kHeads + 8 * half + lane_id() / 4;
  }
  __device__ __forceinline__ bool bf16_query() const {
    return S::kQuantised ? task.p.query.dtype == DType::kBF16 : S::kProduct == DType::kBF16;
  }
  __device__ __forceinline__ bool has_tail() const {
    return S::kQuantised ? S::kHasTail : task.p.dim > kTailDim;
  }

  // Where the lane's dims of its two heads begin.
  struct QueryRows {
    const std::byte* steps[2];
    const std::byte* tail[2];
  };

  // ldmatrix gives a lane four adjacent codes, so over codes its dims are adjacent too.
  __device__ __forceinline__ QueryRows query_rows(int row) const {
    const int quad_lane = lane_id() % 4;
    QueryRows rows;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int source = min(head(half), task.p.heads - 1);
      rows.steps[half] =
          task.p.query.row(row, source) + warp * kSteps * 32 + (S::kQuantised ? 8 : 4) * quad_lane;
      rows.tail[half] = query_at(task.p, row, source, kTailDim) + 32 * warp + 4 * quad_lane;
      settle_firmly(rows.steps[half]);
      settle_firmly(rows.tail[half]);
    }
    return rows;
  }

  __device__ __forceinline__ void load_query(const QueryRows& rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const std::byte* at = rows.steps[half] + 32 * step;
        const uint2 pairs =
            S::kQuantised ? load<uint2>(at) : uint2{load<uint32_t>(at), load<uint32_t>(at + 16)};
        query[step][half] = pairs.x;
        query[step][half + 2] = pairs.y;
      }
      query_tail[half] = has_tail() ? load<uint32_t>(rows.tail[half]) : 0;
      query_tail[half + 2] = has_tail() ? load<uint32_t>(rows.tail[half] + 16) : 0;
    }
  }

  // A lane's addresses for ldmatrix over 16 floats of the 16 keys from 16 * run. For logits,
  // matrices 0 and 1 hold the first 8 keys; for values, the first 8 dims.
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

  // Adds a run's weighted values, of 16 floats at `offset`, to `step` of the output.
  template <DType kType>
  __device__ __forceinline__ void add_floats(const std::byte* keys, int run, int offset, int step,
                                             const uint32_t (&weights)[4]) {
    uint32_t m[4];
    load_matrices_transposed(m, value_row(keys, run, offset));
    mma<kType>(tile_of(out, 2 * step), weights, m[0], m[1]);
    mma<kType>(tile_of(out, 2 * step + 1), weights, m[2], m[3]);
  }

  __device__ __forceinline__ void sum_over_warps(Logits& logits) const {
#pragma unroll
    for (int first = 0; first < S::kKeys / 8; first += S::kTradedOctets) {
      if (first > 0) __syncthreads();
#pragma unroll
      for (int i = 0; i < S::kTradedOctets; ++i) {
        const auto& x = tile_of(logits, first + i);
        shared.logits[warp][i][lane_id()] = {x[0], x[1], x[2], x[3]};
      }
      __syncthreads();
#pragma unroll
      for (int other = 1; other < kWarps; ++other) {
#pragma unroll
        for (int i = 0; i < S::kTradedOctets; ++i) {
          auto& x = tile_of(logits, first + i);
          const float4 y = shared.logits[warp ^ other][i][lane_id()];
          x[0] += y.x, x[1] += y.y, x[2] += y.z, x[3] += y.w;
        }
      }
    }
  }

  // Every lane takes part, and `row` may be null. Over codes, tiles 2j and 2j + 1 of `out` are the
  // even and the odd of 16 dims.
  template <DType kOut>
  __device__ __forceinline__ void store_values(std::byte* row, int half, float factor) const {
    if constexpr (!S::kQuantised) {
      store_row<kOut>(ixa::advance(row, 32 * kSteps * warp), out, half, factor, lane_id());
    } else if (row != nullptr) {
      const float* x = out + 2 * half;
#pragma unroll
      for (int step = 0; step < kSteps + S::kSumsTail; ++step, x += 8) {
        const int dim = step < kSteps ? 16 * (kSteps * warp + step) : kTailDim + 16 * warp;
        if (step < kSteps) {
          store_quad<kOut>(row, dim + lane_id() % 4 * 4,
                           {x[0] * factor, x[4] * factor, x[1] * factor, x[5] * factor});
        } else {
          store_pair<kOut>(row, dim + lane_id() % 4 * 2, x[0] * factor, x[1] * factor);
          store_pair<kOut>(row, dim + lane_id() % 4 * 2 + 8, x[4] * factor, x[5] * factor);
        }
      }
    }
  }

  // `out` is `shortfall` times too small, and `max_logits` are each row's. Lanes 0 and 1 of each
  // four work out the statistics of one half each.
  __device__ __forceinline__ void store(const Results& results, float shortfall,
                                        const float (&max_logits)[2]) const {
    const int half = lane_id() % 2;
    const float totals[2] = {softmax.total(0), softmax.total(1)};
    const float sum = half == 0 ? totals[0] : totals[1];
    const float origin = half == 0 ? softmax.largest[0] : softmax.largest[1];
    const bool leads = warp == 0 && lane_id() % 4 < 2;
    const auto store_rows = [&](auto type, float factor, auto row_of) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float of_half = __shfl_sync(kAllLanes, factor, i, 4);
        store_values<decltype(type)::value>(row_of(head(i)), i, of_half);
      }
    };
    float factor = results.normaliser(head(half), origin, sum) * shortfall;
    if (results.partial()) {
      const float own[2] = {row_peak(out, 0), row_peak(out, 1)};
      float4& peaks = shared.peaks[8 * half + lane_id() / 4];
      if (lane_id() % 4 < 2) (&peaks.x)[warp] = (half == 0 ? own[0] : own[1]) * factor;
      __syncthreads();
      const float peak = fmaxf(fmaxf(peaks.x, peaks.y), fmaxf(peaks.z, peaks.w));
      factor = results.partial_factor(head(half), factor, peak, leads);
      store_rows(Type<DType::kF16>{}, factor, [&](int h) { return results.part_values(h); });
    } else if (bf16_query()) {
      store_rows(Type<DType::kBF16>{}, factor, [&](int h) { return results.out(h); });
    } else {
      store_rows(Type<DType::kF16>{}, factor, [&](int h) { return results.out(h); });
    }
    if (leads)
      results.store_statistics(head(half), origin, sum, half == 0 ? max_logits[0] : max_logits[1]);
  }
};

// Over floats.
template <typename S>
struct FloatAttention : WarpAttention<S> {
  using Base = WarpAttention<S>;
  using Base::Base;
  using Base::kSteps;

  __device__ __forceinline__ void prepare_query() {}

  // It calls refill() where the next copies hold it up least.
  template <typename Refill>
  __device__ __forceinline__ void attend(int stage, int /*format*/, typename S::Mask present,
                                         Refill refill) {
    refill();
    const std::byte* keys = this->shared.ring.tiles[stage];
    const int first = 32 * kSteps * this->warp;
    typename Base::Logits logits = {};
    uint32_t m[4];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      load_matrices(m, Base::key_row(keys, 0, first + 32 * step));
      Base::template add_logits<S::kProduct>(logits, 0, this->query[step], m);
    }
    // A row with no tail leaves stale bytes there. A branch would cost more than masking them.
    load_matrices(m, Base::key_row(keys, 0, 2 * Base::kTailDim + 32 * this->warp));
#pragma unroll
    for (uint32_t& pair : m) pair = this->has_tail() ? pair : 0;
    Base::template add_logits<S::kProduct>(logits, 0, this->query_tail, m);
    this->sum_over_warps(logits);

    const float factor = this->task.p.scale * kLog2E;
    scale_rows(logits, {factor, factor});
    mask_logits(logits, present);
    float decay[2];
    this->softmax.absorb(logits, decay);
    decay_rows(this->out, decay);

    uint32_t weights[4];
    pack_operand<S::kProduct>(weights, logits, 0);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      this->template add_floats<S::kProduct>(keys, 0, first + 32 * step, step, weights);
    }
  }

  __device__ __forceinline__ void finish(const Results& results) const {
    this->store(results, 1, this->softmax.largest);
  }
};

}  // namespace ixa::cuda::sparse_attention::mma16
