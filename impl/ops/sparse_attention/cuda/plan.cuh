// The host's plan for a call of a tensor-core kernel.
#pragma once

#include "impl/ops/sparse_attention/cuda/task.cuh"

namespace ixa::cuda::sparse_attention {

inline constexpr int kMostParts = 64;  // Of a row.

// Splitting rows stops paying at this many results for a head, which fill the GPU four times over.
inline int64_t filling_results(const Device& device) { return device.multiprocessors * 4 * 64; }

// Beyond this many rows a call is a prefill, whose rows share their keys through L2.
inline bool is_streaming(const SparseAttentionParams& p) { return p.rows <= 512; }

inline bool has_aligned_query(const SparseAttentionParams& p) {
  return p.query.aligned(16) && p.query_rope.aligned(16) && p.query_dim % 8 == 0 && p.dim % 8 == 0;
}

inline bool has_aligned_keys(const SparseAttentionParams& p, int bytes) {
  return p.pools[0].cache.aligned(bytes) && (p.pools[1].k == 0 || p.pools[1].cache.aligned(bytes));
}

inline bool has_aligned_out(const SparseAttentionParams& p) {
  return p.out.aligned(16) && p.value_dim % 8 == 0;
}

// A kernel, with rough times on Hopper in microseconds. Only their ratios matter.
struct Candidate {
  TiledKernel kernel;
  float start = 0;         // Of a block, beyond its tiles.
  float restart = 0;       // Of its next row.
  float tile_alone = 0;    // With the multiprocessor to itself.
  float tile_shared = 0;   // The multiprocessor's time for a tile when it is full.
  int invariant_keys = 0;  // Of a part under batch_invariant.
  // Where blocks can share a multiprocessor: the peak rate of a memory that one block alone keeps
  // busy, in bytes a microsecond for each.
  float lone_rate = 19'500;
};

struct Plan {
  TiledKernel kernel;
  Division division;
  int64_t rows = 0;
  int tiles = 0;
  int start_tiles = 0;
  int launch_rows = 0;  // The most in one launch.
  int shares = 0;
  int usual_parts = 1;  // Of a row.
  int64_t parts = 0;    // The room that the PartialRows need.
  bool on_device = false;
  float time = 0;
};

// A few rows past the last full wave of blocks are planned apart, so that they fill the GPU too.
struct Plans {
  Plan most;
  Plan rest = {};

  float time() const { return most.time + rest.time; }
};

int64_t preferred_partial_bytes(const Device& device, const SparseAttentionParams& p);
Plans best_plans(const Call& call, const SparseAttentionParams& p, const Candidate& candidate);
void launch_plans(const Call& call, const SparseAttentionParams& p, const TileContents& contents,
                  const Plans& plans);

}  // namespace ixa::cuda::sparse_attention
