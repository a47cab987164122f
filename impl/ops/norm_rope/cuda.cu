// A team of threads takes each head from its loads to its stores, in registers.
#include "impl/cuda/rows/norm.cuh"
#include "impl/cuda/rows/rotate.cuh"
#include "impl/ops/norm_rope/params.h"

namespace ixa::cuda::norm_rope {
namespace {

constexpr int kStretch = LaneTeam::kStretch;

// Attention's queries and results, which are most of the bytes that this operator moves.
bool has_query_formats(const NormRopeParams& p) {
  const Rotation& rotation = p.rotation;
  return p.input.dtype == DType::kBF16 && p.out.dtype == DType::kBF16 && !p.norm.gamma &&
         rotation.interleaved && rotation.cos_sin.dtype == DType::kF32;
}

// What a kernel knows of a call.
enum class Heads {
  kAny,
  kQueries,       // has_query_formats(), in heads of whole stretches.
  kOffAlignment,  // The input or the output is not aligned for runs.
};

// The call, with what the kernel knows of it compiled in.
template <int kRuns, bool kQueries>
__device__ __forceinline__ NormRopeParams known(NormRopeParams p) {
  p.rotation.hadamard = false;
  if constexpr (kQueries) {
    p.dim = kRuns * kStretch;
    p.input.dtype = p.out.dtype = DType::kBF16;
    p.norm.gamma = {};
    p.rotation.interleaved = true;
    p.rotation.cos_sin.dtype = DType::kF32;
  }
  return p;
}

// Stores the first `count` numbers of a team's adjacent runs at any alignment.
template <typename Team>
__device__ __forceinline__ void store_staged(float (&x)[Team::kCount], DType dtype, std::byte* to,
                                             int count) {
  __shared__ Packed<float, Team::kCount> runs[Team::kMaxThreads];
  auto* staged = reinterpret_cast<std::byte*>(&runs[threadIdx.y * Team::size()]);
  __syncwarp();
  round_and_store(x, dtype, staged + Team::member() * Team::kCount * size_of(dtype));
  __syncwarp();
  const int bytes = min(count, Team::size() * Team::kCount) * size_of(dtype);
  dtype == DType::kF32 ? copy_units<4>(to, staged, bytes, Team::member(), Team::size())
                       : copy_units<2>(to, staged, bytes, Team::member(), Team::size());
}

// A thread holds one run in each of kRuns stretches of the head, so a team's accesses are adjacent.
// Its run 0 lies in the stretch that RoPE turns. The XOR that arranges this keeps the tree of sums.
template <typename Team, int kRuns, Heads kHeads>
__global__ void __launch_bounds__(Team::kMaxThreads)
    turn_heads(const __grid_constant__ NormRopeParams given, const Faults faults) {
  constexpr int kCount = Team::kCount;
  constexpr bool kQueries = kHeads == Heads::kQueries;
  constexpr int kAlignment = kHeads == Heads::kOffAlignment ? 1 : kRunAlignment;
  const NormRopeParams p = known<kRuns, kQueries>(given);
  // Teams past the end repeat the last head, to keep their warp together.
  const uint32_t number = Team::number(blockIdx.x);
  const uint32_t flat_head = min(number, static_cast<uint32_t>(p.rows * p.heads - 1));
  const uint32_t row = flat_head / p.heads;
  const uint32_t head = flat_head % p.heads;
  const int turned_stretch = kRuns > 1 ? p.rotation.first_dim / kStretch : 0;
  const auto first = [&](int run) {
    return (run ^ turned_stretch) * kStretch + Team::member() * kCount;
  };
  const auto held = [&](int run) { return kQueries || first(run) < p.dim; };
  const std::byte* source = p.input.row(row, head);
  std::byte* out = p.out.row(row, head);
  settle(source);
  settle(out);
  RunRotation<Team> rotation(p.rotation, row, first(0));
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    if (held(run)) prefetch_line(source + first(run) * size_of(p.input.dtype));
  }
  release_dependents();
  wait_for_inputs();

