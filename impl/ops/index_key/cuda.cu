// A team of threads takes each key from its loads to its stores, in registers.
#include "impl/cuda/rows/encode.cuh"
#include "impl/cuda/rows/index_teams.cuh"
#include "impl/cuda/rows/norm.cuh"
#include "impl/formats/catalogue.h"
#include "impl/ops/index_key/params.h"

namespace ixa::cuda::index_key {
namespace {

constexpr Format kModelFormat = describe(IndexFormat::kFp8, kModelHeadDim);

template <typename Team>
__device__ __forceinline__ void normalise(float (&x)[Team::kCount], bool held, int dim,
                                          const Norm& norm, const SideRun<Team>& gamma_run,
                                          const SideRun<Team>& beta_run) {
  if (Team::kModel || !norm.rms) subtract_mean<Team>(x, held, dim);
  const float factor = inverse_rms(sum_of_squares<Team>(x, held), dim, norm.eps);
  float gamma[Team::kCount];
  float beta[Team::kCount];
  gamma_run.convert(gamma, 1);
  beta_run.convert(beta, 0);
#pragma unroll
  for (int i = 0; i < Team::kCount; ++i) x[i] = fmaf(x[i] * factor, gamma[i], beta[i]);
}

// The cache, with what the team knows of it compiled in.
template <typename Team>
__device__ __forceinline__ OutIndexCache known_cache(OutIndexCache cache) {
  if constexpr (Team::kModel) {
    constexpr Format kFormat = kModelFormat;
    cache.format = kFormat;
    cache.code_bytes = kFormat.code_bytes();
    cache.scale_bytes = kFormat.scale_bytes();
    __builtin_assume(cache.page_size.shift >= 0);
  }
  return cache;
}

// A small call's time is its trips to memory. Blocks past those that hold keys start these trips
// early, a token to a thread.
template <typename Team>
constexpr bool kPrefetches = Team::kModel&& Team::kCount* kWarp == kModelHeadDim;

__device__ __forceinline__ void prefetch_inputs(const IndexKeyParams& p, int64_t token) {
  prefetch_lines(p.norm.gamma.data, p.dim * sizeof(float), threadIdx.x, blockDim.x);
  prefetch_lines(p.norm.beta.data, p.dim * sizeof(float), threadIdx.x, blockDim.x);
  if (token >= p.tokens) return;
  prefetch_lines(p.key.row(token), p.dim * size_of(p.key.dtype));
  prefetch_unless_null(p.slots.from(token).data);
  prefetch_angles(p.rotation, token);
}

template <typename Team>
__global__ void __launch_bounds__(Team::kMaxThreads, Team::kAligned ? 4 : 1)
    prepare_keys(const __grid_constant__ IndexKeyParams p, const Faults faults,
                 const unsigned key_blocks, const bool fp8_instruction) {
  if (kPrefetches<Team> && blockIdx.x >= key_blocks) {
    return prefetch_inputs(p, (blockIdx.x - key_blocks) * blockDim.x + threadIdx.x);
  }
  constexpr int kCount = Team::kCount;
  const int dim = Team::kModel ? kModelHeadDim : p.dim;
  const int first = Team::member() * kCount;
  const bool held = Team::kModel || first < dim;
  const DType dtype = Team::kModel ? DType::kBF16 : p.key.dtype;
  // Teams past the end repeat the last token, to keep their warp together.
  const uint32_t number = Team::number(blockIdx.x);
  const uint32_t token = min(number, static_cast<uint32_t>(p.tokens - 1));
  const bool stores = number == token && held;
  const std::byte* source = p.key.row(token) + first * size_of(dtype);
  IntVector slots = p.slots.from(token);
  settle(source);
  settle(slots.data);
  RunRotation<Team> rotation(p.rotation, token, first);
  SideRun<Team> gamma(p.norm.gamma, first, held);
  SideRun<Team> beta(p.norm.beta, first, held);
  if (Team::kModel && !kPrefetches<Team>) prefetch_line(source);
  release_dependents();
  wait_for_inputs();

  const FetchedInt position = rotation.fetch_position();
  RawRun<kCount> key;
  if (held) key.load(source, dtype);
  const FetchedInt slot = slots.fetch(0, -1);
  gamma.load();
  beta.load();
  rotation.load(position.value());
  const IndexKeyTarget target = p.target(token, position.value(), slot.value(), faults);
  const OutIndexCache cache = known_cache<Team>(p.cache);
  OutStoredRow row = cache.at(target.slot);
  settle(row.data);
  settle(row.scales);

  float x[kCount];
  key.convert(dtype, x);
  if (Team::kModel || p.norm) normalise<Team>(x, held, dim, p.norm, gamma, beta);
  rotation.apply(x, dim);
  if (p.out) {
#pragma unroll
    for (float& value : x) value = target.position >= 0 ? value : 0;
    round_and_store(x, dtype, p.out.row(token) + first * size_of(dtype), stores);
    if (!cache) return;
  } else {
    round_and_store(x, dtype, nullptr, false);
  }
  const bool cached = stores && target.slot >= 0;
  if (cache.format.quantised()) {
    const Encoder encoder = {cache.format, p.scale_format, fp8_instruction};
    encoder.store_run<Team>(x, first, cached ? kCount : 0, row);
  } else {
    const DType stored = cache.format.dtype();
    round_and_store(x, stored, row.data + first * size_of(stored), cached);
  }
}

HeadFormats formats_of(const IndexKeyParams& p) {
  const bool aligned = p.key.aligned(kRunAlignment) && p.out.aligned(kRunAlignment) &&
                       p.cache.aligned(kRunAlignment) && loads_as_runs(p.norm);
  const auto is_f32 = [](const FloatVector& side) { return side && side.dtype == DType::kF32; };
  const bool model = p.key.dtype == DType::kBF16 && is_f32(p.norm.gamma) && is_f32(p.norm.beta) &&
                     (!p.cache || p.cache.format == kModelFormat) && p.cache.page_size.shift >= 0;
  return {p.dim, aligned, model};
}

bool suits_warps(const Device& /*device*/, const IndexKeyParams& p) {
  return fits_warp(formats_of(p), p.rotation);
}

void enqueue_call(const Call& call, const IndexKeyParams& p) {
  constexpr int kLongRun = 8;  // A longer one needs too many registers, beside gamma and beta.
  choose_team<kLongRun>(call, p.tokens, formats_of(p), p.rotation, [&]<typename Team>(Team) {
    const int teams = Team::teams_in_block(call.device, p.tokens, p.dim);
    const dim3 threads = Team::block_threads(teams, p.dim);
    const unsigned key_blocks = ceil_div(p.tokens, teams);
    const unsigned prefetching = kPrefetches<Team> ? ceil_div(p.tokens, threads.x) : 0;
    launch<prepare_keys<Team>>(call, {key_blocks + prefetching, threads}, p, call.faults,
                               key_blocks, call.device.has_fp8_conversion());
  });
}

constexpr Kernel<IndexKeyParams> kKernels[] = {
    {"warps", enqueue_call, suits_warps},
    {"general", enqueue_call},
};

}  // namespace

KernelTable<IndexKeyParams> kernels() { return kKernels; }

WorkspaceSize workspace_size(const Device& /*device*/, const IndexKeyParams& /*p*/) { return {}; }

}  // namespace ixa::cuda::index_key
