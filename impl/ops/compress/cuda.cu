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
#include "impl/cuda/ptx/prefetch.cuh"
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
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;"
        : "=f"(power)
        : "f"(__fmul_rn(logit - (top == -kInfinity ? 0 : top), kLog2E)));
    return power;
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

template <typename Byte>
__device__ __forceinline__ Byte* from_lane(Byte* pointer, int lane) {
  const size_t address = __shfl_sync(kAllLanes, reinterpret_cast<size_t>(pointer), lane);
  return static_cast<Byte*>(__cvta_global_to_generic(address));
}

// Pools terms [first_term, first_term + kChunk) in the run from dim `first`. Whole warps call it.
template <int kCount, bool kAllF32>
__device__ __forceinline__ Pooled<kCount> pool_chunk(const CompressParams& p, int64_t row,
                                                     GroupToken closer, int first_term, int first,
                                                     const Faults& faults) {
  const auto dtype = [](const Rows& rows) { return kAllF32 ? DType::kF32 : rows.dtype; };
  EntryTerm found;
  if (const int i = first_term + lane_id(); lane_id() < kChunk && i < p.terms()) {
    found = p.term(row, closer, i, faults);
  }
  const unsigned present = __ballot_sync(kAllLanes, found.value != nullptr);

  RawRun<kCount> values[kChunk], gates[kChunk], biases[kChunk];
#pragma unroll
  for (int j = 0; j < kChunk; ++j) {
    const bool wanted = (present >> j & 1) != 0 && first < p.dim;
    const auto load = [&](RawRun<kCount>& run, const std::byte* of_lanes, const Rows& tensor) {
      const std::byte* from = from_lane(of_lanes, j) + first * size_of(dtype(tensor));
      if (wanted && tensor) run.load(from, dtype(tensor));
    };
    load(values[j], found.value, p.value);
    load(gates[j], found.gate, p.gate);
    load(biases[j], found.bias, p.bias);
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

// A small call's time is its three trips to memory, for a row's token, its page and its terms. One
// block for each row starts those trips early, guessing that the earlier tokens share a page.
__device__ __forceinline__ void prefetch_terms(const CompressParams& p, int64_t row) {
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  const int threads = blockDim.x * blockDim.y;
  const GroupToken token = {peek(p.row_requests, row), peek(p.positions, row)};
  const auto prefetch = [&](const auto& tensor, const std::byte* start, int first, int count) {
    const int size = size_of(tensor.dtype);
    if (tensor) prefetch_lines(start + first * size, count * size, thread, threads);
  };
  prefetch(p.value, p.value.row(row), 0, p.width());
  prefetch(p.gate, p.gate.row(row), 0, p.width());
  if (!p.admits(token, row, Faults{})) return;
  const int64_t column = p.quotient(token.position, p.state_span);
  if (column >= p.state_table.columns) return;
  const int32_t page = peek(p.state_table.row(token.request), column);
  if (page < 0 || page >= p.state_pages || !p.closes_group(token)) return;
  for (int i = 0; i < p.terms(); ++i) {
    const int first = i >= p.ratio.value ? p.dim : 0;
    const int64_t within =
        p.remainder(larger<int64_t>(token.position + 1 - p.terms() + i, 0), p.state_rows);
    prefetch(p.bias, p.bias.row(p.remainder(i, p.ratio)), first, p.dim);
    if (i + 1 == p.terms()) break;
    prefetch(p.value_state, p.value_state.row(page, within), first, p.dim);
    prefetch(p.gate_state, p.gate_state.row(page, within), first, p.dim);
  }
}

// A block is (runs, teams). With several teams, each is one warp.
template <int kCount, bool kAllF32>
__global__ void __launch_bounds__(kThreads, kAllF32 ? 2 : 1)
    make_entries(const __grid_constant__ CompressParams p, const Faults faults,
                 const int rows_each) {
  __shared__ Pooled<kCount> of_teams[kMaxTeams][kWarp];
  if (blockIdx.y * blockDim.x * kCount >= p.dim) return prefetch_terms(p, blockIdx.x);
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
    for (int d = 0; d < kCount; ++d) pooled.sum[d] = __fdividef(pooled.sum[d], pooled.total[d]);
    write(row, pooled.sum);
  }
}

// Copies a row's value and gate. Its loads do not wait for make_entries, and its stores do.
template <typename Unit>
__device__ __forceinline__ void save_row(const CompressParams& p, int64_t row,
                                         TokenRowsOf<std::byte> to) {
  constexpr int kInFlight = 8;  // Of each tensor.
  const auto units_in = [&](const Rows& rows) {
    return rows ? p.width() * size_of(rows.dtype) / int{sizeof(Unit)} : 0;
  };
  const std::byte* const sources[] = {p.value.row(row), p.gate.row(row)};
  std::byte* const targets[] = {to.value, to.gate};
  const int counts[] = {units_in(p.value), units_in(p.gate)};
  for (int first = lane_id(); first < max(counts[0], counts[1]); first += kInFlight * kWarp) {
    Unit units[2][kInFlight];
    const auto for_each_unit = [&](auto move) {
#pragma unroll
      for (int i = 0; i < 2 * kInFlight; ++i) {
        const int unit = first + i / 2 * kWarp;
        if (unit < counts[i % 2]) move(i % 2, unit * sizeof(Unit), units[i % 2][i / 2]);
      }
    };
    for_each_unit([&](int tensor, int at, Unit& unit) { unit = load<Unit>(sources[tensor] + at); });
    wait_for_inputs();
    for_each_unit([&](int tensor, int at, Unit& unit) { store(targets[tensor] + at, unit); });
  }
}

// A block is one warp. Its lanes check rows that lie a grid apart, so that a request's last rows,
// which are the ones to save, go to different warps.
template <typename Unit>
__global__ void __launch_bounds__(kWarp)
    save_tokens(const __grid_constant__ CompressParams p, const Faults faults) {
  release_dependents();
  __threadfence();  // The loads below may not be served from before the inputs were complete.
  const auto row_of = [](int64_t lane) { return lane * gridDim.x + blockIdx.x; };
  const TokenRowsOf<std::byte> own = p.save_target(row_of(lane_id()), faults);
  for (unsigned left = __ballot_sync(kAllLanes, own.value != nullptr); left != 0;
       left &= left - 1) {
    const int lane = __ffs(left) - 1;
    save_row<Unit>(p, row_of(lane), {from_lane(own.value, lane), from_lane(own.gate, lane)});
  }
  wait_for_inputs();
}

template <int kCount, bool kAllF32, typename Unit>
void enqueue_both(const Call& call, const CompressParams& p) {
  constexpr int kWarpsOfOneTeam = 4;
  constexpr int kBlocksPerSm = 4;  // Fewer blocks than this take one row each.
  constexpr int kSavingWarpsPerSm = 8;
  const int multiprocessors = call.device.multiprocessors;
  const bool small = p.tokens <= multiprocessors;
  const int teams = smaller(ceil_div(p.terms(), kChunk), kMaxTeams);
  const int warps = ceil_div(p.dim, kCount * kWarp);
  const int warps_each = teams > 1 ? 1 : smaller(warps, kWarpsOfOneTeam);
  const int stretches = ceil_div(warps, warps_each);
  const int64_t spare = small ? 1 : p.tokens * stretches / (kBlocksPerSm * multiprocessors);
  const int rows_each = larger<int64_t>(1, smaller(spare, smaller<int64_t>(p.ratio.value, kWarp)));
  const dim3 grid(ceil_div(p.tokens, rows_each), stretches + (small && teams == 1 ? 1 : 0));
  launch<make_entries<kCount, kAllF32>>(call, {grid, dim3(warps_each * kWarp, teams)}, p,
                                        call.faults, rows_each);

  const int64_t saving = larger(smaller<int64_t>(p.tokens, kSavingWarpsPerSm * multiprocessors),
                                ceil_div(p.tokens, kWarp));
  launch<save_tokens<Unit>>(call, {static_cast<unsigned>(saving), kWarp}, p, call.faults);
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
