// For each KV head of a task, the query rows are its tokens times the heads of the group, so they
// all share one packing of each tile. Tiles start at multiples of kTileKeys in the request's
// positions, whatever the task: a row's arithmetic does not depend on its neighbours.
#include "impl/cpu/attention/partials.h"
#include "impl/cpu/runtime/threads.h"
#include "impl/ops/extend_attention/cpu_bit_mask.h"

namespace ixa::cpu::IXA_TIER::extend_attention {
namespace {

class TaskRunner {
 public:
  TaskRunner(const ExtendAttentionParams& p, const AttentionShape& shape, const RequestPlan& plan,
             const ExtendTask& task, const BitMask* bit_mask, const Faults& faults)
      : p_(p),
        plan_(plan),
        task_(task),
        bit_mask_(bit_mask),
        faults_(faults),
        group_(p.heads / p.kv_heads),
        attention_(shape, task.kv_heads.size(), task.tokens.size() * group_),
        masks_(task.tokens.size()) {}

  // Goes tile by tile and, within a tile, head by head, always knowing the rows that come next.
  void attend() {
    for_each_query([&](int kv, int row, int token, int head) {
      prefetch_later_token(p_.query, token, head, p_.dim);
      attention_.set_query(kv, row, p_.query.row(plan_.request.first_row + token, head));
    });
    KeyTile tiles[2];
    int t = 0;
    int64_t first = find_keys(task_.keys.begin / kTileKeys * kTileKeys, tiles[t]);
    for (int64_t next = first; first < task_.keys.end; first = next) {
      for (int i = 0; i < task_.tokens.size(); ++i) {
        masks_[i] = tiles[t].present & visible_to(task_.tokens.begin + i, first);
      }
      for (int kv = 0; kv < task_.kv_heads.size(); ++kv, t ^= 1) {
        if (kv + 1 < task_.kv_heads.size()) {
          move_to_next_head(tiles[t], tiles[t ^ 1]);
        } else {
          next = find_keys(first + kTileKeys, tiles[t ^ 1]);
        }
        attention_.attend(kv, tiles[t], {masks_.data(), group_}, tiles[t ^ 1]);
      }
    }
  }

  void write(const Partials& partials) const {
    for_each_query([&](int kv, int row, int token, int head) {
      if (plan_.parts > 1) {
        return partials.save(plan_.first_partial_of(p_, token, head) + task_.part, attention_, kv,
                             row);
      }
      prefetch_later_token(p_.out, token, head, p_.value_dim);
      const int64_t out_row = plan_.request.first_row + token;
      const RowSummary summary = attention_.finish(kv, row, p_.sinks.get(head, -kInfinity),
                                                   p_.out.row(out_row, head), p_.out.dtype);
      p_.lse.row(out_row).set(head, summary.lse);
    });
  }

 private:
  // Calls body(attention_'s group, its row, the token, the head).
  template <typename Body>
  void for_each_query(const Body& body) const {
    for (int kv = 0; kv < task_.kv_heads.size(); ++kv) {
      const int first_head = (task_.kv_heads.begin + kv) * group_;
      for (int token = task_.tokens.begin, row = 0; token < task_.tokens.end; ++token) {
        for (int g = 0; g < group_; ++g) body(kv, row++, token, first_head + g);
      }
    }
  }

  // A task's heads are a short run in each token's row, which the processor cannot foresee.
  template <typename View>
  void prefetch_later_token(const View& view, int token, int head, int dim) const {
    constexpr int kLead = 3;
    if (token >= task_.tokens.end - kLead) return;
    const std::byte* row = view.row(plan_.request.first_row + token + kLead, head);
    for (int at = 0; at < dim * size_of(view.dtype); at += kCacheLine) prefetch(row, at);
  }

  // The keys from position `first` that any of the task's tokens may see.
  KeyMask wanted_keys(int64_t first) const {
    const KeyMask inside = keys_between(task_.keys.begin - first, task_.keys.end - first);
    if (bit_mask_ == nullptr || inside == 0) return inside;
    KeyMask seen = 0;
    for (int token = task_.tokens.begin; token < task_.tokens.end; ++token) {
      seen |= visible_to(token, first);
    }
    return inside & seen;
  }

  // Finds the next tile with a wanted key, from position `first` on, at the task's first KV head.
  // Returns where it starts.
  int64_t find_keys(int64_t first, KeyTile& tile) {
    while ((tile.present = wanted_keys(first)) == 0 && first < task_.keys.end) first += kTileKeys;
    const ExtendRequest request = plan_.request;
    const auto set = [&](int j, const Rows& keys, const Rows& values, int64_t row) {
      tile.keys[j] = keys.row(row, task_.kv_heads.begin);
      tile.values[j] = values.row(row, task_.kv_heads.begin);
      key_head_strides_[j] = keys.stride[1];
      value_head_strides_[j] = values.stride[1];
    };
    constexpr Rows kNone = {kZeroRow};
    for (int j = 0; j < kTileKeys; ++j) {
      const int64_t position = first + j;
      if ((tile.present >> j & 1) == 0) {
        set(j, kNone, kNone, 0);
      } else if (position >= request.prefix) {
        set(j, p_.key, p_.value, request.first_row + position - request.prefix);
      } else if (const int64_t slot = request.slots[position];
                 faults_.in_range(slot, p_.cache_slots, Fault::kSlot, plan_.number)) {
        set(j, p_.key_cache, p_.value_cache, slot);
      } else {
        set(j, kNone, kNone, 0);
        tile.present &= ~(KeyMask{1} << j);
      }
    }
    return first;
  }

