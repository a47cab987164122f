// The usual way of selecting. After one histogram, each block lists in order its scores in or above
// the threshold's bin. Those in that bin are the candidates: the team ranks them exactly, and the
// losers are struck from the lists.
#pragma once

#include "impl/ops/topk/cuda/select/binning.cuh"

namespace ixa::cuda::topk {

// The list of any larger k would not fit beside the codes.
inline constexpr int kMaxListedK = 8192;

// A thread lists a run of up to 32 codes, so that one prefix sum orders this many.
inline constexpr int kTile = 32 * kThreads;

// Shared memory holds Shared, the codes, then the list.
inline int shared_bytes(int codes, int k) {
  if (codes == 0) return sizeof(Shared);
  return static_cast<int>(sizeof(Shared) + codes * sizeof(uint16_t) +
                          round_up(k + kMaxCandidates, kWarp) * sizeof(int));
}

__device__ __forceinline__ int highest_bit(uint32_t bits) {
  int bit;
  asm("bfind.u32 %0, %1;" : "=r"(bit) : "r"(bits));
  return bit;
}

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

// Bits for a thread's run of codes.
struct RunMasks {
  uint32_t listed = 0;
  uint32_t sure = 0;  // Above the threshold's bin.
  int first = 0;      // The run's place in its tile.

  // Of the thread's kRuns adjacent runs, that numbered `run`.
  template <int kUnits, int kRuns = 1>
  __device__ __forceinline__ static RunMasks of(const uint16_t* codes, int bin, int run = 0) {
    RunMasks masks = {.first = (thread_id() * kRuns + run) * kUnits * kUnitCodes};
    const uint32_t position = unit_position(threadIdx.x * kRuns * kUnits) ^ run * kUnits;
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      const uint4 unit = reinterpret_cast<const uint4*>(codes)[position ^ i];
      masks.listed += codes_at_least(unit, bin) << i * kUnitCodes;
      masks.sure += codes_at_least(unit, bin + 1) << i * kUnitCodes;
    }
    return masks;
  }
};

template <DType kType, typename Team>
class BinnedSelection {
 public:
  __device__ __forceinline__ BinnedSelection(const RankingParams& p, const Plan& plan, Team& team,
                                             Shared& shared, const Slice<kType>& slice)
      : p_(p),
        team_(team),
        shared_(shared),
        slice_(slice),
        kept_(plan.codes),
        codes_(reinterpret_cast<uint16_t*>(&shared + 1)),
        list_(reinterpret_cast<int*>(codes_ + plan.codes)) {}

  // Returns false, having written nothing, if the threshold's bin is too full or is bin 0, where
  // NaN and -inf lie.
  template <typename PrepareOutput>
  __device__ __forceinline__ bool run(const Faults& faults, PrepareOutput prepare_output) {
    fill_histogram();
    warp_ = warp_id();
    found_ = locate(team_, shared_, p_.k, warp_, prepare_output);
    if (found_.bin == 0 || found_.inside > kMaxCandidates) [[unlikely]] {
      team_.report(0);
      team_.end_round(0);
      return false;
    }
    list_slice();
    wait_for_copies<0>();
    team_.end_round(found_.inside - (end_candidate_ - found_.inside_before));
    team_.start_leaving();
    if (p_.scores_are_scratch) slice_.discard();
    strike_losers();
    write_list(RowWriter(shared_.output, slice_, faults));
    team_.leave();
    return true;
  }

 private:
  static constexpr int kHalfBits = 16;  // Entries and counts fit half of a word.
  static constexpr int kStruck = -1;
  static constexpr uint32_t kNoLoser = UINT32_MAX;

  static_assert(kMaxListedK + kMaxCandidates < 1 << kHalfBits);
  static_assert(kMaxCandidates == kThreads, "each thread clears one");

  // Orders the entries of the team's lists as their indices do.
  __device__ __forceinline__ uint32_t order_of(int entry) const {
    return (team_.rank << kHalfBits) + entry;
  }

  // An order to or from the low word of a candidate, in which the higher wins a tie.
  __device__ __forceinline__ uint32_t flip_for_ties(uint32_t order) const {
    return p_.prefer_large ? order : ~order;
  }

  __device__ __forceinline__ void fill_histogram() const {
    Sample sample;
    if (thread_id() < kWarp) sample.draw(slice_);
    __syncthreads();  // Loads return in order, so the sample's must go first.
    bin_places<true>(slice_, slice_.begin, slice_.end, shared_.histogram, codes_, kept_, [&] {
      if (thread_id() < kWarp) {
        const Binning binning = sample.binning(p_.k, slice_.length);
        if (lane_id() == 0) shared_.binning = binning;
      }
      __syncthreads();
      return shared_.binning;
    });
  }

  __device__ __forceinline__ void list_slice() {
    end_candidate_ = found_.inside_before;
#pragma unroll 1
    for (int begin = slice_.begin, at = 0;;) {
      const int places = min(slice_.end - begin, kept_ - at);
      const uint16_t* codes = codes_ + at;
      const int bin = found_.bin;
      if (places > kTile) {
        list_runs({RunMasks::of<4, 2>(codes, bin, 0), RunMasks::of<4, 2>(codes, bin, 1)}, begin);
      } else {
        list_runs({places > kTile / 2   ? RunMasks::of<4>(codes, bin)
                   : places > kTile / 4 ? RunMasks::of<2>(codes, bin)
                                        : RunMasks::of<1>(codes, bin)},
                  begin);
      }
      const int step = places > kTile ? 2 * kTile : kTile;
      begin += step;
      if (begin >= slice_.end) return;
      at += step;
      if (at >= kept_) [[unlikely]] {
        bin_places<false>(slice_, begin, min(begin + kept_, slice_.end), nullptr, codes_, kept_,
                          [&] { return shared_.binning; });
        at = 0;
      }
      __syncthreads();
    }
  }

