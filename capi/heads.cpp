// The operators that norm and rotate heads.
#include <indexattn/rows.h>

#include "capi/caches.h"
#include "capi/operator.h"
#include "impl/core/error.h"
#include "impl/ops/index_key/params.h"
#include "impl/ops/index_query/params.h"
#include "impl/ops/norm_rope/params.h"

namespace ixa::capi {
namespace {

template <typename Args>
Rotation check_rotation(Signature& s, const Args& a, Size& rows, const Size& D) {
  Size max_position = Size::any("max_position"), width = Size::dim("2r");
  Rotation rotation;
  rotation.cos_sin = s.optional("cos_sin", a.cos_sin, kFloats, {max_position, width}).rows();
  rotation.positions = s.optional("positions", a.positions, kInts, {rows}).ints();
  rotation.max_position = max_position.value;
  rotation.pairs = width.narrow() / 2;
  rotation.interleaved = choice("rope", a.rope, 3) == IXA_ROPE_INTERLEAVED;
  if (flag("rope_last", a.rope_last)) rotation.first_dim = D.narrow() - width.narrow();
  if (rotation.cos_sin) {
    require(a.positions != nullptr, "positions: cos_sin needs it");
    require(a.rope != IXA_ROPE_UNSET, "rope: cos_sin needs it to be half or interleaved");
  } else {
    require(a.positions == nullptr, "positions: it needs cos_sin");
    require(a.rope == IXA_ROPE_UNSET, "rope: it needs cos_sin");
    require(a.rope_last == 0, "rope_last: it needs cos_sin");
  }
  if (width.value % 2 != 0 || width.value > D.value) {
    fail(Status::kInvalidArgument, "cos_sin: expected an even width of at most D = %d, got %d",
         D.narrow(), width.narrow());
  }
  return rotation;
}

template <typename Args>
Rotation check_index_rotation(Signature& s, const Args& a, Size& rows, const Size& D) {
  Rotation rotation = check_rotation(s, a, rows, D);
  rotation.hadamard = flag("hadamard", a.hadamard);
  choice("reserved", a.reserved, 1);
  if (rotation.hadamard && (D.value & (D.value - 1)) != 0) {
    fail(Status::kInvalidArgument, "hadamard: expected D to be a power of two, got %d", D.narrow());
  }
  return rotation;
}

template <typename Args>
Norm check_norm(Signature& s, const Args& a, Size& D) {
  Norm norm;
  norm.rms = flag("rms", a.rms);
  norm.gamma = s.optional("gamma", a.gamma, kFloats, {D}).floats();
  norm.eps = finite("eps", a.eps);
  return norm;
}

NormRopeParams check_norm_rope(Signature& s, const ixa_norm_rope_args& a) {
  Size R = Size::rows("R"), H = Size::heads("H"), D = Size::dim("D");
  const Shape without_heads = {R, D}, with_heads = {R, H, D};
  const Shape shape = a.input != nullptr && a.input->ndim == 2 ? without_heads : with_heads;
  const Tensor input = s.required("input", a.input, kFloats, shape);
  NormRopeParams p;
  p.rows = R.value;
  p.heads = larger(H.narrow(), 1);
  Size::rows("R * H").fix("input", p.rows * p.heads);
  p.dim = D.narrow();
  p.input = input.rows();
  p.norm = check_norm(s, a, D);
  require(p.norm.rms || !p.norm.gamma, "gamma: it needs rms");
  p.rotation = check_rotation(s, a, R, D);
  p.rotation.inverse = flag("inverse", a.inverse);
  require(p.rotation.cos_sin || !p.rotation.inverse, "inverse: it needs cos_sin");
  s.allow_in_place(input);
  p.out = s.required("out", a.out, kFloats, shape).out_rows();
  return p;
}

IndexKeyParams check_index_key(Signature& s, const ixa_index_key_args& a) {
  Size T = Size::rows("T"), D = Size::dim("D");
  const Tensor key = s.required("key", a.key, kFloats, {T, D});
  IndexKeyParams p;
  p.tokens = T.value;
  p.dim = D.narrow();
  p.key = key.rows();
  p.norm = check_norm(s, a, D);
  p.norm.beta = s.optional("beta", a.beta, kFloats, {D}).floats();
  p.rotation = check_index_rotation(s, a, T, D);
  choice("reserved2", a.reserved2, 1);
  p.slots = s.optional("slots", a.slots, kInts, {T}).ints();
  p.out = s.optional("out", a.out, key.alike(), {T, D}).out_rows();
  p.cache =
      index_cache<std::byte>(s.optional("cache", a.cache, kFloats | kBytes), a.index_format, p.dim);
  require(!p.norm.rms || !p.norm.beta, "beta: it goes with LayerNorm, not with rms");
  require(p.norm.gamma || !p.norm.beta, "beta: it needs gamma");
  require(p.out || p.cache, "outputs: expected out or cache");
  require(p.slots || !p.cache, "slots: cache needs it");
  require(p.cache || !p.slots, "slots: it needs cache");
  require(p.cache || a.index_format == IXA_INDEX_FORMAT_FP8, "index_format: it needs cache");
  p.scale_format = scale_format(a.scale_format, p.cache.format);
  return p;
}

void check_query_codes(Signature& s, const ixa_index_query_args& a, Size& R, Size& Hi,
                       IndexQueryParams& p) {
  p.format = index_format(a.index_format, p.dim);
  const bool fp4 = p.format.code == Code::kFp4;
  Size width = Size::any(fp4 ? "D / 2" : "D").fix("query", p.format.code_bytes());
  p.out = s.required("codes", a.codes, fp4 ? Elements{kUInt8} : kCodes, {R, Hi, width}).out_rows();
  if (p.format.scale == Scale::kF32) return;
  require(a.query_scales != nullptr, "query_scales: an mx index_format needs it");
  Size groups = Size::any("D / 32").fix("query", p.format.groups());
  p.scales = s.required("query_scales", a.query_scales, kUInt8, {R, Hi, groups}).out_rows();
}

IndexQueryParams check_index_query(Signature& s, const ixa_index_query_args& a) {
  Size R = Size::rows("R"), Hi = Size::heads("Hi"), D = Size::dim("D");
  const Tensor query = s.required("query", a.query, kFloats, {R, Hi, D});
  IndexQueryParams p;
  p.rows = R.value;
  p.heads = Hi.narrow();
  p.dim = D.narrow();
  p.query = query.rows();
  p.head_weights = s.required("head_weights", a.head_weights, kFloats, {R, Hi}).float_table();
  p.weight_scale = finite("weight_scale", a.weight_scale);
  p.rotation = check_index_rotation(s, a, R, D);
  require((a.codes != nullptr) != (a.out != nullptr), "outputs: expected one of codes and out");
  if (a.codes != nullptr) {
    check_query_codes(s, a, R, Hi, p);
  } else {
    require(a.index_format == IXA_INDEX_FORMAT_FP8, "index_format: it needs codes");
    p.format = Format::of(query.dtype(), p.dim);
    p.out = s.required("out", a.out, query.alike(), {R, Hi, D}).out_rows();
  }
  require(p.scales || a.query_scales == nullptr, "query_scales: it needs an mx index_format");
  p.scale_format = scale_format(a.scale_format, p.format);
  p.weights = s.optional("weights", a.weights, kFloat32, {R, Hi}).out_table<float>();
  return p;
}

}  // namespace
}  // namespace ixa::capi

IXA_DEFINE_OPERATOR(norm_rope, IXA_OPERATOR_NORM_ROPE)
IXA_DEFINE_OPERATOR(index_key, IXA_OPERATOR_INDEX_KEY)
IXA_DEFINE_OPERATOR(index_query, IXA_OPERATOR_INDEX_QUERY)
