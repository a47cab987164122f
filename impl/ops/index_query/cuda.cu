// A team of threads takes each query head from its loads to its stores, in registers.
#include "impl/cuda/rows/index_head.cuh"
#include "impl/ops/index_query/params.h"

namespace ixa::cuda::index_query {
namespace {

template <typename Team>
__global__ void __launch_bounds__(Team::kMaxThreads)
    prepare_queries(const __grid_constant__ IndexQueryParams p, const Faults faults,
                    const bool fp8_instruction) {
  constexpr int kCount = Team::kCount;
  const int dim = Team::kAligned ? kModelHeadDim : p.dim;
  const int first = Team::member() * kCount;
  const DType dtype = Team::kModel ? DType::kBF16 : p.query.dtype;
  const uint32_t row = blockIdx.x;
  // Teams past the end repeat the last head, to keep their warp together.
  const uint32_t number = Team::number(blockIdx.y);
  const uint32_t head = min(number, p.heads - 1);
  const std::byte* source = p.query.row(row, head) + first * size_of(dtype);
  const std::byte* weight_source =
      p.head_weights.row(row).data + head * p.head_weights.column_stride;
  std::byte* out = p.out.row(row, head) + first * (p.quantised() ? 1 : size_of(dtype));
  settle(source);
  settle(weight_source);
  settle(out);
  RunRotation<Team> rotation(p.rotation, row);
  release_dependents();
  wait_for_inputs();

  const FetchedInt position = rotation.fetch_position();
  RawRun<kCount> query;
  if (Team::holds_run(dim)) query.load(source, dtype);
  RawRun<1> raw_weight;
  raw_weight.load(weight_source, p.head_weights.dtype);
  const bool admitted =
      rotation.load(position.value()) || p.rotation.admits(position.value(), row, faults);

  float x[kCount];
  query.convert(dtype, x);
  rotation.apply(x, dim);
  if (!admitted) {
#pragma unroll
    for (float& value : x) value = 0;
  }
  const float scale = p.quantised() ? head_scale<Team>(x, dim, p.scale_format) : 1;
  if (number != head || !Team::holds_run(dim)) return;
  if (p.quantised()) {
    store_codes(out, x, scale, fp8_instruction);
  } else {
    round_and_store(x, dtype, out);
  }
  if (first != 0) return;
  float weight[1];
  raw_weight.convert(p.head_weights.dtype, weight);
  p.weights.row(row).set(head, admitted ? weight[0] * p.weight_scale * scale : 0);
}

HeadFormats formats_of(const IndexQueryParams& p) {
  return {p.dim, p.query.aligned(kRunAlignment) && p.out.aligned(kRunAlignment),
          p.query.dtype == DType::kBF16};
}

bool suits_warps(const Device& /*device*/, const IndexQueryParams& p) {
  return fits_warp(formats_of(p), p.rotation);
}

void enqueue_call(const Call& call, const IndexQueryParams& p) {
  constexpr int kLongRun = 16;
  choose_team<kLongRun>(call, p.rows * p.heads, formats_of(p), p.rotation,
                        [&]<typename Team>(Team) {
                          const int teams = Team::teams_in_block(call.device, p.rows * p.heads);
                          const LaunchShape shape = {dim3(p.rows, ceil_div(p.heads, teams)),
                                                     Team::block_threads(teams, p.dim)};
                          launch<prepare_queries<Team>>(call, shape, p, call.faults,
                                                        call.device.tier == Tier::kSm90a);
                        });
}

constexpr Kernel<IndexQueryParams> kKernels[] = {
    {"warps", enqueue_call, suits_warps},
    {"general", enqueue_call},
};

}  // namespace

KernelTable<IndexQueryParams> kernels() { return kKernels; }

WorkspaceSize workspace_size(const Device& /*device*/, const IndexQueryParams& /*p*/) { return {}; }

}  // namespace ixa::cuda::index_query
