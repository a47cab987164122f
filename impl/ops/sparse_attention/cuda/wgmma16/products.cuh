// The products for 16 heads on wgmma, over fp8 rows under a bf16 query. wgmma wants 64 rows and
// takes them from registers, so both products are transposed: S^T = K Q^T and O^T = V^T P^T. Codes
// are widened to fp16 on their way from the tile, and Q and P wait in shared memory.
//
// In S^T a warp has 16 keys, so no logit crosses between warps and none is weighed twice. In O^T it
// has 16 of each 64 dims. In both a lane has four heads. A group's scale goes onto its own sum of
// logits, and onto its own copy of P.
#pragma once

#include "impl/cuda/ptx/wgmma.cuh"
#include "impl/ops/sparse_attention/cuda/results.cuh"
#include "impl/ops/sparse_attention/cuda/wgmma16/layout.cuh"

namespace ixa::cuda::sparse_attention::wgmma16 {

inline constexpr int kLaneHeads = 4;

// Keeps the compiler from working a value out again in every tile.
__device__ __forceinline__ uint32_t kept(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Q or P, as wgmma's second operand.
struct Panels {
  uint64_t descriptor;

  __device__ __forceinline__ static Panels at(const void* first) {
    Panels panels = {SharedOperand::at(shared_address(first)).descriptor};
    asm volatile("" : "+l"(panels.descriptor));
    return panels;
  }
  // A sum of 64 bits takes one instruction, and SharedOperand's takes three.
  __device__ __forceinline__ SharedOperand step(int panel, int step) const {
    return {descriptor + (panel * kPanelBytes + 32 * step) / 16};
  }
};

// One segment's.
template <typename S>
class TransposedAttention {
 public:
  // It reads no input, and works out the addresses of Q and O.
  __device__ __forceinline__ TransposedAttention(const TiledAttention& task,
                                                 typename S::Shared& shared, const Segment& segment)
      : task_(task), shared_(shared), results_(task, segment) {
    // Eight threads serve each head of Q, in steps of 16 dims.
    const int head = min(first_head() + static_cast<int>(thread_id() / 8), task.p.heads - 1);
    query_steps_ = task.p.query.row(segment.row, head) + lane_ % 8 * 32;
    query_tail_ = query_at(task.p, segment.row, head, S::kTailDim) + lane_ % 8 * 16;
    values_ = results_.values(first_head() + local_head(own_head()));
    settle_firmly(query_steps_);
    if constexpr (S::kHasTail) settle_firmly(query_tail_);
    settle_firmly(values_);
  }

  // Brings Q to fp16, in the order that ldmatrix gives the codes: of each four dims, the first two
  // go to a step's first half.
  __device__ __forceinline__ void prepare_query() {
    uint4 query[2 * kQueryRounds];
#pragma unroll
    for (int i = 0; i < 2 * kQueryRounds; ++i) {
      query[i] = has_step(i / 2) ? load<uint4>(query_steps_ + i / 2 * 256 + i % 2 * 16) : uint4{};
    }
    const uint4 tail = S::kHasTail ? load<uint4>(query_tail_) : uint4{};
    const int head = warp_ * 4 + lane_ / 8;
    const int part = lane_ % 8;
    __nv_bfloat162 peaks = {};
#pragma unroll
    for (const uint4& x : query) {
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
      const uint4 a = query[2 * i];
      const uint4 b = query[2 * i + 1];
      const uint32_t to =
          shared_address(shared_.queries[2 * i + part / 4]) + swizzled(head, part % 4 * 2);
      store16_shared(to, {narrow(a.x), narrow(a.z), narrow(b.x), narrow(b.z)});
      store16_shared(to ^ 16, {narrow(a.y), narrow(a.w), narrow(b.y), narrow(b.w)});
    }
    if constexpr (S::kHasTail) {
      store16_shared(shared_address(shared_.queries[S::kCodedPanels]) + swizzled(head, part), tail);
    }
    if (part == 0) shared_.query_units[head] = unit.from;
    fence_async_proxy();
  }

  // `present` has a bit for each of the warp's keys.
  __device__ __forceinline__ void attend(int stage, uint32_t present) {
    const uint32_t keys = stage * sizeof shared_.tiles[0];
    Scales scales;
    Logits logits;
    find_logits(keys, scales, logits);
    Codes values;
    values.start([&](int panel, auto& to) { read_values(keys, panel, to); });
    if (__any_sync(kAllLanes, present != UINT16_MAX)) {
      const uint32_t own = present >> lane_ / 4;
#pragma unroll
      for (int i = 0; i < kLogits; ++i) {
        if ((own >> 8 * half_of(i) & 1) == 0) logits[i] = -kInfinity;
      }
    }
    if (task_.outputs.max_logits) {
#pragma unroll
      for (int i = 0; i < kLogits; ++i)
        max_logits_[head_of(i)] = fmaxf(max_logits_[head_of(i)], logits[i]);
    }
    // The first tile always needs an origin.
#pragma unroll 1
    for (bool raises = !started_; !try_weights(logits, scales, raises); raises = true) {
    }
    started_ = true;
    add_values(keys, values);
  }

  // After a barrier that follows the last tile.
  __device__ __forceinline__ void finish() {
    float peaks[kLaneHeads] = {};
    if (results_.partial()) {
#pragma unroll
      for (const auto& x : out_) {
#pragma unroll
        for (int i = 0; i < kLogits; ++i) peaks[head_of(i)] = fmaxf(peaks[head_of(i)], fabsf(x[i]));
      }
    }
    const auto larger = [](float a, float b) { return fmaxf(a, b); };
    const float4 totals = {over_keys(sums_, [](float a, float b) { return a + b; }),
                           over_keys(max_logits_, larger), over_keys(peaks, larger)};
    const int own = own_head();
    if (lane_ < kHeads) shared_.totals[warp_][local_head(own)] = totals;
    barrier_sync(kAttending, kThreads);

    const int head = first_head() + local_head(own);
    const float origin = own < 2    ? (own == 0 ? origins_[0] : origins_[1])
                         : own == 2 ? origins_[2]
                                    : origins_[3];
    float4 all = shared_.totals[0][local_head(own)];
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) {
      const float4 other = shared_.totals[warp][local_head(own)];
      all = {all.x + other.x, fmaxf(all.y, other.y), fmaxf(all.z, other.z)};
    }
    const bool leads = warp_ == 0 && lane_ < kHeads;
    const float factor = results_.normaliser(head, origin, all.x);
    if (results_.partial()) {
      store_values<DType::kF16>(results_.partial_factor(head, factor, all.z * factor, leads));
    } else {
      store_values<DType::kBF16>(factor);
    }
    if (leads) results_.store_statistics(head, origin, all.x, all.y);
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

  // The codes of the next kAhead panels, as ldmatrix gave them.
  struct Codes {
    static constexpr int kAhead = 2;
    uint32_t panels[kAhead][2][4];

    template <typename Read>
    __device__ __forceinline__ void start(Read read) {
#pragma unroll
      for (int panel = 0; panel < kAhead; ++panel) read(panel, panels[panel]);
    }
    // The two words that make the operand of a panel's `step`.
    __device__ __forceinline__ uint32_t word(int panel, int step, int i) const {
      return panels[panel % kAhead][step / 2][step % 2 * 2 + i];
    }
    template <typename Read>
    __device__ __forceinline__ void replace(int panel, Read read) {
      if (panel + kAhead < S::kCodedPanels) read(panel + kAhead, panels[panel % kAhead]);
    }
  };

  // Element i of an accumulator is in the lane's row half_of(i), and its column head_of(i).
  __device__ __forceinline__ static constexpr int head_of(int i) { return i / 4 * 2 + i % 2; }
  __device__ __forceinline__ static constexpr int first_of(int h) { return h / 2 * 4 + h % 2; }
  __device__ __forceinline__ int local_head(int h) const {
    return h / 2 * 8 + lane_ % 4 * 2 + h % 2;
  }
  __device__ __forceinline__ static int first_head() {
    return static_cast<int>(blockIdx.x) * kHeads;
  }
  // The one of its four heads that a lane finishes, for the others too.
  __device__ __forceinline__ int own_head() const { return lane_ / 4 % kLaneHeads; }
  __device__ __forceinline__ static bool has_step(int round) {
    return 16 * (8 * round + 7) < S::kTailDim || 16 * (8 * round + thread_id() % 8) < S::kTailDim;
  }

  __device__ __forceinline__ uint32_t in_tile(int key, int offset) const {
    return kept(shared_address(shared_.tiles) + key * S::kPitch + offset);
  }

  // Combines the eight lanes that have the same heads. Each gets the result for its own_head().
  template <typename Combine>
  __device__ __forceinline__ float over_keys(const float (&x)[kLaneHeads], Combine combine) const {
    const auto trade = [&](float even, float odd, int distance) {
      const bool is_odd = (lane_ & distance) != 0;
      return combine(is_odd ? odd : even,
                     __shfl_xor_sync(kAllLanes, is_odd ? even : odd, distance));
    };
    const float half = trade(trade(x[0], x[1], 4), trade(x[2], x[3], 4), 8);
    return combine(half, __shfl_xor_sync(kAllLanes, half, 16));
  }

  __device__ __forceinline__ Scales read_scales(uint32_t keys) const {
    Scales scales;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t at = keys + scales_row_ + 8 * half * S::kPitch;
      uint32_t bits[8];
      if constexpr (S::kFirst.scale == Scale::kF32) {
        const uint4 x = load16_shared(at);
        memcpy(bits, &x, sizeof x);
      } else {
        // e8m0's NaN becomes inf, and its 2^-127 becomes 0.
        const uint2 x = load8_shared(at);
#pragma unroll
        for (int g = 0; g < S::kGroups; ++g)
          bits[g] = __byte_perm(g < 4 ? x.x : x.y, 0, 0x4440 + g % 4) << 23;
      }
      uint32_t largest = 0;
#pragma unroll
      for (int g = 0; g < S::kGroups; ++g) {
        scales.of_group[g][half] = __uint_as_float(bits[g]);
        largest = max(largest, S::kFirst.scale == Scale::kF32 ? bits[g] & INT32_MAX : bits[g]);
      }
      scales.largest[half] = largest < kF32InfinityBits ? __uint_as_float(largest) : NAN;
    }
    return scales;
  }

  // Each panel's codes are widened while the products of the one before run.
  __device__ __forceinline__ void find_logits(uint32_t keys, Scales& scales, Logits& logits) const {
    const uint32_t row = keys + key_row_;
    const auto read = [&](int panel, auto& to) {
      load_matrices(to[0], row + kPanelDims * panel);
      load_matrices(to[1], row + kPanelDims * panel + 32);
    };
    Codes codes;
    codes.start(read);
    scales = read_scales(keys);
    float units[kLaneHeads];
#pragma unroll
    for (int h = 0; h < kLaneHeads; ++h)
      units[h] = load_shared_float(units_row_ + 4 * (h / 2 * 8 + h % 2));
    Logits sums[2];
    const auto add_group = [&](int group) {
      pin(sums[group % 2]);
#pragma unroll
      for (int i = 0; i < kLogits; ++i) {
        const float term = sums[group % 2][i] * scales.of_group[group][half_of(i)];
        logits[i] = group == 0 ? term : logits[i] + term;
      }
    };
    uint32_t tails[4][4];
#pragma unroll
    for (int panel = 0; panel < S::kCodedPanels; ++panel) {
      uint32_t a[4][4];
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const uint2 low = widen_adjacent<Widening::kHardware>(codes.word(panel, step, 0));
        const uint2 high = widen_adjacent<Widening::kHardware>(codes.word(panel, step, 1));
        a[step][0] = low.x, a[step][1] = high.x, a[step][2] = low.y, a[step][3] = high.y;
      }
      codes.replace(panel, read);
      if (S::kHasTail && panel + Codes::kAhead == S::kCodedPanels) {
#pragma unroll
        for (int step = 0; step < 4; ++step)
          load_matrices(tails[step], row + S::kTailOffset + 32 * step);
      }
      const int group = panel / S::kGroupPanels;
      const bool begins = panel % S::kGroupPanels == 0;
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        wgmma<DType::kF16>(sums[group % 2], a[step], queries_.step(panel, step),
                           step > 0 || !begins);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (begins && group > 0) add_group(group - 1);
    }
    Logits tail = {};
    if constexpr (S::kHasTail) {
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        wgmma<DType::kBF16>(tail, tails[step], queries_.step(S::kCodedPanels, step), step > 0);
      }
      wgmma_commit();
    }
    wgmma_wait<S::kHasTail>();
    add_group(S::kGroups - 1);
    if constexpr (S::kHasTail) {
      wgmma_wait<0>();
      pin(tail);
    }
    const float factor = task_.p.scale * kLog2E;
    const float factors[2] = {fmaf(scales.largest[0], 0, factor),
                              fmaf(scales.largest[1], 0, factor)};
#pragma unroll
    for (int i = 0; i < kLogits; ++i) {
      logits[i] = fmaf(logits[i], units[head_of(i)], tail[i]) * factors[half_of(i)];
    }
  }

  __device__ __forceinline__ void raise_origins(const Logits& logits, const Scales& scales) {
    const float offsets[2] = {origin_offset(scales.largest[0]), origin_offset(scales.largest[1])};
    float wishes[kLaneHeads];
#pragma unroll
    for (int h = 0; h < kLaneHeads; ++h)
      wishes[h] = fmaxf(logits[first_of(h)] + offsets[0], logits[first_of(h) + 2] + offsets[1]);
    const float wish = over_keys(wishes, [](float a, float b) { return fmaxf(a, b); });
    if (lane_ < kHeads) shared_.origins[warp_][local_head(own_head())] = wish;
    barrier_sync(kRaised, kThreads);
    float drops[kLaneHeads];
#pragma unroll
    for (int h = 0; h < kLaneHeads; ++h) {
      const float before = origins_[h];
#pragma unroll
      for (const auto& of_warp : shared_.origins)
        origins_[h] = fmaxf(origins_[h], of_warp[local_head(h)]);
      drops[h] = before - origins_[h];
    }
    if (!started_) return;
#pragma unroll
    for (int h = 0; h < kLaneHeads; ++h) {
      const float decay = fast_exp2(drops[h]);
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
      store_matrices_transposed(weights_row_ + group * kPanelBytes, pairs);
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
  __device__ __forceinline__ void read_values(uint32_t keys, int panel,
                                              uint32_t (&to)[2][4]) const {
    load_matrices_transposed(to[0], keys + value_row_ + kPanelDims * panel);
    load_matrices_transposed(to[1], keys + value_row_ + kPanelDims * panel + kWarp * S::kPitch);
  }

  __device__ __forceinline__ void add_values(uint32_t keys, Codes& codes) {
    uint32_t tails[4][4];
#pragma unroll
    for (auto& x : out_) pin(x);
#pragma unroll
    for (int panel = 0; panel < S::kCodedPanels; ++panel) {
      uint32_t a[4][4];
#pragma unroll
      for (int run = 0; run < 4; ++run) {
        const uint2 early = widen_alternate<Widening::kHardware>(codes.word(panel, run, 0));
        const uint2 late = widen_alternate<Widening::kHardware>(codes.word(panel, run, 1));
        a[run][0] = early.x, a[run][1] = early.y, a[run][2] = late.x, a[run][3] = late.y;
      }
      codes.replace(panel, [&](int later, auto& to) { read_values(keys, later, to); });
      if (S::kSumsTail && panel + Codes::kAhead == S::kCodedPanels) {
#pragma unroll
        for (int run = 0; run < 4; ++run)
          load_matrices_transposed(tails[run], keys + tail_row_ + 16 * run * S::kPitch);
      }
      wgmma_fence();
#pragma unroll
      for (int run = 0; run < 4; ++run) {
        wgmma<DType::kF16>(out_[panel], a[run], weights_.step(panel / S::kGroupPanels, run), true);
      }
      wgmma_commit();
      wgmma_wait<1>();
    }
    if constexpr (S::kSumsTail) {
      wgmma_fence();
#pragma unroll
      for (int run = 0; run < 4; ++run) {
        wgmma<DType::kBF16>(out_[S::kCodedPanels], tails[run], weights_.step(S::kGroups, run),
                            true);
      }
      wgmma_commit();
    }
    wgmma_wait<0>();
#pragma unroll
    for (auto& x : out_) pin(x);
  }

  template <DType kOut>
  __device__ __forceinline__ void store_values(float own_factor) const {
    float factors[kLaneHeads];
    size_t rows[kLaneHeads];
#pragma unroll
    for (int h = 0; h < kLaneHeads; ++h) {
      factors[h] = __shfl_sync(kAllLanes, own_factor, 4 * h + lane_ % 4);
      rows[h] = __shfl_sync(kAllLanes, reinterpret_cast<size_t>(values_), 4 * h + lane_ % 4);
    }
#pragma unroll
    for (int h = 0; h < kLaneHeads; ++h) {
      if (rows[h] == 0) continue;
      const float factor = factors[h];
      auto* row = static_cast<std::byte*>(__cvta_global_to_generic(rows[h] + warp_ * 32));
#pragma unroll
      for (int panel = 0; panel < kValueDims / kPanelDims; ++panel, row += 2 * kPanelDims) {
        const float* x = out_[panel] + first_of(h);
        const uint32_t pair = pack_pair<kOut>(x[0] * factor, x[2] * factor);
        if (panel < S::kCodedPanels) {
          store(row + lane_ / 4 * 4, pair);
        } else {
          store(row + lane_ / 4 * 2, static_cast<uint16_t>(pair));
          store(row + lane_ / 4 * 2 + 16, static_cast<uint16_t>(pair >> 16));
        }
      }
    }
  }

  const TiledAttention& task_;
  typename S::Shared& shared_;
  const Results results_;
  const unsigned warp_ = thread_id() / kWarp;
  const unsigned lane_ = lane_id();
  // The lane's shared addresses in stage 0, and in the first panel of P.
  const uint32_t key_row_ = in_tile(warp_ * 16 + lane_ % 16, lane_ / 16 * 16);
  const uint32_t scales_row_ = in_tile(warp_ * 16 + lane_ / 4, S::kScalesOffset);
  const uint32_t value_row_ = in_tile(lane_, 16 * warp_);
  const uint32_t tail_row_ =
      in_tile(lane_ / 16 * 8 + lane_ % 8, S::kTailOffset + 32 * warp_ + lane_ / 8 % 2 * 16);
  const uint32_t weights_row_ =
      kept(shared_address(shared_.weights) +
           swizzled(lane_ / 16 * 8 + lane_ % 8, warp_ * 2 + lane_ / 8 % 2));
  const uint32_t units_row_ = kept(shared_address(shared_.query_units + local_head(0)));
  const Panels queries_ = Panels::at(shared_.queries);
  const Panels weights_ = Panels::at(shared_.weights);
  const std::byte* query_steps_;
  const std::byte* query_tail_;
  std::byte* values_;  // Of own_head(), or null.
  bool started_ = false;
  // Finite, so that it can be subtracted from -inf.
  float origins_[kLaneHeads] = {-FLT_MAX, -FLT_MAX, -FLT_MAX, -FLT_MAX};
  // These two are over the lane's keys alone.
  float sums_[kLaneHeads] = {};
  float max_logits_[kLaneHeads] = {-kInfinity, -kInfinity, -kInfinity, -kInfinity};
  float out_[kValueDims / kPanelDims][kLogits] = {};
};

}  // namespace ixa::cuda::sparse_attention::wgmma16
