#include "cases/kv_store.h"

#include <algorithm>
#include <cmath>

namespace ixa_test {
namespace {

void require_converted(const std::string& where, Type type, const uint8_t* got,
                       const Reals& numbers) {
  for (int64_t i = 0; i < length(numbers); ++i) {
    const double stored = load(type, got + i * size_of(type));
    if (is_close(stored, rounded(type, numbers[i]), 0)) continue;
    fail("number ", i, " of ", where, " is ", stored, ", expected ", rounded(type, numbers[i]));
  }
}

void require_row(const KvStore& c, int64_t token, const uint8_t* got, CodeCheck& check) {
  const std::string where = text("token ", token);
  const Reals latent = c.latent[token].reals();
  const Reals rope = c.rope_key ? c.rope_key[token].reals() : Reals();
  const Type type = c.cache.type;
  if (size_of(type) > 1) {
    require_converted(where, type, got, latent);
    require_converted("the rope_key of " + where, type, got + length(latent) * size_of(type), rope);
    return;
  }
  const auto layout = ByteRow::of(c.cache_format, length(latent), length(rope));
  for (int64_t g = 0; g < layout.groups(); ++g) {
    const int64_t first = g * layout.group;
    const Reals group(latent.begin() + first,
                      latent.begin() + std::min(first + layout.group, length(latent)));
    const double scale = load(kF32, got + layout.code_bytes() + 4 * g);
    check.scale(text(where, ", group ", g), group, scale);
    check.codes(text(where, ", group ", g), group, scale, got + first);
  }
  require_converted("the rope_key of " + where, kBf16,
                    got + layout.code_bytes() + layout.scale_bytes, rope);
}

}  // namespace

KvStore::KvStore(Maker& make, const KvStoreShape& shape)
    : latent(make.normals(shape.type, {shape.tokens, shape.latent_dim})) {
  if (shape.rope_dim > 0) rope_key = make.normals(shape.type, {shape.tokens, shape.rope_dim});
  int64_t width = shape.latent_dim + shape.rope_dim;
  if (size_of(shape.cache_type) == 1) {
    width = ByteRow::of(cache_format, shape.latent_dim, shape.rope_dim).bytes();
    scale_format = shape.scale_format;
  }
  cache = blank_kv_cache(make, shape.cache_type, shape.tokens + 7, width, shape.cache_rank);
  Ints order = make.shuffled(cache.rows());
  order.resize(shape.tokens);
  slots = make.indices(order);
}

KvStore KvStore::random(Maker& make) {
  const bool usual = make.one_in(2);
  return {make,
          {.tokens = make.size_up_to(40),
           .latent_dim = usual ? 512 : make.size_up_to(600),
           .rope_dim = usual ? make.pick({64, 64, 0}) : make.between(0, 70),
           .type = make.float_type(),
           .cache_type = make.one_in(2) ? make.float_type() : make.pick({kU8, kFp8, kI8}),
           .scale_format = make.pick({IXA_SCALE_FORMAT_LINEAR, IXA_SCALE_FORMAT_POW2}),
           .cache_rank = make.pick({2, 3, 4})}};
}

void KvStore::bind(Call& call) const {
  BIND(kv_store, INPUT(latent), INPUT(rope_key), INPUT(slots), SCALAR(scale_format),
       SCALAR(cache_format), OUTPUT(cache));
}

Faults KvStore::verify(const Outcome& outcome) const {
  Faults faults;
  const Tensor got = outcome[cache];
  const Tensor expected = copy_of(cache);
  const Ints counts = occurrences(slots.integers(), cache.rows());
  CodeCheck check(scale_format, 0);
  for (int64_t t = 0; t < slots.shape[0]; ++t) {
    const int64_t slot = slots.integer(t);
    if (slot >= cache.rows()) faults.add(IXA_OPERATOR_KV_STORE, IXA_FAULT_KIND_SLOT, t);
    if (slot < 0 || slot >= cache.rows()) continue;
    std::memcpy(expected.row(slot), got.row(slot), cache.width() * size_of(cache.type));
    if (counts[slot] == 1) require_row(*this, t, got.row(slot), check);
  }
  check.finish();
  require_same_bytes("outside the slots, cache", got, expected);
  return faults;
}

}  // namespace ixa_test
