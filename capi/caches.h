// Reads a cache tensor and its format into the views of impl/formats.
#pragma once

#include <indexattn/attention.h>
#include <indexattn/indexer.h>

#include "capi/tensor.h"
#include "impl/formats/caches.h"

namespace ixa::capi {

// The row that a call's other arguments describe.
struct KvRow {
  int latent_dim = 0;
  int rope_dim = 0;
  const char* origin = "";  // Tells a refusal which arguments those are.
};

// These refuse an unknown format, and sizes that its groups do not divide.
Format kv_format(const char* argument, ixa_cache_format value, const KvRow& row);
Format index_format(ixa_index_format value, int dim);

// Refuses a rounding that `format` would not honour.
ScaleFormat scale_format(ixa_scale_format value, const Format& format);

// `format_name` is the argument that `format` came from. An absent tensor gives an absent view.
template <typename Byte>
KvCacheOf<Byte> kv_cache(const Tensor& cache, const char* format_name, ixa_cache_format format,
                         const KvRow& row);

// The first head of floats [pages, P, heads, dim] or [slots, heads, dim].
KvCache first_head(const Tensor& cache);

// Bytes in `format`, or floats [pages, P, dim], which have no scales.
template <typename Byte>
IndexCacheOf<Byte> index_cache(const Tensor& cache, ixa_index_format format, int dim);

}  // namespace ixa::capi
