// The CUDA kernels of index_scores, from the fastest to the most general, and what they share.
// They write the scored columns only.
#pragma once

#include "impl/cuda/collectives/warp.cuh"
#include "impl/formats/catalogue.h"
#include "impl/ops/index_scores/params.h"

namespace ixa::cuda::index_scores {

bool suits_wgmma_bulk(const Device& device, const IndexScoresParams& p);
void run_wgmma_bulk(const Call& call, const IndexScoresParams& p);

bool suits_wgmma_gather(const Device& device, const IndexScoresParams& p);
void run_wgmma_gather(const Call& call, const IndexScoresParams& p);

bool suits_mma_gather(const Device& device, const IndexScoresParams& p);
void run_mma_gather(const Call& call, const IndexScoresParams& p);

bool suits_fma_gather(const Device& device, const IndexScoresParams& p);
void run_fma_gather(const Call& call, const IndexScoresParams& p);

void run_general_scores(const Call& call, const IndexScoresParams& p);

// A grid with a row for each x, and enough y for a few waves of blocks to even out the lengths.
inline dim3 row_grid(const Device& device, int64_t rows, int64_t tiles_per_row) {
  constexpr int64_t kBlocksPerMultiprocessor = 32;
  const int64_t splits = ceil_div(kBlocksPerMultiprocessor * device.multiprocessors, rows);
  return dim3(rows, larger<int64_t>(1, smaller(splits, tiles_per_row)));
}

inline constexpr int kMxGroup = describe(IndexFormat::kMxfp8, 0).group;

enum class KeyState : uint8_t { kPresent, kPadding, kPastCache };

__device__ __forceinline__ KeyState state_of_page(const IndexCache& cache, int64_t page) {
  if (page < 0) return KeyState::kPadding;
  return page < cache.pages ? KeyState::kPresent : KeyState::kPastCache;
}

// The score of a key that `row` needs and that is not present.
__device__ __forceinline__ float missing_score(KeyState state, const Faults& faults, int64_t row) {
  if (state == KeyState::kPastCache) faults.report(Fault::kPage, row);
  return -kInfinity;
}

// Where a key lies. The addresses mean nothing unless it is present.
struct KeyPlace {
  KeyState state = KeyState::kPadding;
  const std::byte* elements = nullptr;
  const std::byte* scale = nullptr;  // Null for flat keys that have none.
};

// The page that holds a row's `position`; 0 for flat keys. `origin` is the row of the page table,
// or the first flat key.
__device__ __forceinline__ FetchedInt page_of(const IndexScoresParams& p, int64_t origin,
                                              int position) {
  return p.cache ? p.page_table.row(origin).fetch(narrow_quotient(position, p.cache.page_size))
                 : FetchedInt{};
}

__device__ __forceinline__ KeyPlace place_of(const IndexScoresParams& p, int64_t origin,
                                             int position, int64_t page) {
  if (!p.cache) {
    const int64_t key = origin + position;
    return {page < 0 ? KeyState::kPadding : KeyState::kPresent, p.keys.row(key),
            p.key_scales.row(key)};
  }
  const Divisor& page_size = p.cache.page_size;
  const int offset =
      position - narrow_quotient(position, page_size) * static_cast<int>(page_size.value);
  return {state_of_page(p.cache, page), p.cache.codes(page, offset), p.cache.scale(page, offset)};
}

// Number `i` of a query's head or of a key. The only scales among the numbers are mx scales.
__device__ __forceinline__ float number(const Format& format, StoredRow row, int i) {
  const float code = load_code(format, row.data, i);
  return format.scale == Scale::kE8m0 ? code * load_scale(Scale::kE8m0, row.scales, i / kMxGroup)
                                      : code;
}

// What no product may fall below.
IXA_INLINE float floor_of(const IndexScoresParams& p) { return p.relu ? 0 : -kInfinity; }

// Unlike fmaxf, this keeps a NaN.
__device__ __forceinline__ float at_least(float x, float floor) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(x), "f"(floor));
  return result;
}

// The tensor cores take 16 keys of a warp as rows and heads as columns. Of each 8 heads a lane gets
// four products: two heads of key lane / 4, then the same two of the key 8 further on. This adds
// them to the two keys' sums; `weights` has the lane's two of each 8.
template <int kHeads, typename Rectify>
__device__ __forceinline__ void add_heads(float2& sums, const float* products, const float* weights,
                                          Rectify rectify) {
#pragma unroll
  for (int i = 0; i < kHeads / 4; ++i) {
    sums.x = fmaf(rectify(products[i / 2 * 4 + i % 2]), weights[i], sums.x);
    sums.y = fmaf(rectify(products[i / 2 * 4 + i % 2 + 2]), weights[i], sums.y);
  }
}

// Two sums over a pair of lanes for one shuffle: the lane with `bit` clear gets that of `low`, and
// the other that of `high`.
__device__ __forceinline__ float sum_and_deal(float low, float high, int bit) {
  const bool is_high = (threadIdx.x & bit) != 0;
  return (is_high ? high : low) + __shfl_xor_sync(kAllLanes, is_high ? low : high, bit);
}

// Which of the warp's 16 keys a lane holds after sum_and_deal(sums.x, sums.y, 1).
__device__ __forceinline__ int dealt_key() { return lane_id() / 4 + lane_id() % 2 * 8; }

}  // namespace ixa::cuda::index_scores
