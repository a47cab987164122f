// The operators that norm and rotate heads.
#include <indexattn/indexer.h>

#include "capi/caches.h"
#include "capi/operator.h"
#include "impl/core/error.h"
#include "impl/ops/index_key/params.h"
#include "impl/ops/index_query/params.h"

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
  rotation.hadamard = flag("hadamard", a.hadamard);
  choice("reserved", a.reserved, 1);
  if (rotation.cos_sin) {
    require(a.positions != nullptr, "positions: cos_sin needs it");
    require(a.rope != IXA_ROPE_UNSET, "rope: cos_sin needs it to be half or interleaved");
  } else {
    require(a.positions == nullptr, "positions: it needs cos_sin");
    require(a.rope == IXA_ROPE_UNSET, "rope: it needs cos_sin");
  }
  if (width.value % 2 != 0 || width.value > D.value) {
    fail(Status::kInvalidArgument, "cos_sin: expected an even width of at most D = %d, got %d",
         D.narrow(), width.narrow());
  }
  if (rotation.hadamard && (D.value & (D.value - 1)) != 0) {
    fail(Status::kInvalidArgument, "hadamard: expected D to be a power of two, got %d", D.narrow());
  }
  return rotation;
}

IndexKeyParams check_index_key(Signature& s, const ixa_index_key_args& a) {
  Size T = Size::rows("T"), D = Size::dim("D");
  const Tensor key = s.required("key", a.key, kFloats, {T, D});
  IndexKeyParams p;
  p.tokens = T.value;
  p.dim = D.narrow();
  p.key = key.rows();
  p.gamma = s.optional("gamma", a.gamma, kFloats, {D}).floats();
  p.beta = s.optional("beta", a.beta, kFloats, {D}).floats();
  p.eps = finite("eps", a.eps);
  p.rotation = check_rotation(s, a, T, D);
  p.slots = s.optional("slots", a.slots, kInts, {T}).ints();
  p.out = s.optional("out", a.out, key.alike(), {T, D}).out_rows();
  p.cache =
      index_cache<std::byte>(s.optional("cache", a.cache, kBytes), IXA_INDEX_FORMAT_FP8, p.dim);
  require(p.gamma || !p.beta, "beta: it needs gamma");
  require(p.out || p.cache, "outputs: expected out or cache");
  require(p.slots || !p.cache, "slots: cache needs it");
  require(p.cache || !p.slots, "slots: it needs cache");
  p.scale_format = scale_format(a.scale_format, a.cache != nullptr);
  return p;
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
  p.rotation = check_rotation(s, a, R, D);
  require((a.codes != nullptr) != (a.out != nullptr), "outputs: expected one of codes and out");
  p.scale_format = scale_format(a.scale_format, a.codes != nullptr);
  p.out = a.codes != nullptr ? s.required("codes", a.codes, kCodes, {R, Hi, D}).out_rows()
                             : s.required("out", a.out, query.alike(), {R, Hi, D}).out_rows();
  p.weights = s.optional("weights", a.weights, kFloat32, {R, Hi}).out_table<float>();
  return p;
}

}  // namespace
}  // namespace ixa::capi

IXA_DEFINE_OPERATOR(index_key, IXA_OPERATOR_INDEX_KEY)
IXA_DEFINE_OPERATOR(index_query, IXA_OPERATOR_INDEX_QUERY)
