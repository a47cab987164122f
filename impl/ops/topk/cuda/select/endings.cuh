// The two ways from a located bin to the output. Each takes the slice's runs in ascending order,
// lists indices in shared memory, and then writes the list.
#pragma once

#include "impl/ops/topk/cuda/select/codes.cuh"
#include "impl/ops/topk/cuda/select/team.cuh"

namespace ixa::cuda::topk {

// What the steps of one block share.
template <DType kType, int kThreads>
struct Block {
  const RankingParams& p;
  const Plan& plan;
  const Faults& faults;
  Shared<kThreads>& shared;
  const Team<kThreads>& team;
  const Slice<kType>& slice;

  __device__ __forceinline__ uint16_t* codes() const {
    return reinterpret_cast<uint16_t*>(&shared + 1);
  }
  __device__ __forceinline__ int* list() const {
    return reinterpret_cast<int*>(codes() + plan.codes);
  }
  __device__ __forceinline__ RowWriter<kType> writer() const {
    return {p, blockIdx.x >> plan.team_bits, shared.extent, shared.output, slice, faults};
  }
  // Keeps memory busy while this block ranks, with the start of a row that is soon to begin.
  // That row is taken to lie as this one does.
  __device__ __forceinline__ void prefetch_next_row() const {
    const uint32_t block_ahead = blockIdx.x + (plan.rows_ahead << plan.team_bits);
    if (plan.rows_ahead == 0 || block_ahead >= gridDim.x) return;
    const int place = max(slice.head, slice.begin) + thread_id() * (kLineBytes / size_of(kType));
    if (place >= slice.end) return;
    prefetch_line(slice.origin + plan.rows_ahead * p.scores.stride[0] + place * size_of(kType));
  }
  // After the block's last use of the scores and of the other blocks' shared memory.
  __device__ __forceinline__ void start_leaving() const {
    team.start_leaving();
    if (plan.discards) slice.discard(kThreads);
  }
};

// Two counts of at most two tiles each, which one prefix sum adds up.
struct CountPair {
  static constexpr int kHalfBits = 16;

  uint32_t bits = 0;

  __device__ __forceinline__ void add(uint32_t first_mask, uint32_t second_mask) {
    bits += __popc(first_mask) + (__popc(second_mask) << kHalfBits);
  }
  __device__ __forceinline__ int first() const { return bits % (1 << kHalfBits); }
  __device__ __forceinline__ int second() const { return bits >> kHalfBits; }

