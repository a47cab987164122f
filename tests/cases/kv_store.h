// kv_store and kv_load.
#pragma once

#include "cases/caches.h"

namespace ixa_test {

struct KvStoreShape {
  int64_t tokens = 1;
  int64_t latent_dim = 512;
  int64_t rope_dim = 64;
  Type type = kBf16;
  Type cache_type = kU8;
  ixa_scale_format scale_format = IXA_SCALE_FORMAT_LINEAR;
  int cache_rank = 2;
  ixa_cache_format cache_format = IXA_CACHE_FORMAT_FP8_BLOCKS;
  int64_t page_size = kKvPageSize;  // Of a byte cache.
};

struct KvStore : Case {
  Tensor latent, rope_key, slots;
  ixa_scale_format scale_format = IXA_SCALE_FORMAT_LINEAR;
  ixa_cache_format cache_format = IXA_CACHE_FORMAT_FP8_BLOCKS;
  Tensor cache;

  KvStore() = default;
  KvStore(Maker& make, const KvStoreShape& shape);
  static KvStore random(Maker& make);
  void bind(Call& call) const override;
  Faults verify(const Outcome& outcome) const override;
};

struct KvLoad : Case {
  Tensor cache, slots;
  ixa_cache_format cache_format = IXA_CACHE_FORMAT_FP8_BLOCKS;
  Tensor latent, rope_key;

  KvLoad() = default;
  KvLoad(Maker& make, const KvStoreShape& shape);
  static KvLoad random(Maker& make);
  void bind(Call& call) const override;
  Faults verify(const Outcome& outcome) const override;
};

}  // namespace ixa_test
