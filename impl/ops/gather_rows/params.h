#pragma once

#include "impl/core/views.h"
#include "impl/ops/dispatch.h"

namespace ixa {

// One source and its output. A row is pieces() contiguous runs of run_bytes; usually just one.
struct GatherPair {
  static constexpr int kMaxDims = 4;

  const std::byte* source = nullptr;
  std::byte* output = nullptr;
  int64_t source_rows = 0;
  int64_t source_row_stride = 0;
  int64_t output_row_stride = 0;
  int64_t run_bytes = 0;
  int dims = 0;  // The trailing dimensions that are not part of the run, innermost first.
  int64_t extent[kMaxDims] = {};
  int64_t source_stride[kMaxDims] = {};
  int64_t output_stride[kMaxDims] = {};

  struct Offsets {
    int64_t source = 0;
    int64_t output = 0;
  };

  IXA_INLINE int64_t pieces() const {
    int64_t count = 1;
    for (int d = 0; d < dims; ++d) count *= extent[d];
    return count;
  }

  // Where a run starts within its two rows.
  IXA_INLINE Offsets piece(int64_t number) const {
    Offsets offsets;
    for (int d = 0; d < dims; ++d) {
      offsets.source += number % extent[d] * source_stride[d];
      offsets.output += number % extent[d] * output_stride[d];
      number /= extent[d];
    }
    return offsets;
  }
};

// An index past a source is Fault::kPosition.
struct GatherRowsParams {
  static constexpr Tier kTopCpuTier = Tier::kPortable;
  static constexpr int kMaxPairs = 8;

  int64_t rows = 0;  // M
  IntVector indices;
  int pair_count = 0;  // Pairs with empty rows are left out.
  GatherPair pairs[kMaxPairs];

  bool empty() const { return rows == 0 || pair_count == 0; }
};

IXA_DECLARE_KERNELS(gather_rows, GatherRowsParams)

}  // namespace ixa
