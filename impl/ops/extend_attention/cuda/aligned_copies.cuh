// Aligned copies, in the workspace, of a call's query, key and value. Each of their rows is read
// by many items, and every kernel loads aligned rows much faster. The plan's kernel makes them.
#pragma once

#include "impl/cuda/rows/runs.cuh"
#include "impl/ops/extend_attention/params.h"

namespace ixa::cuda::extend_attention {

struct AlignedCopies {
  struct Copy {
    Rows from;
    std::byte* to = nullptr;
    unsigned heads = 0;
    unsigned row_runs = 0;  // Of 16 bytes.
    unsigned runs = 0;

    __device__ __forceinline__ void copy_run(unsigned run) const {
      if (run >= runs) return;
      const unsigned row = run / row_runs;
      const std::byte* source = from.row(row / heads, row % heads) + run % row_runs * kRunAlignment;
      store(to + run * kRunAlignment,
            bits_as<uint4>(load<Packed<uint16_t, kRunAlignment / 2, 2>>(source)));
    }
  } copies[3];
  int count = 0;

  // A workspace's size may not depend on addresses, so every call asks for this.
  static int64_t preferred_bytes(const ExtendAttentionParams& p);

  // Points `p` at copies of those tensors that are off alignment, if that aligns every row and
  // leaves `kept_bytes` of the workspace. Otherwise it changes nothing.
  static AlignedCopies redirect(ExtendAttentionParams& p, Workspace& workspace, int64_t kept_bytes);

  unsigned most_runs() const {
    return larger(larger(copies[0].runs, copies[1].runs), copies[2].runs);
  }
};

}  // namespace ixa::cuda::extend_attention
