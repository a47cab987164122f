// What the tensor-core kernels are given. A kernel has three parts: a key source (keys.cuh) finds a
// tile's rows, a decoder brings them into shared memory as operands, and the products follow.
#pragma once

#include <utility>

#include "impl/cuda/attention/softmax.cuh"
#include "impl/cuda/tiles/decode.cuh"
#include "impl/formats/catalogue.h"
#include "impl/ops/sparse_attention/params.h"

namespace ixa::cuda::sparse_attention {

// A row of a tile has kValueDims that are summed, and a tail that only counts in the logits.
// Narrower rows are padded with zeros.
inline constexpr int kValueDims = 512;
inline constexpr int kTailDims = 64;
inline constexpr int kTileDims = kValueDims + kTailDims;

// How a kernel's tiles are filled.
enum class Decoder {
  kCopy,    // Aligned floats of kValueDims or kTileDims are copied as they are.
  kStaged,  // Aligned rows of a staged format are copied, and then widened in shared memory.
  kAny,     // Anything else is decoded from global memory.
};

// The quantised formats that have a decoder of their own. One whose scales follow its codes also
// stands for the same in planes.
inline constexpr int kStagedFormats = 7;

IXA_INLINE constexpr Format staged_format(int index) {
  constexpr Format kFormats[kStagedFormats] = {
      describe(CacheFormat::kFp8Blocks, kValueDims, kTailDims),
      describe(CacheFormat::kFp8Planes, kValueDims),
      describe(CacheFormat::kFp8Blocks, kValueDims),
      describe(CacheFormat::kMxfp8, kValueDims),
      describe(CacheFormat::kNvfp4, kValueDims),
      describe(CacheFormat::kFp8Plain, kValueDims),
      describe(CacheFormat::kFp8Plain, kTileDims)};
  return kFormats[index];
}

// Some of the staged formats, as a bit for each.
struct FormatSet {
  uint32_t bits = 0;

  template <typename Predicate>
  static constexpr FormatSet where(Predicate holds) {
    FormatSet set;
    for (int i = 0; i < kStagedFormats; ++i) set.bits |= holds(staged_format(i)) ? 1U << i : 0;
    return set;
  }
  IXA_INLINE constexpr bool has(int index) const { return index >= 0 && (bits >> index & 1) != 0; }

  // The bounds of a row's 16-byte chunks of data, in planes or not, and of all its staged bytes.
  IXA_INLINE constexpr int fewest_chunks() const {
    return -largest([](const Format& f) {
      return -(f.bytes() - (size_of(f.scale) == 1 ? f.scale_bytes() : 0)) / 16;
    });
  }
  IXA_INLINE constexpr int most_chunks() const {
    return largest([](const Format& f) { return f.data_bytes() / 16; });
  }
  IXA_INLINE constexpr int most_staged_bytes() const {
    return largest([](const Format& f) { return round_up(StagedOffsets::of(f).end, 16); });
  }

  template <typename Measure>
  IXA_INLINE constexpr int largest(Measure measure) const {
    int most = INT32_MIN;
    for (int i = 0; i < kStagedFormats; ++i) {
      if (has(i)) most = larger(most, measure(staged_format(i)));
    }
    return most;
  }
};

inline constexpr FormatSet kAllStagedFormats = {(1U << kStagedFormats) - 1};

template <int kIndex>
struct StagedFormat {
  static constexpr Format kFormat = staged_format(kIndex);
};

// Calls body(StagedFormat<index>{}) for an index that is in the set.
template <FormatSet kSet, int kIndex = 0, typename Body>
__device__ __forceinline__ void with_format(int index, Body body) {
  constexpr uint32_t kRest = kSet.bits >> kIndex;
  if constexpr (kRest % 2 != 0) {
    if (kRest == 1 || index == kIndex) return body(StagedFormat<kIndex>{});
  }
  if constexpr (kRest > 1) with_format<kSet, kIndex + 1>(index, body);
}

// These kernels loop over rows with their registers full. Read in this way, what follows from a
// thread's number is worked out where it is used, and not kept across that loop.
__device__ __forceinline__ unsigned thread_id() {
  unsigned id;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(id));
  __builtin_assume(id < 1024);
  return id;
}
__device__ __forceinline__ int lane_id() { return static_cast<int>(thread_id() % kWarp); }

