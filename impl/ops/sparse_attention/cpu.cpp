// A task is one row, a block of the heads that share a KV head, and a share of each pool's slots.
// It gathers the keys that the slots name into dense tiles, so padding costs nothing and is never
// read.
#include "impl/cpu/attention/partials.h"
#include "impl/cpu/runtime/threads.h"
#include "impl/ops/sparse_attention/params.h"

namespace ixa::cpu::IXA_TIER::sparse_attention {
namespace {

// Splitting a row costs each part a pass over the queries and the sums. A call with few rows pays
// that to reach kNeededTasks, and goes on to kWantedTasks while a part has many keys for its heads.
constexpr int64_t kNeededTasks = 16;
constexpr int64_t kWantedTasks = 64;
constexpr int kMinPartKeys = 128;
constexpr int kCheapPartKeysPerHead = 16;

struct Plan {
  AttentionShape shape;
  int block_heads = 0;
  int group_blocks = 0;  // Of one KV head.
  int head_blocks = 0;
  int parts = 1;
};

Plan plan_for(const SparseAttentionParams& p) {
  const bool quantised = p.pools[0].cache.format.quantised() || p.pools[1].cache.format.quantised();
  Plan plan = {{p.dim, p.value_dim, p.query.dtype, quantised, p.scale}};
  plan.block_heads = smaller(p.group_heads(), plan.shape.cached_rows());
  plan.group_blocks = ceil_div(p.group_heads(), plan.block_heads);
  plan.head_blocks = plan.group_blocks * p.kv_heads;
  if (p.batch_invariant) return plan;
  const auto parts_for = [&](int64_t tasks, int part_keys) {
    const auto parts = static_cast<int>(ceil_div(tasks, p.rows * plan.head_blocks));
    return smaller(parts, p.k() / larger(part_keys, kMinPartKeys));
  };
  plan.parts = larger(1, larger(parts_for(kNeededTasks, kMinPartKeys),
                                parts_for(kWantedTasks, kCheapPartKeysPerHead * plan.block_heads)));
  return plan;
}

Range entries_of_part(int selected, int part, int parts) {
  const int64_t length = round_up(ceil_div(selected, parts), kTileKeys);
  return {static_cast<int>(smaller<int64_t>(part * length, selected)),
          static_cast<int>(smaller<int64_t>((part + 1) * length, selected))};
}

// The entries of each pool's list that a task has yet to take.
struct KeySource {
  const SparseAttentionParams& p;
  const Faults& faults;
  int64_t row;
  int kv_head;
  Range entries[SparseAttentionParams::kPools] = {};

  // A tile's keys are of one pool. It is empty once all are taken.
  void gather(KeyTile& tile) {
    int count = 0;
    for (int i = 0; i < SparseAttentionParams::kPools && count == 0; ++i) {
      if (entries[i].size() <= 0) continue;  // An absent pool has no list to point into.
      const KeyPool& pool = p.pools[i];
      const IntVector slots = p.slots_of(pool, row, kv_head);
      tile.format = pool.cache.format.quantised() ? &pool.cache.format : nullptr;
      while (count < kTileKeys && entries[i].size() > 0) {
        const int64_t slot = slots[entries[i].begin++];
        if (!p.holds(pool, slot, row, faults)) continue;
        const StoredRow key = p.key_at(pool, slot, kv_head);
        tile.keys[count] = key.data;
        tile.scales[count] = key.scales;
        tile.values[count++] = p.value_at(pool, slot, kv_head);
      }
    }
    tile.present = keys_between(0, count);
    for (; count < kTileKeys; ++count) {
      tile.keys[count] = tile.scales[count] = tile.values[count] = kZeroRow;
    }
  }
};

void set_queries(const SparseAttentionParams& p, int64_t row, Range heads, Attention& attention) {
  const int bytes = size_of(p.query.dtype);
  std::byte joined[4 * kMaxHeadDim];
  for (int head = heads.begin; head < heads.end; ++head) {
    const std::byte* query = p.query.row(row, head);
    if (p.query_dim < p.dim) {
      memcpy(joined, query, p.query_dim * bytes);
      memcpy(joined + p.query_dim * bytes, p.query_rope.row(row, head),
             (p.dim - p.query_dim) * bytes);
      query = joined;
    }
    attention.set_query(0, head - heads.begin, query);
  }
}

void attend_part(KeySource& keys, Range heads, Attention& attention) {
  KeyTile tiles[2];
  keys.gather(tiles[0]);
  set_queries(keys.p, keys.row, heads, attention);
  for (int t = 0; tiles[t].present != 0; t ^= 1) {
    keys.gather(tiles[t ^ 1]);
    attention.attend(0, tiles[t], {&tiles[t].present, heads.size()}, tiles[t ^ 1]);
  }
}

// `finish` writes the head's out, given its sink.
template <typename Finish>
void write_head(const SparseAttentionParams& p, int64_t row, int head, const Finish& finish) {
  std::byte unwanted[4 * kMaxHeadDim];
  const RowSummary summary =
      finish(p.sinks.get(head, -kInfinity), p.out ? p.out.row(row, head) : unwanted);
  p.lse.row(row).set(head, summary.lse);
  p.max_logits.row(row).set(head, summary.max_logit);
}

}  // namespace

void run(const Call& call, const SparseAttentionParams& p) {
#if IXA_TIER_HAS(avx512_bf16)
  if (!is_exact_in_bf16(p.query.dtype)) return avx512::sparse_attention::run(call, p);
#endif
  const Plan plan = plan_for(p);
  const int parts = plan.parts;
  const int64_t queries = p.rows * p.heads;
  const Partials partials(parts > 1 ? queries * parts : 0, p.value_dim);

  const int64_t blocks = p.rows * plan.head_blocks;
  const double cycles =
      blocks * (p.k() + 1.0) * cycles_per_column(plan.block_heads, p.dim + p.value_dim);
  parallel_for(call.device, blocks * parts, cycles, [&](int64_t task) {
    const int part = static_cast<int>(task % parts);
    const int block = static_cast<int>(task / parts % plan.head_blocks);
    const int64_t row = task / parts / plan.head_blocks;
    const int kv_head = block / plan.group_blocks;
    const int first_head = kv_head * p.group_heads() + block % plan.group_blocks * plan.block_heads;
    const Range heads = {first_head,
                         smaller(first_head + plan.block_heads, (kv_head + 1) * p.group_heads())};
    KeySource keys = {p, call.faults, row, kv_head};
    for (int i = 0; i < SparseAttentionParams::kPools; ++i) {
      keys.entries[i] = entries_of_part(p.pools[i].selected(row, call.faults), part, parts);
    }
    Attention attention(plan.shape, 1, heads.size());
    attend_part(keys, heads, attention);
    for (int head = heads.begin; head < heads.end; ++head) {
      if (parts > 1) {
        partials.save((row * p.heads + head) * parts + part, attention, 0, head - first_head);
        continue;
      }
      write_head(p, row, head, [&](float sink, std::byte* out) {
        return attention.finish(0, head - first_head, sink, out, p.out.dtype);
      });
    }
  });

  if (parts == 1) return;
  parallel_for(call.device, queries, partials.merge_cycles(queries * parts), [&](int64_t query) {
    const int head = static_cast<int>(query % p.heads);
    write_head(p, query / p.heads, head, [&](float sink, std::byte* out) {
      return partials.merge(query * parts, parts, sink, out, p.out.dtype);
    });
  });
}

}  // namespace ixa::cpu::IXA_TIER::sparse_attention
