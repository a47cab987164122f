// The writing of a row's winners.
#pragma once

#include <type_traits>

#include "impl/cuda/ptx/copy.cuh"
#include "impl/ops/topk/cuda/select/extent.cuh"
#include "impl/ops/topk/cuda/select/slice.cuh"

namespace ixa::cuda::topk {

// The usual mappings in 32 bits: slot = pages[index >> shift] * 2^shift + (index's low bits),
// for a page below page_limit. With a shift of 31, pages[0] is an offset that is added as it is.
struct alignas(16) QuickMap {
  const int32_t* pages;
  uint32_t page_limit;
  int shift;
  int32_t* out;  // The row of the only output, if that is contiguous indices or slots.
};

// In shared memory.
struct RowOutput {
  static constexpr int kStagedPages = 1024;

  QuickMap quick;
  int32_t staged_pages[kStagedPages];

  // By one warp. It is complete after that warp's wait_for_copies and a barrier. Copying the
  // slice's pages here takes a trip to L2 off the end of the kernel.
  template <DType kType>
  __device__ __forceinline__ void prepare(const RankingParams& p, const Plan& plan, uint32_t row,
                                          const Extent& extent, const Slice<kType>& slice) {
    const IntTable& table = p.map.table;
    if (lane_id() == 0) quick.out = reinterpret_cast<int32_t*>(plan.only_output.row(row).data);
    const int shift = plan.page_shift;
    const auto start = static_cast<uint32_t>(extent.map_start);
    const int last = (slice.end_index() - 1) >> max(shift, 0);
    if (shift < 0 || extent.map_start < 0 || start + last >= static_cast<uint32_t>(table.columns)) {
      if (lane_id() > 0) return;
      staged_pages[0] = p.slots ? extent.map_start : 0;
      quick.pages = staged_pages;
      quick.page_limit = table && p.slots ? 0 : (1U << 31) - slice.length;
      quick.shift = 31;
      return;
    }
    const int32_t* pages = reinterpret_cast<const int32_t*>(table.row(extent.request).data) + start;
    const int first = slice.first_index() >> shift;
    if (last - first < kStagedPages) {
#pragma unroll 1
      for (int i = lane_id(); i <= last - first; i += kWarp) {
        copy4_async(shared_address(staged_pages + i), pages + first + i);
      }
      commit_copies();
      pages = staged_pages - first;
    }
    if (lane_id() > 0) return;
    quick.pages = pages;
    quick.page_limit = plan.page_limit;
    quick.shift = shift;
  }
};

// For whatever a QuickMap does not settle.
static __device__ __noinline__ int32_t any_slot(const SlotMap& map, uint32_t row,
                                                const Extent& extent, int index, Faults faults) {
  return map.at(row, extent.request).slot(index, faults);
}

// A winner and its place in the output. A negative index is no winner.
struct Entry {
  uint32_t at;
  int index;
};

inline constexpr int kUnrolled = 2;  // The entries that a lane writes at once.

template <DType kType>
class RowWriter {
 public:
  __device__ __forceinline__ RowWriter(const RankingParams& p, uint32_t row, const Extent& extent,
                                       const RowOutput& output, const Slice<kType>& slice,
                                       const Faults& faults)
      : p_(p),
        row_(row),
        extent_(extent),
        quick_(output.quick),
        page_size_(quick_.shift < 31 ? 1U << quick_.shift : 1),
        slice_(slice),
        faults_(faults) {}

  __device__ __forceinline__ void winner(uint32_t at, uint32_t index) const {
    if (p_.slots) set(p_.slots, at, p_.slots.column_stride, slot(index));
    if (p_.indices) set(p_.indices, at, p_.indices.column_stride, static_cast<int32_t>(index));
    if (p_.values) [[unlikely]] {
      reinterpret_cast<Bits*>(p_.values.row(row_))[at] =
          reinterpret_cast<const Bits*>(slice_.origin)[slice_.head + index];
    }
  }

  // By a whole warp. Calls loop(write), where write(entries) takes kUnrolled entries of each lane.
  // With one contiguous output it has no branch, and the loop is repeated if a page was unusual.
  template <typename Loop>
  __device__ __forceinline__ void write_all(Loop loop) const {
    if (quick_.out != nullptr) [[likely]] {
      uint32_t highest_page = 0;
      __builtin_assume(__isGlobal(quick_.out));
      loop([&](const Entry(&entries)[kUnrolled]) {
        uint32_t pages[kUnrolled];
#pragma unroll
        for (int i = 0; i < kUnrolled; ++i) {
          pages[i] = entries[i].index >= 0 ? page_of(entries[i].index) : 0;
          highest_page = max(highest_page, pages[i]);
        }
#pragma unroll
        for (int i = 0; i < kUnrolled; ++i) {
          const int32_t slot = slot_in(pages[i], entries[i].index);
          if (entries[i].index >= 0) quick_.out[entries[i].at] = slot;
        }
      });
      if (__all_sync(kAllLanes, highest_page < quick_.page_limit)) [[likely]] {
        return;
      }
    }
    loop([&](const Entry(&entries)[kUnrolled]) {
#pragma unroll
      for (const Entry& entry : entries) {
        if (entry.index >= 0) winner(entry.at, entry.index);
      }
    });
  }

  // Entries [from, k), shared among the team's `threads`, of which `first_thread` is the block's.
  __device__ __forceinline__ void padding(int from, int k, int first_thread, int threads) const {
#pragma unroll 1
    for (int at = from + first_thread + thread_id(); at < k; at += threads) {
      if (p_.indices) set(p_.indices, at, p_.indices.column_stride, -1);
      if (p_.slots) set(p_.slots, at, p_.slots.column_stride, -1);
      if (p_.values) store_float(p_.values.row(row_), kType, at, -kInfinity);
    }
  }

 private:
  using Bits = ScoreBits<kType>;

  __device__ __forceinline__ void set(const OutTable<int32_t>& to, uint32_t at, int64_t stride,
                                      int32_t value) const {
    store(to.data + row_ * to.row_stride + at * stride, value);
  }

  __device__ __forceinline__ uint32_t page_of(uint32_t index) const {
    return quick_.pages[index >> quick_.shift];
  }

  __device__ __forceinline__ int32_t slot_in(uint32_t page, uint32_t index) const {
    return static_cast<int32_t>(page * page_size_ + (index & ((1U << quick_.shift) - 1)));
  }

  __device__ __forceinline__ int32_t slot(uint32_t index) const {
    const uint32_t page = page_of(index);
    if (page >= quick_.page_limit) [[unlikely]] {
      return any_slot(p_.map, row_, extent_, static_cast<int>(index), faults_);
    }
    return slot_in(page, index);
  }

  const RankingParams& p_;
  const uint32_t row_;
  const Extent& extent_;
  const QuickMap quick_;  // A copy, in registers.
  const uint32_t page_size_;
  const Slice<kType>& slice_;
  const Faults& faults_;
};

}  // namespace ixa::cuda::topk
