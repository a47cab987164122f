#include <indexattn/attention.h>

#include "capi/caches.h"
#include "capi/operator.h"
#include "impl/core/error.h"
#include "impl/ops/sparse_attention/params.h"

namespace ixa::capi {
namespace {

using Args = ixa_sparse_attention_args;

struct Sizes {
  Size R = Size::rows("R");
  Size H = Size::heads("H");
  Size Hkv = Size::heads("Hkv");
  Size Dv = Size::dim("value_dim");
};

Tensor check_query(Signature& s, const Args& a, Sizes& z, SparseAttentionParams& p) {
  Size D = Size::dim("D"), Dr = {"Dr", 0, kMaxHeadDim};
  z.Dv.fix("value_dim", a.value_dim);
  const Tensor query = s.required("query", a.query, kFloats, {z.R, z.H, D});
  const Tensor query_rope = s.optional("query_rope", a.query_rope, query.alike(), {z.R, z.H, Dr});
  p.rows = z.R.value;
  p.heads = z.H.narrow();
  p.query_dim = D.narrow();
  p.dim = Size::dim("D + Dr").fix("query_rope", D.value + Dr.value).narrow();
  p.value_dim = z.Dv.narrow();
  if (p.value_dim > p.dim && a.value_cache == nullptr) {
    fail(Status::kInvalidArgument, "value_dim: expected at most the query's %d, got %d", p.dim,
         p.value_dim);
  }
  p.query = query.rows();
  p.query_rope = Dr.value > 0 ? query_rope.rows() : p.query;
  if (Dr.value == 0) {
    p.query_dim = smaller(p.value_dim, p.dim);
    p.query_rope.data += int64_t{p.query_dim} * query.element_bytes;
  }
  return query;
}

// Rows that are keys, and whose first numbers are values.
KvCache check_rows(Signature& s, const char* name, const DLTensor* cache, const char* format_name,
                   ixa_cache_format format, Dtypes floats, const SparseAttentionParams& p) {
  const Tensor rows = s.optional(name, cache, floats | kBytes);
  return kv_cache<const std::byte>(
      rows, format_name, format,
      {p.value_dim, p.dim - p.value_dim, "a row is as wide as the query, and splits at value_dim"});
}

void check_separate_values(Signature& s, const Args& a, Dtypes floats, Sizes& z,
                           SparseAttentionParams& p) {
  require(a.extra_cache == nullptr, "value_cache: it cannot be combined with extra_cache");
  require(a.cache_format == 0, "cache_format: with value_cache, both caches are floats");
  Size pages = Size::any("pages"), P = Size::context("P"), D = Size::dim("D").fix("query", p.dim);
  const auto by_head = [&](const char* name, const DLTensor* cache, Size& dim) {
    return a.cache->ndim == 3 ? s.required(name, cache, floats, {pages, z.Hkv, dim})
                              : s.required(name, cache, floats, {pages, P, z.Hkv, dim});
  };
  const Tensor keys = by_head("cache", a.cache, D);
  const Tensor values = by_head("value_cache", a.value_cache, z.Dv);
  p.pools[0].cache = first_head(keys);
  p.values = first_head(values);
  p.kv_heads = z.Hkv.narrow();
  p.key_head_stride = keys.stride[keys.dims - 2];
  p.value_head_stride = values.stride[values.dims - 2];
  if (p.heads % p.kv_heads != 0) {
    fail(Status::kInvalidArgument, "query: expected H to be a multiple of Hkv = %d, got %d",
         p.kv_heads, p.heads);
  }
}

void check_slots(Signature& s, const Args& a, Sizes& z, SparseAttentionParams& p) {
  Size k = Size::context("k");
  KeyPool& pool = p.pools[0];
  if (p.values && a.slots != nullptr && a.slots->ndim == 3) {
    const Tensor lists = s.required("slots", a.slots, kInts, {z.R, z.Hkv, k});
    pool.slots = {lists.data,      z.R.value,       k.value,
                  lists.stride[0], lists.stride[2], lists.element == kInt64};
    p.slots_head_stride = lists.stride[1];
  } else {
    pool.slots = s.required("slots", a.slots, kInts, {z.R, k}).int_table();
  }
  pool.k = k.narrow();
  pool.lens = s.optional("selected_lens", a.selected_lens, kInts, {z.R}).ints();
}

void check_second_pool(Signature& s, const Args& a, Dtypes floats, Sizes& z,
                       SparseAttentionParams& p) {
  Size k = Size::context("k'");
  KeyPool& pool = p.pools[1];
  pool.cache = check_rows(s, "extra_cache", a.extra_cache, "extra_cache_format",
                          a.extra_cache_format, floats, p);
  pool.slots = s.optional("extra_slots", a.extra_slots, kInts, {z.R, k}).int_table();
  pool.lens = s.optional("extra_lens", a.extra_lens, kInts, {z.R}).ints();
  pool.k = k.narrow();
  require(pool.slots || !pool.cache, "extra_slots: extra_cache needs it");
  require(pool.cache || !pool.slots, "extra_slots: it needs extra_cache");
  require(pool.cache || !pool.lens, "extra_lens: it needs extra_cache");
  Size::context("k + k'").fix("extra_slots", p.pools[0].k + k.value);
}

SparseAttentionParams check_sparse_attention(Signature& s, const Args& a) {
  Sizes z;
  SparseAttentionParams p;
  const Dtypes floats = check_query(s, a, z, p).alike();
  if (a.cache == nullptr) s.required("cache", a.cache, floats);
  if (a.value_cache != nullptr) {
    check_separate_values(s, a, floats, z, p);
  } else {
    p.pools[0].cache = check_rows(s, "cache", a.cache, "cache_format", a.cache_format, floats, p);
  }
  check_slots(s, a, z, p);
  check_second_pool(s, a, floats, z, p);
  p.scale = finite("scale", a.scale);
  p.sinks = s.optional("sinks", a.sinks, kFloats, {z.H}).floats();
  p.pad_out_of_range = flag("pad_out_of_range", a.pad_out_of_range);
  p.batch_invariant = flag("batch_invariant", a.batch_invariant);
  choice("reserved", a.reserved, 1);
  choice("reserved2", a.reserved2, 1);
  require(a.out != nullptr || a.lse != nullptr, "out: it is required unless lse is passed");
  p.out = s.optional("out", a.out, floats, {z.R, z.H, z.Dv}).out_rows();
  p.lse = s.optional("lse", a.lse, kFloat32, {z.R, z.H}).out_table<float>();
  p.max_logits = s.optional("max_logits", a.max_logits, kFloat32, {z.R, z.H}).out_table<float>();
  return p;
}

}  // namespace
}  // namespace ixa::capi

IXA_DEFINE_OPERATOR(sparse_attention, IXA_OPERATOR_SPARSE_ATTENTION)
