// sparse_attention for any size, alignment and dtype.
#include "impl/cuda/attention/general/attend.cuh"
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/sparse_attention/cuda/even_splits.cuh"
#include "impl/ops/sparse_attention/cuda/kernels.h"

namespace ixa::cuda::sparse_attention {
namespace {

using general::Short;
using general::Tall;

// The keys of one split.
struct SplitKeys {
  int begin;
  int end;
};

// Some heads of one query row against one split of its keys, as a Problem of the general kernel.
// The second pool's entries are the keys from second(), which starts a tile.
template <typename Block>
struct SparseProblem {
  static constexpr bool kMayBeQuantised = true;

  const SparseAttentionParams& p;
  const Faults& faults;
  const EvenSplits& splits;
  int unit;  // Splits start at multiples of this many keys: a tile, if there are two pools.
  int row;
  int split;
  int kv_head;
  int first_head;
  int selected = p.pools[0].selected(row, faults);
  SplitKeys share = share_of(second() + p.pools[1].selected(row, faults));

  __device__ int second() const { return (selected + unit - 1) & -unit; }
  __device__ SplitKeys share_of(int keys) const {
    const int units = ceil_div(keys, unit);
    return {splits.first_tile(split, units) * unit,
            min(splits.first_tile(split + 1, units) * unit, keys)};
  }
  __device__ int rows() const {
    return min((kv_head + 1) * p.group_heads() - first_head, +Block::kRows);
  }
  __device__ int dim() const { return p.dim; }
  __device__ int value_dim() const { return p.out ? p.value_dim : 0; }
  __device__ int key_begin() const { return share.begin; }
  __device__ int key_end() const { return share.end; }
  __device__ int next_tile(int key) const { return key + general::kKeys; }
  __device__ DType query_dtype() const { return p.query.dtype; }
  __device__ int query_dim() const { return p.query_dim; }
  __device__ const Format& format(int key) const { return p.pools[key >= second()].cache.format; }
  __device__ bool sees_all(int) const { return true; }
  __device__ uint32_t visible(int, int, uint32_t bits) const { return bits; }
  __device__ bool has_cap() const { return false; }
  __device__ float cap(float product) const { return product; }
  __device__ float logit_factor() const { return p.scale * kLog2E; }

  __device__ QueryPieces query(int r) const {
    return {p.query.row(row, first_head + r), p.query_rope.row(row, first_head + r)};
  }
  __device__ KeyRows key_rows(int key) const {
    if (key >= selected && key < second()) return {};
    const KeyPool& pool = p.pools[key >= second()];
    const int64_t slot = p.slots_of(pool, row, kv_head)[key >= second() ? key - second() : key];
    if (!p.holds(pool, slot, row, faults)) return {};
    const StoredRow stored = p.key_at(pool, slot, kv_head);
    return {stored.data, p.value_at(pool, slot, kv_head), stored.scales};
  }
  __device__ RowResult finish(int r, float max, float sum, bool leads) const {
    return finish_row(splits.outputs, split * p.rows + row, first_head + r, max, sum, leads);
  }
};

// Along x are the blocks of a KV head's heads and then the rows, along y the splits, and along z
// the KV heads.
template <typename Block>
__global__ void __launch_bounds__(general::kThreads, Block::kResident)
    attend_sparse_general(const __grid_constant__ SparseAttentionParams p,
                          const __grid_constant__ EvenSplits splits, const Faults faults, int unit,
                          int first_row) {
  wait_for_inputs();
  release_dependents();
  const int head_blocks = ceil_div(p.group_heads(), Block::kRows);
  const int kv_head = static_cast<int>(blockIdx.z);
  const int row = first_row + blockIdx.x / head_blocks;
  const int first_head = kv_head * p.group_heads() + blockIdx.x % head_blocks * Block::kRows;
  general::attend<Block>(SparseProblem<Block>{p, faults, splits, unit, row,
                                              static_cast<int>(blockIdx.y), kv_head, first_head});
}

template <typename Block>
void attend_with(const Call& call, const SparseAttentionParams& p) {
  const int head_blocks = ceil_div(p.group_heads(), Block::kRows);
  const int64_t blocks = p.rows * head_blocks * p.kv_heads;
  const int resident = general::resident_blocks<Block>(call.device);
  // A whole tile is a long chain of pieces, so a small call gives each block only part of one.
  const bool is_small = !p.batch_invariant && p.pools[1].k == 0 &&
                        blocks * ceil_div(p.pools[0].k, general::kDepth) <= resident;
  const int unit = is_small ? general::kDepth : general::kKeys;
  const int units = ceil_div(p.pools[0].k, unit) + ceil_div(p.pools[1].k, unit);
  const int count = best_even_splits(call, p, blocks, units, resident);
  attend_in_even_splits(call, p, count, [&](const EvenSplits& splits) {
    const int64_t most_rows = kInt32Max / head_blocks;
    for (int64_t first = 0; first < p.rows; first += most_rows) {
      const dim3 grid(smaller(p.rows - first, most_rows) * head_blocks, count, p.kv_heads);
      launch<attend_sparse_general<Block>>(call, {grid, general::kThreads, sizeof(Block)}, p,
                                           splits, call.faults, unit, static_cast<int>(first));
    }
  });
}

}  // namespace

void attend_general(const Call& call, const SparseAttentionParams& p) {
  const int64_t tall_tiles = p.rows * p.heads / Tall::kRows * ceil_div(p.k(), general::kKeys);
  const bool fills_gpu = tall_tiles >= general::resident_blocks<Tall>(call.device);
  if (p.group_heads() > Short::kRows && fills_gpu) return attend_with<Tall>(call, p);
  attend_with<Short>(call, p);
}

}  // namespace ixa::cuda::sparse_attention