  // Lists up to kRuns tiles from place `begin`, with one prefix sum.
  template <int kRuns>
  __device__ __forceinline__ void list_runs(const RunMasks (&runs)[kRuns], int begin) {
    const int places = slice_.end - begin;
    uint32_t listed[kRuns];
    uint32_t unsure[kRuns] = {};
    float scores[kRuns];
    const auto last_unsure_score = [&](int run) {
      return unsure[run] != 0 ? slice_.at(begin + runs[run].first + highest_bit(unsure[run])) : 0;
    };
    int counts = 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const uint32_t in_slice = __funnelshift_lc(UINT32_MAX, 0, max(places - runs[run].first, 0));
      listed[run] = runs[run].listed & in_slice;
      unsure[run] = listed[run] & ~runs[run].sure;
      scores[run] = last_unsure_score(run);
      counts += __popc(listed[run]) + (__popc(unsure[run]) << kHalfBits);
    }

    const PrefixSum<int> prefix = block_prefix_sum(counts, shared_.warp_totals);
    int first_entries[kRuns] = {listed_ + (prefix.before & ((1 << kHalfBits) - 1))};
    if constexpr (kRuns == 2) first_entries[1] = first_entries[0] + __popc(listed[0]);
    const int first_candidate = end_candidate_ + (prefix.before >> kHalfBits);
    listed_ += prefix.total & ((1 << kHalfBits) - 1);
    end_candidate_ += prefix.total >> kHalfBits;
    if (places <= kRuns * kTile) team_.report(listed_);

    if (__any_sync(kAllLanes, counts >= 1 << kHalfBits)) {
      int candidate = first_candidate;
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        while (unsure[run] != 0) {
          const uint32_t bit = 1U << highest_bit(unsure[run]);
          const uint32_t order = order_of(first_entries[run] + __popc(listed[run] & (bit - 1)));
          shared_.candidates[candidate++] =
              uint64_t{rank_key(scores[run])} << 32 | flip_for_ties(order);
          unsure[run] ^= bit;
          scores[run] = last_unsure_score(run);
        }
      }
      team_.publish(first_candidate, candidate);
    }
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      list_run(list_ + first_entries[run], listed[run], begin + runs[run].first - slice_.head,
               kRuns == 1 && places <= kTile / 4);
    }
  }

  __device__ __forceinline__ static void list_run(int* entry, uint32_t bits, int first_index,
                                                  bool one_unit) {
    if (one_unit) {
#pragma unroll
      for (int bit = 0; bit < kUnitCodes; ++bit) {
        if (bits & 1U << bit) *entry++ = first_index + bit;
      }
      return;
    }
    for (entry += __popc(bits); bits != 0;) {
      const int bit = highest_bit(bits);
      *--entry = first_index + bit;
      bits ^= 1U << bit;
    }
  }

  // A few lanes rank each candidate of this block and of those before it. The zeros that follow
  // the candidates beat none of them.
  __device__ __forceinline__ void strike_losers() const {
    constexpr int kLanes = 8;
    const int vacancies = p_.k - found_.above;
#pragma unroll 1
    for (int first = warp_ * (kWarp / kLanes); first < end_candidate_; first += kThreads / kLanes) {
      const int i = first + lane_id() / kLanes;
      const uint64_t candidate = shared_.candidates[i];
      const uint64_t* rivals = shared_.candidates + threadIdx.x % kLanes;
      int better = 0;
      int j = 0;
#pragma unroll 1
      do {
#pragma unroll
        for (int step = 0; step < kWarp; step += kLanes) better += rivals[j + step] > candidate;
        j += kWarp;
      } while (j < found_.inside);
      const bool lost = lanes_sum<1, kLanes>(better) >= vacancies;
      if (threadIdx.x % kLanes != 0 || i >= end_candidate_) continue;
      const uint32_t order = flip_for_ties(static_cast<uint32_t>(candidate));
      shared_.losers[i] = lost ? order : kNoLoser;
      if (lost && i >= found_.inside_before) list_[order - order_of(0)] = kStruck;
    }
  }

  // Each warp writes a stretch of the list, moved up by the losers before it.
  __device__ __forceinline__ void write_list(const RowWriter<kType>& writer) const {
    const int stretch = ceil_div<uint32_t>(listed_, kThreads) * kWarp;
    const int first = warp_ * stretch;
    const int end = min(first + stretch, listed_);
    int at = team_.reported_before() + first;
    __syncthreads();
    if (first >= end) return;
    int struck = 0;
#pragma unroll 1
    for (int i = lane_id(); i < end_candidate_; i += kWarp) {
      struck += shared_.losers[i] < order_of(first);
    }
    at -= warp_total(struck);
    const uint32_t lanes_before = (1U << lane_id()) - 1;
    writer.with_quickest([&](auto write_winner) {
#pragma unroll 1
      for (int group = first; group < end; group += kWarp) {
        const int index = group + lane_id() < end ? list_[group + lane_id()] : kStruck;
        const uint32_t winners = __ballot_sync(kAllLanes, index != kStruck);
        if (index != kStruck) write_winner(at + __popc(winners & lanes_before), index);
        at += __popc(winners);
      }
    });
  }

  const RankingParams& p_;
  Team& team_;
  Shared& shared_;
  const Slice<kType>& slice_;
  const int kept_;
  uint16_t* const codes_;
  int* const list_;
  int warp_ = 0;
  Located found_ = {};
  int listed_ = 0;
  int end_candidate_ = 0;  // This block's follow those of the blocks before it.
};

}  // namespace ixa::cuda::topk
