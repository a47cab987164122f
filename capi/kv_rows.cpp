// The operators that move rows into and out of a KV cache.
#include <indexattn/attention.h>

#include "capi/caches.h"
#include "capi/operator.h"
#include "impl/ops/kv_load/params.h"
#include "impl/ops/kv_store/params.h"

namespace ixa::capi {
namespace {

// The floats that a cache row is made from, or read into.
struct RowParts {
  Tensor latent;
  Tensor rope_key;  // Absent when Dr is 0.
  KvRow row;
};

template <typename Args>
RowParts check_row_parts(Signature& s, const Args& a, Size& T) {
  Size Dv = Size::dim("Dv"), Dr = {"Dr", 0, kMaxHeadDim};
  const Tensor latent = s.required("latent", a.latent, kFloats, {T, kOneHead, Dv});
  const Tensor rope_key = s.optional("rope_key", a.rope_key, latent.alike(), {T, kOneHead, Dr});
  Size::dim("Dv + Dr").fix("rope_key", Dv.value + Dr.value);
  const char* origin = rope_key ? "a row is latent, then rope_key"
                                : "a row is latent alone, unless the part that RoPE has turned is "
                                  "passed apart, as rope_key";
  return {latent, Dr.value > 0 ? rope_key : Tensor{}, {Dv.narrow(), Dr.narrow(), origin}};
}

KvStoreParams check_kv_store(Signature& s, const ixa_kv_store_args& a) {
  Size T = Size::rows("T");
  const RowParts parts = check_row_parts(s, a, T);
  KvStoreParams p;
  p.tokens = T.value;
  p.floats = {parts.latent.rows(), parts.rope_key.rows(), parts.row.latent_dim, parts.row.rope_dim};
  p.slots = s.required("slots", a.slots, kInts, {T}).ints();
  const Tensor cache = s.required("cache", a.cache, kFloats | kBytes, {}, Place::kDeviceOrPinned);
  p.cache = kv_cache<std::byte>(cache, "cache_format", a.cache_format, parts.row);
  p.scale_format = scale_format(a.scale_format, p.cache.format);
  return p;
}

KvLoadParams check_kv_load(Signature& s, const ixa_kv_load_args& a) {
  Size T = Size::rows("T");
  const Tensor cache = s.required("cache", a.cache, kFloats | kBytes, {}, Place::kDeviceOrPinned);
  KvLoadParams p;
  p.slots = s.required("slots", a.slots, kInts, {T}).ints();
  p.tokens = T.value;
  choice("reserved", a.reserved, 1);
  const RowParts parts = check_row_parts(s, a, T);
  p.floats = {parts.latent.out_rows(), parts.rope_key.out_rows(), parts.row.latent_dim,
              parts.row.rope_dim};
  p.cache = kv_cache<const std::byte>(cache, "cache_format", a.cache_format, parts.row);
  return p;
}

}  // namespace
}  // namespace ixa::capi

IXA_DEFINE_OPERATOR(kv_store, IXA_OPERATOR_KV_STORE)
IXA_DEFINE_OPERATOR(kv_load, IXA_OPERATOR_KV_LOAD)
