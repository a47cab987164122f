// Two launches, so that every read of a state comes before every write.
//
//   make_entries: a block takes some rows and a stretch of dims, and a thread one run of those
//   dims.
//     write zeros for the rows that close no group
//     for each row that does:
//       for each of the team's chunks of kChunk terms:
//         a lane finds each term's rows; every thread loads its run of all of them, and pools them
//       the block's teams merge their partial results, in the order of the teams
//   save_tokens: a warp copies a row into the states, unless a later row takes its place.
//
// The chunks and teams follow from the ratio alone, so an entry's bytes do not depend on the call.
#include "impl/cuda/collectives/warp.cuh"
#include "impl/cuda/rows/runs.cuh"
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/compress/params.h"

namespace ixa::cuda::compress {
namespace {

constexpr int kThreads = 256;
constexpr int kChunk = 8;
constexpr int kMaxTeams = kThreads / kWarp;
constexpr int kRun = 4;

// A softmax over some of an entry's terms, in each dim of a run. The weights are exp(logit - top).
template <int kCount>
struct Pooled {
  float top[kCount];
  float total[kCount];  // Of the weights.
  float sum[kCount];    // Of weight * value.

  // It is 0 for a logit of -inf, even when every logit is.
  __device__ __forceinline__ static float weight(float logit, float top) {
    return exp2f(__fmul_rn(logit - (top == -kInfinity ? 0 : top), kLog2E));
  }

