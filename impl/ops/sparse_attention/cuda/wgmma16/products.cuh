// The products for 16 heads on wgmma, over fp8 rows under a bf16 query. wgmma wants 64 rows and
// takes them from registers, so both products are transposed: S^T = K Q^T and O^T = V^T P^T. Codes
// are widened to fp16 on their way from the tile, and Q and P wait in shared memory.
//
// In S^T a warp has 16 keys, so no logit crosses between warps and none is weighed twice. In O^T it
// has 16 of each 64 dims. In both a lane has four heads. A group's scale goes onto its own sum of
// logits, and onto its own copy of P.
//
//   Barrier   Who        What it guards
//   kWeighed  the block  P is written; it also tells whether the origin has to move
//   kRaised   the block  each warp's wish for a new origin is written
#pragma once

#include "impl/cuda/ptx/hopper.cuh"
#include "impl/cuda/ptx/wgmma.cuh"
#include "impl/ops/sparse_attention/cuda/heads16/staging.cuh"
#include "impl/ops/sparse_attention/cuda/results.cuh"

namespace ixa::cuda::sparse_attention::wgmma16 {

using namespace heads16;

inline constexpr int kPanelDims = 64;
// 16 heads by 64 dims of Q, or by a tile's keys of P.
inline constexpr int kPanelBytes = kHeads * 2 * kPanelDims;
inline constexpr int kLaneHeads = 4;

enum Barrier { kWeighed = 1, kRaised };

template <typename S>
class TransposedAttention;

// Two blocks share a multiprocessor.
template <FormatSet kFormats>
struct Shape : StagedTiles<DType::kF16, kFormats, 64, 2, 1024> {
  using Products = TransposedAttention<Shape>;

  static constexpr int kMostResident = 2;
  static constexpr int kMostBytes = 113 * 1024;
  static constexpr int kCodedPanels = Shape::kTailDim / kPanelDims;
  static constexpr int kGroups = Shape::kFirst.groups();
  static constexpr int kGroupPanels = kCodedPanels / kGroups;

  struct Shared {
    std::byte queries[kCodedPanels + Shape::kHasTail][kPanelBytes];
    union {
      std::byte weights[kGroups + Shape::kSumsTail][kPanelBytes];
      float4 totals[kWarps][kHeads];  // Of the weights, the largest logit, and the largest value.
    };
    typename Shape::Ring ring;
    float origins[kWarps][kHeads];
    float query_units[kHeads];
  };
};

template <typename S>
class TransposedAttention {
 public:
  __device__ __forceinline__ TransposedAttention(const TiledAttention& task,
                                                 typename S::Shared& shared)
      : task_(task), shared_(shared) {}

  // Eight threads serve each head, in steps of 16 dims.
  struct QueryRows {
    const std::byte* steps;
    const std::byte* tail;
  };

  __device__ __forceinline__ QueryRows query_rows(int row) const {
    const int head =
        min(static_cast<int>(blockIdx.x * kHeads + thread_id() / 8), task_.p.heads - 1);
    QueryRows rows = {task_.p.query.row(row, head) + thread_id() % 8 * 32,
                      query_at(task_.p, row, head, S::kTailDim) + thread_id() % 8 * 16};
    settle_firmly(rows.steps);
    settle_firmly(rows.tail);
    return rows;
  }

  __device__ __forceinline__ void load_query(const QueryRows& rows) {
#pragma unroll
    for (int i = 0; i < 2 * kQueryRounds; ++i) {
      query_[i] = has_step(i / 2) ? load<uint4>(rows.steps + i / 2 * 256 + i % 2 * 16) : uint4{};
    }
    if constexpr (S::kHasTail) query_tail_ = load<uint4>(rows.tail);
  }