  const FetchedInt position = rotation.fetch_position();
  RawRun<kCount> raw[kRuns];
  SideRun<Team> gamma_runs[kRuns];
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const std::byte* from = source + first(run) * size_of(p.input.dtype);
    if (held(run)) raw[run].template load<kAlignment>(from, p.input.dtype);
  }
  if (p.norm.gamma) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      gamma_runs[run] = {p.norm.gamma, first(run), held(run)};
      gamma_runs[run].load();
    }
  }
  rotation.load(position.value());
  const bool admitted = p.rotation.admits(position.value(), row, faults);

  float x[kRuns][kCount];
#pragma unroll
  for (int run = 0; run < kRuns; ++run) raw[run].convert(p.input.dtype, x[run]);
  if (p.norm.rms) {
    float squares[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) squares[run] = sum_of_squares<Team>(x[run], held(run));
    const float factor = inverse_rms(tree_sum(squares), p.dim, p.norm.eps);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (float& value : x[run]) value = __fmul_rn(value, factor);
      if (!p.norm.gamma) continue;
      float gamma[kCount];
      gamma_runs[run].convert(gamma, 1);
#pragma unroll
      for (int i = 0; i < kCount; ++i) x[run][i] = __fmul_rn(x[run][i], gamma[i]);
    }
  }
  rotation.apply(x[0], p.dim);
  if (number != flat_head) return;
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
#pragma unroll
    for (float& value : x[run]) value = admitted ? value : 0;
    if constexpr (kHeads == Heads::kOffAlignment) {
      if (!p.out.aligned(kRunAlignment)) {
        const int start = (run ^ turned_stretch) * kStretch;
        store_staged<Team>(x[run], p.out.dtype, out + start * size_of(p.out.dtype), p.dim - start);
        continue;
      }
    }
    round_and_store(x[run], p.out.dtype, out + first(run) * size_of(p.out.dtype), held(run));
  }
}

template <typename Team, int kRuns, Heads kHeads = Heads::kAny>
void enqueue_teams(const Call& call, const NormRopeParams& p) {
  const int64_t heads = p.rows * p.heads;
  const int teams = Team::teams_in_block(call.device, heads, p.dim);
  const LaunchShape shape = {static_cast<unsigned>(ceil_div(heads, teams)),
                             Team::block_threads(teams, p.dim)};
  launch<turn_heads<Team, kRuns, kHeads>>(call, shape, p, call.faults);
}

bool suits_warps(const Device& /*device*/, const NormRopeParams& p) {
  return loads_as_runs(p.norm) && rotates_as_runs(p.rotation, p.dim);
}

template <Heads kHeads>
void enqueue_by_size(const Call& call, const NormRopeParams& p) {
  static_assert(4 * kStretch == kMaxHeadDim);
  if (p.dim <= kStretch) return enqueue_teams<LaneTeam, 1, kHeads>(call, p);
  if (p.dim <= 2 * kStretch) return enqueue_teams<WarpTeam, 2, kHeads>(call, p);
  enqueue_teams<WarpTeam, 4, kHeads>(call, p);
}

void enqueue_warps(const Call& call, const NormRopeParams& p) {
  if (!p.input.aligned(kRunAlignment) || !p.out.aligned(kRunAlignment)) {
    return enqueue_by_size<Heads::kOffAlignment>(call, p);
  }
  if (p.dim == 2 * kStretch && has_query_formats(p)) {
    return enqueue_teams<WarpTeam, 2, Heads::kQueries>(call, p);
  }
  enqueue_by_size<Heads::kAny>(call, p);
}

constexpr Kernel<NormRopeParams> kKernels[] = {
    {"warps", enqueue_warps, suits_warps},
    {"general", enqueue_teams<BlockTeam, 1>},
};

}  // namespace

KernelTable<NormRopeParams> kernels() { return kKernels; }

WorkspaceSize workspace_size(const Device& /*device*/, const NormRopeParams& /*p*/) { return {}; }

}  // namespace ixa::cuda::norm_rope
