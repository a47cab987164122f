// The writing of a row's winners.
#pragma once

#include <type_traits>

#include "impl/cuda/ptx/copy.cuh"
#include "impl/ops/topk/cuda/select/slice.cuh"

namespace ixa::cuda::topk {

// The usual mappings in 32 bits: slot = pages[index >> shift] * page_size + (index's low bits),
// for a page below page_limit. An offset is one page that holds every index.
struct alignas(16) QuickMap {
  const int32_t* pages;
  uint32_t page_limit;
  uint32_t page_size;
  int shift;
};

struct alignas(16) Destinations {
  OutVector<int32_t> indices;
  OutVector<int32_t> slots;
  std::byte* values;
};

// In shared memory. Warps that would otherwise idle work it out for the whole block.
struct RowOutput {
  static constexpr int kStagedPages = 1024;

  Destinations to;
  QuickMap quick;
  RowSlotMap map;  // For whatever `quick` does not settle.
  int32_t staged_pages[kStagedPages];

  // Warps 1 and 2 do the work. It is complete after their wait_for_copies and a barrier.
  template <DType kType>
  __device__ __forceinline__ void prepare(const RankingParams& p, int64_t row, int64_t request,
                                          const Slice<kType>& slice, int warp) {
    if (warp == 1 && p.slots && slice.length > 0) {
      prepare_quick(p.map.at(row, request), slice.first_index(), slice.end_index());
    }
    if (warp == 2 && lane_id() == 0) {
      to = {p.indices.row(row), p.slots.row(row), p.values ? p.values.row(row) : nullptr};
      if (p.slots && slice.length > 0) map = p.map.at(row, request);
    }
  }

 private:
  // Copying the slice's pages here takes a trip to L2 off the end of the kernel.
  __device__ __forceinline__ void prepare_quick(const RowSlotMap& any, int first_index,
                                                int end_index) {
    constexpr uint32_t kSlotLimit = 1U << 31;
    QuickMap usual = {staged_pages, 0, 1, 31};
    const int shift = any.page_size.shift;
    if (!any.pages) {
      if (static_cast<uint64_t>(any.offset) < kSlotLimit) usual.page_limit = kSlotLimit - end_index;
      if (lane_id() == 0) staged_pages[0] = static_cast<int32_t>(any.offset);
    } else if (any.pages.stride == sizeof(int32_t) && !any.pages.wide && shift >= 0 &&
               any.offset == 0 && (end_index - 1) >> shift < any.columns) {
      usual = {reinterpret_cast<const int32_t*>(any.pages.data),
               static_cast<uint32_t>(smaller<int64_t>(any.page_count, kSlotLimit >> shift)),
               1U << shift, shift};
      const int first = first_index >> shift;
      const int columns = ((end_index - 1) >> shift) + 1 - first;
      if (columns <= kStagedPages) {
#pragma unroll 1
        for (int i = lane_id(); i < columns; i += kWarp) {
          copy4_async(shared_address(staged_pages + i), usual.pages + first + i);
        }
        commit_copies();
        usual.pages = staged_pages - first;
      }
    }
    if (lane_id() == 0) quick = usual;
  }
};

static __device__ __noinline__ int32_t any_slot(const RowSlotMap& map, int index, Faults faults) {
  return map.slot(index, faults);
}

template <DType kType>
class RowWriter {
 public:
  __device__ __forceinline__ RowWriter(const RowOutput& output, const Slice<kType>& slice,
                                       const Faults& faults)
      : to_(output.to), quick_(output.quick), map_(output.map), slice_(slice), faults_(faults) {}

  __device__ __forceinline__ void winner(uint32_t at, uint32_t index) const {
    if (to_.slots) set(to_.slots, at, slot(index));
    if (to_.indices) set(to_.indices, at, static_cast<int32_t>(index));
    if (to_.values != nullptr) [[unlikely]] {
      reinterpret_cast<Bits*>(to_.values)[at] =
          reinterpret_cast<const Bits*>(slice_.origin)[slice_.head + index];
    }
  }

  // Calls loop(write) with winner(), or with a shorter form of it when only compact slots are
  // asked.
  template <typename Loop>
  __device__ __forceinline__ void with_quickest(Loop loop) const {
    if (to_.indices || to_.values != nullptr || to_.slots.stride != sizeof(int32_t)) {
      return loop([&](uint32_t at, uint32_t index) { winner(at, index); });
    }
    loop([&](uint32_t at, uint32_t index) {
      set({to_.slots.data, sizeof(int32_t)}, at, slot(index));
    });
  }

  // Entries [from, k), shared among the row's blocks.
  __device__ __forceinline__ void padding(int from, int k, int rank, int parts) const {
#pragma unroll 1
    for (int at = from + rank * kThreads + thread_id(); at < k; at += parts * kThreads) {
      to_.indices.set(at, -1);
      to_.slots.set(at, -1);
      if (to_.values != nullptr) store_float(to_.values, kType, at, -kInfinity);
    }
  }

 private:
  using Bits = std::conditional_t<kType == DType::kF32, uint32_t, uint16_t>;

  __device__ __forceinline__ static void set(const OutVector<int32_t>& to, uint32_t at,
                                             int32_t value) {
    __builtin_assume(__isGlobal(to.data));
    store(to.data + at * to.stride, value);
  }

  __device__ __forceinline__ int32_t slot(uint32_t index) const {
    const uint32_t page = quick_.pages[index >> quick_.shift];
    if (page >= quick_.page_limit) [[unlikely]] {
      return any_slot(map_, static_cast<int>(index), faults_);
    }
    return static_cast<int32_t>(page * quick_.page_size + (index & ((1U << quick_.shift) - 1)));
  }

  const Destinations to_;  // Copies, in registers.
  const QuickMap quick_;
  const RowSlotMap& map_;
  const Slice<kType>& slice_;
  const Faults& faults_;
};

}  // namespace ixa::cuda::topk
