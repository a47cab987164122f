// The mapping from a row's positions to cache slots: through a page table, or by an offset.
#pragma once

#include "impl/core/faults.h"
#include "impl/core/views.h"

namespace ixa {

struct RowSlotMap {
  IntVector pages;      // From the row's first column. Absent: slot = index + offset.
  int64_t columns = 0;  // Of `pages`.
  int64_t offset = 0;   // Negative makes every slot -1, with or without a table.
  int64_t page_count = 0;
  Divisor page_size;
  int64_t row = 0;

  // -1 for a negative index, and for whatever is padding or a fault.
  IXA_INLINE int32_t slot(int64_t index, const Faults& faults) const {
    if (index < 0 || offset < 0) return -1;
    if (!pages) return narrow(smaller(offset, kInt32Max + 1) + index, faults);
    const int64_t column = page_size.quotient(index);
    if (!faults.in_range(column, columns, Fault::kPosition, row)) return -1;
    return slot_in(pages[column], index - column * page_size.value, faults);
  }

  // The last step of slot(), for a kernel that has fetched the page itself.
  IXA_INLINE int32_t slot_in(int64_t page, int64_t within, const Faults& faults) const {
    if (!faults.in_range(page, page_count, Fault::kPage, row)) return -1;
    return narrow(smaller(page, kInt32Max + 1) * page_size.value + within, faults);
  }

  IXA_INLINE int32_t narrow(int64_t wide, const Faults& faults) const {
    return faults.in_range(wide, kInt32Max + 1, Fault::kOverflow, row) ? static_cast<int32_t>(wide)
                                                                       : -1;
  }
};

struct SlotMap {
  IntTable table;  // Absent: `offsets`.
  Divisor page_size;
  int64_t page_count = INT64_MAX;  // The cache's, in the operators that see it.
  IntVector table_starts;
  IntVector offsets;

  // With a table, `request` must be one of its rows.
  IXA_INLINE RowSlotMap at(int64_t row, int64_t request) const {
    if (!table) return {{}, 0, offsets.get(row, 0), page_count, page_size, row};
    const int64_t start = table_starts.get(row, 0);
    const int64_t first = smaller(larger<int64_t>(start, 0), table.columns);
    return {table.row(request).from(first),
            table.columns - first,
            smaller<int64_t>(start, 0),
            page_count,
            page_size,
            row};
  }

  IXA_INLINE SlotMap from(int64_t row) const {
    return {table, page_size, page_count, table_starts.from(row), offsets.from(row)};
  }
};

// A page table whose rows `row_requests` picks.
struct RequestMap {
  SlotMap pages;
  IntVector row_requests;  // Absent: the row's own number.

  IXA_INLINE int64_t request(int64_t row) const { return row_requests.get(row, row); }

  // A row of nothing but padding needs no request, so its request is not checked.
  IXA_INLINE int32_t slot(int64_t row, int64_t request, int64_t index, const Faults& faults) const {
    if (index < 0 || !faults.in_range(request, pages.table.rows, Fault::kRequest, row)) return -1;
    return pages.at(row, request).slot(index, faults);
  }
};

}  // namespace ixa
