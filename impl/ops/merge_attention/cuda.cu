#include "impl/cuda/attention/partials.cuh"
#include "impl/ops/merge_attention/params.h"

namespace ixa::cuda::merge_attention {
namespace {

void enqueue_call(const Call& call, const MergeAttentionParams& p) {
  merge_parts(call, {p.parts, p.rows, p.heads, p.value_dim, p.outs, p.lses, {}},
              {p.out, p.lse, {}, p.sinks});
}

constexpr Kernel<MergeAttentionParams> kKernels[] = {
    {"merge", enqueue_call},
};

}  // namespace

KernelTable<MergeAttentionParams> kernels() { return kKernels; }

WorkspaceSize workspace_size(const Device&, const MergeAttentionParams&) { return {}; }

}  // namespace ixa::cuda::merge_attention
