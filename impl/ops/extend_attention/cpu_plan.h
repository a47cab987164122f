// How a request's attention is cut into tasks: by new tokens, by KV heads and by keys.
#pragma once

#include "impl/cpu/attention/attention.h"
#include "impl/ops/extend_attention/params.h"

namespace ixa::cpu::IXA_TIER::extend_attention {

struct Positions {
  int64_t begin = 0;
  int64_t end = 0;
};

struct ExtendTask {
  Range tokens;
  Range kv_heads;
  Positions keys;
  int part = 0;
  // The tasks of one block of tokens are neighbours, and this is number `sibling` of them.
  int sibling = 0;
  int siblings = 1;
};

struct RequestPlan {
  int64_t number = 0;  // b
  ExtendRequest request;
  int block_tokens = 1;
  int block_kv_heads = 1;
  int parts = 1;  // With more than one, tasks leave Partials.
  int64_t first_task = 0;
  int64_t first_partial = 0;
  int64_t tokens_before = 0;  // Of the earlier requests.

  // Numbers the batch's tokens in the order of their tasks.
  IXA_INLINE int64_t ordinal_of(int token) const {
    return tokens_before + request.rows - 1 - token;
  }

  // The positions that any of `tokens` may see, before the tree mask and missing slots.
  IXA_INLINE Positions keys_of(const ExtendAttentionParams& p, Range tokens) const {
    const int64_t prefix = request.prefix;
    if (!request.has_new) return {0, prefix};
    return {prefix + p.first_key_seen(request, tokens.begin),
            prefix + (p.tree_mask ? request.rows : tokens.end)};
  }

  IXA_INLINE int64_t first_partial_of(const ExtendAttentionParams& p, int64_t token,
                                      int head) const {
    return first_partial + (token * p.heads + head) * parts;
  }
};

class ExtendPlan {
 public:
  ExtendPlan(const ExtendAttentionParams& p, const AttentionShape& shape, const Faults& faults);

  const RequestPlan& request(int64_t b) const { return requests_[b]; }
  const RequestPlan& owner(int64_t task) const;
  ExtendTask task(const RequestPlan& plan, int64_t task) const;

  int64_t tasks() const { return tasks_; }
  int64_t partials() const { return partials_; }
  int64_t tokens() const { return tokens_; }
  int64_t longest() const { return longest_; }  // The most positions of any request.
  double cycles() const { return cycles_; }

 private:
  const ExtendAttentionParams& p_;
  Scratch<RequestPlan> requests_;
  int64_t tasks_ = 0;
  int64_t partials_ = 0;
  int64_t tokens_ = 0;
  int64_t longest_ = 0;
  double cycles_ = 0;
};

}  // namespace ixa::cpu::IXA_TIER::extend_attention
