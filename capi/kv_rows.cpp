// The operators that move rows into and out of a KV cache.
#include <indexattn/attention.h>

#include "capi/caches.h"
#include "capi/operator.h"
#include "impl/ops/kv_store/params.h"

namespace ixa::capi {
namespace {

KvStoreParams check_kv_store(Signature& s, const ixa_kv_store_args& a) {
  Size T = Size::rows("T"), Dv = Size::dim("Dv"), Dr = {"Dr", 0, kMaxHeadDim};
  const Tensor latent = s.required("latent", a.latent, kFloats, {T, kOneHead, Dv});
  KvStoreParams p;
  p.tokens = T.value;
  p.latent = latent.rows();
  const Tensor rope_key = s.optional("rope_key", a.rope_key, latent.alike(), {T, kOneHead, Dr});
  if (Dr.value > 0) p.rope_key = rope_key.rows();
  Size::dim("Dv + Dr").fix("rope_key", Dv.value + Dr.value);
  p.latent_dim = Dv.narrow();
  p.rope_dim = Dr.narrow();
  p.slots = s.required("slots", a.slots, kInts, {T}).ints();
  const Tensor cache = s.required("cache", a.cache, kFloats | kBytes, {}, Place::kDeviceOrPinned);
  const char* origin = rope_key ? "a row is latent, then rope_key"
                                : "a row is latent alone, unless the part that RoPE has turned is "
                                  "passed apart, as rope_key";
  require(a.cache_format == IXA_CACHE_FORMAT_FP8_BLOCKS, "cache_format: expected fp8_blocks");
  p.cache = kv_cache<std::byte>(cache, "cache_format", a.cache_format,
                                {p.latent_dim, p.rope_dim, origin});
  p.scale_format = scale_format(a.scale_format, p.cache.format.quantised());
  return p;
}

}  // namespace
}  // namespace ixa::capi

IXA_DEFINE_OPERATOR(kv_store, IXA_OPERATOR_KV_STORE)
