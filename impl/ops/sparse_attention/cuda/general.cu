// sparse_attention for any size, alignment and dtype.
#include "impl/cuda/attention/general.cuh"
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/sparse_attention/cuda/kernels.h"

namespace ixa::cuda::sparse_attention {
namespace {

// Some heads of one query row, as a Problem of attention/general.cuh. The second pool's entries are
// the keys from `second`, which starts a tile.
struct SparseProblem {
  static constexpr bool kMayBeQuantised = true;

  const SparseAttentionParams& p;
  const Faults& faults;
  int64_t row;
  int kv_head;
  int first_head;
  int selected = p.pools[0].selected(row, faults);
  int second = round_up(selected, general::kKeys);
  int end = second + p.pools[1].selected(row, faults);

  __device__ int rows() const {
    return min((kv_head + 1) * p.group_heads() - first_head, general::kRows);
  }
  __device__ int dim() const { return p.dim; }
  __device__ int value_dim() const { return p.value_dim; }
  __device__ int key_begin() const { return 0; }
  __device__ int key_end() const { return end; }
  __device__ const Format& format(int key) const { return p.pools[key >= second].cache.format; }
  __device__ bool visible(int, int) const { return true; }
  __device__ float logit(float product) const { return product * p.scale * kLog2E; }

  __device__ float query(int r, int i) const {
    return load_float(p.query_at(row, first_head + r, i), p.query.dtype);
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
    return finish_row({p.out, p.lse, p.max_logits, p.sinks}, row, first_head + r, max, sum,
                      lane_id() == 0);
  }
};

__global__ void __launch_bounds__(general::kThreads)
    attend_sparse_general(const __grid_constant__ SparseAttentionParams p, const Faults faults) {
  wait_for_inputs();
  release_dependents();
  const int kv_head = static_cast<int>(blockIdx.z);
  const int first_head = kv_head * p.group_heads() + static_cast<int>(blockIdx.y) * general::kRows;
  for (int64_t row = blockIdx.x; row < p.rows; row += gridDim.x) {
    general::attend(SparseProblem{p, faults, row, kv_head, first_head});
  }
}

}  // namespace

void attend_general(const Call& call, const SparseAttentionParams& p) {
  const dim3 grid(capped_blocks(p.rows), ceil_div(p.group_heads(), general::kRows), p.kv_heads);
  launch<attend_sparse_general>(call, {grid, general::kThreads, general::shared_bytes(p.value_dim)},
                                p, call.faults);
}

}  // namespace ixa::cuda::sparse_attention
