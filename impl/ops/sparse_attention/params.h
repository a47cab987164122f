#pragma once

#include "impl/core/views.h"
#include "impl/formats/caches.h"
#include "impl/ops/dispatch.h"

namespace ixa {

struct SparseAttentionParams {
  static constexpr Tier kTopCpuTier = Tier::kAmx;

  int64_t rows = 0;   // R
  int heads = 0;      // H
  int dim = 0;        // Of a key, and of both pieces of a query together.
  int query_dim = 0;  // Of the first piece.
  int value_dim = 0;  // At most `dim`.
  int k = 0;
  Rows query;
  Rows query_rope;  // Numbers query_dim..dim; when not passed, it points at them within `query`.
  KvCache cache;    // Of the query's dtype, or quantised as layout().
  IntTable slots;
  IntVector selected_lens;
  float scale = 0;
  FloatVector sinks;
  bool pad_out_of_range = false;
  bool batch_invariant = false;

  OutRows out;
  OutTable<float> lse;
  OutTable<float> max_logits;

  bool empty() const { return rows == 0; }
  IXA_INLINE Fp8BlocksRow layout() const { return {value_dim, dim - value_dim}; }

  // The entries of the row's slots that count.
  IXA_INLINE int selected(int64_t row, const Faults& faults) const {
    return static_cast<int>(faults.cut(selected_lens.get(row, k), k, row));
  }

  // Whether one of those entries names a key.
  IXA_INLINE bool holds(int64_t slot, int64_t row, const Faults& faults) const {
    if (slot >= cache.slots && !pad_out_of_range) faults.report(Fault::kSlot, row);
    return slot >= 0 && slot < cache.slots;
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
