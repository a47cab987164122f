// sparse_attention for any size, alignment and dtype.
#include "impl/cuda/attention/general.cuh"
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/sparse_attention/cuda/even_splits.cuh"
#include "impl/ops/sparse_attention/cuda/kernels.h"

namespace ixa::cuda::sparse_attention {
namespace {

using Block = general::Block<4>;

// Some heads of one query row against one split of its keys, as a Problem of attention/general.cuh.
// The second pool's entries are the keys from `second`, which starts a tile.
struct SparseProblem {
  static constexpr bool kMayBeQuantised = true;

  const SparseAttentionParams& p;
  const Faults& faults;
  const EvenSplits& splits;
  int64_t row;
  int split;
  int kv_head;
  int first_head;
  int selected = p.pools[0].selected(row, faults);
  int second = round_up(selected, general::kKeys);
  int end = second + p.pools[1].selected(row, faults);
  int first_key = splits.first_tile(split, ceil_div(end, general::kKeys)) * general::kKeys;
  int end_key =
      min(splits.first_tile(split + 1, ceil_div(end, general::kKeys)) * general::kKeys, end);

  __device__ int rows() const {
    return min((kv_head + 1) * p.group_heads() - first_head, +Block::kRows);
  }
  __device__ int dim() const { return p.dim; }
  __device__ int value_dim() const { return p.out ? p.value_dim : 0; }
  __device__ int key_begin() const { return first_key; }
  __device__ int key_end() const { return end_key; }
  __device__ int next_tile(int key) const { return key + general::kKeys; }
  __device__ DType query_dtype() const { return p.query.dtype; }
  __device__ int query_dim() const { return p.query_dim; }
  __device__ const Format& format(int key) const { return p.pools[key >= second].cache.format; }
  __device__ bool sees_all(int) const { return true; }
  __device__ bool visible(int, int) const { return true; }
  __device__ float logit(float product) const { return product * p.scale * kLog2E; }

  __device__ QueryPieces query(int r) const {
    return {p.query.row(row, first_head + r), p.query_rope.row(row, first_head + r)};
  }
  __device__ KeyRows key_rows(int key) const {
    if (key >= selected && key < second) return {};
    const KeyPool& pool = p.pools[key >= second];
    const int64_t slot = p.slots_of(pool, row, kv_head)[key >= second ? key - second : key];
    if (!p.holds(pool, slot, row, faults)) return {};
    const StoredRow stored = p.key_at(pool, slot, kv_head);
    return {stored.data, p.value_at(pool, slot, kv_head), stored.scales};
  }
  __device__ RowResult finish(int r, float max, float sum) const {
    return finish_row(splits.outputs, split * p.rows + row, first_head + r, max, sum,
                      lane_id() == 0);
  }
};

// Along x are the blocks of a KV head's heads and then the rows, along y the splits, and along z
// the KV heads.
__global__ void __launch_bounds__(general::kThreads, Block::kResident)
    attend_sparse_general(const __grid_constant__ SparseAttentionParams p,
                          const __grid_constant__ EvenSplits splits, const Faults faults) {
  wait_for_inputs();
  release_dependents();
  const int head_blocks = ceil_div(p.group_heads(), Block::kRows);
  const int kv_head = static_cast<int>(blockIdx.z);
  for (int64_t index = blockIdx.x; index < p.rows * head_blocks; index += gridDim.x) {
    const int64_t row = index / head_blocks;
    const int first_head =
        kv_head * p.group_heads() + static_cast<int>(index - row * head_blocks) * Block::kRows;
    general::attend<Block>(
        SparseProblem{p, faults, splits, row, static_cast<int>(blockIdx.y), kv_head, first_head});
  }
}

}  // namespace

void attend_general(const Call& call, const SparseAttentionParams& p) {
  const int64_t blocks = p.rows * ceil_div(p.group_heads(), Block::kRows);
  const int tiles = ceil_div(p.pools[0].k, general::kKeys) + ceil_div(p.pools[1].k, general::kKeys);
  const int count = best_even_splits(call, p, blocks * p.kv_heads, tiles,
                                     general::resident_blocks<Block>(call.device));
  attend_in_even_splits(call, p, count, [&](const EvenSplits& splits) {
    const dim3 grid(capped_blocks(blocks), count, p.kv_heads);
    launch<attend_sparse_general>(call, {grid, general::kThreads, sizeof(Block)}, p, splits,
                                  call.faults);
  });
}

}  // namespace ixa::cuda::sparse_attention
