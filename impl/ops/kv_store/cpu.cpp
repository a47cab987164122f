#include "impl/cpu/rows/rows.h"
#include "impl/cpu/runtime/threads.h"
#include "impl/ops/kv_store/params.h"

namespace ixa::cpu::IXA_TIER::kv_store {
namespace {

void convert_row(const Rows& from, int64_t token, int count, std::byte* to, DType dtype) {
  if (from.dtype == dtype) {
    memcpy(to, from.row(token), count * size_of(dtype));
    return;
  }
  FloatRow row;
  widen_row(from.row(token), from.dtype, count, row.numbers);
  narrow_row(row.numbers, 1, count, to, dtype);
}

void store_quantised(const KvStoreParams& p, int64_t token, std::byte* to) {
  const Format& format = p.cache.format;
  FloatRow row;
  widen_row(p.latent.row(token), p.latent.dtype, p.latent_dim, row.numbers);
  for (int group = 0; group < format.groups(); ++group) {
    const int first = group * format.group;
    const int count = smaller(format.group, p.latent_dim - first);
    store(to + format.code_bytes() + 4 * group,
          quantise_group(row.numbers + first, count, p.scale_format, to + first));
  }
  if (!p.rope_key) return;
  convert_row(p.rope_key, token, p.rope_dim, to + format.plain_offset(), DType::kBF16);
}

void store_floats(const KvStoreParams& p, int64_t token, std::byte* to) {
  const DType dtype = p.cache.format.dtype();
  const int latent_dim = p.latent_dim, rope_dim = p.rope_dim;
  convert_row(p.latent, token, latent_dim, to, dtype);
  if (p.rope_key) convert_row(p.rope_key, token, rope_dim, to + latent_dim * size_of(dtype), dtype);
}

}  // namespace

void run(const Call& call, const KvStoreParams& p) {
  parallel_for(call.device, p.tokens, p.tokens * (100.0 + p.cache.format.bytes()),
               [&](int64_t token) {
                 std::byte* to = p.target(token, call.faults);
                 if (to == nullptr) return;
                 (p.cache.format.quantised() ? store_quantised : store_floats)(p, token, to);
               });
}

}  // namespace ixa::cpu::IXA_TIER::kv_store
