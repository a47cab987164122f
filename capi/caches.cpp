#include "capi/caches.h"

#include <iterator>

#include "capi/barrier.h"
#include "capi/signature.h"
#include "impl/core/error.h"
#include "impl/formats/catalogue.h"

namespace ixa::capi {
namespace {

static_assert(IXA_CACHE_FORMAT_FP8_PLAIN == static_cast<int>(CacheFormat::kFp8Plain) &&
              IXA_INDEX_FORMAT_MXFP4 == static_cast<int>(IndexFormat::kMxfp4));

void require_whole_groups(const char* argument, const char* name, const Format& format) {
  if (has_whole_groups(format)) return;
  fail(Status::kInvalidArgument, "%s: %s needs rows of %d numbers, or more in steps of %d, got %d",
       argument, name, format.group + format.plain_dims, format.group, format.dims());
}

// Rows `stride[within_page]` apart, in pages along dimension 0. With no such dimension, or one of
// size 1, each page is a row.
template <typename Byte>
KvCacheOf<Byte> rows_in_pages(const Tensor& cache, int within_page, const Format& format) {
  const int64_t page_size = within_page > 0 ? cache.shape[within_page] : 1;
  KvCacheOf<Byte> view = {.data = cache.data,
                          .slots = cache.shape[0] * page_size,
                          .row_stride = cache.stride[0],
                          .scale_data = cache.data + format.code_bytes(),
                          .scale_stride = cache.stride[0],
                          .format = format};
  if (format.planes) view.scale_data = cache.data + page_size * format.data_bytes();
  if (page_size <= 1) return view;

  view.page_size = Divisor::of(page_size);
  view.row_stride = format.planes ? format.data_bytes() : cache.stride[within_page];
  view.scale_stride = format.planes ? format.scale_bytes() : view.row_stride;
  if (cache.shape[0] > 1) {
    view.page_gap = cache.stride[0] - page_size * view.row_stride;
    view.scale_gap = cache.stride[0] - page_size * view.scale_stride;
  }
  return view;
}

void require_contiguous_pages(const Tensor& cache, int within_page, int64_t row_bytes) {
  if (cache.shape[within_page] > 1 && cache.count > 0 && cache.stride[within_page] != row_bytes) {
    fail(Status::kInvalidArgument, "%s: expected the bytes of each page to be contiguous",
         cache.name);
  }
}

}  // namespace

Format kv_format(const char* argument, ixa_cache_format value, const KvRow& row) {
  choice(argument, value, std::size(kCacheFormatNames));
  const Format format = describe(static_cast<CacheFormat>(value), row.latent_dim, row.rope_dim);
  require_whole_groups(argument, kCacheFormatNames[value], format);
  return format;
}

Format index_format(ixa_index_format value, int dim) {
  choice("index_format", value, std::size(kIndexFormatNames));
  const Format format = describe(static_cast<IndexFormat>(value), dim);
  require_whole_groups("index_format", kIndexFormatNames[value], format);
  return format;
}

ScaleFormat scale_format(ixa_scale_format value, const Format& format) {
  const auto rounding = static_cast<ScaleFormat>(choice("scale_format", value, 2));
  if (rounding == ScaleFormat::kLinear) return rounding;
  require(format.quantised(), "scale_format: it needs a quantised output");
  require(format.scale == Scale::kF32,
          "scale_format: it needs a format with float32 scales; the others fix their own");
  return rounding;
}

template <typename Byte>
KvCacheOf<Byte> kv_cache(const Tensor& cache, const char* format_name, ixa_cache_format format,
                         const KvRow& row) {
  choice(format_name, format, std::size(kCacheFormatNames));
  const bool quantised = cache && cache.dtype() == DType::kFp8;
  if (!quantised && format != IXA_CACHE_FORMAT_FP8_BLOCKS) {
    fail(Status::kInvalidArgument, "%s: %s needs a cache of bytes", format_name,
         kCacheFormatNames[format]);
  }
  if (!cache) return {};
  const Format layout = quantised ? kv_format(format_name, format, row)
                                  : Format::of(cache.dtype(), row.latent_dim + row.rope_dim);
  const int width = layout.bytes() / cache.element_bytes;
  const bool one_head = cache.dims == 4 && (cache.shape[1] == 1 || cache.shape[2] == 1);
  const bool ranked = cache.dims == 3 || one_head || (cache.dims == 2 && !layout.planes);
  if (!ranked || cache.shape[cache.dims - 1] != width) {
    const std::string flat = layout.planes ? "" : "[slots, " + std::to_string(width) + "] or ";
    fail(Status::kInvalidArgument,
         "%s: expected shape %s[pages, P, %d] for %s rows of %d + %d, got %s; %s", cache.name,
         flat.c_str(), width, quantised ? kCacheFormatNames[format] : "float", row.latent_dim,
         row.rope_dim, cache.shape_text().c_str(), row.origin);
  }
  cache.require_contiguous_rows();
  const int within_page = cache.dims == 2 ? 0 : one_head && cache.shape[1] == 1 ? 2 : 1;
  if (layout.planes) require_contiguous_pages(cache, within_page, width);
  return rows_in_pages<Byte>(cache, within_page, layout);
}

KvCache first_head(const Tensor& cache) {
  cache.require_contiguous_rows();
  const Format format = Format::of(cache.dtype(), static_cast<int>(cache.shape[cache.dims - 1]));
  return rows_in_pages<const std::byte>(cache, cache.dims - 3, format);
}

template <typename Byte>
IndexCacheOf<Byte> index_cache(const Tensor& cache, ixa_index_format format, int dim) {
  if (!cache) return {};
  choice("index_format", format, std::size(kIndexFormatNames));
  const bool quantised = cache.dtype() == DType::kFp8;
  if (!quantised && format != IXA_INDEX_FORMAT_FP8) {
    fail(Status::kInvalidArgument, "index_format: %s needs a cache of bytes",
         kIndexFormatNames[format]);
  }
  const Format layout = quantised ? index_format(format, dim) : Format::of(cache.dtype(), dim);
  const int width = layout.bytes() / cache.element_bytes;
  const bool flat = quantised && cache.dims == 2 && cache.shape[1] % width == 0;
  const bool split = (cache.dims == 3 || (cache.dims == 4 && cache.shape[2] == 1)) &&
                     cache.shape[cache.dims - 1] == width;
  if (!quantised && !split) {
    fail(Status::kInvalidArgument,
         "cache: expected shape [pages, P, %d] or [pages, P, 1, %d] for float keys, got %s", dim,
         dim, cache.shape_text().c_str());
  }
  if (!flat && !split) {
    fail(Status::kInvalidArgument,
         "cache: expected shape [pages, %d * P], [pages, P, %d] or [pages, P, 1, %d] for %s keys "
         "with D = %d, got %s",
         width, width, width, kIndexFormatNames[format], dim, cache.shape_text().c_str());
  }
  const int64_t page_size =
      Size{"P", 1, kMaxContext}.fix("cache", flat ? cache.shape[1] / width : cache.shape[1]).value;
  cache.require_contiguous_rows();
  if (split) require_contiguous_pages(cache, 1, layout.bytes());
  return {cache.data,          cache.shape[0],       cache.stride[0], Divisor::of(page_size),
          layout.code_bytes(), layout.scale_bytes(), layout};
}

template KvCache kv_cache(const Tensor&, const char*, ixa_cache_format, const KvRow&);
template OutKvCache kv_cache(const Tensor&, const char*, ixa_cache_format, const KvRow&);
template IndexCache index_cache(const Tensor&, ixa_index_format, int);
template OutIndexCache index_cache(const Tensor&, ixa_index_format, int);

}  // namespace ixa::capi

using namespace ixa::capi;

ixa_status ixa_kv_row_bytes(ixa_cache_format cache_format, int64_t latent_dim, int64_t rope_dim,
                            int64_t* bytes) {
  return guarded("kv_row_bytes", [&] {
    require(bytes != nullptr, "bytes: expected somewhere to put them, got NULL");
    const KvRow row = {Size::dim("Dv").fix("latent_dim", latent_dim).narrow(),
                       Size{"Dr", 0, IXA_MAX_HEAD_DIM}.fix("rope_dim", rope_dim).narrow()};
    Size::dim("Dv + Dr").fix("rope_dim", latent_dim + rope_dim);
    *bytes = kv_format("cache_format", cache_format, row).bytes();
  });
}

ixa_status ixa_index_page_bytes(ixa_index_format format, int64_t dim, int64_t page_size,
                                int64_t* bytes) {
  return guarded("index_page_bytes", [&] {
    require(bytes != nullptr, "bytes: expected somewhere to put them, got NULL");
    *bytes = index_format(format, Size::dim("D").fix("dim", dim).narrow()).bytes() *
             Size{"P", 1, IXA_MAX_CONTEXT}.fix("page_size", page_size).value;
  });
}
