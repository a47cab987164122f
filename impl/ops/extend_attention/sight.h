// Which positions a token sees, for the calls that need a bit mask. The mask then holds every rule,
// and its makers report every fault of a pick or a slot, so attention itself reports none.
#pragma once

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
    if (p_.selected) return walk_picks<kThreads>(begin, end, thread, mark);
    const int depth = p_.tree_mask.depth(b_, token_);
    for (int64_t position = begin + thread; position < end; position += kThreads) {
      if (sees_in_tree(depth, position - request_.prefix) && has_key(position)) mark(position);
    }
  }

 private:
  template <int kThreads, typename Mark>
  IXA_INLINE void walk_picks(int64_t begin, int64_t end, int thread, const Mark& mark) const {
    constexpr int kInFlight = kThreads > 1 ? 8 : 1;
    const IntVector picks = p_.selected.row(request_.first_row + token_);
    const auto k = static_cast<int>(p_.selected.columns);
    for (int first = thread; first < k; first += kInFlight * kThreads) {
      FetchedInt fetched[kInFlight];
      for (int i = 0; i < kInFlight; ++i) {
        const int at = first + i * kThreads;
        fetched[i] = at < k ? picks.fetch(at) : FetchedInt{-1, -1, picks.wide};
      }
      for (const FetchedInt& pick : fetched) {
        const int64_t position = pick.value();
        if (position >= begin && position < end) {
          if (has_key(position)) mark(position);
        } else if (position >= length_) {
          faults_.report(Fault::kPosition, b_);
        }
      }
    }
  }

  // `key` counts from the first new token.
  IXA_INLINE bool sees_in_tree(int depth, int64_t key) const {
    if (key < 0) return depth - key < p_.window;
    if (!p_.tree_mask.visible(b_, token_, key)) return false;
    return depth + 1 < p_.window || depth - p_.tree_mask.depth(b_, key) < p_.window;
  }

  IXA_INLINE bool has_key(int64_t position) const {
    return position >= request_.prefix ||
           faults_.in_range(request_.slots[position], p_.cache_slots, Fault::kSlot, b_);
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
