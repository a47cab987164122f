// A team of threads takes each key from its loads to its stores, in registers.
#include "impl/cuda/rows/index_head.cuh"
#include "impl/ops/index_key/params.h"

namespace ixa::cuda::index_key {
namespace {

// A thread's run of gamma or beta; zeros when that is absent.
template <typename Team>
class SideRun {
 public:
  __device__ __forceinline__ SideRun(const FloatVector& vector, int dim)
      : from_(vector.data + Team::member() * Team::kCount * vector.stride),
        dtype_(Team::kModel ? DType::kF32 : vector.dtype),
        present_(Team::kModel || (vector && Team::holds_run(dim))) {
    settle(from_);
  }

  __device__ __forceinline__ void load() {
    if (present_) run_.load(from_, dtype_);
  }
  __device__ __forceinline__ void convert(float (&x)[Team::kCount]) const {
    run_.convert(dtype_, x);
  }

 private:
  const std::byte* from_;
  DType dtype_;
  bool present_;
  RawRun<Team::kCount> run_;
};

template <typename Team>
__device__ __forceinline__ void layer_norm(float (&x)[Team::kCount], int dim, float eps,
                                           const SideRun<Team>& gamma_run,
                                           const SideRun<Team>& beta_run) {
  const float share = 1 / static_cast<float>(dim);
  const float mean = __fmul_rn(head_sum<Team>(dim, [&](int i) { return x[i]; }), share);
#pragma unroll
  for (float& number : x) number -= mean;
  const float squares = head_sum<Team>(dim, [&](int i) { return __fmul_rn(x[i], x[i]); });
  const float inverse_deviation = rsqrtf(fmaf(squares, share, eps));
  float gamma[Team::kCount];
  float beta[Team::kCount];
  gamma_run.convert(gamma);
  beta_run.convert(beta);
#pragma unroll
  for (int i = 0; i < Team::kCount; ++i) x[i] = fmaf(x[i] * inverse_deviation, gamma[i], beta[i]);
}

template <typename Team>
__global__ void __launch_bounds__(Team::kMaxThreads)
    prepare_keys(const __grid_constant__ IndexKeyParams p, const Faults faults,
                 const bool fp8_instruction) {
  constexpr int kCount = Team::kCount;
  const int dim = Team::kAligned ? kModelHeadDim : p.dim;
  const int first = Team::member() * kCount;
  const DType dtype = Team::kModel ? DType::kBF16 : p.key.dtype;
  // Teams past the end repeat the last token, to keep their warp together.
  const uint32_t number = Team::number(blockIdx.x);
  const uint32_t token = min(number, static_cast<uint32_t>(p.tokens - 1));
  const bool stores = number == token && Team::holds_run(dim);
  const std::byte* source = p.key.row(token) + first * size_of(dtype);
  IntVector slots = p.slots.from(token);
  settle(source);
  settle(slots.data);
  RunRotation<Team> rotation(p.rotation, token);
  SideRun<Team> gamma(p.gamma, dim);
  SideRun<Team> beta(p.beta, dim);
  release_dependents();
  wait_for_inputs();

  const FetchedInt position = rotation.fetch_position();
  RawRun<kCount> key;
  if (Team::holds_run(dim)) key.load(source, dtype);
  const FetchedInt fetched_slot = slots.fetch(0, -1);
  gamma.load();
  beta.load();
  bool computed = rotation.load(position.value());
  int64_t slot = fetched_slot.value();
  if (!computed || (p.cache && static_cast<uint64_t>(slot) >= p.cache.slots())) {
    const IndexKeyTarget target = p.target(token, faults);
    computed = target.position >= 0;
    slot = target.slot;
  }
  const int64_t page =
      Team::kModel ? slot >> p.cache.page_size.shift : p.cache.page_size.quotient(slot);
  const auto offset = static_cast<uint32_t>(slot - page * p.cache.page_size.value);
  std::byte* codes = p.cache.codes(page) + (int64_t{offset} * dim + first);
  std::byte* scale_place = p.cache.scale(page, offset);
  settle(codes);
  settle(scale_place);

  float x[kCount];
  key.convert(dtype, x);
  if (Team::kModel || p.gamma) layer_norm<Team>(x, dim, p.eps, gamma, beta);
  rotation.apply(x, dim);
  if (p.out) {
#pragma unroll
    for (float& value : x) value = computed ? value : 0;
    round_and_store(x, dtype, p.out.row(token) + first * size_of(dtype), stores);
    if (!p.cache) return;
  } else {
    round_and_store(x, dtype, nullptr, false);
  }
  const float scale = head_scale<Team>(x, dim, p.scale_format);
  if (!stores || slot < 0) return;
  if (first == 0) store_in_bytes<Team::kAligned>(scale_place, scale);
  store_codes(codes, x, scale, fp8_instruction);
}

bool loads_as_runs(const FloatVector& vector) {
  return !vector ||
         (vector.stride == size_of(vector.dtype) && all_aligned(kRunAlignment, vector.data));
}

HeadFormats formats_of(const IndexKeyParams& p) {
  const bool aligned = p.key.aligned(kRunAlignment) && p.out.aligned(kRunAlignment) &&
                       p.cache.aligned(kRunAlignment) && loads_as_runs(p.gamma) &&
                       loads_as_runs(p.beta);
  const auto is_f32 = [](const FloatVector& side) { return side && side.dtype == DType::kF32; };
  const bool model = p.key.dtype == DType::kBF16 && is_f32(p.gamma) && is_f32(p.beta) &&
                     p.cache.page_size.shift >= 0;
  return {p.dim, aligned, model};
}

bool suits_warps(const Device& /*device*/, const IndexKeyParams& p) {
  return fits_warp(formats_of(p), p.rotation);
}

void enqueue_call(const Call& call, const IndexKeyParams& p) {
  constexpr int kLongRun = 8;  // A longer one needs too many registers, beside gamma and beta.
  choose_team<kLongRun>(call, p.tokens, formats_of(p), p.rotation, [&]<typename Team>(Team) {
    const int teams = Team::teams_in_block(call.device, p.tokens);
    const LaunchShape shape = {static_cast<unsigned>(ceil_div(p.tokens, teams)),
                               Team::block_threads(teams, p.dim)};
    launch<prepare_keys<Team>>(call, shape, p, call.faults, call.device.tier == Tier::kSm90a);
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