  // Brings Q to fp16, in the order that ldmatrix gives the codes: of each four dims, the first two
  // go to a step's first half.
  __device__ __forceinline__ void prepare_query() {
    const int head = thread_id() / 8;
    const int part = thread_id() % 8;
    __nv_bfloat162 peaks = {};
#pragma unroll
    for (const uint4& x : query_) {
#pragma unroll
      for (const uint32_t pair : {x.x, x.y, x.z, x.w}) {
        peaks = __hmax2(peaks, __habs2(bits_as<__nv_bfloat162>(pair)));
      }
    }
    const Fp16Unit unit =
        Fp16Unit::of(lanes_max<1, 8>(fmaxf(__low2float(peaks), __high2float(peaks))));
    const auto narrow = [&](uint32_t pair) {
      const float2 x = unpack_pair<DType::kBF16>(pair);
      return pack_pair<DType::kF16>(x.x * unit.to, x.y * unit.to);
    };
#pragma unroll
    for (int i = 0; i < kQueryRounds; ++i) {
      if (!has_step(i)) continue;
      const uint4 a = query_[2 * i];
      const uint4 b = query_[2 * i + 1];
      const uint32_t to =
          shared_address(shared_.queries[2 * i + part / 4]) + swizzled(head, part % 4 * 2);
      store16_shared(to, {narrow(a.x), narrow(a.z), narrow(b.x), narrow(b.z)});
      store16_shared(to ^ 16, {narrow(a.y), narrow(a.w), narrow(b.y), narrow(b.w)});
    }
    if constexpr (S::kHasTail) {
      store16_shared(shared_address(shared_.queries[S::kCodedPanels]) + swizzled(head, part),
                     query_tail_);
    }
    if (part == 0) shared_.query_units[head] = unit.from;
    fence_async_proxy();
  }

  template <typename Refill>
  __device__ __forceinline__ void attend(int stage, int /*format*/, uint64_t present,
                                         Refill refill) {
    refill();
    const uint32_t keys = shared_address(shared_.ring.tiles[stage]);
    const Scales scales = read_scales(keys);
    Logits logits;
    find_logits(keys, scales, logits);
    const float factor = task_.p.scale * kLog2E;
    const auto own = static_cast<uint32_t>(present >> lane_key());
#pragma unroll
    for (int i = 0; i < kLogits; ++i) {
      logits[i] = (own >> 8 * half_of(i) & 1) != 0 ? logits[i] * factor : -kInfinity;
      max_logits_[head_of(i)] = fmaxf(max_logits_[head_of(i)], logits[i]);
    }
    // The first tile always needs an origin.
#pragma unroll 1
    for (bool raises = !started_; !try_weights(logits, scales, raises); raises = true) {
    }
    started_ = true;
    add_values(keys);
  }

  __device__ __forceinline__ void finish(const Results& results) {
    __syncthreads();
#pragma unroll
    for (int h = 0; h < kLaneHeads; ++h) {
      float peak = 0;
      if (results.partial()) {
#pragma unroll
        for (const auto& x : out_)
          peak = fmaxf(peak, fmaxf(fabsf(x[first_of(h)]), fabsf(x[first_of(h) + 2])));
        peak = lanes_max<4>(peak);
      }
      const float top = task_.outputs.max_logits ? lanes_max<4>(max_logits_[h]) : 0;
      const float4 totals = {lanes_sum<4>(sums_[h]), top, peak};
      if (lane_id() < 4) shared_.totals[thread_id() / kWarp][local_head(h)] = totals;
    }
    __syncthreads();

    // Each lane works out one of its four heads, and passes its factor to the others.
    const int own = lane_id() / 4 % kLaneHeads;
    const int head = static_cast<int>(blockIdx.x) * kHeads + local_head(own);
    const float origin = own < 2    ? (own == 0 ? origins_[0] : origins_[1])
                         : own == 2 ? origins_[2]
                                    : origins_[3];
    float4 all = shared_.totals[0][local_head(own)];
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) {
      const float4 other = shared_.totals[warp][local_head(own)];
      all = {all.x + other.x, fmaxf(all.y, other.y), fmaxf(all.z, other.z)};
    }
    const bool leads = thread_id() < kHeads;
    const float factor = results.normaliser(head, origin, all.x);
    if (results.partial()) {
      store_values<DType::kF16>(results.partial_factor(head, factor, all.z * factor, leads),
                                [&](int h) { return results.part_values(h); });
    } else {
      store_values<DType::kBF16>(factor, [&](int h) { return results.out(h); });
    }
    if (leads) results.store_statistics(head, origin, all.x, all.y);
  }

