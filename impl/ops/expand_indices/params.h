#pragma once

#include "impl/core/slot_map.h"
#include "impl/ops/dispatch.h"

namespace ixa {

struct PositionRange {
  int first = 0;
  int count = 0;

  // Its part number `i`, when each part has `size` positions.
  IXA_INLINE PositionRange part(int i, int size) const {
    const int before = smaller<int64_t>(int64_t{i} * size, count);
    return {first + before, smaller(size, count - before)};
  }
};

// A row's list is the range of each of its blocks, and then its last range.
struct ExpandIndicesParams {
  static constexpr Tier kTopCpuTier = Tier::kPortable;

  int64_t rows = 0;  // R
  int k = 0;         // 0 when selected_lens is the only output.
  IntVector row_lens;
  int64_t window = 0;
  IntTable blocks;  // With a window it is absent, and has no columns.
  Divisor block_size;
  bool tail = false;
  RequestMap map;

  OutTable<int32_t> indices;
  OutTable<int32_t> slots;
  OutVector<int32_t> selected_lens;

  bool empty() const { return rows == 0; }

  IXA_INLINE int length(int64_t row, const Faults& faults) const {
    return static_cast<int>(faults.cut(row_lens[row], kMaxContext, row));
  }

  // It is empty for padding, and past the row's end.
  IXA_INLINE PositionRange block_range(int64_t block, int length) const {
    if (block < 0 || block > block_size.quotient(length)) return {};
    const int64_t first = block * block_size.value;
    return {static_cast<int>(first), static_cast<int>(smaller(block_size.value, length - first))};
  }

  // What follows the blocks: the window or the tail.
  IXA_INLINE PositionRange last_range(int length) const {
    const int64_t wanted = tail ? block_size.remainder(length) : window;
    const auto count = static_cast<int>(smaller<int64_t>(wanted, length));
    return {length - count, count};
  }

  // Lists a range from `column` on, as far as the outputs reach.
  IXA_INLINE void write_range(int64_t row, int64_t request, int64_t column, PositionRange range,
                              const Faults& faults) const {
    const int kept = larger<int64_t>(0, smaller<int64_t>(range.count, k - column));
    for (int i = 0; indices && i < kept; ++i) indices.row(row).set(column + i, range.first + i);
    const Divisor& page_size = map.pages.page_size;
    for (int i = 0; slots && i < kept;) {
      // Within a page, the slots that follow a sound one are its successors, up to int32's end.
      const int32_t slot = map.slot(row, request, range.first + i, faults);
      const int64_t rest_of_page = page_size.value - page_size.remainder(range.first + i);
      const int64_t sound = slot < 0 ? 1 : smaller(rest_of_page, kInt32Max - slot + 1);
      const int count = smaller<int64_t>(sound, kept - i);
      for (int j = 0; j < count; ++j) slots.row(row).set(column + i + j, slot + j);
      i += count;
    }
  }

  IXA_INLINE void write_padding(int64_t row, int64_t column) const {
    indices.row(row).set(column, -1);
    slots.row(row).set(column, -1);
  }

  // `count` is the length of the whole list, before any cut.
  IXA_INLINE void write_count(int64_t row, int64_t count, const Faults& faults) const {
    const int64_t room = indices || slots ? k : kMaxContext;
    selected_lens.set(row, static_cast<int32_t>(faults.cut(count, room, row)));
  }
};

IXA_DECLARE_KERNELS(expand_indices, ExpandIndicesParams)

}  // namespace ixa
