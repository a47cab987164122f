#include <indexattn/attention.h>

#include <cmath>

#include "capi/operator.h"
#include "impl/core/error.h"
#include "impl/ops/extend_attention/params.h"
#include "impl/ops/merge_attention/params.h"

namespace ixa::capi {
namespace {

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
  require(!p.selected || !p.tree_mask, "selected: it cannot be combined with tree_mask");
  require(!p.selected || !p.cross, "selected: it cannot be combined with cross");
  require(!p.tree_mask || !p.cross, "tree_mask: it cannot be combined with cross");
  require(!p.cross || p.window == 0, "window: it cannot be combined with cross");
  require(!p.cross || p.encoder_lens, "encoder_lens: cross needs it");
}

ExtendAttentionParams check_extend_attention(Signature& s, const ixa_extend_attention_args& a) {
  Size T = Size::context("T"), H = Size::heads("H"), Hkv = Size::heads("Hkv");
  Size D = Size::dim("D"), Dv = Size::dim("Dv"), B = Size::rows("B");
  Size slots = Size::any("slots"), N = Size::any("N"), C = Size::any("C"), k = Size::context("k");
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
  p.selected = s.optional("selected", a.selected, kInts, {T, k}).int_table();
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

IXA_DEFINE_OPERATOR(extend_attention, IXA_OPERATOR_EXTEND_ATTENTION)
IXA_DEFINE_OPERATOR(merge_attention, IXA_OPERATOR_MERGE_ATTENTION)