  // It holds one barrier.
  template <int kThreads>
  __device__ __forceinline__ PrefixSum<CountPair> prefix_sum(Shared<kThreads>& shared) const {
    const PrefixSum<uint32_t> sum = block_prefix_sum(bits, shared.warp_totals);
    return {{sum.before}, {sum.total}};
  }
};

// Lists first_index plus the number of each set bit.
__device__ __forceinline__ void list_bits(int* entry, uint32_t bits, int first_index,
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

// For a bin whose scores tie, or all win. The winners among them are the row's first or last, so
// the histograms have already told each block where its output starts.
template <DType kType, int kThreads>
class TiesEnding {
 public:
  __device__ __forceinline__ TiesEnding(const Block<kType, kThreads>& block, const Located& found,
                                        int winning_ties)
      : block_(block),
        winning_ties_(winning_ties),
        above_(found.above_before),
        tie_(found.inside_before - (block.p.prefer_large ? found.inside - winning_ties : 0)),
        first_output_(winners_before(above_, tie_)) {}

  // With kMayLackList, it writes the winners at once if the plan has no list.
  template <bool kMayLackList, int kRuns>
  __device__ __forceinline__ void take(const Run (&runs)[kRuns], bool one_unit) {
    CountPair counts;
#pragma unroll
    for (const Run& run : runs) counts.add(run.above, run.inside);
    const PrefixSum<CountPair> prefix = counts.prefix_sum(block_.shared);
    int tie = tie_ + prefix.before.second();
    int at = winners_before(above_ + prefix.before.first(), tie);
    above_ += prefix.total.first();
    tie_ += prefix.total.second();
#pragma unroll
    for (const Run& run : runs) {
      uint32_t winners = run.above | winners_among(run.inside, tie);
      const int first_index = run.place - block_.slice.head;
      tie += __popc(run.inside);
      if (kMayLackList && block_.plan.list == 0) {
        const RowWriter<kType> writer = block_.writer();
        for (; winners != 0; winners &= winners - 1) {
          writer.winner(at++, first_index + __ffs(winners) - 1);
        }
      } else {
        list_bits(block_.list() + (at - first_output_), winners, first_index, one_unit);
        at += __popc(winners);
      }
    }
  }

  __device__ __forceinline__ void write() const {
    const RowWriter<kType> writer = block_.writer();
    __syncthreads();
    block_.start_leaving();
    const int listed = block_.plan.list > 0 ? winners_before(above_, tie_) - first_output_ : 0;
    writer.write_all([&](auto write) {
#pragma unroll 1
      for (int first = thread_id(); first < listed; first += kUnrolled * kThreads) {
        Entry entries[kUnrolled];
#pragma unroll
        for (int i = 0; i < kUnrolled; ++i) {
          const int entry = first + i * kThreads;
          entries[i].at = first_output_ + entry;
          entries[i].index = entry < listed ? block_.list()[entry] : -1;
        }
        write(entries);
      }
    });
  }

 private:
  __device__ __forceinline__ int winners_before(int above, int tie) const {
    return above + min(max(tie, 0), winning_ties_);
  }

  // Of a run's ties, whose first has the number `tie`.
  __device__ __forceinline__ uint32_t winners_among(uint32_t ties, int tie) const {
    int end = tie + __popc(ties);
    if (min(end, winning_ties_) <= max(tie, 0)) return 0;
#pragma unroll 1
    for (; tie < 0; ++tie) ties &= ties - 1;
#pragma unroll 1
    for (; end > winning_ties_; --end) ties ^= 1U << highest_bit(ties);
    return ties;
  }

  const Block<kType, kThreads>& block_;
  const int winning_ties_;
  int above_;  // The row's scores above the bin that come before the next tile.
  int tie_;    // The number of the next tie, where the first to win has 0.
  const int first_output_;
};

// For a bin with few scores, the finalists. A block lists its scores in or above the bin, the team
// ranks the finalists exactly, and the losers are struck from the lists.
template <DType kType, int kThreads>
class FinalistsEnding {
 public:
  __device__ __forceinline__ FinalistsEnding(const Block<kType, kThreads>& block,
                                             const Located& found)
      : block_(block), found_(found), end_finalist_(found.inside_before) {}

  template <int kRuns>
  __device__ __forceinline__ void take(const Run (&runs)[kRuns], bool one_unit) {
    CountPair counts;
    float scores[kRuns];     // The prefix sum hides the reading of a run's only finalist.
    uint32_t crowds[kRuns];  // The lanes whose run has several.
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const Run& run = runs[i];
      scores[i] = run.inside != 0 ? block_.slice.at(run.place + highest_bit(run.inside)) : 0;
      counts.add(run.above | run.inside, run.inside);
      crowds[i] = __ballot_sync(kAllLanes, __popc(run.inside) > 1);
    }
    const PrefixSum<CountPair> prefix = counts.prefix_sum(block_.shared);
    int entries[kRuns] = {listed_ + prefix.before.first()};
    if constexpr (kRuns == 2) entries[1] = entries[0] + __popc(runs[0].above | runs[0].inside);
    int finalist = end_finalist_ + prefix.before.second();
    listed_ += prefix.total.first();
    end_finalist_ += prefix.total.second();

#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const Run& run = runs[i];
      if (__popc(run.inside) == 1) {
        const int entry = entries[i] + __popc(run.above & (run.inside - 1));
        block_.team.publish_finalist(finalist, {tie_rank(entry), rank_key(scores[i])});
      }
#pragma unroll 1
      for (uint32_t lanes = crowds[i]; lanes != 0; lanes &= lanes - 1) {
        publish_crowd(__ffs(lanes) - 1, run, entries[i], finalist);
      }
      finalist += __popc(run.inside);
    }
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      list_bits(block_.list() + entries[i], runs[i].above | runs[i].inside,
                runs[i].place - block_.slice.head, one_unit);
    }
  }

  __device__ __forceinline__ void write(int vacancies) const {
    const int warp = warp_id();
    block_.team.receive_finalists(found_.inside - (end_finalist_ - found_.inside_before), warp);
    if (found_.inside <= kFewFinalists) [[likely]] {
      rank_pairwise<kFewFinalists>(vacancies, warp);
    } else if (kType == DType::kF32 && found_.inside <= 2 * kFewFinalists) {
      rank_pairwise<2 * kFewFinalists>(vacancies, warp);
    } else {
      rank_by_bisection(vacancies);
    }
    block_.start_leaving();
    write_list(warp);
  }

 private:
  static constexpr int kEntryBits = 16;  // No list that shared memory holds has more entries.
  static constexpr int kFewFinalists = 64;
  static constexpr int kStruck = -1;
  static constexpr uint32_t kNoLoser = UINT32_MAX;

  // Orders the entries of the team's lists as their indices do.
  __device__ __forceinline__ uint32_t sequence_of(int entry) const {
    return (block_.team.rank << kEntryBits) + entry;
  }

  // A sequence to or from a finalist's x, in which the higher wins a tie. Its y is its rank_key.
  __device__ __forceinline__ uint32_t flip_for_ties(uint32_t sequence) const {
    return block_.p.prefer_large ? sequence : ~sequence;
  }

  __device__ __forceinline__ uint32_t tie_rank(int entry) const {
    return flip_for_ties(sequence_of(entry));
  }

  // The warp publishes the finalists of one lane's run, with a lane for each bit.
  __device__ __forceinline__ void publish_crowd(int owner, const Run& run, int first_entry,
                                                int first_finalist) const {
    const auto owners = [&](auto value) { return __shfl_sync(kAllLanes, value, owner); };
    const uint32_t lower = (1U << lane_id()) - 1;
    const uint32_t inside = owners(run.inside);
    const int place = owners(run.place) + lane_id();
    const int entry = owners(first_entry) + __popc(owners(run.above | run.inside) & lower);
    const int finalist = owners(first_finalist) + __popc(inside & lower);
    if ((inside >> lane_id() & 1) == 0) return;
    block_.team.publish_finalist(finalist, {tie_rank(entry), rank_key(block_.slice.at(place))});
  }

  // Only the finalists of this block and of those before it matter to its output.
  __device__ __forceinline__ void judge(int i, uint32_t finalist_x, bool lost) const {
    if (i >= end_finalist_) return;
    const uint32_t sequence = flip_for_ties(finalist_x);
    block_.shared.losers[i] = lost ? sequence : kNoLoser;
    if (lost && i >= found_.inside_before) block_.list()[sequence - sequence_of(0)] = kStruck;
  }

  // A thread holds each finalist, and a barrier that counts settles each bit of the lowest winning
  // key. The finalists stand in the order of their indices, so a prefix sum numbers its ties.
  __device__ __forceinline__ void rank_by_bisection(int vacancies) const {
    const uint2* finalists = block_.shared.finalists;
    const bool present = thread_id() < found_.inside;
    const uint2 own = finalists[threadIdx.x];
    uint32_t cut = finalists[0].y;
    uint32_t differing = 0;
#pragma unroll 4
    for (int i = lane_id(); i < found_.inside; i += kWarp) differing |= finalists[i].y ^ cut;
#pragma unroll 1
    for (int bit = highest_bit(__reduce_or_sync(kAllLanes, differing)); bit >= 0; --bit) {
      const uint32_t trial = (cut >> bit | 1) << bit;
      const int reaching = __syncthreads_count(present && own.y >= trial);
      cut = reaching >= vacancies ? trial : trial ^ 1U << bit;
      if (reaching == vacancies) break;
    }
    CountPair counts;
    counts.add(present && own.y > cut, present && own.y == cut);
    const PrefixSum<CountPair> prefix = counts.prefix_sum(block_.shared);
    const int tie = prefix.before.second();
    const int better_ties = block_.p.prefer_large ? prefix.total.second() - 1 - tie : tie;
    judge(thread_id(), own.x,
          own.y < cut || (own.y == cut && prefix.total.first() + better_ties >= vacancies));
  }

  // A few lanes compare each finalist with all. The zeros that follow the finalists beat none.
  template <int kMost>
  __device__ __forceinline__ void rank_pairwise(int vacancies, int warp) const {
    constexpr int kLanes = kThreads / kMost;
    if (warp * (kWarp / kLanes) >= end_finalist_) return;
    const auto* finalists = reinterpret_cast<const uint64_t*>(block_.shared.finalists);
    const int i = thread_id() / kLanes;
    const uint64_t finalist = finalists[i];
    const uint64_t* rivals = finalists + threadIdx.x % kLanes;
    int better = 0;
#pragma unroll
    for (int j = 0; j < kMost; j += kLanes) {
      if (j > 0 && j % kWarp == 0 && found_.inside <= j) break;
      better += rivals[j] > finalist;
    }
    const bool lost = lanes_sum<1, kLanes>(better) >= vacancies;
    if (threadIdx.x % kLanes == 0) judge(i, static_cast<uint32_t>(finalist), lost);
  }

  // Each warp writes a stretch of the list, moved up by the losers before it.
  __device__ __forceinline__ void write_list(int warp) const {
    constexpr int kStep = kUnrolled * kWarp;
    const RowWriter<kType> writer = block_.writer();
    const int stretch = ceil_div<uint32_t>(listed_, kUnrolled * kThreads) * kStep;
    const int first = warp * stretch;
    const int count = min(stretch, listed_ - first);
    const int* list = block_.list() + first + lane_id();
    const uint32_t* losers = block_.shared.losers;
    __syncthreads();
    if (count <= 0) return;
    int struck = lane_id() < end_finalist_ && losers[lane_id()] < sequence_of(first);
#pragma unroll 1
    for (int i = kWarp; i < end_finalist_; i += kWarp) {
      struck += i + lane_id() < end_finalist_ && losers[i + lane_id()] < sequence_of(first);
    }
    const uint32_t start = found_.above_before + found_.inside_before + first - warp_total(struck);
    const uint32_t lanes_before = (1U << lane_id()) - 1;
    writer.write_all([&](auto write) {
      uint32_t at = start;
#pragma unroll 1
      for (int done = 0; done < count; done += kStep) {
        Entry entries[kUnrolled];
#pragma unroll
        for (int i = 0; i < kUnrolled; ++i) {
          const int group = done + i * kWarp;
          entries[i].index = group + lane_id() < count ? list[group] : kStruck;
        }
#pragma unroll
        for (Entry& entry : entries) {
          const uint32_t winners = __ballot_sync(kAllLanes, entry.index >= 0);
          entry.at = at + __popc(winners & lanes_before);
          at += __popc(winners);
        }
        write(entries);
      }
    });
  }

  const Block<kType, kThreads>& block_;
  const Located& found_;
  int listed_ = 0;
  int end_finalist_;  // This block's follow those of the blocks before it.
};

}  // namespace ixa::cuda::topk