 private:
  static constexpr int kLogits = 2 * kLaneHeads;
  static constexpr int kQueryRounds = kValueDims / 16 / 8;
  using Logits = float[kLogits];

  // Of the lane's two keys.
  struct Scales {
    float of_group[S::kGroups][2];
    float largest[2];  // NaN if any is not finite.
  };

  // Element i of an accumulator is in the lane's row half_of(i), and its column head_of(i).
  __device__ __forceinline__ static constexpr int head_of(int i) { return i / 4 * 2 + i % 2; }
  __device__ __forceinline__ static constexpr int first_of(int h) { return h / 2 * 4 + h % 2; }
  __device__ __forceinline__ static int local_head(int h) {
    return h / 2 * 8 + lane_id() % 4 * 2 + h % 2;
  }
  __device__ __forceinline__ static int lane_key() {
    return thread_id() / kWarp * 16 + lane_id() / 4;
  }
  __device__ __forceinline__ static bool has_step(int round) {
    return 16 * (8 * round + 7) < S::kTailDim || 16 * (8 * round + thread_id() % 8) < S::kTailDim;
  }

  __device__ __forceinline__ Scales read_scales(uint32_t keys) const {
    Scales scales;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t at = keys + (lane_key() + 8 * half) * S::kPitch + S::kScalesOffset;
      // e8m0's NaN becomes inf, and its 2^-127 becomes 0.
      const uint2 x = load8_shared(at);
      uint32_t largest = 0;
#pragma unroll
      for (int g = 0; g < S::kGroups; ++g) {
        const uint32_t bits = (__byte_perm(x.x, x.y, g) & 0xff) << 23;
        scales.of_group[g][half] = __uint_as_float(bits);
        largest = max(largest, bits);
      }
      scales.largest[half] = largest < kF32InfinityBits ? __uint_as_float(largest) : NAN;
    }
    return scales;
  }

  // Each panel's codes are widened while the products of the one before run.
  __device__ __forceinline__ void find_logits(uint32_t keys, const Scales& scales,
                                              Logits& logits) const {
    const uint32_t row =
        keys + (thread_id() / kWarp * 16 + lane_id() % 16) * S::kPitch + lane_id() / 16 * 16;
    const auto queries = SharedOperand::at(shared_address(shared_.queries));
    Logits sums[2];
    const auto add_group = [&](int group) {
      pin(sums[group % 2]);
#pragma unroll
      for (int i = 0; i < kLogits; ++i) {
        const float term = sums[group % 2][i] * scales.of_group[group][half_of(i)];
        logits[i] = group == 0 ? term : logits[i] + term;
      }
    };
    uint32_t codes[2][4];
    load_matrices(codes[0], row);
    load_matrices(codes[1], row + 32);
#pragma unroll
    for (int panel = 0; panel < S::kCodedPanels; ++panel) {
      uint32_t a[4][4];
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const uint2 low = widen_adjacent<Widening::kHardware>(codes[step / 2][step % 2 * 2]);
        const uint2 high = widen_adjacent<Widening::kHardware>(codes[step / 2][step % 2 * 2 + 1]);
        a[step][0] = low.x, a[step][1] = high.x, a[step][2] = low.y, a[step][3] = high.y;
      }
      if (panel + 1 < S::kCodedPanels) {
        load_matrices(codes[0], row + kPanelDims * (panel + 1));
        load_matrices(codes[1], row + kPanelDims * (panel + 1) + 32);
      }
      const int group = panel / S::kGroupPanels;
      const bool begins = panel % S::kGroupPanels == 0;
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        wgmma<DType::kF16>(sums[group % 2], a[step], queries + (panel * kPanelBytes + 32 * step),
                           step > 0 || !begins);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (begins && group > 0) add_group(group - 1);
    }
    Logits tail = {};
    if constexpr (S::kHasTail) {
      uint32_t a[4][4];
#pragma unroll
      for (int step = 0; step < 4; ++step) load_matrices(a[step], row + S::kTailOffset + 32 * step);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        wgmma<DType::kBF16>(tail, a[step], queries + (S::kCodedPanels * kPanelBytes + 32 * step),
                            step > 0);
      }
      wgmma_commit();
    }
    wgmma_wait<0>();
    add_group(S::kGroups - 1);
    if constexpr (S::kHasTail) pin(tail);
