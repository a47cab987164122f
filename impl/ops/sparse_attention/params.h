#pragma once

#include "impl/core/views.h"
#include "impl/formats/caches.h"
#include "impl/ops/dispatch.h"

namespace ixa {

// A cache, and the list of its slots that each row attends to. An absent pool has k = 0.
struct KeyPool {
  KvCache cache;  // Floats of the query's dtype, or any quantised format.
  IntTable slots;
  IntVector lens;
  int k = 0;

  // The entries of the row's list that count.
  IXA_INLINE int selected(int64_t row, const Faults& faults) const {
    return static_cast<int>(faults.cut(lens.get(row, k), k, row));
  }
};

struct SparseAttentionParams {
  static constexpr Tier kTopCpuTier = Tier::kAmx;
  static constexpr int kPools = 2;

  int64_t rows = 0;   // R
  int heads = 0;      // H
  int dim = 0;        // Of a key, and of both pieces of a query together.
  int query_dim = 0;  // Of the first piece.
  int value_dim = 0;  // At most `dim`, unless the values are separate.
  Rows query;
  Rows query_rope;  // Numbers query_dim..dim; when not passed, it points at them within `query`.
  KeyPool pools[kPools];

  // With separate values there is one pool of floats, and its views are those of KV head 0.
  KvCache values;
  int kv_heads = 1;
  int64_t key_head_stride = 0;
  int64_t value_head_stride = 0;
  int64_t slots_head_stride = 0;  // 0 when the KV heads share a list.

  float scale = 0;
  FloatVector sinks;
  bool pad_out_of_range = false;
  bool batch_invariant = false;

  OutRows out;  // Absent when only the statistics are wanted.
  OutTable<float> lse;
  OutTable<float> max_logits;

  bool empty() const { return rows == 0; }
  IXA_INLINE int k() const { return pools[0].k + pools[1].k; }
  // The query heads that share a KV head.
  IXA_INLINE int group_heads() const { return heads / kv_heads; }

  IXA_INLINE IntVector slots_of(const KeyPool& pool, int64_t row, int kv_head) const {
    IntVector slots = pool.slots.row(row);
    slots.data += kv_head * slots_head_stride;
    return slots;
  }

  // Whether an entry that counts names a key.
  IXA_INLINE bool holds(const KeyPool& pool, int64_t slot, int64_t row,
                        const Faults& faults) const {
    if (slot >= pool.cache.slots && !pad_out_of_range) faults.report(Fault::kSlot, row);
    return slot >= 0 && slot < pool.cache.slots;
  }

  IXA_INLINE StoredRow key_at(const KeyPool& pool, int64_t slot, int kv_head) const {
    return {pool.cache.row(slot) + kv_head * key_head_stride, pool.cache.scales(slot)};
  }
  IXA_INLINE const std::byte* value_at(const KeyPool& pool, int64_t slot, int kv_head) const {
    return values ? values.row(slot) + kv_head * value_head_stride : pool.cache.row(slot);
  }

  // Where number `i` of a query lies.
  IXA_INLINE const std::byte* query_at(int64_t row, int head, int64_t i) const {
    const int bytes = size_of(query.dtype);
    return i < query_dim ? query.row(row, head) + i * bytes
                         : query_rope.row(row, head) + (i - query_dim) * bytes;
  }
};

IXA_DECLARE_KERNELS(sparse_attention, SparseAttentionParams)

}  // namespace ixa
