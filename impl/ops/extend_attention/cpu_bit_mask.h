// The bit masks of a wave of tasks. All heads share a token's mask, so it is made once.
#pragma once

#include "impl/ops/extend_attention/cpu_plan.h"
#include "impl/ops/extend_attention/sight.h"

namespace ixa::cpu::IXA_TIER::extend_attention {

class BitMask {
 public:
  BitMask(const ExtendAttentionParams& p, const ExtendPlan& plan)
      : p_(p),
        plan_(plan),
        stride_(ceil_div(larger<int64_t>(plan.longest(), 1), kTileKeys)),
        capacity_(smaller(plan.tokens(), larger<int64_t>(kWaveBytes / sizeof(KeyMask) / stride_,
                                                         plan.request(0).block_tokens))),
        masks_(capacity_ * stride_) {}

  // Starts a wave at `task`, the first of its block of tokens. Returns the task after its last.
  int64_t start_wave(int64_t task) {
    for (const int64_t first = task; task < plan_.tasks();) {
      const RequestPlan& owner = plan_.owner(task);
      const ExtendTask block = plan_.task(owner, task);
      if (task == first) first_ordinal_ = owner.ordinal_of(block.tokens.end - 1);
      if (owner.ordinal_of(block.tokens.begin) - first_ordinal_ >= capacity_) break;
      task += block.siblings;
    }
    return task;
  }

  // Makes this task's share of the masks of its tokens.
  void fill(const RequestPlan& owner, const ExtendTask& task, const Faults& faults) const {
    if (!owner.request.has_new) return;
    const Positions span = owner.keys_of(p_, task.tokens);
    const int64_t first_tile = span.begin / kTileKeys;
    const int64_t tiles = ceil_div(span.end, kTileKeys) - first_tile;
    for (int token = task.tokens.begin + task.sibling; token < task.tokens.end;
         token += task.siblings) {
      KeyMask* masks = row(owner, token);
      memset(masks + first_tile, 0, tiles * sizeof(KeyMask));
      auto* bytes = reinterpret_cast<unsigned char*>(masks);
      Sight(p_, owner.request, owner.number, token, faults)
          .for_each_seen<1>(span.begin, span.end, 0,
                            [&](uint64_t position) { bytes[position / 8] |= 1U << position % 8; });
    }
  }

  // A token's mask for each tile of its block's keys.
  KeyMask* row(const RequestPlan& owner, int token) const {
    return masks_.data() + (owner.ordinal_of(token) - first_ordinal_) * stride_;
  }

 private:
  static constexpr int64_t kWaveBytes = 16 << 20;

  const ExtendAttentionParams& p_;
  const ExtendPlan& plan_;
  int64_t stride_;
  int64_t capacity_;  // In tokens.
  Scratch<KeyMask> masks_;
  int64_t first_ordinal_ = 0;
};

}  // namespace ixa::cpu::IXA_TIER::extend_attention
