// Attention split over parts of the keys, and the merging of the parts.
#pragma once

#include "impl/core/call.h"
#include "impl/cuda/attention/softmax.cuh"

namespace ixa::cuda {

// Normalised results without sinks. The values of a part whose lse is infinite may be anything.
struct Parts {
  int64_t count = 0;
  int64_t rows = 0;
  int heads = 0;
  int value_dim = 0;
  Rows outs;  // [count, rows, heads, value_dim]
  FloatTable lses;
  FloatTable max_logits;  // Only for outputs that have them, from at most 64 aligned parts.
  bool scratch = false;   // The outs are whole lines, which merging may destroy.
  // Factors on 16-bit outs, each just after its lse. Only for parts that merges_quickly().
  bool has_units = false;
};

bool merges_quickly(const Parts& parts, const AttentionOutputs& outputs);

// The order of its sums depends on parts.count alone.
void merge_parts(const Call& call, const Parts& parts, const AttentionOutputs& outputs);

// fp32 parts in a workspace. A kernel writes part s of row r as row s * rows + r of `outputs`.
struct Partials {
  Parts parts;
  AttentionOutputs outputs;

  // For count * rows * heads = `results`.
  static int64_t bytes(int64_t results, int value_dim) {
    return Workspace::bytes_for<float>(results * value_dim) +
           2 * Workspace::bytes_for<float>(results);
  }
  static Partials take(Workspace& workspace, int64_t count, int64_t rows, int heads, int value_dim);
};

}  // namespace ixa::cuda
