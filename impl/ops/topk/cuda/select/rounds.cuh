// A round bins every score of the row and locates the threshold's bin. One linear round usually
// leads to an ending. Ties, masks and a misleading sample take a logarithmic round, and in the rare
// case that this fails too, rounds by a pivot.
#pragma once

#include "impl/ops/topk/cuda/select/endings.cuh"
#include "impl/ops/topk/cuda/select/histogram.cuh"

namespace ixa::cuda::topk {

template <DType kType, int kThreads>
class Rounds {
 public:
  __device__ __forceinline__ explicit Rounds(const Block<kType, kThreads>& block)
      : block_(block), slice_(block.slice), wanted_(min(block.p.k, block.slice.length)) {}

  // `reading` has its first loads under way.
  __device__ __forceinline__ void run(Reading<kType, kThreads, kQuickBatch>& reading,
                                      LinearBinning opening) {
    if (opening.scale > 0) [[likely]] {
      // As a uniform register, the scale would be copied to a lane's for every score.
      opening.scale = __shfl_sync(kAllLanes, opening.scale, lane_id());
      count_and_locate(reading, opening);
      const auto rebin = [&](auto& again) { keep_codes(again, opening); };
      if (found_.bin > 0 && block_.plan.list > 0) [[likely]] {
        if (kType != DType::kF32 && found_.one_value) {
          TiesEnding ties(block_, found_, wanted_ - found_.above);
          for_each_tile<2>(rebin, [&](const auto& runs, bool one_unit) {
            ties.template take<false>(runs, one_unit);
            return true;
          });
          return ties.write();
        }
        if (has_few_finalists()) [[likely]] {
          FinalistsEnding finalists(block_, found_);
          for_each_tile<2>(rebin, [&](const auto& runs, bool one_unit) {
            finalists.take(runs, one_unit);
            return true;
          });
          return finalists.write(wanted_ - found_.above);
        }
      }
    }
    run_further();
  }

 private:
  static constexpr int kTile = tile_of(kThreads);

  template <int kBatch, typename Binning>
  __device__ __forceinline__ void count_and_locate(Reading<kType, kThreads, kBatch>& reading,
                                                   const Binning& binning) {
    reading.template finish<true>(slice_, binning, block_.shared.histogram, block_.codes(),
                                  block_.plan.codes);
    if (round_ == 0) block_.prefetch_next_row();
    wait_for_copies<0>();  // Of the pages.
    found_ = locate(block_.team, block_.shared, wanted_, round_++,
                    [&](int bin) { return binning.template holds_one_value<kType>(bin); });
    release_dependents();
  }

  template <int kBatch, typename Binning>
  __device__ __forceinline__ void keep_codes(Reading<kType, kThreads, kBatch>& reading,
                                             const Binning& binning) const {
    reading.template finish<false>(slice_, binning, nullptr, block_.codes(), block_.plan.codes);
  }

  template <int kBatch>
  __device__ __forceinline__ auto start_reading(int begin, int end) const {
    Reading<kType, kThreads, kBatch> reading;
    reading.aim(slice_, begin, end);
    reading.clear();
    reading.start_loads(slice_);
    return reading;
  }

  __device__ __forceinline__ bool has_few_finalists() const {
    return found_.inside <= Shared<kThreads>::kMaxFinalists;
  }

  // Calls take(runs, one_unit), with up to kMaxRuns runs for each thread, until the slice ends or
  // it returns false. The codes that shared memory had no room for come from rebin(reading).
  template <int kMaxRuns, typename Rebin, typename Take>
  __device__ __forceinline__ void for_each_tile(Rebin rebin, Take take) const {
    const int kept = block_.plan.codes;
    const int end = slice_.end;
    const int bin = found_.bin;
    // Ahead of the loop, so that a short slice is spared the work that the compiler hoists from it.
    if (const int places = end - slice_.begin; kMaxRuns == 2 && places <= min(kTile, kept)) {
      const uint16_t* codes = block_.codes();
      Run runs[] = {places <= kTile / 4   ? Run::of<1>(codes, slice_.begin, end, bin)
                    : places <= kTile / 2 ? Run::of<2>(codes, slice_.begin, end, bin)
                                          : Run::of<4>(codes, slice_.begin, end, bin)};
      take(runs, places <= kTile / 4);
      return;
    }
#pragma unroll 1
    for (int begin = slice_.begin, at = 0;;) {
      const int places = min(end - begin, kept - at);
      const uint16_t* codes = block_.codes() + at;
      const int step = kMaxRuns == 2 && places > kTile ? 2 * kTile : kTile;
      if (step > kTile) {
        if constexpr (kMaxRuns == 2) {
          Run runs[] = {Run::of<4, 2>(codes, begin, end, bin, 0),
                        Run::of<4, 2>(codes, begin, end, bin, 1)};
          if (!take(runs, false)) return;
        }
      } else {
        Run runs[] = {places > kTile / 2   ? Run::of<4>(codes, begin, end, bin)
                      : places > kTile / 4 ? Run::of<2>(codes, begin, end, bin)
                                           : Run::of<1>(codes, begin, end, bin)};
        if (!take(runs, places <= kTile / 4)) return;
      }
      begin += step;
      if (begin >= end) return;
      at += step;
      if (at >= kept) [[unlikely]] {
        constexpr int kBatch = kMaxRuns == 2 ? kQuickBatch : kSmallBatch;
        auto reading = start_reading<kBatch>(begin, min(begin + kept, end));
        rebin(reading);
        at = 0;
      }
      __syncthreads();
    }
  }