  void move_to_next_head(const KeyTile& from, KeyTile& __restrict to) const {
    to.present = from.present;
    for (int j = 0; j < kTileKeys; ++j) {
      to.keys[j] = from.keys[j] + key_head_strides_[j];
      to.values[j] = from.values[j] + value_head_strides_[j];
    }
  }

  KeyMask visible_to(int token, int64_t first) const {
    if (bit_mask_ != nullptr) return bit_mask_->row(plan_, token)[first / kTileKeys];
    const Positions span = plan_.keys_of(p_, {token, token + 1});
    KeyMask mask = keys_between(span.begin - first, span.end - first);
    if (!p_.tree_mask) return mask;
    const int64_t prefix = plan_.request.prefix;
    for (int64_t at = larger(first, prefix); at < smaller(first + kTileKeys, span.end); ++at) {
      if (!p_.tree_mask.visible(plan_.number, token, at - prefix)) {
        mask &= ~(KeyMask{1} << (at - first));
      }
    }
    return mask;
  }

  const ExtendAttentionParams& p_;
  const RequestPlan& plan_;
  const ExtendTask& task_;
  const BitMask* bit_mask_;  // Null unless the call needs one.
  const Faults& faults_;
  int group_;
  Attention attention_;
  Scratch<KeyMask> masks_;  // Of each token.
  int64_t key_head_strides_[kTileKeys];
  int64_t value_head_strides_[kTileKeys];
};

// Such a call is bound by memory, which the vector units read in place while tiles need packing.
[[maybe_unused]] bool is_all_direct(const ExtendAttentionParams& p) {
  for (int64_t b = 0; b < p.requests; ++b) {
    if (p.packed_rows(b) * (p.heads / p.kv_heads) > kDirectRows) return false;
  }
  return !p.batch_invariant;
}

void merge_head(const ExtendAttentionParams& p, const RequestPlan& plan, const Partials& partials,
                int head) {
  for (int token = 0; plan.parts > 1 && token < plan.request.rows; ++token) {
    const int64_t row = plan.request.first_row + token;
    const RowSummary summary =
        partials.merge(plan.first_partial_of(p, token, head), plan.parts,
                       p.sinks.get(head, -kInfinity), p.out.row(row, head), p.out.dtype);
    p.lse.row(row).set(head, summary.lse);
  }
}

}  // namespace

void run(const Call& call, const ExtendAttentionParams& p) {
#if IXA_TIER_HAS(avx512_bf16)
  if (!is_exact_in_bf16(p.query.dtype) || is_all_direct(p))
    return avx512::extend_attention::run(call, p);
#endif
  const AttentionShape shape = {p.dim,   p.value_dim, p.query.dtype,    false,
                                p.scale, p.logit_cap, p.batch_invariant};
  const ExtendPlan plan(p, shape, call.faults);
  const Partials partials(plan.partials(), p.value_dim);
  const auto attend = [&](int64_t first, int64_t end, const BitMask* bit_mask) {
    const double share = static_cast<double>(end - first) / larger<int64_t>(plan.tasks(), 1);
    parallel_for(call.device, end - first, share * plan.cycles(), [&](int64_t i) {
      const RequestPlan& owner = plan.owner(first + i);
      const ExtendTask task = plan.task(owner, first + i);
      TaskRunner runner(p, shape, owner, task, bit_mask, call.faults);
      runner.attend();
      runner.write(partials);
    });
  };
  if (p.needs_bit_mask()) {
    BitMask bit_mask(p, plan);
    const double cycles = 4.0 * plan.tokens() * (p.selected ? p.selected.columns : plan.longest());
    for (int64_t first = 0, end = 0; first < plan.tasks(); first = end) {
      end = bit_mask.start_wave(first);
      parallel_for(call.device, end - first, cycles * (end - first) / plan.tasks(), [&](int64_t i) {
        const RequestPlan& owner = plan.owner(first + i);
        bit_mask.fill(owner, plan.task(owner, first + i), call.faults);
      });
      attend(first, end, &bit_mask);
    }
  } else {
    attend(0, plan.tasks(), nullptr);
  }
  if (plan.partials() == 0) return;
  parallel_for(call.device, p.requests * p.heads, partials.merge_cycles(plan.partials()),
               [&](int64_t i) {
                 merge_head(p, plan.request(i / p.heads), partials, static_cast<int>(i % p.heads));
               });
}

}  // namespace ixa::cpu::IXA_TIER::extend_attention
