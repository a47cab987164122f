// sparse_attention for any size, alignment and dtype.
#include "impl/cuda/attention/general.cuh"
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/sparse_attention/cuda/kernels.h"

namespace ixa::cuda::sparse_attention {
namespace {

// Some heads of one query row, as a Problem of general_attention.cuh.
struct SparseProblem {
  const SparseAttentionParams& p;
  const Faults& faults;
  int64_t row;
  int first_head;
  int selected;

  __device__ int rows() const { return min(p.heads - first_head, general::kRows); }
  __device__ int dim() const { return p.dim; }
  __device__ int value_dim() const { return p.value_dim; }
  __device__ int key_begin() const { return 0; }
  __device__ int key_end() const { return selected; }
  __device__ DType dtype() const { return p.cache.dtype; }
  __device__ Fp8BlocksRow layout() const { return p.layout(); }
  __device__ bool visible(int, int) const { return true; }
  __device__ float logit(float product) const { return product * p.scale * kLog2E; }

  __device__ float query(int r, int i) const {
    return load_float(p.query_at(row, first_head + r, i), p.query.dtype);
  }
  __device__ KeyRows key_rows(int key) const {
    const int64_t slot = p.slots.row(row)[key];
    if (!p.holds(slot, row, faults)) return {};
    return {p.cache.row(slot), p.cache.row(slot)};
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
  const int first_head = static_cast<int>(blockIdx.y) * general::kRows;
  for (int64_t row = blockIdx.x; row < p.rows; row += gridDim.x) {
    general::attend(SparseProblem{p, faults, row, first_head, p.selected(row, faults)});
  }
}

}  // namespace

void attend_general(const Call& call, const SparseAttentionParams& p) {
  const dim3 grid(capped_blocks(p.rows), ceil_div(p.heads, general::kRows));
  launch<attend_sparse_general>(call, {grid, general::kThreads, general::shared_bytes(p.value_dim)},
                                p, call.faults);
}

}  // namespace ixa::cuda::sparse_attention