// Tells the compiler that every lane has the same value, which then needs no register in each.
__device__ __forceinline__ int uniform(int value) { return __reduce_max_sync(kAllLanes, value); }

// From sm_90 on, each use would otherwise derive the address again from a special register, which
// is slow to read.
template <typename Shared>
__device__ __forceinline__ Shared& block_shared() {
  extern __shared__ __align__(1024) std::byte block_memory[];
#if __CUDA_ARCH__ >= 900
  return *shared_pointer<Shared>(uniform(static_cast<int>(shared_address(block_memory))));
#else
  return *reinterpret_cast<Shared*>(block_memory);
#endif
}

// address + count * stride, in the one instruction that the compiler does not always find.
__device__ __forceinline__ const std::byte* offset_by(const std::byte* address, int count,
                                                      int stride) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(address) : "r"(count), "r"(stride));
  __builtin_assume(__isGlobal(address));
  return address;
}

// A KeyPool whose slots and strides fit int32. Fields that are read together are neighbours.
struct TiledPool {
  const std::byte* list = nullptr;  // Row 0's entry for column 0, were the pool to start there.
  int list_stride = 0;
  int entry_stride = 0;
  int last_column = 0;
  int high_word = 0;  // Its offset in an entry of int64, or 0 for int32.

  const std::byte* data = nullptr;
  int row_stride = 0;
  int page_gap = 0;
  uint32_t page_multiplier = 0;  // With page_shift, it divides a slot by the page size.
  int page_shift = 0;
  int slots = 0;
  int page_size = 0;

  int chunks = 0;        // Of 16 bytes, in a row's data.
  int staged_first = 0;  // StagedOffsets::first.
  int format = -1;       // Among the staged formats.
  int plane_bytes = 0;   // Of a row's scales, if they lie in a plane.
  int first_scales = 0;  // From a page's first row to its scales.
  int scales_drift = 0;  // What each later row adds to that.
  int data_bytes = 0;    // Of a row.

  // These take slots that are not negative.
  __device__ __forceinline__ int page_of(int slot) const {
    return static_cast<int>(__umulhi(2U * slot, page_multiplier) >> page_shift);
  }
  __device__ __forceinline__ int in_page(int slot) const {
    return slot - page_of(slot) * page_size;
  }
  __device__ __forceinline__ const std::byte* row(int slot) const {
    return offset_by(offset_by(data, slot, row_stride), page_of(slot), page_gap);
  }
  // From a row's data to its scales.
  __device__ __forceinline__ int to_scales(int in_page) const {
    return first_scales + in_page * scales_drift;
  }
};

// How a launch's rows are divided among its blocks, if all are equally long. Row r takes the
// positions from r * weight of one line: `lead` of them for the cost of starting it, then one for
// each of its tiles. Block b takes the `quota` positions from b * quota.
struct Division {
  int tiles = 1;  // 1 keeps the rows whole, whatever their length.
  int lead = 0;
  int weight = 1;
  int quota = 1;
  bool streamed = false;  // A block may have parts of two rows.
  // Above 1, block b first takes every row_step-th row from b, whole, up to `whole_rows`. The line
  // starts with the row after those.
  int row_step = 1;
  int whole_rows = 0;
};

// Tells whether a launch's row lacks a key at the start of its last quarter.
struct ShortRowTest {
  const std::byte* signs =
      nullptr;  // The word of row 0's entry there that is negative for padding.
  int stride = 0;
  int index = 0;  // Of that entry in its list.
  IntVector lens;

