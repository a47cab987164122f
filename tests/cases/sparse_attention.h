// sparse_attention and merge_attention.
#pragma once

#include "cases/caches.h"
#include "cases/softmax.h"

namespace ixa_test {

struct SparseShape {
  int64_t rows = 1;
  int64_t heads = 16;
  int64_t k = 2048;
  int64_t value_dim = 512;
  int64_t rope_dim = 64;
  Type type = kBf16;
  bool byte_cache = true;
  bool ragged = false;  // Random selected_lens, with padding before them and poison after.
  bool two_pieces = false;
  bool sinks = false;
  int cache_rank = 2;
  ixa_cache_format format = IXA_CACHE_FORMAT_FP8_BLOCKS;
  int64_t page_size = kKvPageSize;  // Of a byte cache that has pages.
  int64_t extra_k = 0;              // With a second pool.
  bool byte_extra = true;
  ixa_cache_format extra_format = IXA_CACHE_FORMAT_FP8_BLOCKS;
  int64_t kv_heads = 0;  // With separate values, for which a key has value_dim + rope_dim numbers.
  bool list_per_head = false;
};

struct SparseAttention : Case, AttentionOutputs {
  Tensor query, query_rope, cache, slots;
  double scale = 1;
  int64_t value_dim = 0;
  Tensor selected_lens;
  ixa_cache_format cache_format = IXA_CACHE_FORMAT_FP8_BLOCKS;
  bool pad_out_of_range = false, batch_invariant = false;
  Tensor extra_cache, extra_slots, extra_lens, value_cache;
  ixa_cache_format extra_cache_format = IXA_CACHE_FORMAT_FP8_BLOCKS;

  SparseAttention() = default;
  // With every output. Slot 0 and the last slot hold poison.
  SparseAttention(Maker& make, const SparseShape& shape);
  static SparseAttention random(Maker& make);
  // Rows [first, first + count) as a batch of their own.
  SparseAttention rows(int64_t first, int64_t count) const;
  void bind(Call& call) const override;
  Faults verify(const Outcome& outcome) const override;
};

// Options that require the tensor-core kernel for blocks of 16 heads, or for blocks of 64.
Options on_tiles_of(int heads, const Device& device, const SparseAttention& c);

struct MergeShape {
  int64_t parts = 2;
  int64_t rows = 1;
  int64_t heads = 16;
  int64_t value_dim = 512;
  Type type = kBf16;
  bool sinks = false;
};

struct Merge : Case, AttentionOutputs {
  Tensor outs, lses;

  Merge() = default;
  // Some parts have no key, and hold poison.
  Merge(Maker& make, const MergeShape& shape);
  static Merge random(Maker& make);
  void bind(Call& call) const override;
  Faults verify(const Outcome& outcome) const override;
};

}  // namespace ixa_test
