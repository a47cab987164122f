// What the tensor-core kernels share: the models' row of 512 + 64, and a block's share of the work.
#pragma once

#include "impl/cuda/attention/softmax.cuh"
#include "impl/cuda/ptx/copy.cuh"
#include "impl/formats/catalogue.h"
#include "impl/ops/sparse_attention/params.h"

namespace ixa::cuda::sparse_attention {

inline constexpr int kLatentDim = 512;
inline constexpr int kRopeDim = 64;
inline constexpr Format kByteRow = describe(CacheFormat::kFp8Blocks, kLatentDim, kRopeDim);
inline constexpr int kGroupDim = kByteRow.group;
inline constexpr int kGroups = kByteRow.groups();
inline constexpr int kScalesOffset = kByteRow.code_bytes();
inline constexpr int kRopeOffset = kByteRow.plain_offset();
inline constexpr int kByteRowBytes = kByteRow.bytes();
inline constexpr int kFloatRowBytes = 2 * (kLatentDim + kRopeDim);

// address + count * stride, in the one instruction that the compiler does not always find.
__device__ __forceinline__ const std::byte* offset_by(const std::byte* address, int count,
                                                      int stride) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(address) : "r"(count), "r"(stride));
  __builtin_assume(__isGlobal(address));
  return address;
}

// The 16-byte chunks between a row and the start of the 128-byte line that it begins in.
__device__ __forceinline__ int line_shift(const std::byte* row) {
  return static_cast<unsigned>(reinterpret_cast<uintptr_t>(row)) / 16 % 8;
}

// Eight lanes copy a row, and each step of theirs asks L2 for one whole line. This is a lane's
// share.
template <bool kBytes>
struct RowCopy {
  static constexpr int kChunks = (kBytes ? kByteRowBytes : kFloatRowBytes) / 16;
  static constexpr int kLines = kBytes ? ceil_div(kChunks + 7, 8) : kChunks / 8;

  int first;  // The lane's first chunk: negative where the line starts before the row.
  const std::byte* from;
  bool present;  // An absent key becomes zeros.

  __device__ __forceinline__ static RowCopy of(const std::byte* row, bool present) {
    const int first = lane_id() % 8 - (kBytes ? line_shift(row) : 0);
    return {first, offset_by(row, first, 16), present};
  }

  // Lines land `pitch` apart. There is one policy or none.
  template <typename... Policy>
  __device__ __forceinline__ void start(uint32_t to, int pitch, Policy... policy) const {
    if constexpr (sizeof...(policy) > 0) to = unsplittable(to);
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      const bool whole = !kBytes || (line > 0 && 8 * line + 8 <= kChunks);
      if (whole || (line == 0 ? first >= 0 : first + 8 * line < kChunks)) {
        copy16_async(to + line * pitch, from + 128 * line, present, policy...);
      }
    }
  }
};

// One block for each block of heads, split of the keys and row, in that order, so that blocks that
// read the same keys run together. Every row of the query, the cache and the output is 16-byte
// aligned, slots and the strides below fit int32, and pages with a gap are a power of two long.
struct TiledAttention {
  SparseAttentionParams p;
  AttentionOutputs outputs;  // Split s of row r is row s * p.rows + r.
  Faults faults;
  int splits = 1;
  int head_blocks = 1;
  int row_stride = 0;  // The cache's, narrowed.
  int page_gap = 0;
  int slot_stride = 0;  // Between a row's entries, narrowed.
  int first_row = 0;
  int rows = 0;            // At most 65535, a grid's limit.
  bool streaming = false;  // The keys will not be read again soon.

  dim3 grid() const { return dim3(head_blocks, splits, rows); }

  __device__ __forceinline__ const std::byte* cache_row(int slot) const {
    return offset_by(offset_by(p.pools[0].cache.data, slot, row_stride),
                     slot >> p.pools[0].cache.page_size.shift, page_gap);
  }
  // Calls copy(policy), or copy(): even the normal policy, if named, makes L2 slower.
  template <typename Copy>
  __device__ __forceinline__ void with_key_policy(Copy copy) const {
    streaming ? copy(L2Policy::evict_first()) : copy();
  }
  __device__ __forceinline__ int row() const { return first_row + static_cast<int>(blockIdx.z); }
  __device__ __forceinline__ int64_t output_row() const {
    return int64_t{blockIdx.y} * static_cast<int>(p.rows) + row();
  }
};

struct TiledKernel {
  int heads;     // Of one block.
  int keys;      // Of one tile.
  int resident;  // Blocks that share a multiprocessor.
  void (*launch)(const Call& call, const TiledAttention& task);
};

// For 16 heads.
TiledKernel mma_kernel(DType cache);
TiledKernel hopper_mma_kernel(DType cache, bool streaming);
// For 64 heads.
TiledKernel wide_mma_kernel(DType query, bool bytes);
TiledKernel wgmma_kernel(DType query, bool bytes);

// The entries of `slots` that this block attends to, in tiles of kKeys. Splits take a row's tiles
// in turn, so they stay balanced however few keys the row has.
template <int kKeys>
struct KeyTiles {
  const TiledAttention& task;
  int selected = 0;

  __device__ __forceinline__ int column(int tile, int key = 0) const {
    return (tile * task.splits + static_cast<int>(blockIdx.y)) * kKeys + key;
  }

  // A column past the row's end reads its last entry.
  __device__ __forceinline__ const std::byte* entry_at(int column) const {
    return offset_by(task.p.pools[0].slots.row(task.row()).data, min(column, task.p.pools[0].k - 1),
                     task.slot_stride);
  }

  __device__ __forceinline__ FetchedInt fetch(int column) const { return fetch(entry_at(column)); }
  __device__ __forceinline__ FetchedInt fetch(const std::byte* at) const {
    return {load<int>(at), task.p.pools[0].slots.wide ? load<int>(at + 4) : 0,
            task.p.pools[0].slots.wide};
  }

  // Before slot(); fetch() does not wait for it.
  __device__ __forceinline__ void read_length() {
    selected = task.p.pools[0].selected(task.row(), task.faults);
  }

  // -1 where the entry names no key.
  __device__ __forceinline__ int slot(FetchedInt entry, int column) const {
    const bool counts = column < selected;
    const bool sound = entry.high == 0 && static_cast<unsigned>(entry.low) <
                                              static_cast<unsigned>(task.p.pools[0].cache.slots);
    if (counts && !sound && entry.value() >= 0) [[unlikely]]
      task.p.holds(task.p.pools[0], INT64_MAX, task.row(), task.faults);
    return counts && sound ? entry.low : -1;
  }
};

// Masks the logits of one accumulator fragment whose key's bit is clear.
template <int kCount, typename Bits>
__device__ __forceinline__ void mask_logits(float (&logits)[kCount], Bits present) {
  static_assert(8 * sizeof(Bits) == 2 * kCount);
  if (present == static_cast<Bits>(~Bits{0})) return;
  present >>= lane_id() % 4 * 2;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if ((present >> (i / 4 * 8 + i % 2) & 1) == 0) logits[i] = -kInfinity;
  }
}

}  // namespace ixa::cuda::sparse_attention
