#include "impl/ops/topk/cuda/select/kernel.cuh"

namespace ixa::cuda::topk {

int shared_bytes(const Plan& plan) {
  const size_t fixed =
      plan.threads == kWideThreads ? sizeof(Shared<kWideThreads>) : sizeof(Shared<kNarrowThreads>);
  return static_cast<int>(fixed + plan.codes * sizeof(uint16_t) + plan.list * sizeof(int));
}

void launch_wide(const Call& call, const RankingParams& p, const Plan& plan) {
  launch_blocks<kWideThreads>(call, p, plan);
}

// The kernels of all three types take the same resources.
bool team_fits(const Call& call, const RankingParams& p, const Plan& plan) {
  const auto* kernel = reinterpret_cast<const void*>(select_rows<DType::kF32, kWideThreads>);
  return clusters_that_fit(call, kernel, launch_shape(p, plan)) > 0;
}

}  // namespace ixa::cuda::topk
