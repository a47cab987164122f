#include "impl/ops/extend_attention/cpu_plan.h"

#include "impl/cpu/runtime/threads.h"

namespace ixa::cpu::IXA_TIER::extend_attention {
namespace {

// Enough tasks to even out on a large machine. One long request alone reaches it.
constexpr int64_t kWantedTasks = 64;
// Every task packs its own keys, which a block of fewer query rows would not repay.
constexpr int kMinBlockRows = 128;
// A part of the keys must outweigh the saving and merging of its results.
constexpr int64_t kMinPartKeys = 512;
constexpr int64_t kPartKeysPerRow = 8;
// A token's KV heads share pages of memory, so a decode task takes this much of them together.
constexpr int kWantedRunBytes = 2048;

int block_tokens_for(const ExtendAttentionParams& p, const AttentionShape& shape) {
  int64_t rows = shape.cached_rows();
  if (!p.batch_invariant) {
    rows = smaller(rows, larger<int64_t>(p.tokens * p.heads / kWantedTasks, kMinBlockRows));
  }
  // A power of two, so that blocks and tiles of keys start together.
  const auto tokens = static_cast<int>(larger<int64_t>(rows / (p.heads / p.kv_heads), 1));
  return 1 << (31 - __builtin_clz(tokens));
}

int decode_kv_heads_for(const ExtendAttentionParams& p) {
  const int key_bytes = p.dim * size_of(p.query.dtype);
  return smaller(p.kv_heads, ceil_div(kWantedRunBytes, larger(key_bytes, kCacheLine)));
}

}  // namespace

ExtendPlan::ExtendPlan(const ExtendAttentionParams& p, const AttentionShape& shape,
                       const Faults& faults)
    : p_(p), requests_(p.requests) {
  const int group = p.heads / p.kv_heads;
  const int block_tokens = block_tokens_for(p, shape);
  const int decode_kv_heads = decode_kv_heads_for(p);
  int64_t packed_start = 0;
  for (int64_t b = 0; b < p.requests; ++b) {
    RequestPlan& plan = requests_[b] = {b, p.request(b, packed_start, faults), block_tokens};
    packed_start += p.packed_rows(b);
    plan.first_task = tasks_;
    plan.first_partial = partials_;
    plan.tokens_before = tokens_;
    const int64_t tokens = plan.request.rows;
    if (tokens == 0) continue;
    tokens_ += tokens;
    longest_ = larger(longest_, plan.request.prefix + tokens);

    const Positions span = plan.keys_of(p, {0, plan.request.rows});
    const int64_t keys = span.end - span.begin;
    const int64_t block_rows = smaller<int64_t>(tokens, block_tokens) * group;
    if (block_rows <= kBlockRows / 2 && keys >= kMinPartKeys) plan.block_kv_heads = decode_kv_heads;
    const int64_t blocks =
        ceil_div(tokens, block_tokens) * ceil_div(p.kv_heads, plan.block_kv_heads);
    if (!p.batch_invariant) {
      const int64_t affordable = keys / larger(kMinPartKeys, kPartKeysPerRow * block_rows);
      plan.parts = static_cast<int>(larger<int64_t>(1, smaller(kWantedTasks / blocks, affordable)));
    }
    // Too few keys to split: then the heads must supply the tasks.
    if (p.requests * plan.parts < kWantedTasks / 2) plan.block_kv_heads = 1;

    tasks_ +=
        ceil_div(tokens, block_tokens) * ceil_div(p.kv_heads, plan.block_kv_heads) * plan.parts;
    if (plan.parts > 1) partials_ += tokens * p.heads * plan.parts;
    cycles_ += (keys + 16.0) * p.kv_heads * cycles_per_column(tokens * group, p.dim + p.value_dim);
  }
}

const RequestPlan& ExtendPlan::owner(int64_t task) const {
  return owner_of(task, requests_.data(), p_.requests);
}

ExtendTask ExtendPlan::task(const RequestPlan& plan, int64_t task) const {
  const int64_t number = task - plan.first_task;
  const int head_blocks = ceil_div(p_.kv_heads, plan.block_kv_heads);
  const int first_head = static_cast<int>(number % head_blocks) * plan.block_kv_heads;
  const int part = static_cast<int>(number / head_blocks % plan.parts);
  // Later tokens see more keys, so they go first and the small tasks fill the gaps at the end.
  const int64_t block =
      (plan.request.rows - 1) / plan.block_tokens - number / head_blocks / plan.parts;
  const auto first_token = static_cast<int>(block * plan.block_tokens);
  const Range tokens = {first_token,
                        first_token + smaller(plan.block_tokens, plan.request.rows - first_token)};

  const int siblings = head_blocks * plan.parts;
  const Positions span = plan.keys_of(p_, tokens);
  const int64_t first_tile = span.begin / kTileKeys;
  const int64_t tiles = ceil_div(span.end, kTileKeys) - first_tile;
  const auto boundary = [&](int64_t i) {
    return (first_tile + tiles * i / plan.parts) * kTileKeys;
  };
  return {tokens,
          {first_head, smaller(first_head + plan.block_kv_heads, p_.kv_heads)},
          {larger(boundary(part), span.begin), smaller(boundary(part + 1), span.end)},
          part,
          static_cast<int>(number % siblings),
          siblings};
}

}  // namespace ixa::cpu::IXA_TIER::extend_attention
