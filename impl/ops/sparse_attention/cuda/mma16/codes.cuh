// One warp's attention over quantised rows, which are widened in registers on their way to the
// tensor cores.
//
// Codes are multiplied in fp16, exactly. Each key has one scale for all of the warp's dims, which
// goes onto its logits and weights, of which there are far fewer. With fine scales that one is the
// unit of the largest, and the widening multiplies each code by its own scale in that unit.
#pragma once

#include "impl/ops/sparse_attention/cuda/mma16/warp.cuh"

namespace ixa::cuda::sparse_attention::mma16 {

__device__ __forceinline__ uint2 times(uint2 pairs, __half2 factor) {
  return {bits_as<uint32_t>(__hmul2(bits_as<__half2>(pairs.x), factor)),
          bits_as<uint32_t>(__hmul2(bits_as<__half2>(pairs.y), factor))};
}

__device__ __forceinline__ __half2 pair_of(const uint4& pairs, int i) {
  return bits_as<__half2>(i == 0 ? pairs.x : i == 1 ? pairs.y : i == 2 ? pairs.z : pairs.w);
}

template <typename S>
struct CodeAttention : WarpAttention<S> {
  using Base = WarpAttention<S>;
  using Base::Base;
  using Base::kSteps;
  using Base::out;
  using Base::softmax;
  using Base::task;
  using Base::warp;
  using typename Base::Logits;
  using Scales = float[S::kKeys / 4];

  static constexpr int kOctets = S::kKeys / 8;
  static constexpr bool kSoftware = S::kWidening == Widening::kSoftware;
  // Widened codes are this many times too small.
  static constexpr float kShortfall = S::kFine || !kSoftware ? 1 : 256;

  float query_unit[2];  // Undoes the query's Fp16Unit, and kShortfall.
  float max_logit[2];   // This lane's.

  // Among a lane's scales, that of the key of its logit i.
  __device__ __forceinline__ static constexpr int key_of(int i) { return i / 4 * 2 + i % 2; }

  // Brings the query's steps to fp16. Those that are fp16 already are rewritten too, or they would
  // stay in the pairs of registers that they were loaded into, which mma wants apart.
  __device__ __forceinline__ void prepare_query() {
    const uint32_t choice = this->bf16_query() ? 0x7654 : 0x3210;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      max_logit[half] = -kInfinity;
      const auto pair_at = [&](int j) -> uint32_t& { return this->query[j / 2][half + j % 2 * 2]; };
      __nv_bfloat162 peaks = {};
#pragma unroll
      for (int j = 0; j < 2 * kSteps; ++j)
        peaks = __hmax2(peaks, __habs2(bits_as<__nv_bfloat162>(pair_at(j))));
      const float largest = lanes_max<1, 4>(fmaxf(__low2float(peaks), __high2float(peaks)));
      const Fp16Unit unit = this->bf16_query() ? Fp16Unit::of(largest) : Fp16Unit{};
      query_unit[half] = kShortfall * unit.from;
#pragma unroll
      for (int j = 0; j < 2 * kSteps; ++j) {
        const float2 x = unpack_pair<DType::kBF16>(pair_at(j));
        const uint32_t narrowed = pack_pair<DType::kF16>(x.x * unit.to, x.y * unit.to);
        pair_at(j) = __byte_perm(pair_at(j), narrowed, choice);
      }
    }
  }

  // A lane's address for ldmatrix over one step's codes, with an octet of keys in each matrix.
  __device__ __forceinline__ uint32_t step_row(const std::byte* keys, int step) const {
    return shared_address(keys) + lane_id() * S::kPitch + 16 * (kSteps * warp + step);
  }

