// The way of selecting that serves every row: three histograms fix the threshold's key, digit by
// digit, and a fourth reading writes the winners.
#pragma once

#include "impl/ops/topk/cuda/select/histogram.cuh"

namespace ixa::cuda::topk {

template <DType kType, typename Team>
class RadixSelection {
 public:
  __device__ __forceinline__ RadixSelection(const RankingParams& p, Team& team, Shared& shared,
                                            const Slice<kType>& slice)
      : p_(p), team_(team), shared_(shared), slice_(slice) {}

  __device__ __forceinline__ void run(const RowWriter<kType>& writer) {
    const int wanted = min(p_.k, slice_.length);
    uint32_t fixed_bits = 0;
    int own_above = 0;
#pragma unroll 1
    for (int shift = 32 - kBinBits; fixed_bits != UINT32_MAX; shift = max(shift - kBinBits, 0)) {
      fill_histogram(fixed_bits, shift);
      const Located found = locate(team_, shared_, wanted - above_, warp_id(), [](int) {});
      if (team_.part_bits > 0) own_above += count_own_above(found.bin);
      team_.report(own_above);
      team_.end_round(0);
      // The last digit overlaps the one before it, and agrees with it there.
      threshold_ |= static_cast<uint32_t>(found.bin) << shift;
      fixed_bits |= uint32_t{kBins - 1} << shift;
      above_ += found.above;
      ties_ = found.inside;
      ties_before_ = found.inside_before;
    }
    team_.start_leaving();
    above_before_ = team_.reported_before();
    const int winning_ties = p_.drop_neg_inf && threshold_ == kDropped ? 0 : wanted - above_;
    write_winners(writer, winning_ties);
    writer.padding(above_ + winning_ties, p_.k, team_.rank, team_.parts());
    team_.leave();
  }

 private:
  static constexpr int kPerThread = 8;  // Loads in flight.
  static constexpr int kTile = kPerThread * kThreads;
  static constexpr uint32_t kDropped = 0;

  __device__ __forceinline__ uint32_t key_of(float score) const {
    const uint32_t key = rank_key(score);
    return p_.drop_neg_inf && key == kNegInfinityKey ? kDropped : key;
  }

  // Calls visit(i, key) for the slice's scores at index first + i * step.
  template <typename Visit>
  __device__ __forceinline__ void visit_keys(int first, int step, Visit visit) const {
    float scores[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      scores[i] = slice_.at(min(slice_.head + first + i * step, slice_.end - 1));
    }
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if (first + i * step < slice_.end_index()) visit(i, key_of(scores[i]));
    }
  }

  __device__ __forceinline__ void fill_histogram(uint32_t fixed_bits, int shift) const {
    // Messages already keep the clearing apart from other blocks' reads, but racecheck cannot tell.
    team_.meet();
    shared_.thread_bins() = {};
    team_.meet();
#pragma unroll 1
    for (int tile = slice_.first_index(); tile < slice_.end_index(); tile += kTile) {
      visit_keys(tile + thread_id(), kThreads, [&](int, uint32_t key) {
        if ((key & fixed_bits) == threshold_)
          atomicAdd(&shared_.histogram[(key >> shift) % kBins], 1);
      });
    }
  }

  __device__ __forceinline__ int count_own_above(int bin) const {
    int count = 0;
#pragma unroll
    for (int first = 0; first < kBins; first += kThreads) {
      if (first + thread_id() > bin) count += shared_.histogram[first + thread_id()];
    }
    return block_prefix_sum(count, shared_.warp_totals).total;
  }

  // The ties that win are the row's first or last `winning_ties`.
  __device__ __forceinline__ void write_winners(const RowWriter<kType>& writer, int winning_ties) {
    constexpr int kTieShift = 16;  // One prefix sum counts both kinds.
    const int first_tie = p_.prefer_large ? ties_ - winning_ties : 0;
#pragma unroll 1
    for (int tile = slice_.first_index(); tile < slice_.end_index(); tile += kTile) {
      const int first = tile + thread_id() * kPerThread;
      uint32_t higher = 0;
      uint32_t tied = 0;
      visit_keys(first, 1, [&](int i, uint32_t key) {
        higher |= uint32_t{key > threshold_} << i;
        tied |= uint32_t{key == threshold_} << i;
      });
      const PrefixSum<int> prefix =
          block_prefix_sum(__popc(higher) | __popc(tied) << kTieShift, shared_.warp_totals);
      int tie = ties_before_ + (prefix.before >> kTieShift) - first_tie;
      int at = above_before_ + prefix.before % (1 << kTieShift) + min(max(tie, 0), winning_ties);
      const bool ties_matter = tie < winning_ties && tie + kPerThread > 0;
      for (uint32_t left = higher | (ties_matter ? tied : 0); left != 0; left &= left - 1) {
        const int i = __ffs(left) - 1;
        const bool is_tie = tied >> i & 1;
        if (!is_tie || (tie >= 0 && tie < winning_ties)) writer.winner(at++, first + i);
        tie += is_tie;
      }
      above_before_ += prefix.total % (1 << kTieShift);
      ties_before_ += prefix.total >> kTieShift;
      __syncthreads();
    }
  }

  const RankingParams& p_;
  Team& team_;
  Shared& shared_;
  const Slice<kType>& slice_;
  uint32_t threshold_ = 0;
  int above_ = 0;  // The row's scores above the threshold,
  int ties_ = 0;   // and equal to it.
  int above_before_ = 0;
  int ties_before_ = 0;
};

}  // namespace ixa::cuda::topk
