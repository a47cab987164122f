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

ByteRow layout_of(ixa_cache_format format, const Tensor& latent, const Tensor& rope_key) {
  return ByteRow::of(format, latent.width(), rope_key ? rope_key.width() : 0);
}

// A token's latent, then its rope_key.
Reals joined_row(const Tensor& latent, const Tensor& rope_key, int64_t token) {
  Reals row = latent[token].reals();
  const Reals rope = rope_key ? rope_key[token].reals() : Reals();
  row.insert(row.end(), rope.begin(), rope.end());
  return row;
}

void require_row(const KvStore& c, int64_t token, const Tensor& got, int64_t slot,
                 CodeCheck& check) {
  const std::string where = text("token ", token);
  const Reals row = joined_row(c.latent, c.rope_key, token);
  if (size_of(got.type) > 1) return require_converted(where, got.type, got.row(slot), row);
  const ByteRow layout = layout_of(c.cache_format, c.latent, c.rope_key);
  check.row(where, layout, row, layout.codes_at(got, slot), layout.scale_at(got, slot));
  require_converted("the bf16 part of " + where, kBf16, layout.plain_at(got, slot),
                    {row.begin() + layout.coded_dims, row.end()});
}

Tensor blank_cache(Maker& make, const KvStoreShape& shape) {
  const int64_t slots = shape.tokens + 7;
  if (size_of(shape.cache_type) > 1) {
    return blank_kv_cache(make, shape.cache_type, slots, shape.latent_dim + shape.rope_dim,
                          shape.cache_rank);
  }
  return ByteRow::of(shape.cache_format, shape.latent_dim, shape.rope_dim)
      .blank(make, slots, shape.cache_rank, shape.page_size)
      .as(shape.cache_type);
}

KvStoreShape random_shape(Maker& make) {
  const bool usual = make.one_in(2);
  KvStoreShape shape = {
      .tokens = make.size_up_to(40),
      .latent_dim = usual ? 512 : make.size_up_to(600),
      .rope_dim = usual ? make.pick({64, 64, 0}) : make.between(0, 70),
      .type = make.float_type(),
      .cache_type = make.one_in(4) ? make.float_type() : make.pick({kU8, kFp8, kI8}),
      .scale_format = make.pick({IXA_SCALE_FORMAT_LINEAR, IXA_SCALE_FORMAT_POW2}),
      .cache_rank = make.pick({2, 3, 4}),
      .page_size = make.pick({1, 2, 5, 16})};
  if (size_of(shape.cache_type) > 1 || make.one_in(4)) return shape;
  shape.cache_format = kCacheFormats[make.between(1, std::ssize(kCacheFormats) - 1)];
  if (usual || shape.cache_format == IXA_CACHE_FORMAT_FP8_PLAIN) return shape;
  const int64_t group = ByteRow::of(shape.cache_format, 512, 0).group;
  shape.latent_dim = group * make.between(ceil_div(128, group), 1024 / group) - shape.rope_dim;
  return shape;
}

}  // namespace

KvStore::KvStore(Maker& make, const KvStoreShape& shape)
    : latent(make.normals(shape.type, {shape.tokens, shape.latent_dim})),
      cache_format(shape.cache_format) {
  if (shape.rope_dim > 0) rope_key = make.normals(shape.type, {shape.tokens, shape.rope_dim});
  if (size_of(shape.cache_type) == 1 && cache_format == IXA_CACHE_FORMAT_FP8_BLOCKS) {
    scale_format = shape.scale_format;
  }
  cache = blank_cache(make, shape);
  Ints order = make.shuffled(cache.rows());
  order.resize(shape.tokens);
  slots = make.indices(order);
}

KvStore KvStore::random(Maker& make) { return {make, random_shape(make)}; }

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
    if (size_of(cache.type) == 1) {
      copy_row(layout_of(cache_format, latent, rope_key), got, expected, slot);
    } else {
      std::memcpy(expected.row(slot), got.row(slot), cache.width() * size_of(cache.type));
    }
    if (counts[slot] == 1) require_row(*this, t, got, slot, check);
  }
  check.finish();
  require_same_bytes("outside the slots, cache", got, expected);
  return faults;
}

KvLoad::KvLoad(Maker& make, const KvStoreShape& shape)
    : cache(blank_cache(make, shape)),
      slots(make.indices(make.several(shape.tokens, 0, cache.rows() - 1))),
      cache_format(shape.cache_format),
      latent(make.blank(shape.type, {shape.tokens, shape.latent_dim})),
      rope_key(make.blank_if(shape.rope_dim > 0, shape.type, {shape.tokens, shape.rope_dim})) {
  if (size_of(cache.type) == 1) {
    layout_of(cache_format, latent, rope_key).fill(make, cache);
  } else {
    make.fill_normal(cache, 1);
  }
}

KvLoad KvLoad::random(Maker& make) { return {make, random_shape(make)}; }

void KvLoad::bind(Call& call) const {
  BIND(kv_load, INPUT(cache), INPUT(slots), SCALAR(cache_format), OUTPUT(latent), OUTPUT(rope_key));
}

Faults KvLoad::verify(const Outcome& outcome) const {
  Faults faults;
  const ByteRow layout = layout_of(cache_format, latent, rope_key);
  for (int64_t t = 0; t < slots.shape[0]; ++t) {
    const Reals got = joined_row(outcome[latent], outcome[rope_key], t);
    Reals row(got.size());
    const int64_t slot = slots.integer(t);
    if (slot >= cache.rows()) {
      faults.add(IXA_OPERATOR_KV_LOAD, IXA_FAULT_KIND_SLOT, t);
    } else if (slot >= 0 && size_of(cache.type) == 1) {
      row = layout.numbers(cache, slot);
    } else if (slot >= 0) {
      load_row(cache.type, cache.row(slot), length(row), row.data());
    }
    for (int64_t i = 0; i < length(row); ++i) {
      const double expected = rounded(latent.type, rounded(kF32, row[i]));
      if (is_close(got[i], expected, 0)) continue;
      fail("number ", i, " of token ", t, " is ", got[i], ", expected ", expected);
    }
  }
  return faults;
}

}  // namespace ixa_test
