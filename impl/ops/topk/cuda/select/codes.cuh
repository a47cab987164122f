// A score's bin stays in shared memory as a 16-bit code, so that a slice that fits is read once.
#pragma once

#include "impl/cuda/ptx/bits.cuh"
#include "impl/ops/topk/cuda/select/binning.cuh"

namespace ixa::cuda::topk {

inline constexpr int kUnitCodes = 8;  // In 16 bytes.

// Where a unit of codes lies, spread so that threads with runs of 2 or 4 units use every bank.
__device__ __forceinline__ uint32_t unit_position(uint32_t unit) { return unit ^ (unit / 8 % 8); }

__device__ __forceinline__ uint32_t code_position(uint32_t place) {
  return unit_position(place / kUnitCodes) * kUnitCodes + place % kUnitCodes;
}

// A thread keeps two batches of loads in flight. Two quick ones fill half of its registers.
inline constexpr int kQuickBatch = 4;
inline constexpr int kSmallBatch = 2;

// One reading of the places [begin, end) of a slice by the whole block.
template <DType kType, int kThreads, int kBatch>
class Reading {
 public:
  __device__ __forceinline__ void aim(const Slice<kType>& slice, int begin, int end) {
    begin_ = begin;
    end_ = end;
    quads_ = reinterpret_cast<const Quad*>(slice.origin) + ((begin >> kQuadBits) + threadIdx.x);
    left_ = whole_quads() - thread_id();
    settle(quads_);
    asm volatile("" : "+r"(left_));
  }

  // Loads that are left unset within a loop would hold registers all through it.
  __device__ __forceinline__ void clear() {
    memset(early_, 0, sizeof early_);
    memset(late_, 0, sizeof late_);
  }

  __device__ __forceinline__ void start_loads(const Slice<kType>& slice) {
    memset(early_, 0xff, sizeof(Quad));  // NaN stands in for a quad that the row's start cuts.
    if (left_ > 0 && !(begin_ < slice.head && thread_id() == 0)) early_[0] = quads_[0];
    load(early_, 0, 1);
    if (whole_quads() > kBatchQuads) load(late_, kBatchQuads);
  }

  // Bins the scores, counts them in `histogram` if kCount, and keeps the first `kept` codes.
  template <bool kCount, typename Binning>
  __device__ __forceinline__ void finish(const Slice<kType>& slice, const Binning& binning,
                                         int* histogram, uint16_t* codes, int kept) {
    uint32_t bin_base = shared_address(histogram) - Binning::kBias * 4;
    asm("" : "+r"(bin_base));  // Keeps the two terms together.
    const auto count = [&](uint32_t code) {
      if constexpr (kCount) {
        asm volatile("red.shared.add.u32 [%0], 1;" ::"r"(bin_base + code * 4) : "memory");
      }
    };
    uint2* own_codes = reinterpret_cast<uint2*>(codes + code_position(threadIdx.x * kQuad));
    const int last_kept = whole_quads() - (kept >> kQuadBits);  // In terms of left_.
    // Returns whether the thread has more.
    const auto bin = [&](const Quad(&batch)[kBatch], int ahead) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (left_ <= ahead + i * kThreads) return false;
        uint32_t code[kQuad];
#pragma unroll
        for (int j = 0; j < kQuad; ++j) code[j] = binning.biased_bin(score_in<kType>(batch[i], j));
#pragma unroll
        for (const uint32_t one : code) count(one);
        if (left_ - last_kept <= ahead + i * kThreads) continue;
        own_codes[ahead + i * kThreads] = {__byte_perm(code[0], code[1], 0x5410),
                                           __byte_perm(code[2], code[3], 0x5410)};
      }
      return left_ > ahead + kBatchQuads;
    };
#pragma unroll 1
    while (bin(early_, 0)) {
      load(early_, 2 * kBatchQuads);
      if (!bin(late_, kBatchQuads)) break;
      load(late_, 3 * kBatchQuads);
      left_ -= 2 * kBatchQuads;
      quads_ += 2 * kBatchQuads;
      own_codes += 2 * kBatchQuads;
    }

