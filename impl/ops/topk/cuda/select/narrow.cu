#include "impl/ops/topk/cuda/select/kernel.cuh"

namespace ixa::cuda::topk {

void launch_narrow(const Call& call, const RankingParams& p, const Plan& plan) {
  launch_blocks<kNarrowThreads>(call, p, plan);
}

}  // namespace ixa::cuda::topk
