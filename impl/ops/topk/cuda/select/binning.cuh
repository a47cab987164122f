// Turns scores into bin numbers. Any binning that never falls as the score rises gives the exact
// result; a sample of the row only makes the threshold's bin likely to be small.
#pragma once

#include "impl/ops/topk/cuda/select/histogram.cuh"

namespace ixa::cuda::topk {

// Evenly spaced scores of the whole row, held by one warp. Every block of a team draws the same.
class Sample {
 public:
  template <DType kType>
  __device__ __forceinline__ void draw(const Slice<kType>& slice) {
    // The golden ratio jitters each lane's draws within their strata, against periodic rows.
    const uint32_t lane = lane_id();
    const uint32_t fraction = lane << (32 - kBits) | (lane + 1) * 0x9e3779b9U >> kBits;
    const uint32_t length = slice.length;
    const uint32_t first = slice.head + __umulhi(fraction, length);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) scores_[i] = slice.at(first + i * (length / kPerLane));
  }

  // A range that very likely holds the k-th highest score. Failing that, all fall in bin 0.
  __device__ __forceinline__ Binning binning(int k, int length) const {
    float lane_low = kInfinity;
    float lane_high = -kInfinity;
#pragma unroll
    for (const float score : scores_) {
      if (fabsf(score) >= kMaskedMagnitude) continue;
      lane_low = fminf(lane_low, score);
      lane_high = fmaxf(lane_high, score);
    }
    // The second highest lane, so that one outlier does not stretch the range.
    const int high_order = order_of(lane_high);
    const int highest = __reduce_max_sync(kAllLanes, high_order);
    const int second = __reduce_max_sync(kAllLanes, high_order < highest ? high_order : INT32_MIN);
    // When at most a quarter win, some lane almost surely drew four losers.
    const bool few_win = k <= length >> 2;
    const auto lowest = [](int order) { return float_of(__reduce_min_sync(kAllLanes, order)); };
    const float floor = lowest(order_of(few_win ? fmaxf(lane_low, lane_high) : lane_low));
    const float spread = float_of(second) - floor;
    // The fewer win, the further the threshold may lie above the sample.
    const float high = floor + (few_win ? (k > length >> 5 ? 2 : 4) : 3) * spread;
    float low = few_win ? floor : floor - spread;
    // When fewer still win, some two or four lanes drew only losers. That puts more of the row in
    // bin 0, where a warp's scores are counted at once.
    if (length >= 12 * k) {
      const int of_two = max(high_order, __shfl_xor_sync(kAllLanes, high_order, kWarp / 2));
      const int of_four = max(of_two, __shfl_xor_sync(kAllLanes, of_two, kWarp / 4));
      low = fmaxf(low, lowest(length >= 48 * k ? of_four : of_two));
    }
    const float scale = __fdividef(1, high - low);
    const float offset = -low * scale;
    return scale > 0 && isfinite(scale) && isfinite(offset) ? Binning{scale, offset} : Binning{};
  }

 private:
  static constexpr int kBits = 7;
  static constexpr int kPerLane = (1 << kBits) / kWarp;
  // Callers mask and force keys with huge scores as well as with infinite ones.
  static constexpr float kMaskedMagnitude = 1e30F;

  // An integer that orders as the float does, and back.
  __device__ __forceinline__ static int flip(int bits) { return bits ^ (bits >> 31 & INT32_MAX); }
  __device__ __forceinline__ static int order_of(float x) { return flip(__float_as_int(x)); }
  __device__ __forceinline__ static float float_of(int order) {
    return __int_as_float(flip(order));
  }

  float scores_[kPerLane];
};

// Bin numbers stay in shared memory as 16-bit codes, so that a slice that fits is read only once.
inline constexpr int kUnitCodes = 8;  // In 16 bytes.

// Where a unit of codes lies, spread so that threads with runs of 2 or 4 units use every bank.
__device__ __forceinline__ uint32_t unit_position(uint32_t unit) { return unit ^ (unit / 8 % 8); }

__device__ __forceinline__ uint32_t code_position(uint32_t place) {
  return unit_position(place / kUnitCodes) * kUnitCodes + place % kUnitCodes;
}

inline constexpr uint32_t kCodeBias = 0x4b000000;  // 2^23, whose ulp is 1.

// The bin, plus kCodeBias. NaN and -inf fall in bin 0.
__device__ __forceinline__ uint32_t biased_code(float score, Binning binning) {
  const float unit = __saturatef(fmaf(score, binning.scale, binning.offset));
  return __float_as_uint(fmaf(unit, kBins - 1, __uint_as_float(kCodeBias)));
}

