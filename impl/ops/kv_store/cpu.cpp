#include "impl/cpu/rows/encode.h"
#include "impl/cpu/runtime/threads.h"
#include "impl/ops/kv_store/params.h"

namespace ixa::cpu::IXA_TIER::kv_store {
namespace {

void store_floats(const KvStoreParams& p, int64_t token, std::byte* to) {
  const auto& [latent, rope_key, latent_dim, rope_dim] = p.floats;
  const DType dtype = p.cache.format.dtype();
  convert_row(latent.row(token), latent.dtype, latent_dim, to, dtype);
  if (!rope_key) return;
  convert_row(rope_key.row(token), latent.dtype, rope_dim, to + latent_dim * size_of(dtype), dtype);
}

void store_token(const KvStoreParams& p, int64_t token, const Faults& faults) {
  const OutStoredRow to = p.target(token, p.slots[token], faults);
  if (to.data == nullptr) return;
  if (!p.cache.format.quantised()) return store_floats(p, token, to.data);
  const auto& [latent, rope_key, latent_dim, rope_dim] = p.floats;
  FloatRow row;
  widen_row(latent.row(token), latent.dtype, latent_dim, row.numbers);
  if (rope_key) widen_row(rope_key.row(token), latent.dtype, rope_dim, row.numbers + latent_dim);
  encode_row(row, p.cache.format, p.scale_format, to);
}

}  // namespace

void run(const Call& call, const KvStoreParams& p) {
  parallel_for(call.device, p.tokens, p.tokens * (100.0 + p.floats.dims()),
               [&](int64_t token) { store_token(p, token, call.faults); });
}

}  // namespace ixa::cpu::IXA_TIER::kv_store
