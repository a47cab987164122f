// How the tuned scorers lay out rows in shared memory, and the words that they use.
//
//   slab    128 dims of a row. Rows are padded with zeros to whole slabs.
//   panel   one line of each of some rows: 128 swizzled() bytes, or the 64 of an fp4 slab.
//   column  one head of one query row. A row's heads are padded to whole octets of 8 columns.
//   part    the columns that are multiplied at once.
//   tile    the keys that a warpgroup scores at once.
#pragma once

#include "impl/cuda/ptx/copy.cuh"
#include "impl/ops/index_scores/cuda/kernels.cuh"

namespace ixa::cuda::index_scores {

inline constexpr int kSlabDims = 128;
inline constexpr int kOctet = 8;
inline constexpr int kPanelLine = 128;
inline constexpr uint32_t kUnitScales = 0x7f7f7f7f;  // A slab's four e8m0 scales, all 1.

IXA_INLINE constexpr int slab_bytes(Code code) { return kSlabDims * bits_of(code) / 8; }
IXA_INLINE constexpr int line_bytes(Code code) { return smaller(slab_bytes(code), +kPanelLine); }
IXA_INLINE constexpr int slab_panels(Code code) { return slab_bytes(code) / line_bytes(code); }

struct Panels {
  uint32_t address = 0;
  int stride = 0;
};

// The offset of a 16-byte chunk in a panel.
template <int kLine>
__device__ __forceinline__ int panel_offset(int row, int chunk) {
  return kLine == kPanelLine ? swizzled(row, chunk) : row * kLine + chunk * 16;
}

// The tensor cores give the four lanes of quad g the rows g, g + 8, g + 16 and g + 24 of a warp's
// 32. Each lane owns one of them: it looks that row up, and stores its scores.
__device__ __forceinline__ int row_of_lane(int lane) { return lane / 4 + lane % 4 * 8; }

// Where a column's weight lies among a task's, so that a lane reads four of its own at once.
__device__ __forceinline__ int weight_index(int column) {
  return column / 16 * 16 + column % 8 / 2 * 4 + column % 16 / 8 * 2 + column % 2;
}

// The lane's two weights of each octet of a part.
template <int kCount>
__device__ __forceinline__ void load_weights(float (&weights)[kCount], uint32_t part_weights) {
  const uint32_t own = part_weights + lane_id() % 4 * 16;
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    const uint4 four = load16_shared(own + i * 16);
    memcpy(weights + i, &four, sizeof four);
  }
}

}  // namespace ixa::cuda::index_scores
