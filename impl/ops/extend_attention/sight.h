// Which positions a token sees, for the calls that need a bit mask. The mask then holds every rule,
// and its makers report every fault of a pick or a slot, so attention itself reports none.
#pragma once

#include <type_traits>

#include "impl/ops/extend_attention/params.h"

namespace ixa {

// Of one token of request b, which is no padding.
class Sight {
 public:
  IXA_INLINE Sight(const ExtendAttentionParams& p, const ExtendRequest& request, int64_t b,
                   int token, const Faults& faults)
      : p_(p),
        request_(request),
        faults_(faults),
        b_(b),
        token_(token),
        length_(p.seq_lens[b]),
        begin_(int64_t{request.prefix} + p.first_key_seen(request, token)),
        end_(int64_t{request.prefix} + (p.tree_mask ? request.rows : token + 1)) {}

  // Calls mark(position) for what the token sees in [begin, end), at least once for each. Several
  // threads may share the work: this one is number `thread` of kThreads.
  template <int kThreads, typename Mark>
  IXA_INLINE void for_each_seen(int64_t begin, int64_t end, int thread, const Mark& mark) const {
    begin = larger(begin, begin_);
    end = larger(smaller(end, end_), begin);
    if (p_.selected) {
      return p_.selected.wide ? walk_picks<int64_t, kThreads>(begin, end, thread, mark)
                              : walk_picks<int32_t, kThreads>(begin, end, thread, mark);
    }
    const int depth = p_.tree_mask.depth(b_, token_);
    for (int64_t position = begin + thread; position < end; position += kThreads) {
      const int64_t key = position - request_.prefix;
      if (sees_in_tree(depth, key) && (key >= 0 || holds(request_.slots[position]))) mark(position);
    }
  }

 private:
  // A GPU thread loads a batch of picks, and then of their slots, before it uses any.
  template <typename Pick, int kThreads, typename Mark>
  IXA_INLINE void walk_picks(int64_t begin, int64_t end, int thread, const Mark& mark) const {
    using Position = std::make_unsigned_t<Pick>;
    constexpr int kBatch = kThreads > 1 ? 64 / sizeof(Pick) : 1;
    constexpr int kSlotBatch = smaller(kBatch, 4);
    const auto inside = [=](Pick pick) {
      return static_cast<Position>(pick) - static_cast<Position>(begin) <
             static_cast<Position>(end - begin);
    };
    const IntVector row = p_.selected.row(request_.first_row + token_);
    const auto k = static_cast<int>(p_.selected.columns);
    Pick largest = -1;
    for (int first = thread; first < k; first += kBatch * kThreads) {
      const std::byte* batch = row.data + first * row.stride;
      Pick picks[kBatch];
      for (int i = 0; i < kBatch; ++i) {
        picks[i] = i * kThreads < k - first ? load<Pick>(batch + i * kThreads * row.stride) : -1;
      }
      for (const Pick pick : picks) largest = larger(largest, pick);
      for (int base = 0; base < kBatch; base += kSlotBatch) {
        if (begin >= request_.prefix) continue;
        FetchedInt slots[kSlotBatch];
        const auto cached = [&](int i) { return inside(picks[i]) && picks[i] < request_.prefix; };
        for (int i = 0; i < kSlotBatch; ++i) {
          if (cached(base + i)) slots[i] = request_.slots.fetch(picks[base + i]);
        }
        for (int i = 0; i < kSlotBatch; ++i) {
          if (cached(base + i) && !holds(slots[i].value())) picks[base + i] = -1;
        }
      }
      for (const Pick pick : picks) {
        if (inside(pick)) mark(pick);
      }
    }
    if (largest >= length_) faults_.report(Fault::kPosition, b_);
  }

  // `key` counts from the first new token.
  IXA_INLINE bool sees_in_tree(int depth, int64_t key) const {
    if (key < 0) return depth - key < p_.window;
    if (!p_.tree_mask.visible(b_, token_, key)) return false;
    return depth + 1 < p_.window || depth - p_.tree_mask.depth(b_, key) < p_.window;
  }

  IXA_INLINE bool holds(int64_t slot) const {
    return faults_.in_range(slot, p_.cache_slots, Fault::kSlot, b_);
  }

  const ExtendAttentionParams& p_;
  const ExtendRequest& request_;
  const Faults& faults_;
  int64_t b_;
  int token_;
  int64_t length_;
  int64_t begin_;  // The positions that the causal rule and the window leave.
  int64_t end_;
};

}  // namespace ixa