  // Follows the linear round, if there was one.
  __device__ __forceinline__ Bracket run_logarithmic_round() {
    Shared<kThreads>& shared = block_.shared;
    const BroadSample<kType, kThreads> sample(shared.sample, slice_,
                                              round_ > 0 ? shared.opening : LinearBinning{},
                                              found_.bin, wanted_ - found_.above);
    auto reading = start_reading<kQuickBatch>(slice_.begin, slice_.end);
    if (round_ > 0) {
      block_.team.meet();  // No block still reads this one's histogram.
      shared.clear_histogram();
    } else {
      __syncthreads();
    }
    const Bracket bracket = sample.bracket();
    count_and_locate(reading, LogBinning(bracket, block_.p.drop_neg_inf));
    return bracket;
  }

  __device__ __forceinline__ void run_further() {
    const bool drops = block_.p.drop_neg_inf;
    const Bracket bracket = run_logarithmic_round();
    bool by_pivot = false;
    float pivot = bracket.floor;
    const auto rebin = [&](auto& again) {
      if (by_pivot) return keep_codes(again, PivotBinning<kType>(pivot, drops));
      keep_codes(again, LogBinning(bracket, drops));
    };
    bool ends_in_ties = true;
#pragma unroll 1
    while (!found_.one_value) {
      if (found_.bin == 0) {
        block_.team.meet();  // Its scores could lie anywhere below the floor, which is the pivot.
      } else {
        if (found_.above + found_.inside == wanted_) break;
        if (block_.plan.list > 0 && has_few_finalists()) {
          ends_in_ties = false;
          break;
        }
        const Members members = survey(rebin);
        if (members.lowest == members.highest) break;
        pivot = float_of(members.first);
      }
      block_.shared.clear_histogram();  // The team has met, so no block still reads it.
      __syncthreads();
      auto reading = start_reading<kSmallBatch>(slice_.begin, slice_.end);
      count_and_locate(reading, PivotBinning<kType>(pivot, drops));
      by_pivot = true;
    }

    const int vacancies = drops && found_.bin == 0 ? 0 : wanted_ - found_.above;
    if (!ends_in_ties) {
      FinalistsEnding finalists(block_, found_);
      for_each_tile<1>(rebin, [&](const auto& runs, bool one_unit) {
        finalists.take(runs, one_unit);
        return true;
      });
      return finalists.write(vacancies);
    }
    TiesEnding ties(block_, found_, vacancies);
    for_each_tile<1>(rebin, [&](auto& runs, bool one_unit) {
      // The places before the row's start have the code of NaN.
      runs[0].inside &= UINT32_MAX << max(slice_.head - runs[0].place, 0);
      ties.template take<true>(runs, one_unit);
      return true;
    });
    ties.write();
    block_.writer().padding(found_.above + vacancies, block_.p.k, block_.team.rank * kThreads,
                            block_.team.parts() * kThreads);
  }

  // Finds the row's first score in the located bin: where one value floods the bin, it is likely
  // that. Where the bin's scores are sparse and every code is kept, it finds their range too, which
  // may show them to be ties at far less than a round's cost. The team meets.
  template <typename Rebin>
  __device__ __forceinline__ Members survey(Rebin rebin) const {
    Members& members = block_.shared.members;
    const Team<kThreads>& team = block_.team;
    const bool ranges = found_.inside <= slice_.length / 8 && slice_.share <= block_.plan.codes;
    const bool has_members = block_.shared.histogram[found_.bin] > 0;
    const bool has_first = has_members && found_.inside_before == 0;
    if (thread_id() == 0) members = {};
    __syncthreads();
    if (ranges ? has_members : has_first) {
      Members own;
      for_each_tile<1>(rebin, [&](const Run(&runs)[1], bool /*one_unit*/) {
        const Run& run = runs[0];
        if (run.inside != 0)
          own.first_place = min(own.first_place, run.place + __ffs(run.inside) - 1);
        if (!ranges) return __syncthreads_or(run.inside != 0) == 0;
        add_to_range(run, own);
        return true;
      });
      own = over_warp(own);
      if (lane_id() == 0) {
        atomicMin(&members.first_place, own.first_place);
        atomicMin(&members.lowest, own.lowest);
        atomicMax(&members.highest, own.highest);
      }
      __syncthreads();
      if (has_first && thread_id() == 0) {
        members.first = order_of(slice_.at(min(members.first_place, slice_.end - 1)));
      }
    }
    team.meet();
    if (!team.split()) return members;
    const int part = lane_id() & (team.parts() - 1);
    return over_warp({0, team.read(&members.first, part), team.read(&members.lowest, part),
                      team.read(&members.highest, part)});
  }

  // A few scores at a time, so that their loads overlap. The last may be read more than once.
  __device__ __forceinline__ void add_to_range(const Run& run, Members& own) const {
    constexpr int kAtOnce = 4;
#pragma unroll 1
    for (uint32_t left = run.inside; left != 0;) {
      float scores[kAtOnce];
      int bit = 0;
#pragma unroll
      for (float& score : scores) {
        if (left != 0) bit = highest_bit(left);
        left &= ~(1U << bit);
        score = slice_.at(run.place + bit);
      }
#pragma unroll
      for (const float score : scores) {
        own.lowest = min(own.lowest, order_of(score + 0.0F));
        own.highest = max(own.highest, order_of(score + 0.0F));
      }
    }
  }

  __device__ __forceinline__ static Members over_warp(const Members& own) {
    return {__reduce_min_sync(kAllLanes, own.first_place), __reduce_max_sync(kAllLanes, own.first),
            __reduce_min_sync(kAllLanes, own.lowest), __reduce_max_sync(kAllLanes, own.highest)};
  }

  const Block<kType, kThreads>& block_;
  const Slice<kType>& slice_;
  const int wanted_;
  int round_ = 0;
  Located found_ = {};
};

}  // namespace ixa::cuda::topk