#pragma unroll
    for (int i = 0; i < kLogits; ++i) {
      logits[i] = fmaf(logits[i], shared_.query_units[local_head(head_of(i))], tail[i]);
      logits[i] = fmaf(scales.largest[half_of(i)], 0, logits[i]);
    }
  }

  __device__ __forceinline__ void raise_origins(const Logits& logits, const Scales& scales) {
    const float offsets[2] = {origin_offset(scales.largest[0]), origin_offset(scales.largest[1])};
#pragma unroll
    for (int h = 0; h < kLaneHeads; ++h) {
      const float wish = lanes_max<4>(
          fmaxf(logits[first_of(h)] + offsets[0], logits[first_of(h) + 2] + offsets[1]));
      if (lane_id() < 4) shared_.origins[thread_id() / kWarp][local_head(h)] = wish;
    }
    barrier_sync(kRaised, kThreads);
#pragma unroll
    for (int h = 0; h < kLaneHeads; ++h) {
      const float before = origins_[h];
#pragma unroll
      for (const auto& wishes : shared_.origins)
        origins_[h] = fmaxf(origins_[h], wishes[local_head(h)]);
      const float decay = fast_exp2(before - origins_[h]);
      sums_[h] *= decay;
#pragma unroll
      for (auto& x : out_) x[first_of(h)] *= decay, x[first_of(h) + 2] *= decay;
    }
  }

  // Writes P, after moving the origins if it `raises`. Returns false if they still have to move.
  __device__ __forceinline__ bool try_weights(const Logits& logits, const Scales& scales,
                                              bool raises) {
    if (raises) raise_origins(logits, scales);
    Logits weights;
    float largest[2] = {};
#pragma unroll
    for (int i = 0; i < kLogits; ++i) {
      weights[i] = fast_exp2(logits[i] - origins_[head_of(i)]);
      largest[half_of(i)] = fmaxf(largest[half_of(i)], weights[i]);
    }
    const uint32_t row =
        shared_address(shared_.weights) +
        swizzled(lane_id() / 16 * 8 + lane_id() % 8, thread_id() / kWarp * 2 + lane_id() / 8 % 2);
#pragma unroll
    for (int group = 0; group < S::kGroups + S::kSumsTail; ++group) {
      uint32_t pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float scale = scales.of_group[group % S::kGroups][j % 2];
        pairs[j] = group < S::kGroups
                       ? pack_pair<DType::kF16>(weights[2 * j] * scale, weights[2 * j + 1] * scale)
                       : pack_pair<DType::kBF16>(weights[2 * j], weights[2 * j + 1]);
      }
      store_matrices_transposed(row + group * kPanelBytes, pairs);
    }
    fence_async_proxy();
    const bool too_large =
        overflows(fmaxf(largest[0] * scales.largest[0], largest[1] * scales.largest[1]),
                  fmaxf(largest[0], largest[1]));
    if (barrier_any(kWeighed, kThreads, too_large && !raises)) [[unlikely]]
      return false;
