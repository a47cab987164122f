// sparse_attention's table of kernels, and which calls each serves.
#include <cstdlib>

#include "impl/cuda/attention/partials.cuh"
#include "impl/ops/sparse_attention/cuda/grouped/kernel.h"
#include "impl/ops/sparse_attention/cuda/kernels.h"
#include "impl/ops/sparse_attention/cuda/plan.cuh"

namespace ixa::cuda::sparse_attention {
namespace {

constexpr int kChunkAlignment = 16;  // What cp.async's whole chunks need.

bool fits_int32(const KeyPool& pool) {
  const KvCache& cache = pool.cache;
  for (const int64_t size :
       {cache.slots, cache.page_size.value, cache.row_stride, cache.page_gap,
        cache.scale_data - cache.data, pool.slots.row_stride, pool.slots.column_stride}) {
    if (std::abs(size) > kInt32Max) return false;
  }
  return true;
}

bool fits_tiles(const SparseAttentionParams& p) {
  return p.query.dtype != DType::kF32 && !p.values && p.dim <= kTileDims &&
         p.value_dim <= kValueDims;
}

bool can_tile(const SparseAttentionParams& p) {
  return fits_tiles(p) && p.k() > 0 && fits_int32(p.pools[0]) && fits_int32(p.pools[1]);
}

// -1 if it has no decoder of its own.
int staged_index(const KvCache& cache) {
  Format format = cache.format;
  if (format.planes && !cache.scales_aligned(8)) return -1;
  if (format.plain_dims == 0) format.planes = false;
  for (int i = 0; i < kStagedFormats; ++i) {
    if (format == staged_format(i)) return i;
  }
  return -1;
}

bool is_near(const KvCache& cache) {
  const int64_t page_stride = cache.page_gap + cache.page_size.value * cache.row_stride;
  return cache.row_stride >= 0 && page_stride >= 0 &&
         (!cache.format.planes || cache.page_size.value <= UINT16_MAX) &&
         cache.row(larger<int64_t>(cache.slots, 1) - 1) - cache.data < int64_t{16} * UINT32_MAX;
}

// For a kernel that can copy rows that start at multiples of `alignment`.
TileContents contents_of(const SparseAttentionParams& p, int alignment) {
  const KvCache& first = p.pools[0].cache;
  const KvCache& second = p.pools[1].k > 0 ? p.pools[1].cache : first;
  TileContents contents = {p.query.dtype,
                           Decoder::kAny,
                           p.dim > kValueDims,
                           is_near(first) && is_near(second),
                           {staged_index(first), staged_index(second)}};
  if (p.value_dim == kValueDims && p.query_dim >= kValueDims && p.query_dim % kTailDims == 0 &&
      p.dim % kTailDims == 0 && has_aligned_query(p) && has_aligned_out(p) &&
      has_aligned_keys(p, alignment)) {
    if (!first.format.quantised() && !second.format.quantised()) contents.decoder = Decoder::kCopy;
    if (contents.formats[0] >= 0 && contents.formats[1] >= 0) contents.decoder = Decoder::kStaged;
  }
  return contents;
}

Candidate mma16(const Device& device, const TileContents& contents, TiledKernel kernel) {
  if (contents.decoder == Decoder::kCopy) return {kernel, 5.0F, 3.0F, 0.7F, 0.5F, 256};
  const bool quick = device.has_fp8_conversion();
  return {kernel, 5.5F, 3.5F, quick ? 1.1F : 1.4F, quick ? 0.72F : 0.85F, 256};
}

// Each of these gives no kernel for a call that it does not suit.
using Describe = Candidate (*)(const Device& device, const SparseAttentionParams& p,
                               const TileContents& contents);

// With batch_invariant, the choice of a kernel's arithmetic depends on the heads alone.
bool suits_16_heads(const SparseAttentionParams& p) { return p.heads <= 16 || !p.batch_invariant; }

bool suits_64_heads(const Device& device, const SparseAttentionParams& p) {
  return p.heads > 16 || !mma16_kernel(device, contents_of(p, kChunkAlignment));
}

bool suits_mma16(const Device& device, const SparseAttentionParams& p,
                 const TileContents& contents) {
  return suits_16_heads(p) && !(device.has_wgmma() && wgmma16_kernel(contents));
}

bool has_room_for_mma16(const Device& device, const TileContents& contents) {
  return device.blocks_that_fit(mma16_kernel(device, contents).shared_bytes) > 1;
}

bool prefers_bulk_copies(const Device& device, const SparseAttentionParams& p) {
  return device.has_wgmma() && !is_streaming(p);
}

Candidate describe_mma16(const Device& device, const SparseAttentionParams& p,
                         const TileContents& contents) {
  if (!suits_mma16(device, p, contents) || prefers_bulk_copies(device, p)) return {};
  return mma16(device, contents,
               has_room_for_mma16(device, contents) ? mma16_kernel(device, contents)
                                                    : mma16_compact_kernel(device, contents));
}

Candidate describe_mma16_bulk(const Device& device, const SparseAttentionParams& p,
                              const TileContents& contents) {
  if (!suits_mma16(device, p, contents) || !prefers_bulk_copies(device, p)) return {};
  return mma16(device, contents, mma16_bulk_kernel(contents));
}

Candidate describe_wgmma16(const Device& device, const SparseAttentionParams& p,
                           const TileContents& contents) {
  if (!device.has_wgmma() || !suits_16_heads(p)) return {};
  return {wgmma16_kernel(contents), 4.5F, 2.0F, 1.45F, 1.15F, 256, 25'400};
}

Candidate describe_mma64(const Device& device, const SparseAttentionParams& p,
                         const TileContents& contents) {
  if (device.has_wgmma() || !suits_64_heads(device, p)) return {};
  constexpr float kTile[] = {0.95F, 1.1F, 2.0F};  // For each Decoder.
  const float tile = kTile[static_cast<int>(contents.decoder)];
  return {mma64_kernel(contents), 7.0F, 6.0F, tile, tile, 512};
}

Candidate describe_wgmma64(const Device& device, const SparseAttentionParams& p,
                           const TileContents& contents) {
  if (!device.has_wgmma() || !suits_64_heads(device, p)) return {};
  constexpr float kTile[] = {1.5F, 2.1F, 4.0F};
  const float tile = kTile[static_cast<int>(contents.decoder)];
  return {wgmma64_kernel(contents), 7.0F, 2.5F, tile, tile, 512};
}

template <Describe kDescribe, int kAlignment = kChunkAlignment>
constexpr Kernel<SparseAttentionParams> tiled(const char* name) {
  return {
      name,
      [](const Call& call, const SparseAttentionParams& p) {
        const TileContents contents = contents_of(p, kAlignment);
        launch_plans(call, p, contents, best_plans(call, p, kDescribe(call.device, p, contents)));
      },
      [](const Device& device, const SparseAttentionParams& p) {
        return can_tile(p) &&
               static_cast<bool>(kDescribe(device, p, contents_of(p, kAlignment)).kernel);
      },
      [](const Call& call, const SparseAttentionParams& p) {
        return best_plans(call, p, kDescribe(call.device, p, contents_of(p, kAlignment))).time();
      }};
}

// The other kernels pad every row to 576 numbers. A few heads over short rows of floats do better
// by taking the keys for separate values, although those are then read twice.
bool suits_short_rows(const Device& /*device*/, const SparseAttentionParams& p) {
  const int most_heads = p.dim <= 128 ? 32 : p.dim <= 256 ? 16 : 0;
  return can_tile(p) && p.heads <= most_heads && !p.pools[0].cache.format.quantised() &&
         p.pools[1].k == 0 && !p.batch_invariant;
}

void attend_short_rows(const Call& call, const SparseAttentionParams& p) {
  SparseAttentionParams separate = p;
  separate.values = p.pools[0].cache;
  attend_grouped(call, separate);
}

constexpr Kernel<SparseAttentionParams> kKernels[] = {
    {"grouped_short", attend_short_rows, suits_short_rows},
    tiled<describe_wgmma64, 8>("wgmma64"),
    tiled<describe_mma64>("mma64"),
    tiled<describe_wgmma16>("wgmma16"),
    tiled<describe_mma16>("mma16"),
    tiled<describe_mma16_bulk>("mma16_bulk"),
    {"grouped", attend_grouped, suits_grouped},
    {"general", attend_general},
};

}  // namespace

KernelTable<SparseAttentionParams> kernels() { return kKernels; }

WorkspaceSize workspace_size(const Device& device, const SparseAttentionParams& p) {
  if (fits_tiles(p)) return {0, preferred_partial_bytes(device, p)};
  const int splits = p.batch_invariant ? 1 : smaller(kMostParts, ceil_div(p.k(), 32));
  const int64_t results = smaller(p.rows * p.heads * splits, filling_results(device));
  return {0, splits > 1 ? Partials::bytes(results, p.value_dim) : 0};
}

}  // namespace ixa::cuda::sparse_attention
