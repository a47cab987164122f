// A team of threads takes each query head from its loads to its stores, in registers.
#include "impl/cuda/rows/encode.cuh"
#include "impl/cuda/rows/index_teams.cuh"
#include "impl/formats/catalogue.h"
#include "impl/ops/index_query/params.h"

namespace ixa::cuda::index_query {
namespace {

// With kUsual, the GPU has the fp8 instruction and the output is fp8 with one scale for a head.
template <typename Team, bool kUsual>
__global__ void __launch_bounds__(Team::kMaxThreads)
    prepare_queries(const __grid_constant__ IndexQueryParams p, const Faults faults,
                    const bool fp8_instruction) {
  constexpr int kCount = Team::kCount;
  if constexpr (Team::kModel) __builtin_assume(p.rotation.cos_sin.data != nullptr);
  const int dim = Team::kModel ? kModelHeadDim : p.dim;
  const int first = Team::member() * kCount;
  const bool held = Team::kModel || first < dim;
  const DType dtype = Team::kModel ? DType::kBF16 : p.query.dtype;
  const uint32_t row = blockIdx.x;
  // Teams past the end repeat the last head, to keep their warp together.
  const uint32_t number = Team::number(blockIdx.y);
  const uint32_t head = min(number, p.heads - 1);
  const bool stores = number == head && held;
  const std::byte* source = p.query.row(row, head) + first * size_of(dtype);
  const std::byte* weight_source =
      p.head_weights.row(row).data + head * p.head_weights.column_stride;
  std::byte* out = p.out.row(row, head);
  settle(source);
  settle(weight_source);
  settle(out);
  RunRotation<Team> rotation(p.rotation, row, first);
  if (Team::kModel && kCount * kWarp == kModelHeadDim) prefetch_line(source);
  release_dependents();
  wait_for_inputs();

  const FetchedInt position = rotation.fetch_position();
  RawRun<kCount> query;
  if (held) query.load(source, dtype);
  RawRun<1> raw_weight;
  raw_weight.load(weight_source, p.head_weights.dtype);
  rotation.load(position.value());
  const bool admitted = p.rotation.admits(position.value(), row, faults);

  float x[kCount];
  query.convert(dtype, x);
  rotation.apply(x, dim);
  if (!admitted) {
#pragma unroll
    for (float& value : x) value = 0;
  }
  float weight_factor = 1;
  const int count = stores ? kCount : 0;
  if (kUsual || p.format.scale == Scale::kF32) {
    const Encoder encoder = {describe(IndexFormat::kFp8, dim), p.scale_format,
                             kUsual || fp8_instruction};
    weight_factor = encoder.store_run<Team>(x, first, count, {out, nullptr});
  } else if (p.scales) {
    round_and_store(x, dtype, nullptr, false);
    Encoder encoder = {describe(IndexFormat::kMxfp8, dim), p.scale_format, fp8_instruction};
    encoder.format.code = p.format.code;
    std::byte* scales = p.scales.row(row, head);
    encoder.store_run<Team>(x, first, count, {out, admitted ? scales : nullptr});
    if (!admitted && stores) scales[first / encoder.format.group] = std::byte{0};
  } else {
    round_and_store(x, dtype, out + first * size_of(dtype), stores);
  }
  if (!stores || first != 0) return;
  float weight[1];
  raw_weight.convert(p.head_weights.dtype, weight);
  p.weights.row(row).set(head, admitted ? weight[0] * p.weight_scale * weight_factor : 0);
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
  const int64_t heads = p.rows * p.heads;
  choose_team<kLongRun>(call, heads, formats_of(p), p.rotation, [&]<typename Team>(Team) {
    const int teams = Team::teams_in_block(call.device, heads, p.dim);
    const LaunchShape shape = {dim3(p.rows, ceil_div(p.heads, teams)),
                               Team::block_threads(teams, p.dim)};
    const bool converts = call.device.has_fp8_conversion();
    if (converts && p.format.scale == Scale::kF32) {
      return launch<prepare_queries<Team, Team::kModel>>(call, shape, p, call.faults, converts);
    }
    launch<prepare_queries<Team, false>>(call, shape, p, call.faults, converts);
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
