// A sample of the row suggests a threshold that a few more than k scores reach. One pass collects
// those candidates in order, and they are ranked exactly. If fewer than k turn up, the threshold
// drops and the pass is repeated; there is always room for the whole row.
#include "impl/cpu/runtime/processor.h"
#include "impl/cpu/runtime/scratch.h"
#include "impl/cpu/runtime/threads.h"
#include "impl/ops/topk/cpu_ranking.h"
#include "impl/ops/topk/params.h"

namespace ixa::cpu::IXA_TIER::topk {
namespace {

// A larger sample costs more to rank, and leaves fewer spare candidates.
constexpr int kScoresPerSample = 64;
constexpr int kMinSamples = 32;
constexpr int kMaxSamples = 1024;
// The margin in standard deviations: about one row in 500 needs a second pass.
constexpr float kMargin = 3;
// The share of one thread, when the threads work on one long row together.
constexpr int kSegment = 16384;

// The processor's own prefetching starts afresh on every page.
constexpr int kPrefetchBytes = 2048;

struct Row {
  const std::byte* scores = nullptr;
  DType dtype = DType::kF32;
  int length = 0;
};

class Sample {
 public:
  // One score from each stretch of the row, at irregular places, since scores can be periodic.
  explicit Sample(const Row& row) : count_(smaller(row.length / kScoresPerSample, kMaxSamples)) {
    if (count_ < kMinSamples) return;
    const uint64_t stretch = row.length / count_;
    with_float_type(row.dtype, [&]<DType kType>() {
      for (uint32_t i = 0; i < static_cast<uint32_t>(count_); ++i) {
        const uint64_t index = i * stretch + ((i * 0x9e3779b9U) * stretch >> 32);
        keys_[i] = bits_as<int32_t>(load_float(row.scores, kType, static_cast<int64_t>(index)));
      }
    });
    turn_into_keys(keys_, count_);
  }

  // A key that `wanted` scores of a row of `length` very likely reach.
  int32_t threshold(float wanted, int length) const {
    const float expected = wanted * static_cast<float>(count_) / static_cast<float>(length);
    const float rank = expected + kMargin * __builtin_sqrtf(expected) + 3;
    if (count_ < kMinSamples || rank >= static_cast<float>(count_)) return kNanKey;
    int32_t work[kMaxSamples + kLanes];
    return find_cut(keys_, count_, static_cast<int>(rank), work).key;
  }

 private:
  int count_;
  int32_t keys_[kMaxSamples + kLanes];
};

// Writes the bits and indices of the scores in [begin, end) that reach the threshold.
template <DType kType>
int collect(const std::byte* scores, int begin, int end, int32_t threshold, int32_t* bits,
            int32_t* indices) {
  const LaneMask regardless = threshold == kNanKey ? kAllLanes : 0;
  const Floats least = splat(threshold == kNanKey ? 0 : score_of(threshold));
  Ints index = kLaneNumbers + begin;
  int64_t count = 0;
  const auto take = [&](Floats x, LaneMask lanes) {
    store_chosen(bits + count, lanes, bits_as<Ints>(x));
    store_chosen(indices + count, lanes, index);
    count += count_lanes(lanes);
    index += kLanes;
  };
  int64_t i = begin;
  for (; regardless == 0 && i + kLanes <= end; i += kLanes) {
    const std::byte* at = scores + i * size_of(kType);
    __builtin_prefetch(at + kPrefetchBytes);
    const Floats x = load_floats<kType>(at);
    take(x, lanes_at_least(x, least));
  }
  for (; i < end; i += kLanes) {
    const Floats x = load_floats<kType>(scores, i, end);
    take(x, (lanes_at_least(x, least) | regardless) & first_lanes(end - i));
  }
  return static_cast<int>(count);
}

// The scores still in the running, in ascending index.
class Candidates {
 public:
  // With a `device`, its threads share the pass over the row.
  Candidates(const Row& row, const Device* device)
      : row_(row),
        device_(device),
        segments_(device != nullptr ? ceil_div(row.length, kSegment) : 1),
        keys_(row.length + segments_ * kLanes),
        indices_(row.length + segments_ * kLanes) {}

  int count() const { return count_; }
  const int32_t* indices() const { return indices_.data(); }

  void collect_from(int32_t threshold) {
    const auto collect_segment = [&](int begin, int end, int64_t to) {
      return with_float_type(row_.dtype, [&]<DType kType>() {
        return collect<kType>(row_.scores, begin, end, threshold, &keys_[to], &indices_[to]);
      });
    };
    if (segments_ == 1) {
      count_ = collect_segment(0, row_.length, 0);
      return;
    }
    constexpr int64_t kRoom = kSegment + kLanes;
    const Scratch<int> counts(segments_);
    parallel_for(*device_, segments_, row_.length, [&](int64_t s) {
      const int begin = static_cast<int>(s) * kSegment;
      counts[s] = collect_segment(begin, smaller(begin + kSegment, row_.length), s * kRoom);
    });
    count_ = 0;
    for (int s = 0; s < segments_; count_ += counts[s++]) {
      memmove(&keys_[count_], &keys_[s * kRoom], counts[s] * sizeof(int32_t));
      memmove(&indices_[count_], &indices_[s * kRoom], counts[s] * sizeof(int32_t));
    }
  }

