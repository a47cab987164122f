#include "cases/formats.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace ixa_test {
namespace {

void store_random_scale(Maker& make, const ByteRow& row, uint8_t* at) {
  const double usual = row.fp4 ? 0.3 : 0.01;
  const double scale = usual * (0.5 + make.uniform());
  if (row.scales == ByteRow::kFloatScales) store(kF32, at, scale);
  if (row.scales == ByteRow::kFp8Scales) store(kFp8, at, scale);
  if (row.scales == ByteRow::kE8m0Scales) *at = 127 + std::lround(std::log2(scale));
}

}  // namespace

double fp4_value(int code) {
  constexpr double kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return (code & 8) != 0 ? -kMagnitudes[code & 7] : kMagnitudes[code & 7];
}

int fp4_code(double value) {
  const double magnitude = std::abs(value);
  int code = 0;
  for (; code < 7; ++code) {
    const double middle = (fp4_value(code) + fp4_value(code + 1)) / 2;
    if (magnitude < middle || (magnitude == middle && code % 2 == 0)) break;
  }
  return std::signbit(value) ? code + 8 : code;
}

ByteRow ByteRow::of_index(ixa_index_format format, int64_t dim) {
  if (format == IXA_INDEX_FORMAT_FP8) return {false, dim, 0, kFloatScales, dim, 4, true};
  return {format == IXA_INDEX_FORMAT_MXFP4, dim, 0, kE8m0Scales, 32, dim / 32, true};
}

ByteRow ByteRow::of(ixa_cache_format format, int64_t latent_dim, int64_t rope_dim) {
  const int64_t dims = latent_dim + rope_dim;
  switch (format) {
    case IXA_CACHE_FORMAT_FP8_BLOCKS:
      return {false, latent_dim, rope_dim, kFloatScales, 128, 4 * ceil_div(latent_dim, 128)};
    case IXA_CACHE_FORMAT_FP8_PLANES:
      return {false, dims - 64, 64, kE8m0Scales, 64, 8 * ceil_div(dims / 64 - 1, 8), true};
    case IXA_CACHE_FORMAT_MXFP8:
    case IXA_CACHE_FORMAT_MXFP8_PLANES:
      return {false, dims, 0, kE8m0Scales, 32, dims / 32, format == IXA_CACHE_FORMAT_MXFP8_PLANES};
    case IXA_CACHE_FORMAT_NVFP4:
    case IXA_CACHE_FORMAT_NVFP4_PLANES:
      return {true, dims, 0, kFp8Scales, 16, dims / 16, format == IXA_CACHE_FORMAT_NVFP4_PLANES};
    default:
      return {false, dims, 0, kNoScales, dims};
  }
}

uint8_t* ByteRow::codes_at(const Tensor& cache, int64_t slot) const {
  if (!planes) return cache.row(slot);
  return cache.at(slot / cache.shape[1]) + slot % cache.shape[1] * (bytes() - scale_bytes);
}

uint8_t* ByteRow::scale_at(const Tensor& cache, int64_t slot, int64_t g) const {
  const int64_t offset = scales == kFloatScales ? 4 * g : g;
  if (!planes) return cache.row(slot) + code_bytes() + offset;
  const int64_t page_size = cache.shape[1];
  return cache.at(slot / page_size) + page_size * (bytes() - scale_bytes) +
         slot % page_size * scale_bytes + offset;
}

uint8_t* ByteRow::plain_at(const Tensor& cache, int64_t slot) const {
  return codes_at(cache, slot) + code_bytes() + (planes ? 0 : scale_bytes);
}

double ByteRow::code(const Tensor& cache, int64_t slot, int64_t i) const {
  const uint8_t* codes = codes_at(cache, slot);
  return fp4 ? fp4_value(codes[i / 2] >> (i % 2 * 4)) : load(kFp8, codes + i);
}

double ByteRow::scale(const Tensor& cache, int64_t slot, int64_t g) const {
  return scale_value(scale_at(cache, slot, g));
}

double ByteRow::scale_value(const uint8_t* at) const {
  if (scales == kNoScales) return 1;
  if (scales == kE8m0Scales) return *at == 0xFF ? kNan : std::ldexp(1.0, *at - 127);
  return load(scales == kFloatScales ? kF32 : kFp8, at);
}

Reals ByteRow::numbers(const Tensor& cache, int64_t slot) const {
  Reals row(coded_dims + plain_dims);
  if (!fp4) load_row(kFp8, codes_at(cache, slot), coded_dims, row.data());
  for (int64_t g = 0; g < groups(); ++g) {
    const double factor = scale(cache, slot, g);
    for (int64_t i = g * group; i < std::min(coded_dims, (g + 1) * group); ++i) {
      row[i] = (fp4 ? code(cache, slot, i) : row[i]) * factor;
    }
  }
  load_row(kBf16, plain_at(cache, slot), plain_dims, row.data() + coded_dims);
  return row;
}

Tensor ByteRow::blank(Maker& make, int64_t least_slots, int rank, int64_t page_size) const {
  if (rank == 2 && !planes) return make.blank(kU8, {least_slots, bytes()});
  const Ints shape = {ceil_div(least_slots, page_size), page_size, bytes()};
  Tensor paged = make.blank(kU8, planes ? Ints{shape[0], page_size * bytes()} : shape);
  if (planes) paged = paged.viewed(shape, {paged.strides[0], bytes(), 1});
  return rank == 4 ? paged.with_unit_dimension(2) : paged;
}

void ByteRow::fill(Maker& make, const Tensor& cache) const {
  Maker compact(make.bits());
  const Tensor codes = compact.normals(kFp8, {cache.rows(), code_bytes()}, scales ? 100 : 1);
  const Tensor plain = compact.normals(kBf16, {cache.rows(), plain_dims});
  for (int64_t slot = 0; slot < cache.rows(); ++slot) {
    uint8_t* to = codes_at(cache, slot);
    std::copy_n(codes.at(slot), code_bytes(), to);
    if (fp4) std::generate_n(to, code_bytes(), [&] { return make.bits(); });
    for (int64_t g = 0; g < groups(); ++g)
      store_random_scale(make, *this, scale_at(cache, slot, g));
    std::copy_n(plain.at(slot), 2 * plain_dims, plain_at(cache, slot));
  }
}

void ByteRow::poison(const Tensor& cache, int64_t slot) const {
  std::memset(codes_at(cache, slot), 0xFF, code_bytes());
  std::memset(scale_at(cache, slot), 0xFF, scale_bytes);
  std::memset(plain_at(cache, slot), 0xFF, 2 * plain_dims);
}

}  // namespace ixa_test