  // Rewrites the warp's dims of the lane's key as fp8. Other warps' codes lie where they go.
  template <Format kFormat>
  __device__ __forceinline__ void expand_fp4(const std::byte* keys) const {
    constexpr int kFirst = StagedOffsets::of(kFormat).first;
    const uint32_t from = shared_address(keys) + lane_id() * S::kPitch + kFirst + 8 * kSteps * warp;
    uint4 codes[kSteps / 2];
#pragma unroll
    for (int i = 0; i < kSteps / 2; ++i) codes[i] = load16_shared(from + 16 * i);
    __syncthreads();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint4& x = codes[step / 2];
      const uint2 low = fp4_as_fp8(step % 2 == 0 ? x.x : x.z);
      const uint2 high = fp4_as_fp8(step % 2 == 0 ? x.y : x.w);
      store16_shared(step_row(keys, step), {low.x, low.y, high.x, high.y});
    }
  }

  // Each lane serves one key.
  template <Format kFormat>
  __device__ __forceinline__ void tabulate_scales(const std::byte* keys, FineScales& fine) const {
    constexpr Format kRow = kFormat;
    constexpr int kScales = StagedOffsets::of(kRow).scales;
    const auto group_of = [&](int step) { return 16U * (kSteps * warp + step) / kRow.group; };
    // The warp's scales lie within 8 aligned bytes.
    const uint2 bytes =
        load8_shared(shared_address(keys) + lane_id() * S::kPitch + kScales + group_of(0) / 8 * 8);
    float scales[8] = {};
    uint32_t largest = 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t byte = __byte_perm(bytes.x, bytes.y, group_of(step) % 8) & 0xff;
      // e8m0's NaN becomes inf, which is caught below, and its 2^-127 becomes 0.
      scales[step] =
          kRow.scale == Scale::kE8m0 ? __uint_as_float(byte << 23) : from_fp8<S::kWidening>(byte);
      largest = max(largest, magnitude_bits(scales[step]));
    }
    // The largest scale becomes at most 2^7, which keeps its products with codes within fp16.
    const Fp16Unit unit = Fp16Unit::of(__uint_as_float(largest));
    const float factor = unit.to * (widening_factor(S::kWidening) / 256);
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs[i] = pack_pair<DType::kF16>(scales[2 * i] * factor, scales[2 * i + 1] * factor);
    }
    fine.by_key[lane_id()] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    fine.units[lane_id()] = largest >= kF32InfinityBits ? NAN : unit.from * 256;

    const bool odd = lane_id() % 2 != 0;
    uint32_t joined[4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t own = odd ? pairs[2 + i] : pairs[i];
      const uint32_t other = __shfl_xor_sync(kAllLanes, odd ? pairs[i] : pairs[2 + i], 1);
      joined[2 * i] = __byte_perm(own, other, odd ? 0x1054 : 0x5410);
      joined[2 * i + 1] = __byte_perm(own, other, odd ? 0x3276 : 0x7632);
    }
    fine.by_pair[lane_id()] = {joined[0], joined[1], joined[2], joined[3]};
    __syncwarp();
  }

  __device__ __forceinline__ void read_scales(const std::byte* keys, const FineScales& fine,
                                              Scales& scales) const {
    [[maybe_unused]] const bool scaled = task.p.pools[0].cache.format.scale != Scale::kNone;
#pragma unroll
    for (int i = 0; i < S::kKeys / 4; ++i) {
      const int key = i / 2 * 8 + lane_id() % 4 * 2 + i % 2;
      if constexpr (S::kFine) {
        scales[i] = fine.units[key];
      } else {
        const std::byte* at = keys + key * S::kPitch + S::kScalesOffset + 4 * warp;
        scales[i] = !S::kCodedTail && (S::kHasTail || scaled) ? load<float>(at) : 1;
      }
    }
  }

  __device__ __forceinline__ int tail_offset() const { return S::kTailOffset + 32 * warp; }

  // The warp's quarter of the tail, as bf16.
  __device__ __forceinline__ void read_tail(const std::byte* keys, int run,
                                            uint32_t (&m)[4]) const {
    if constexpr (S::kHasTail && !S::kCodedTail) {
      load_matrices(m, Base::key_row(keys, run, tail_offset()));
    } else if constexpr (S::kCodedTail) {
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const std::byte* at = keys + (16 * run + 4 * i + lane_id() / 4) * S::kPitch + kValueDims +
                              16 * warp + lane_id() % 4 * 2;
        const uint32_t codes = load<uint16_t>(at) | uint32_t{load<uint16_t>(at + 8)} << 16;
        const uint4 widened = decode_fp8<DType::kBF16, S::kWidening>({codes, 0}, 1);
        m[i] = widened.x;
        m[i + 1] = widened.y;
      }
    } else {
      m[0] = m[1] = m[2] = m[3] = 0;
    }
  }

  template <DType kType>
  __device__ __forceinline__ void add_tail_logits(uint32_t (&tails)[S::kRuns][4],
                                                  Logits& logits) const {
#pragma unroll
    for (int run = 0; run < S::kRuns; ++run) {
#pragma unroll
      for (uint32_t& pair : tails[run]) pair = bf16_pair_as<kType>(pair);
      Base::template add_logits<kType>(logits, run, this->query_tail, tails[run]);
    }
  }

  __device__ __forceinline__ void find_logits(const std::byte* keys, const FineScales& fine,
                                              Logits& logits, Scales& scales) const {
    NanWatch watches[kOctets];
    [[maybe_unused]] uint4 factors[kOctets];
    if constexpr (S::kFine) {
#pragma unroll
      for (int i = 0; i < kOctets; ++i) factors[i] = fine.by_key[8 * i + lane_id() / 4];
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t m[4];
      load_matrices(m, step_row(keys, step));
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        uint2 b = widen_adjacent<S::kWidening>(m[i]);
        if constexpr (kSoftware) watches[i].see(m[i]);
        if constexpr (S::kFine) {
          const __half2 pair = pair_of(factors[i], step / 2);
          b = times(b, step % 2 == 0 ? __low2half2(pair) : __high2half2(pair));
        }
        mma<DType::kF16>(tile_of(logits, i), this->query[step], b.x, b.y);
      }
    }
    uint32_t tails[S::kRuns][4];
