// The quantised formats that callers name. Users keep these bytes, so a format never changes.
#pragma once

#include "impl/formats/format.h"

namespace ixa {

// The values of ixa_cache_format and ixa_index_format.
enum class CacheFormat : int32_t {
  kFp8Blocks,
  kFp8Planes,
  kMxfp8,
  kMxfp8Planes,
  kNvfp4,
  kNvfp4Planes,
  kFp8Plain,
};
enum class IndexFormat : int32_t { kFp8, kMxfp8, kMxfp4 };

inline constexpr const char* kCacheFormatNames[] = {
    "fp8_blocks", "fp8_planes", "mxfp8", "mxfp8_planes", "nvfp4", "nvfp4_planes", "fp8_plain"};
inline constexpr const char* kIndexFormatNames[] = {"fp8", "mxfp8", "mxfp4"};

// Only fp8_blocks tells the latent from the RoPE part; the others see one row of their sum.
constexpr Format describe(CacheFormat name, int latent_dim, int rope_dim = 0) {
  const int dims = latent_dim + rope_dim;
  switch (name) {
    case CacheFormat::kFp8Blocks:
      return {Code::kFp8, latent_dim, Scale::kF32, 128, rope_dim};
    case CacheFormat::kFp8Planes:
      return {Code::kFp8, dims - 64, Scale::kE8m0, 64, 64, true, 8};
    case CacheFormat::kMxfp8:
    case CacheFormat::kMxfp8Planes:
      return {Code::kFp8, dims, Scale::kE8m0, 32, 0, name == CacheFormat::kMxfp8Planes};
    case CacheFormat::kNvfp4:
    case CacheFormat::kNvfp4Planes:
      return {Code::kFp4, dims, Scale::kFp8, 16, 0, name == CacheFormat::kNvfp4Planes};
    case CacheFormat::kFp8Plain:
      return {Code::kFp8, dims};
  }
  __builtin_unreachable();
}

constexpr Format describe(IndexFormat name, int dim) {
  switch (name) {
    case IndexFormat::kFp8:
      return {Code::kFp8, dim, Scale::kF32, dim, 0, true};
    case IndexFormat::kMxfp8:
      return {Code::kFp8, dim, Scale::kE8m0, 32, 0, true};
    case IndexFormat::kMxfp4:
      return {Code::kFp4, dim, Scale::kE8m0, 32, 0, true};
  }
  __builtin_unreachable();
}

// Only fp32 scales allow a short last group.
constexpr bool has_whole_groups(const Format& format) {
  return format.coded_dims > 0 &&
         (size_of(format.scale) != 1 || format.coded_dims % format.group == 0);
}

}  // namespace ixa