#pragma unroll
    for (int i = 0; i < kLogits; ++i) sums_[head_of(i)] += weights[i];
    return true;
  }

  // Over codes, rows g and g + 8 of the warp's 16 are its dims 2g and 2g + 1.
  __device__ __forceinline__ void add_values(uint32_t keys) {
    const int warp = thread_id() / kWarp;
    const uint32_t row = keys + lane_id() * S::kPitch + 16 * warp;
    const auto weights = SharedOperand::at(shared_address(shared_.weights));
    uint32_t codes[2][4];
    const auto read_codes = [&](int panel) {
      load_matrices_transposed(codes[0], row + kPanelDims * panel);
      load_matrices_transposed(codes[1], row + kPanelDims * panel + kWarp * S::kPitch);
    };
    read_codes(0);
#pragma unroll
    for (auto& x : out_) pin(x);
#pragma unroll
    for (int panel = 0; panel < S::kCodedPanels; ++panel) {
      uint32_t a[4][4];
#pragma unroll
      for (int run = 0; run < 4; ++run) {
        const uint2 early = widen_alternate<Widening::kHardware>(codes[run / 2][run % 2 * 2]);
        const uint2 late = widen_alternate<Widening::kHardware>(codes[run / 2][run % 2 * 2 + 1]);
        a[run][0] = early.x, a[run][1] = early.y, a[run][2] = late.x, a[run][3] = late.y;
      }
      if (panel + 1 < S::kCodedPanels) read_codes(panel + 1);
      wgmma_fence();
#pragma unroll
      for (int run = 0; run < 4; ++run) {
        wgmma<DType::kF16>(out_[panel], a[run],
                           weights + (panel / S::kGroupPanels * kPanelBytes + 32 * run), true);
      }
      wgmma_commit();
      wgmma_wait<1>();
    }
    if constexpr (S::kSumsTail) {
      const uint32_t tail = keys + (lane_id() / 16 * 8 + lane_id() % 8) * S::kPitch +
                            S::kTailOffset + 32 * warp + lane_id() / 8 % 2 * 16;
      uint32_t a[4][4];
#pragma unroll
      for (int run = 0; run < 4; ++run)
        load_matrices_transposed(a[run], tail + 16 * run * S::kPitch);
      wgmma_fence();
#pragma unroll
      for (int run = 0; run < 4; ++run) {
        wgmma<DType::kBF16>(out_[S::kCodedPanels], a[run],
                            weights + (S::kGroups * kPanelBytes + 32 * run), true);
      }
      wgmma_commit();
    }
    wgmma_wait<0>();
#pragma unroll
    for (auto& x : out_) pin(x);
  }

  template <DType kOut, typename RowOf>
  __device__ __forceinline__ void store_values(float own_factor, RowOf row_of) const {
#pragma unroll
    for (int h = 0; h < kLaneHeads; ++h) {
      const float factor = __shfl_sync(kAllLanes, own_factor, 4 * h + lane_id() % 4);
      std::byte* row = row_of(static_cast<int>(blockIdx.x) * kHeads + local_head(h));
      if (row == nullptr) continue;
      row += thread_id() / kWarp * 32;
#pragma unroll
      for (int panel = 0; panel < kValueDims / kPanelDims; ++panel, row += 2 * kPanelDims) {
        const float* x = out_[panel] + first_of(h);
        const uint32_t pair = pack_pair<kOut>(x[0] * factor, x[2] * factor);
        if (panel < S::kCodedPanels) {
          store(row + lane_id() / 4 * 4, pair);
        } else {
          store(row + lane_id() / 4 * 2, static_cast<uint16_t>(pair));
          store(row + lane_id() / 4 * 2 + 16, static_cast<uint16_t>(pair >> 16));
        }
      }
    }
  }

  const TiledAttention& task_;
  typename S::Shared& shared_;
  uint4 query_[2 * kQueryRounds];
  uint4 query_tail_;
  bool started_ = false;
  // Finite, so that it can be subtracted from -inf.
  float origins_[kLaneHeads] = {-FLT_MAX, -FLT_MAX, -FLT_MAX, -FLT_MAX};
  // These two are over the lane's keys alone.
  float sums_[kLaneHeads] = {};
  float max_logits_[kLaneHeads] = {-kInfinity, -kInfinity, -kInfinity, -kInfinity};
  float out_[kValueDims / kPanelDims][kLogits] = {};
};

}  // namespace ixa::cuda::sparse_attention::wgmma16