    // The two quads that the row's ends may cut take a thread for each place.
    const bool ragged_start = begin_ < slice.head && whole_quads() > 0;
    const bool ragged_end = (end_ - begin_) % kQuad != 0;
    if (!ragged_start && !ragged_end) return;
    __syncwarp();
    const bool at_start = thread_id() < kQuad;
    if (thread_id() >= 2 * kQuad || !(at_start ? ragged_start : ragged_end)) return;
    const int place = at_start ? thread_id() : (whole_quads() - 1) * kQuad + thread_id();
    const bool exists = begin_ + place >= slice.head && begin_ + place < end_;
    const uint32_t code = exists ? binning.biased_bin(slice.at(begin_ + place)) : 0;
    if (exists) count(code);
    if (kCount && at_start) atomicSub(histogram, 1);  // Takes back the NaN that stood in.
    if (place < kept) codes[code_position(place)] = static_cast<uint16_t>(code);
  }

 private:
  using Quad = topk::Quad<kType>;
  static constexpr int kBatchQuads = kBatch * kThreads;

  __device__ __forceinline__ int whole_quads() const { return (end_ - begin_) >> kQuadBits; }

  __device__ __forceinline__ void load(Quad (&batch)[kBatch], int ahead, int first = 0) const {
#pragma unroll
    for (int i = first; i < kBatch; ++i) {
      if (left_ > ahead + i * kThreads) batch[i] = quads_[ahead + i * kThreads];
    }
  }

  int begin_;
  int end_;
  const Quad* quads_;  // This thread's next,
  int left_;           // and how many whole ones there are from it on.
  Quad early_[kBatch];
  Quad late_[kBatch];
};

// A bit for each of a unit's codes that is at least `bin`.
__device__ __forceinline__ uint32_t codes_at_least(uint4 unit, int bin) {
  // The bias carries such a code into its sign, which a permute spreads over a byte as -1.
  const uint32_t bias = (0x8000 - bin) * 0x10001;
  const auto signs = [&](uint32_t low, uint32_t high) {
    int bytes;
    asm("prmt.b32 %0, %1, %2, 0xfdb9;" : "=r"(bytes) : "r"(low + bias), "r"(high + bias));
    return bytes;
  };
  constexpr int kLowWeights = 0xf8fcfeff;   // -1, -2, -4, -8
  constexpr int kHighWeights = 0x80c0e0f0;  // -16, -32, -64, -128
  return __dp4a(signs(unit.x, unit.y), kLowWeights, __dp4a(signs(unit.z, unit.w), kHighWeights, 0));
}

// A thread's run of adjacent codes, as a bit for each.
struct Run {
  uint32_t above = 0;   // The threshold's bin.
  uint32_t inside = 0;  // That bin.
  int place = 0;        // Of bit 0.

  // Of the thread's kRuns adjacent runs in the codes of places [begin, end), that numbered `run`.
  template <int kUnits, int kRuns = 1>
  __device__ __forceinline__ static Run of(const uint16_t* codes, int begin, int end, int bin,
                                           int run = 0) {
    const uint32_t position = unit_position(threadIdx.x * kRuns * kUnits) ^ run * kUnits;
    uint32_t reaching = 0;
    uint32_t above = 0;
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      const uint4 unit = reinterpret_cast<const uint4*>(codes)[position ^ i];
      reaching += codes_at_least(unit, bin) << i * kUnitCodes;
      above += codes_at_least(unit, bin + 1) << i * kUnitCodes;
    }
    const int place = begin + (thread_id() * kRuns + run) * kUnits * kUnitCodes;
    const uint32_t present = __funnelshift_lc(UINT32_MAX, 0, max(end - place, 0));
    return {above & present, reaching & ~above & present, place};
  }
};

}  // namespace ixa::cuda::topk