  // Leaves only the indices of the winners.
  void keep_best(int k, bool prefer_large) {
    if (count_ <= k) return;
    turn_into_keys(keys_.data(), count_);
    const Cut cut = find_cut(keys_.data(), count_, k, Scratch<int32_t>(count_ + kLanes).data());
    // The ties that win, numbered in ascending index.
    const int first_tie = prefer_large ? cut.equal - (k - cut.above) : 0;
    const int end_tie = first_tie + k - cut.above;
    int tie = 0;
    int32_t* const indices = indices_.data();
    int32_t* to = indices;
    for (int i = 0, count = count_; i < count; i += kLanes) {
      const Ints keys = load_vector(&keys_[i]);
      const LaneMask held = first_lanes(count - i);
      LaneMask winners = held & lanes_above(keys, splat(cut.key));
      LaneMask ties = held & ~winners & ~lanes_above(splat(cut.key), keys);
      if (ties != 0 && (tie >= end_tie || tie + count_lanes(ties) <= first_tie)) {
        tie += count_lanes(ties);
        ties = 0;
      }
      for (; ties != 0; ties &= ties - 1, ++tie) {
        if (tie >= first_tie && tie < end_tie) winners |= ties & -ties;
      }
      store_chosen(to, winners, load_vector(indices + i));
      to += count_lanes(winners);
    }
    count_ = k;
  }

 private:
  const Row& row_;
  const Device* device_;
  int segments_;
  int count_ = 0;
  Scratch<int32_t> keys_;  // The scores' bits, until keep_best.
  Scratch<int32_t> indices_;
};

// winner(i) is the index of winner i, in these three.
template <typename Winner, typename Function>
IXA_INLINE void write_integers(const OutVector<int32_t> out, int count, int k, const Winner winner,
                               const Function& function) {
  for (int i = 0; i < count; ++i) out.set(i, function(winner(i)));
  for (int i = count; i < k; ++i) out.set(i, -1);
}

template <typename Winner>
void write_slots(const OutVector<int32_t> out, int count, int k, const Winner winner,
                 const RowSlotMap& map, const Faults& faults) {
  const auto checked = [&](int32_t index) { return map.slot(index, faults); };
  const int shift = map.page_size.shift;
  if (!map.pages || map.offset < 0 || shift < 0 || winner(count - 1) >> shift >= map.columns) {
    return write_integers(out, count, k, winner, checked);
  }
  // The winners ascend, so they all lie in the table, and only their pages are left to check.
  const auto sound_pages = static_cast<uint64_t>(smaller(map.page_count, kInt32Max >> shift));
  write_integers(out, count, k, winner, [=, pages = map.pages](int32_t index) {
    const auto page = static_cast<uint64_t>(pages[index >> shift]);
    if (page >= sound_pages) [[unlikely]] {
      return checked(index);
    }
    return static_cast<int32_t>(page << shift | (index & ((1 << shift) - 1)));
  });
}

template <typename Winner>
void write_outputs(const RankingParams& p, int64_t r, const RowSpan& span, int count,
                   const Winner winner, const Faults& faults) {
  const int k = p.k;
  if (p.indices) {
    write_integers(p.indices.row(r), count, k, winner, [](int32_t index) { return index; });
  }
  if (p.slots) {
    const RowSlotMap map = count > 0 ? p.map.at(r, span.request) : RowSlotMap{};
    write_slots(p.slots.row(r), count, k, winner, map, faults);
  }
  if (!p.values) return;
  with_float_type(p.scores.dtype, [&]<DType kType>() {
    constexpr int64_t kBytes = size_of(kType);
    const std::byte* scores = count > 0 ? p.first_score(r, span) : nullptr;
    std::byte* out = p.values.row(r);
    for (int i = 0; i < count; ++i) memcpy(out + i * kBytes, scores + winner(i) * kBytes, kBytes);
    for (int i = count; i < k; ++i) store_float(out, kType, i, -kInfinity);
  });
}

void select_row(const RankingParams& p, int64_t r, const Faults& faults, const Device* device) {
  const RowSpan span = p.spans.at(r, faults);
  if (span.length == 0 || (span.length <= p.k && !p.drop_neg_inf)) {
    const auto itself = [](int i) { return i; };
    return write_outputs(p, r, span, span.length, itself, faults);
  }
  const Row row = {p.first_score(r, span), p.scores.dtype, span.length};
  const int32_t floor = p.drop_neg_inf ? kLowestFiniteKey : kNanKey;
  const Sample sample(row);
  Candidates candidates(row, device);
  for (int attempt = 0;; ++attempt) {
    const float wanted = static_cast<float>(p.k) * static_cast<float>(int64_t{1} << (3 * attempt));
    const int32_t threshold = larger(floor, sample.threshold(wanted, row.length));
    candidates.collect_from(threshold);
    if (candidates.count() >= p.k || threshold == floor) break;
  }
  candidates.keep_best(p.k, p.prefer_large);
  const auto winner = [indices = candidates.indices()](int i) { return indices[i]; };
  write_outputs(p, r, span, candidates.count(), winner, faults);
}

}  // namespace

void run(const Call& call, const RankingParams& p) {
  int64_t scores = 0;
  int longest = 0;
  for (int64_t r = 0; r < p.rows; ++r) {
    const int length = p.spans.at(r, Faults{}).length;
    scores += length;
    longest = larger(longest, length);
  }
  // Either way gives the same winners, so this choice alone may look at the threads.
  const int threads = thread_count(call.device);
  if (2 * p.rows <= threads && longest >= 4 * kSegment * p.rows) {
    for (int64_t r = 0; r < p.rows; ++r) select_row(p, r, call.faults, &call.device);
    return;
  }
  parallel_for(call.device, p.rows, scores + 8.0 * p.rows * p.k,
               [&](int64_t r) { select_row(p, r, call.faults, nullptr); });
}

}  // namespace ixa::cpu::IXA_TIER::topk
