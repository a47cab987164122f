#include <indexattn/attention.h>

#include <cmath>

#include "capi/operator.h"
#include "impl/core/error.h"
#include "impl/ops/extend_attention/params.h"
#include "impl/ops/kv_store/params.h"
#include "impl/ops/merge_attention/params.h"
#include "impl/ops/sparse_attention/params.h"

namespace ixa::capi {
namespace {

// `origin` tells a refusal which arguments gave the layout.
template <typename Byte>
KvCacheOf<Byte> kv_cache(const Tensor& cache, ixa_cache_format format, Fp8BlocksRow layout,
                         const char* origin) {
  choice("cache_format", format, 1);
  const bool quantised = cache.dtype() == DType::kFp8;
  const int width = quantised ? layout.bytes() : layout.latent_dim + layout.rope_dim;
  const bool one_head = cache.dims == 4 && (cache.shape[1] == 1 || cache.shape[2] == 1);
  if ((cache.dims != 2 && cache.dims != 3 && !one_head) || cache.shape[cache.dims - 1] != width) {
    fail(Status::kInvalidArgument,
         "cache: expected shape [slots, %d] or [pages, P, %d] for %s rows of %d + %d, got %s; %s",
         width, width, quantised ? "fp8_blocks" : "float", layout.latent_dim, layout.rope_dim,
         cache.shape_text().c_str(), origin);
  }
  cache.require_contiguous_rows();
  KvCacheOf<Byte> view = {cache.data, cache.count / width, cache.stride[0], 0, {}, cache.dtype()};
  const int within_page = one_head && cache.shape[1] == 1 ? 2 : 1;
  if (cache.dims > 2 && cache.shape[within_page] > 1) {
    view.page_size = Divisor::of(cache.shape[within_page]);
    view.row_stride = cache.stride[within_page];
    if (cache.shape[0] > 1)
      view.page_gap = cache.stride[0] - view.page_size.value * view.row_stride;
  }
  return view;
}

KvStoreParams check_kv_store(Signature& s, const ixa_kv_store_args& a) {
  Size T = Size::rows("T"), Dv = Size::dim("Dv"), Dr = {"Dr", 0, kMaxHeadDim};
  const Tensor latent = s.required("latent", a.latent, kFloats, {T, kOneHead, Dv});
  KvStoreParams p;
  p.tokens = T.value;
  p.latent = latent.rows();
  const Tensor rope_key = s.optional("rope_key", a.rope_key, latent.alike(), {T, kOneHead, Dr});
  if (Dr.value > 0) p.rope_key = rope_key.rows();
  Size::dim("Dv + Dr").fix("rope_key", Dv.value + Dr.value);
  p.layout = {Dv.narrow(), Dr.narrow()};
  p.slots = s.required("slots", a.slots, kInts, {T}).ints();
  const Tensor cache = s.required("cache", a.cache, kFloats | kBytes, {}, Place::kDeviceOrPinned);
  p.cache = kv_cache<std::byte>(cache, a.cache_format, p.layout,
                                rope_key ? "a row is latent, then rope_key"
                                         : "a row is latent alone, unless the part that RoPE has "
                                           "turned is passed apart, as rope_key");
  p.scale_format = scale_format(a.scale_format, p.cache.dtype == DType::kFp8);
  return p;
}

SparseAttentionParams check_sparse_attention(Signature& s, const ixa_sparse_attention_args& a) {
  Size R = Size::rows("R"), H = Size::heads("H"), D = Size::dim("D"), Dr = {"Dr", 0, kMaxHeadDim};
  Size k = Size::context("k"), Dv = Size::dim("value_dim").fix("value_dim", a.value_dim);
  const Tensor query = s.required("query", a.query, kFloats, {R, H, D});
  const Tensor query_rope = s.optional("query_rope", a.query_rope, query.alike(), {R, H, Dr});
  SparseAttentionParams p;
  p.rows = R.value;
  p.heads = H.narrow();
  p.query_dim = D.narrow();
  p.dim = Size::dim("D + Dr").fix("query_rope", D.value + Dr.value).narrow();
  p.value_dim = Dv.narrow();
  if (p.value_dim > p.dim) {
    fail(Status::kInvalidArgument, "value_dim: expected at most the query's %d, got %d", p.dim,
         p.value_dim);
  }
  p.query = query.rows();
  p.query_rope = query_rope.rows();
  if (Dr.value == 0) {
    p.query_dim = p.value_dim;
    p.query_rope = p.query;
    p.query_rope.data += int64_t{p.query_dim} * query.element_bytes;
  }
  p.cache = kv_cache<const std::byte>(s.required("cache", a.cache, query.alike() | kBytes),
                                      a.cache_format, p.layout(),
                                      "a row is as wide as the query, and splits at value_dim");
  p.slots = s.required("slots", a.slots, kInts, {R, k}).int_table();
  p.k = k.narrow();
  p.selected_lens = s.optional("selected_lens", a.selected_lens, kInts, {R}).ints();
  p.scale = finite("scale", a.scale);
  p.sinks = s.optional("sinks", a.sinks, kFloats, {H}).floats();
  p.pad_out_of_range = flag("pad_out_of_range", a.pad_out_of_range);
  p.batch_invariant = flag("batch_invariant", a.batch_invariant);
  choice("reserved", a.reserved, 1);
  p.out = s.required("out", a.out, query.alike(), {R, H, Dv}).out_rows();
  p.lse = s.optional("lse", a.lse, kFloat32, {R, H}).out_table<float>();
  p.max_logits = s.optional("max_logits", a.max_logits, kFloat32, {R, H}).out_table<float>();
  return p;
}

TreeMask check_tree_mask(Signature& s, const DLTensor* given, Size& B) {
  if (given == nullptr) return {};
  Size n = Size::context("n");
  if (given->ndim != 1) {
    const Tensor mask = s.required("tree_mask", given, kMask, {B, n, n});
    return {mask.data, n.value, {mask.stride[0], mask.stride[1], mask.stride[2]}};
  }
  const Tensor mask = s.required("tree_mask", given, kMask);
  const int64_t cells = mask.count / larger<int64_t>(B.value, 1);
  const int64_t side = std::llround(std::sqrt(static_cast<double>(cells)));
  if (B.value * side * side != mask.count) {
    fail(Status::kInvalidArgument,
         "tree_mask: expected shape [B, n, n] or [B * n * n] with B = %d, got %s", B.narrow(),
         mask.shape_text().c_str());
  }
  const int64_t step = mask.stride[0];
  return {mask.data, side, {side * side * step, side * step, step}};
}

void check_extend_options(const ExtendAttentionParams& p) {
  if (p.heads % p.kv_heads != 0) {
    fail(Status::kInvalidArgument, "query: expected H to be a multiple of Hkv = %d, got %d",
         p.kv_heads, p.heads);
  }
  require(p.key || p.cross, "key: it is required unless cross is set");
  require(!p.key == !p.value, "value: expected both key and value, or neither");
  require(!p.key_cache == !p.value_cache,
          "value_cache: expected both key_cache and value_cache, or neither");
  require(p.req_to_token || !p.key_cache, "req_to_token: key_cache needs it");
  require(p.logit_cap >= 0, "logit_cap: expected a positive cap, or 0 for none");
  require(!p.tree_mask || p.window == 0, "tree_mask: it cannot be combined with window");
  require(!p.tree_mask || !p.cross, "tree_mask: it cannot be combined with cross");
  require(!p.cross || p.window == 0, "window: it cannot be combined with cross");
  require(!p.cross || p.encoder_lens, "encoder_lens: cross needs it");
}

ExtendAttentionParams check_extend_attention(Signature& s, const ixa_extend_attention_args& a) {
  Size T = Size::context("T"), H = Size::heads("H"), Hkv = Size::heads("Hkv");
  Size D = Size::dim("D"), Dv = Size::dim("Dv"), B = Size::rows("B");
  Size slots = Size::any("slots"), N = Size::any("N"), C = Size::any("C");
  const Tensor query = s.required("query", a.query, kFloats, {T, H, D});
  const Dtypes floats = query.alike();
  ExtendAttentionParams p;
  p.query = query.rows();
  p.key = s.optional("key", a.key, floats, {T, Hkv, D}).rows();
  p.value = s.optional("value", a.value, floats, {T, Hkv, Dv}).rows();
  p.key_cache = s.optional("key_cache", a.key_cache, floats, {slots, Hkv, D}).rows();
  p.value_cache = s.optional("value_cache", a.value_cache, floats, {slots, Hkv, Dv}).rows();
  p.seq_lens = s.required("seq_lens", a.seq_lens, kInts, {B}).ints();
  p.extend_lens = s.required("extend_lens", a.extend_lens, kInts, {B}).ints();
  p.extend_starts = s.optional("extend_starts", a.extend_starts, kInts, {B}).ints();
  p.req_to_token = s.optional("req_to_token", a.req_to_token, kInts, {N, C}).int_table();
  p.request_ids = s.optional("request_ids", a.request_ids, kInts, {B}).ints();
  p.encoder_lens = s.optional("encoder_lens", a.encoder_lens, kInts, {B}).ints();
  p.tree_mask = check_tree_mask(s, a.tree_mask, B);
  p.sinks = s.optional("sinks", a.sinks, kFloats, {H}).floats();
  p.scale = finite("scale", a.scale);
  p.logit_cap = finite("logit_cap", a.logit_cap);
  p.window = smaller(bounded("window", a.window, 0, INT64_MAX), kInt32Max);
  p.cross = flag("cross", a.cross);
  p.batch_invariant = flag("batch_invariant", a.batch_invariant);
  p.out = s.required("out", a.out, floats, {T, H, Dv}).out_rows();
  p.lse = s.optional("lse", a.lse, kFloat32, {T, H}).out_table<float>();

  p.requests = B.value;
  p.tokens = T.value;
  p.heads = H.narrow();
  p.kv_heads = larger(Hkv.narrow(), 1);
  p.dim = D.narrow();
  p.value_dim = Dv.narrow();
  p.cache_slots = slots.value;
  check_extend_options(p);
  if (p.cross) p.key = p.value = {};
  if (!p.key_cache) p.req_to_token = {};
  return p;
}

MergeAttentionParams check_merge_attention(Signature& s, const ixa_merge_attention_args& a) {
  Size S = Size::rows("S"), R = Size::rows("R"), H = Size::heads("H"), Dv = Size::dim("Dv");
  const Tensor outs = s.required("outs", a.outs, kFloats, {S, R, H, Dv});
  MergeAttentionParams p;
  p.parts = S.value;
  p.rows = R.value;
  p.heads = H.narrow();
  p.value_dim = Dv.narrow();
  p.outs = outs.rows();
  p.lses = s.required("lses", a.lses, kFloat32, {S, R, H}).float_table();
  p.sinks = s.optional("sinks", a.sinks, kFloats, {H}).floats();
  p.out = s.required("out", a.out, outs.alike(), {R, H, Dv}).out_rows();
  p.lse = s.optional("lse", a.lse, kFloat32, {R, H}).out_table<float>();
  return p;
}

}  // namespace
}  // namespace ixa::capi

IXA_DEFINE_OPERATOR(kv_store, IXA_OPERATOR_KV_STORE)
IXA_DEFINE_OPERATOR(sparse_attention, IXA_OPERATOR_SPARSE_ATTENTION)
IXA_DEFINE_OPERATOR(extend_attention, IXA_OPERATOR_EXTEND_ATTENTION)
IXA_DEFINE_OPERATOR(merge_attention, IXA_OPERATOR_MERGE_ATTENTION)