// Bins the scores of places [begin, end), counts them in `histogram` if kCount, and keeps the codes
// of the first `kept` places. Bin 0 may be overcounted. Every thread calls get_binning once, when
// its first loads are under way.
template <bool kCount, DType kType, typename GetBinning>
__device__ __forceinline__ void bin_places(const Slice<kType>& slice, int begin, int end,
                                           int* histogram, uint16_t* codes, int kept,
                                           GetBinning get_binning) {
  using Quad = std::conditional_t<kType == DType::kF32, uint4, uint2>;
  constexpr int kBatch = 4;  // Two batches of loads in flight fill half of a thread's registers.
  constexpr int kBatchQuads = kBatch * kThreads;

  const int whole_quads = (end - begin) >> kQuadBits;
  const bool ragged_start = begin < slice.head;
  const Quad* quads =
      reinterpret_cast<const Quad*>(slice.origin) + ((begin >> kQuadBits) + threadIdx.x);
  int left = whole_quads - thread_id();  // From this thread's next quad on.
  const auto load = [&](Quad(&batch)[kBatch], int ahead, int first = 0) {
#pragma unroll
    for (int i = first; i < kBatch; ++i) {
      if (left > ahead + i * kThreads) batch[i] = quads[ahead + i * kThreads];
    }
  };
  Quad early[kBatch];
  Quad late[kBatch];
  if constexpr (!kCount) {  // Left unset within a loop, they would hold registers all through it.
    memset(early, 0, sizeof early);
    memset(late, 0, sizeof late);
  }
  memset(early, 0xff, sizeof(Quad));  // NaN stands in for a quad that the row's start cuts.
  if (left > 0 && !(ragged_start && thread_id() == 0)) early[0] = quads[0];
  load(early, 0, 1);
  if (whole_quads > kBatchQuads) load(late, kBatchQuads);

  const Binning binning = get_binning();
  uint32_t bin_base = shared_address(histogram) - kCodeBias * 4;
  asm("" : "+r"(bin_base));  // Keeps the two terms together.
  const auto count = [&](uint32_t code) {
    if constexpr (kCount) {
      asm volatile("red.shared.add.u32 [%0], 1;" ::"r"(bin_base + code * 4) : "memory");
    }
  };
  uint2* own_codes = reinterpret_cast<uint2*>(codes + code_position(threadIdx.x * kQuad));
  const int last_kept = whole_quads - (kept >> kQuadBits);  // In terms of `left`.
  // Returns whether the thread has more.
  const auto bin = [&](const Quad(&batch)[kBatch], int ahead) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (left <= ahead + i * kThreads) return false;
      uint32_t code[kQuad];
#pragma unroll
      for (int j = 0; j < kQuad; ++j) {
        const auto* scores = reinterpret_cast<const std::byte*>(batch + i);
        code[j] = biased_code(load_float(scores, kType, j), binning);
      }
#pragma unroll
      for (const uint32_t one : code) count(one);
      if (left - last_kept <= ahead + i * kThreads) continue;
      own_codes[ahead + i * kThreads] = {__byte_perm(code[0], code[1], 0x5410),
                                         __byte_perm(code[2], code[3], 0x5410)};
    }
    return left > ahead + kBatchQuads;
  };
#pragma unroll 1
  while (bin(early, 0)) {
    load(early, 2 * kBatchQuads);
    if (!bin(late, kBatchQuads)) break;
    load(late, 3 * kBatchQuads);
    left -= 2 * kBatchQuads;
    quads += 2 * kBatchQuads;
    own_codes += 2 * kBatchQuads;
  }

  // The two quads that the row's ends may cut take a thread for each place.
  const bool ragged_end = (end - begin) % kQuad != 0;
  if (!ragged_start && !ragged_end) return;
  __syncwarp();
  const bool at_start = thread_id() < kQuad;
  if (thread_id() >= 2 * kQuad || (at_start ? !ragged_start || whole_quads == 0 : !ragged_end)) {
    return;
  }
  const int place = at_start ? thread_id() : (whole_quads - 1) * kQuad + thread_id();
  const bool exists = begin + place >= slice.head && begin + place < end;
  const uint32_t code = biased_code(exists ? slice.at(begin + place) : -kInfinity, binning);
  count(code);
  if (place < kept) codes[code_position(place)] = static_cast<uint16_t>(code);
}

}  // namespace ixa::cuda::topk