  __device__ __forceinline__ void merge(const Pooled& other) {
#pragma unroll
    for (int d = 0; d < kCount; ++d) {
      const float new_top = fmaxf(top[d], other.top[d]);
      const float own = weight(top[d], new_top);
      const float others = weight(other.top[d], new_top);
      top[d] = new_top;
      total[d] = fmaf(total[d], own, __fmul_rn(other.total[d], others));
      sum[d] = fmaf(sum[d], own, __fmul_rn(other.sum[d], others));
    }
  }
};

__device__ __forceinline__ const std::byte* from_lane(const std::byte* pointer, int lane) {
  const size_t address = __shfl_sync(kAllLanes, reinterpret_cast<size_t>(pointer), lane);
  return static_cast<const std::byte*>(__cvta_global_to_generic(address));
}

// Pools terms [first_term, first_term + kChunk) in the run from dim `first`. Whole warps call it.
template <int kCount, bool kAllF32>
__device__ __forceinline__ Pooled<kCount> pool_chunk(const CompressParams& p, int64_t row,
                                                     GroupToken closer, int first_term, int first,
                                                     const Faults& faults) {
  const auto dtype = [](const Rows& rows) { return kAllF32 ? DType::kF32 : rows.dtype; };
  TokenRowsOf<const std::byte> found;
  if (const int i = first_term + lane_id(); lane_id() < kChunk && i < p.terms()) {
    found = p.term(row, closer, i, p.token_at(row - p.distance(i)), faults);
  }
  const unsigned present = __ballot_sync(kAllLanes, found.value != nullptr);

  RawRun<kCount> values[kChunk], gates[kChunk], biases[kChunk];
#pragma unroll
  for (int j = 0; j < kChunk; ++j) {
    const std::byte* value = from_lane(found.value, j);
    const std::byte* gate = from_lane(found.gate, j);
    if ((present >> j & 1) == 0 || first >= p.dim) continue;
    const int column = p.first_column(first_term + j) + first;
    const std::byte* bias = p.bias.row(p.bias_row(first_term + j));
    values[j].load(value + column * size_of(dtype(p.value)), dtype(p.value));
    if (p.gate) gates[j].load(gate + column * size_of(dtype(p.gate)), dtype(p.gate));
    if (p.bias) biases[j].load(bias + column * size_of(dtype(p.bias)), dtype(p.bias));
  }

  Pooled<kCount> pooled = {};
  float logits[kChunk][kCount];
#pragma unroll
  for (int j = 0; j < kChunk; ++j) {
    float bias[kCount];
    gates[j].convert(dtype(p.gate), logits[j]);
    biases[j].convert(dtype(p.bias), bias);
#pragma unroll
    for (int d = 0; d < kCount; ++d) {
      logits[j][d] = (present >> j & 1) != 0 ? logits[j][d] + bias[d] : -kInfinity;
      pooled.top[d] = j == 0 ? logits[j][d] : fmaxf(pooled.top[d], logits[j][d]);
    }
  }
#pragma unroll
  for (int j = 0; j < kChunk; ++j) {
    float value[kCount];
    values[j].convert(dtype(p.value), value);
#pragma unroll
    for (int d = 0; d < kCount; ++d) {
      const float weight = Pooled<kCount>::weight(logits[j][d], pooled.top[d]);
      pooled.total[d] = __fadd_rn(pooled.total[d], weight);
      pooled.sum[d] = fmaf(weight, value[d], pooled.sum[d]);
    }
  }
  return pooled;
}

// A block is (runs, teams). With several teams, each is one warp.
template <int kCount, bool kAllF32>
__global__ void __launch_bounds__(kThreads, 1)
    make_entries(const __grid_constant__ CompressParams p, const Faults faults,
                 const int rows_each) {
  __shared__ Pooled<kCount> of_teams[kMaxTeams][kWarp];
  const int first = (blockIdx.y * blockDim.x + threadIdx.x) * kCount;
  const int64_t first_row = int64_t{blockIdx.x} * rows_each;
  const int rows = smaller<int64_t>(rows_each, p.tokens - first_row);
  const int team = threadIdx.y;
  const auto write = [&](int row, float(&entry)[kCount]) {
    round_and_store(entry, p.out.dtype, p.out.row(first_row + row) + first * size_of(p.out.dtype),
                    first < p.dim);
  };
  // In this order, save_tokens starts only once the call's inputs are complete.
  wait_for_inputs();
  release_dependents();

  const GroupToken token = lane_id() < rows ? p.token_at(first_row + lane_id()) : GroupToken{};
  const bool closes = p.admits(token, first_row + lane_id(), faults) && p.closes_group(token);
  const unsigned closing = __ballot_sync(kAllLanes, closes);
  for (int row = team; row < rows; row += blockDim.y) {
    float zeros[kCount] = {};
    if ((closing >> row & 1) == 0) write(row, zeros);
  }
  for (unsigned left = closing; left != 0; left &= left - 1) {
    const int row = __ffs(left) - 1;
    const GroupToken closer = {__shfl_sync(kAllLanes, token.request, row),
                               __shfl_sync(kAllLanes, token.position, row)};
    Pooled<kCount> pooled;
#pragma unroll 1
    for (int term = team * kChunk; term < p.terms(); term += blockDim.y * kChunk) {
      const Pooled<kCount> chunk =
          pool_chunk<kCount, kAllF32>(p, first_row + row, closer, term, first, faults);
      if (term == team * kChunk) {
        pooled = chunk;
      } else {
        pooled.merge(chunk);
      }
    }
    if (blockDim.y > 1) {
      __syncthreads();
      of_teams[team][threadIdx.x] = pooled;
      __syncthreads();
      if (team > 0) continue;
      for (int other = 1; other < blockDim.y; ++other) pooled.merge(of_teams[other][threadIdx.x]);
    }
#pragma unroll
    for (int d = 0; d < kCount; ++d) pooled.sum[d] /= pooled.total[d];
    write(row, pooled.sum);
  }
}

// It reads the call's inputs while make_entries still runs, and waits only before it writes.
template <typename Unit>
__global__ void __launch_bounds__(kThreads)
    save_tokens(const __grid_constant__ CompressParams p, const Faults faults) {
  constexpr int kInFlight = 8;  // Of each tensor.
  release_dependents();
  __threadfence();  // The loads below may not be served from before the inputs were complete.
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const TokenRowsOf<std::byte> to = p.save_target(row, faults);
  const auto units_in = [&](const Rows& rows) {
    return rows && to.value != nullptr ? p.width() * size_of(rows.dtype) / int{sizeof(Unit)} : 0;
  };
  const Rows* const sources[] = {&p.value, &p.gate};
  std::byte* const targets[] = {to.value, to.gate};
  const int counts[] = {units_in(p.value), units_in(p.gate)};
  for (int first = threadIdx.x; first < max(counts[0], counts[1]); first += kInFlight * kWarp) {
    Unit units[2][kInFlight];
    const auto for_each_unit = [&](auto move) {
#pragma unroll
      for (int i = 0; i < 2 * kInFlight; ++i) {
        const int unit = first + i / 2 * kWarp;
        if (unit < counts[i % 2]) move(i % 2, unit * sizeof(Unit), units[i % 2][i / 2]);
      }
    };
    for_each_unit([&](int tensor, int offset, Unit& unit) {
      unit = load<Unit>(sources[tensor]->row(row) + offset);
    });
    wait_for_inputs();
    for_each_unit(
        [&](int tensor, int offset, Unit& unit) { store(targets[tensor] + offset, unit); });
  }
  wait_for_inputs();
}

template <int kCount, bool kAllF32, typename Unit>
void enqueue_both(const Call& call, const CompressParams& p) {
  constexpr int kWarpsOfOneTeam = 4;
  constexpr int kBlocksPerSm = 4;  // Fewer blocks than this take one row each.
  const int teams = smaller(ceil_div(p.terms(), kChunk), kMaxTeams);
  const int warps = ceil_div(p.dim, kCount * kWarp);
  const int warps_each = teams > 1 ? 1 : smaller(warps, kWarpsOfOneTeam);
  const int stretches = ceil_div(warps, warps_each);
  const int64_t spare = p.tokens * stretches / (kBlocksPerSm * call.device.multiprocessors);
  const int rows_each = larger<int64_t>(1, smaller(spare, smaller<int64_t>(p.ratio.value, kWarp)));
  launch<make_entries<kCount, kAllF32>>(
      call, {dim3(ceil_div(p.tokens, rows_each), stretches), dim3(warps_each * kWarp, teams)}, p,
      call.faults, rows_each);

  const int rows = p.tokens <= call.device.multiprocessors ? 1 : kThreads / kWarp;
  launch<save_tokens<Unit>>(
      call, {static_cast<unsigned>(ceil_div(p.tokens, rows)), dim3(kWarp, rows)}, p, call.faults);
}

bool suits_runs(const Device& /*device*/, const CompressParams& p) {
  return p.dim % (2 * kRun) == 0 && p.value.aligned(kRunAlignment) &&
         p.gate.aligned(kRunAlignment) && p.bias.aligned(kRunAlignment) &&
         p.out.aligned(kRunAlignment) && p.value_state.aligned(kRunAlignment) &&
         p.gate_state.aligned(kRunAlignment);
}

void enqueue_runs(const Call& call, const CompressParams& p) {
  const auto is_f32 = [](const Rows& rows) { return !rows || rows.dtype == DType::kF32; };
  if (is_f32(p.value) && is_f32(p.gate) && is_f32(p.bias)) {
    return enqueue_both<kRun, true, uint4>(call, p);
  }
  enqueue_both<kRun, false, uint4>(call, p);
}

constexpr Kernel<CompressParams> kKernels[] = {
    {"runs", enqueue_runs, suits_runs},
    {"general", enqueue_both<1, false, uint16_t>},
};

}  // namespace

KernelTable<CompressParams> kernels() { return kKernels; }

WorkspaceSize workspace_size(const Device& /*device*/, const CompressParams& /*p*/) { return {}; }

}  // namespace ixa::cuda::compress
