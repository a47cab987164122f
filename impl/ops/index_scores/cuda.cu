// index_scores on CUDA: the choice of kernel, and `fill`.
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/index_scores/cuda/kernels.cuh"

namespace ixa::cuda::index_scores {
namespace {

constexpr int kFillThreads = 256;
constexpr int kFillColumnsPerBlock = 4096;

// Sets the columns that scoring leaves to -inf. Row blockIdx.x is dealt over blockIdx.y.
__global__ void __launch_bounds__(kFillThreads)
    fill_unscored(const __grid_constant__ IndexScoresParams p) {
  wait_for_inputs();
  release_dependents();
  const RowSpan span = p.spans.at(blockIdx.x, Faults{});
  const int64_t first_scored = p.first_column(span);
  std::byte* row = p.scores.row(blockIdx.x);
  for (int64_t i = blockIdx.y * kFillThreads + threadIdx.x; i < p.width - span.length;
       i += gridDim.y * kFillThreads) {
    store_float(row, p.scores.dtype, i < first_scored ? i : i + span.length, -kInfinity);
  }
}

template <auto kScore>
void fill_and_score(const Call& call, const IndexScoresParams& p) {
  if (p.fill) {
    const dim3 grid = row_grid(call.device, p.rows, ceil_div(p.width, kFillColumnsPerBlock));
    launch<fill_unscored>(call, LaunchShape{grid, kFillThreads}, p);
  }
  kScore(call, p);
}

constexpr Kernel<IndexScoresParams> kKernels[] = {
    {"wgmma_bulk", fill_and_score<run_wgmma_bulk>, suits_wgmma_bulk},
    {"wgmma_gather", fill_and_score<run_wgmma_gather>, suits_wgmma_gather},
    {"mma_gather", fill_and_score<run_mma_gather>, suits_mma_gather},
    {"fma_gather", fill_and_score<run_fma_gather>, suits_fma_gather},
    {"general", fill_and_score<run_general_scores>},
};

}  // namespace

KernelTable<IndexScoresParams> kernels() { return kKernels; }

WorkspaceSize workspace_size(const Device&, const IndexScoresParams&) { return {}; }

}  // namespace ixa::cuda::index_scores
