// Splitting for the kernels whose blocks each take an even share of a row's tiles of keys.
#pragma once

#include "impl/cuda/attention/partials.cuh"
#include "impl/ops/sparse_attention/params.h"

namespace ixa::cuda::sparse_attention {

struct EvenSplits {
  int count = 1;
  AttentionOutputs outputs;  // Split s of row r goes to row s * R + r.

  // The first of a row's `tiles` that belongs to `split`.
  __device__ __forceinline__ int first_tile(int split, int tiles) const {
    return static_cast<int>(int64_t{tiles} * split / count);
  }
};

// The count with the least expected time, for `blocks` blocks of `tiles` tiles each when unsplit.
// `enough` blocks keep the GPU busy.
inline int best_even_splits(const Call& call, const SparseAttentionParams& p, int64_t blocks,
                            int tiles, int enough) {
  constexpr int kMostSplits = 64;
  constexpr float kStartTiles = 0.5F;  // What a block costs beyond its tiles.
  constexpr float kMergeTiles = 1;
  // Only the merge of aligned rows gives max_logits.
  const bool can_merge = !p.max_logits || (p.value_dim % 4 == 0 && p.out.aligned(16));
  if (p.batch_invariant || !can_merge) return 1;
  int best = 1;
  float least = kInfinity;
  for (int splits = 1; splits <= smaller(tiles, kMostSplits); ++splits) {
    const int64_t bytes = Partials::bytes(splits * p.rows * p.heads, p.value_dim);
    if (splits > 1 && bytes > call.workspace.size) break;
    const float time = ceil_div(blocks * splits, enough) * (ceil_div(tiles, splits) + kStartTiles) +
                       (splits > 1 ? kMergeTiles : 0);
    if (time >= least) continue;
    best = splits;
    least = time;
  }
  return best;
}

// Calls launch(splits), and merges what it leaves.
template <typename Launch>
void attend_in_even_splits(const Call& call, const SparseAttentionParams& p, int count,
                           const Launch& launch) {
  const AttentionOutputs outputs = {p.out, p.lse, p.max_logits, p.sinks};
  if (count == 1) return launch(EvenSplits{1, outputs});
  Workspace workspace = call.workspace;
  const Partials partials = Partials::take(workspace, count, p.rows, p.heads, p.value_dim);
  launch(EvenSplits{count, partials.outputs});
  merge_parts(call, partials.parts, outputs);
}

}  // namespace ixa::cuda::sparse_attention
