// One launch, in which the first layers of the grid write the vectors and the others the tables. No
// block waits for another: each adds up for itself what it needs of the requests before its own.
#include "impl/ops/batch_metadata/cuda/one_pass/tables.cuh"
#include "impl/ops/batch_metadata/cuda/one_pass/vectors.cuh"

namespace ixa::cuda::batch_metadata {
namespace {

__global__ void __launch_bounds__(kThreads, 4)
    derive_metadata(const __grid_constant__ BatchMetadataParams p,
                    const __grid_constant__ TableJob tables, const VectorJob vectors,
                    const Faults faults) {
  release_dependents();
  const uint32_t vector_layers = gridDim.z - tables.groups;
  if (blockIdx.z >= vector_layers) {
    return write_tables(p, tables, blockIdx.z - vector_layers, faults);
  }
  const uint32_t block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  if (block >= vectors.blocks) return wait_for_inputs();
  write_vectors(p, vectors, block, faults);
}

void enqueue_call(const Call& call, const BatchMetadataParams& p) {
  const TableJob tables = TableJob::of(call.device, p);
  const VectorJob vectors = VectorJob::of(p);
  const int vector_layers = ceil_div(vectors.blocks, tables.column_parts * tables.row_parts);
  const dim3 grid(tables.column_parts, tables.row_parts, vector_layers + tables.groups);
  launch<derive_metadata>(call, {grid, kThreads}, p, tables, vectors, call.faults);
}

constexpr Kernel<BatchMetadataParams> kKernels[] = {
    {"one_pass", enqueue_call},
};

}  // namespace

KernelTable<BatchMetadataParams> kernels() { return kKernels; }

WorkspaceSize workspace_size(const Device& /*device*/, const BatchMetadataParams& /*p*/) {
  return {};
}

}  // namespace ixa::cuda::batch_metadata