  __device__ __forceinline__ const std::byte* sign_at(int row) const {
    return offset_by(signs, row, stride);
  }
  __device__ __forceinline__ bool is_short(int row, int sign) const {
    return (lens.get(row, INT64_MAX) <= index) | (sign < 0);
  }
};

// The results for the parts of rows that several blocks share, until they are merged.
struct PartialRows {
  std::byte* values =
      nullptr;  // fp16 [parts, heads, kValueDims], normalised, in units of their own.
  float2* statistics = nullptr;  // [parts, heads]: the lse, and that unit.
  float* max_logits = nullptr;   // [parts, heads]
  int2* spans =
      nullptr;  // [rows]: each row's first part and count, if the device divided the rows.
};

// The grid is head blocks by shares, so that blocks that read the same keys run together. A row's
// columns are the entries of pool 0, padded to whole tiles, and then those of pool 1.
struct TiledAttention {
  TiledPool pools[SparseAttentionParams::kPools];
  int second_column = INT32_MAX;  // If pool 1 has no entries.
  // These restate `p`, beside the other fields that every block reads first.
  int entries[SparseAttentionParams::kPools] = {};
  bool has_lengths[SparseAttentionParams::kPools] = {};
  int tiles = 0;  // Of a full row.
  int first_row = 0;
  int rows = 0;
  int shares = 0;  // At most 65535, a grid's limit.
  int head_blocks = 0;
  Division division;
  int start_tiles = 0;     // What starting a row costs.
  bool streaming = false;  // The keys will not be read again soon.
  bool fp8_conversion = false;
  bool aligned_query = false;  // Whole octets, each at a multiple of 16 bytes.
  bool aligned_out = false;    // Likewise.
  bool aligned_keys = false;   // Every row of the caches starts at a multiple of 16 bytes.
  Rows query_tail;             // From number kValueDims on.
  PartialRows partials;
  ShortRowTest short_rows;  // If the device divides the rows.
  AttentionOutputs outputs;
  Faults faults;
  SparseAttentionParams p;

  dim3 grid() const { return dim3(head_blocks, shares); }

  __device__ __forceinline__ int pool_of(int column) const { return column >= second_column; }
  // Calls copy(policy), or copy(): even the normal policy, if named, makes L2 slower.
  template <typename Copy>
  __device__ __forceinline__ void with_key_policy(Copy copy) const {
    streaming ? copy(L2Policy::evict_first()) : copy();
  }
};

struct TiledKernel {
  int heads = 0;          // Of one block.
  int keys = 0;           // Of one tile.
  int most_resident = 0;  // The blocks that a multiprocessor's registers hold.
  int shared_bytes = 0;
  void (*launch)(const Call& call, const TiledAttention& task) = nullptr;

  bool overlaps_rows = false;  // A block starts its next row before it has finished the last.

  explicit operator bool() const { return launch != nullptr; }
};

// What decides among the instances of a kernel.
struct TileContents {
  DType type;  // Of the query.
  Decoder decoder;
  bool has_tail;
  bool near;  // Every row lies within 64 GiB after its cache's first, in a page of under 2^16.
  int formats[SparseAttentionParams::kPools];  // With Decoder::kStaged.
};

// For 16 heads. They give no kernel for what they do not serve.
TiledKernel mma16_kernel(const Device& device, const TileContents& contents);
TiledKernel mma16_bulk_kernel(const TileContents& contents);
TiledKernel mma16_compact_kernel(const Device& device, const TileContents& contents);
TiledKernel wgmma16_kernel(const TileContents& contents);
// For 64 heads, and any contents.
TiledKernel mma64_kernel(const TileContents& contents);
TiledKernel wgmma64_kernel(const TileContents& contents);

// Writes the rows that have several parts.
void merge_partial_rows(const Call& call, const TiledAttention& task);

}  // namespace ixa::cuda::sparse_attention