#pragma unroll
    for (int run = 0; run < S::kRuns; ++run) {
      read_tail(keys, run, tails[run]);
      // A NaN code that widening lost comes back here, as a NaN in its key's tail.
      if (watches[2 * run].any()) tails[run][0] = ~0U;
      if (watches[2 * run + 1].any()) tails[run][2] = ~0U;
    }
    read_scales(keys, fine, scales);
#pragma unroll
    for (int i = 0; i < S::kKeys / 2; ++i) {
      logits[i] = logits[i] * query_unit[half_of(i)] * scales[key_of(i)];
    }
    if constexpr (kSoftware || S::kHasTail) {
      this->bf16_query() ? add_tail_logits<DType::kBF16>(tails, logits)
                         : add_tail_logits<DType::kF16>(tails, logits);
    }
  }

  // The origin is kept in softmax.largest.
  __device__ __forceinline__ void raise_origin(const Logits& logits, float factor,
                                               const Scales& scales) {
    float now[2] = {softmax.largest[0], softmax.largest[1]};
#pragma unroll
    for (int i = 0; i < S::kKeys / 2; ++i) {
      now[half_of(i)] =
          fmaxf(now[half_of(i)], fmaf(logits[i], factor, origin_offset(scales[key_of(i)])));
    }
    float decay[2];
    softmax.raise(now, decay);
    scale_rows(out, decay);
  }

  // P as operands: times the keys' scales in fp16 for the codes, and in bf16 for the tail.
  struct Weights {
    uint32_t scaled[S::kRuns][4];
    uint32_t plain[S::kRuns][4];
  };

  __device__ __forceinline__ float2 weight_pair(const Logits& logits, float factor, int i) const {
    const float origin = fmaxf(softmax.largest[half_of(i)], -FLT_MAX);
    return {fast_exp2(fmaf(logits[i], factor, -origin)),
            fast_exp2(fmaf(logits[i + 1], factor, -origin))};
  }

  // Whether the weights and their sums came out in range.
  __device__ __forceinline__ bool try_weights(const Logits& logits, float factor,
                                              const Scales& scales, Weights& weights,
                                              float (&sums)[2]) const {
    float peaks[2] = {};
#pragma unroll
    for (int i = 0; i < S::kKeys / 2; i += 2) {
      const float2 plain = weight_pair(logits, factor, i);
      const float2 scaled = {plain.x * scales[key_of(i)], plain.y * scales[key_of(i + 1)]};
      sums[half_of(i)] = i < 4 ? plain.x + plain.y : sums[half_of(i)] + (plain.x + plain.y);
      peaks[0] = fmaxf(peaks[0], fabsf(scaled.x));
      peaks[1] = fmaxf(peaks[1], fabsf(scaled.y));
      weights.scaled[i / 8][i / 2 % 4] = pack_pair<DType::kF16>(scaled.x, scaled.y);
      weights.plain[i / 8][i / 2 % 4] = pack_pair<DType::kBF16>(plain.x, plain.y);
    }
    return !__any_sync(kAllLanes, overflows(fmaxf(peaks[0], peaks[1]), fmaxf(sums[0], sums[1])));
  }

  // The logits have yet to be multiplied by `factor`.
  __device__ __forceinline__ void weigh(const Logits& logits, float factor, const Scales& scales,
                                        Weights& weights) {
    if (task.outputs.max_logits) {
#pragma unroll
      for (int i = 0; i < S::kKeys / 2; ++i) {
        max_logit[half_of(i)] = fmaxf(max_logit[half_of(i)], logits[i] * factor);
      }
    }
    float sums[2];
    if (!try_weights(logits, factor, scales, weights, sums)) [[unlikely]] {
      raise_origin(logits, factor, scales);
      try_weights(logits, factor, scales, weights, sums);
    }
    softmax.sum[0] += sums[0];
    softmax.sum[1] += sums[1];
  }

  // Its weights need bf16's range. For fp16's precision, what their rounding dropped is added too.
  __device__ __forceinline__ void add_tail_values(const std::byte* keys, const Logits& logits,
                                                  float factor, uint32_t (&weights)[S::kRuns][4]) {
#pragma unroll
    for (int run = 0; run < S::kRuns; ++run) {
      this->template add_floats<DType::kBF16>(keys, run, tail_offset(), kSteps, weights[run]);
    }
    if (this->bf16_query()) return;
    asm volatile("" : "+f"(factor));  // The weights are computed again, rather than kept.
#pragma unroll
    for (int run = 0; run < S::kRuns; ++run) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 exact = weight_pair(logits, factor, 8 * run + 2 * j);
        const float2 kept = unpack_pair<DType::kBF16>(weights[run][j]);
        weights[run][j] = pack_pair<DType::kBF16>(exact.x - kept.x, exact.y - kept.y);
      }
      this->template add_floats<DType::kBF16>(keys, run, tail_offset(), kSteps, weights[run]);
    }
  }

  __device__ __forceinline__ void add_coded_values(const std::byte* keys, const FineScales& fine,
                                                   const uint32_t (&weights)[S::kRuns][4]) {
    // A run at a time, so that no product waits for the one just before it.
#pragma unroll
    for (int run = 0; run < S::kRuns; ++run) {
      [[maybe_unused]] uint4 factors[2];
      uint32_t m[4];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (step % 2 == 0) {
          load_matrices_transposed(m, Base::value_row(keys, run, 16 * (kSteps * warp + step)));
        }
        uint2 b[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          b[i] = widen_alternate<S::kWidening>(m[step % 2 * 2 + i]);
          if constexpr (S::kFine) {
            if (step % 4 == 0)
              factors[i] = fine.by_pair[16 * run + 8 * i + lane_id() % 4 * 2 + step / 4];
            b[i] = times(b[i], pair_of(factors[i], step % 4));
          }
        }
        mma<DType::kF16>(tile_of(out, 2 * step), weights[run], b[0].x, b[1].x);
        mma<DType::kF16>(tile_of(out, 2 * step + 1), weights[run], b[0].y, b[1].y);
      }
    }
  }

  // It calls refill() midway, since reads of shared memory queue behind the
  // copies.
  template <typename Refill>
  __device__ __forceinline__ void attend(int stage, int format, typename S::Mask present,
                                         Refill refill) {
    const std::byte* keys = this->shared.ring.tiles[stage];
    FineScales& fine = this->shared.fine_scales(warp);
    if constexpr (S::kFine) {
      with_format<S::kSet>(format, [&](auto staged) {
        constexpr Format kRow = decltype(staged)::kFormat;
        if constexpr (kRow.code == Code::kFp4) expand_fp4<kRow>(keys);
        tabulate_scales<kRow>(keys, fine);
      });
    }
    Logits logits = {};
    Scales scales;
    find_logits(keys, fine, logits, scales);
    this->sum_over_warps(logits);
    refill();

    float factor = task.p.scale * kLog2E;
    if (present != static_cast<typename S::Mask>(~0U)) {
      scale_rows(logits, {factor, factor});
      mask_logits(logits, present);
      factor = 1;
    }
    Weights weights;
    weigh(logits, factor, scales, weights);
    if constexpr (S::kSumsTail) add_tail_values(keys, logits, factor, weights.plain);
    add_coded_values(keys, fine, weights.scaled);
  }

  __device__ __forceinline__ void finish(const Results& results) const {
    this->store(results, kShortfall,
                {lanes_max<1, 4>(max_logit[0]), lanes_max<1, 4>(max_logit[1])});
  }
};

}  // namespace ixa::cuda::sparse_attention::mma16
