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
// In decode the time is that of three trips to memory: for a row's token, its page and its terms.
// So a block guesses the first two before its inputs are complete, and then checks the guess while
// it loads the terms.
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

// A thread's run, from dim `first`, of each of a chunk's terms.
template <int kCount, bool kAllF32>
class Chunk {
 public:
  // Whole warps call it, and lane j has `found` term j.
  __device__ __forceinline__ Chunk(const CompressParams& p, const EntryTerm& found, int first)
      : p_(p),
        found_(found),
        first_(first),
        present_(__ballot_sync(kAllLanes, found.value != nullptr)) {}

  __device__ __forceinline__ EntryTerm locate(int j) const {
    const auto run = [&](const std::byte* of_lanes, const Rows& tensor) {
      return from_lane(of_lanes, j) + first_ * size_of(dtype(tensor));
    };
    return {run(found_.value, p_.value), run(found_.gate, p_.gate), run(found_.bias, p_.bias)};
  }

  // These two take what locate(j) gave.
  __device__ __forceinline__ void prefetch(int j, const EntryTerm& runs) const {
    if (wants(j)) prefetch_line(runs.value);
    if (wants(j) && p_.gate) prefetch_line(runs.gate);
    if (wants(j) && p_.bias) prefetch_line(runs.bias);
  }
  __device__ __forceinline__ void load(int j, const EntryTerm& runs) {
    const auto load = [&](RawRun<kCount>& run, const std::byte* from, const Rows& tensor) {
      if (wants(j) && tensor) run.load(from, dtype(tensor));
    };
    load(values_[j], runs.value, p_.value);
    load(gates_[j], runs.gate, p_.gate);
    load(biases_[j], runs.bias, p_.bias);
  }

  __device__ __forceinline__ Pooled<kCount> pool() const {
    Pooled<kCount> pooled = {};
    float logits[kChunk][kCount];
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      float bias[kCount];
      gates_[j].convert(dtype(p_.gate), logits[j]);
      biases_[j].convert(dtype(p_.bias), bias);
#pragma unroll
      for (int d = 0; d < kCount; ++d) {
        logits[j][d] = (present_ >> j & 1) != 0 ? logits[j][d] + bias[d] : -kInfinity;
        pooled.top[d] = j == 0 ? logits[j][d] : fmaxf(pooled.top[d], logits[j][d]);
      }
    }
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      float value[kCount];
      values_[j].convert(dtype(p_.value), value);
#pragma unroll
      for (int d = 0; d < kCount; ++d) {
        const float weight = Pooled<kCount>::weight(logits[j][d], pooled.top[d]);
        pooled.total[d] = __fadd_rn(pooled.total[d], weight);
        pooled.sum[d] = fmaf(weight, value[d], pooled.sum[d]);
      }
    }
    return pooled;
  }

 private:
  __device__ __forceinline__ static DType dtype(const Rows& rows) {
    return kAllF32 ? DType::kF32 : rows.dtype;
  }

  __device__ __forceinline__ bool wants(int j) const {
    return (present_ >> j & 1) != 0 && first_ < p_.dim;
  }

  const CompressParams& p_;
  EntryTerm found_;
  int first_;
  unsigned present_;  // A bit for each term.
  RawRun<kCount> values_[kChunk], gates_[kChunk], biases_[kChunk];
};

// An index that is read before the inputs are complete, and again afterwards.
class EarlyIndex {
 public:
  EarlyIndex() = default;
  __device__ __forceinline__ EarlyIndex(const IntVector& vector, int64_t i)
      : at_(vector.from(i)), guess_(peek(at_, 0)) {}

  __device__ __forceinline__ int guess() const { return guess_; }
  __device__ __forceinline__ void fetch() { fetched_ = at_.fetch(0, -1); }
  __device__ __forceinline__ bool was_right() const { return fetched_.value() == guess_; }

 private:
  IntVector at_;
  int guess_ = -1;
  FetchedInt fetched_;
};

// Lane j's guess at term j of a row's entry. It is CompressParams::term() on early indices.
struct GuessedTerm {
  enum { kRequest, kPosition, kItsRequest, kItsPosition, kPage, kIndices };

  EarlyIndex indices[kIndices];
  EntryTerm term;
  bool closes = false;
  bool faulty = false;  // Then the guess is not used.

  __device__ __forceinline__ GuessedTerm(const CompressParams& p, int64_t row) {
    const int i = lane_id();
    const int distance = max(p.terms() - 1 - i, 0);
    indices[kRequest] = {p.row_requests, row};
    indices[kPosition] = {p.positions, row};
    if (row >= distance) {
      indices[kItsRequest] = {p.row_requests, row - distance};
      indices[kItsPosition] = {p.positions, row - distance};
    }
    // A decode has about as many requests as rows, so the blocks bring in most of the table.
    if (row < p.state_table.rows && p.state_table.columns > 0)
      prefetch_line(p.state_table.row(row).data);
    const GroupToken closer = {indices[kRequest].guess(), indices[kPosition].guess()};
    const GroupToken wanted = {closer.request, closer.position - distance};
    faulty = closer.request >= p.state_table.rows || closer.position >= kMaxContext;
    closes = p.admits(closer, row, Faults{}) && p.closes_group(closer);
    if (!closes || i >= p.terms() || wanted.position < 0) return;
    if (wanted == GroupToken{indices[kItsRequest].guess(), indices[kItsPosition].guess()}) {
      term = p.term_in({p.value.row(row - distance), p.gate.row(row - distance)}, i);
      return;
    }
    const int64_t column = p.quotient(wanted.position, p.state_span);
    faulty = column >= p.state_table.columns;
    if (faulty) return;
    indices[kPage] = {p.state_table.row(closer.request), column};
    const int page = indices[kPage].guess();
    faulty = page >= p.state_pages;
    if (faulty || page < 0) return;
    const int64_t within = p.remainder(wanted.position, p.state_rows);
    term = p.term_in({p.value_state.row(page, within), p.gate_state.row(page, within)}, i);
  }

  __device__ __forceinline__ void fetch() {
#pragma unroll
    for (EarlyIndex& index : indices) index.fetch();
  }

  // In the whole warp.
  __device__ __forceinline__ bool was_right() const {
    bool right = true;
#pragma unroll
    for (const EarlyIndex& index : indices) right &= index.was_right();
    return __all_sync(kAllLanes, right);
  }
};

// Waits for the inputs, and writes the row's entry unless the guess was wrong.
template <int kCount, bool kAllF32>
__device__ __forceinline__ bool make_guessed_entry(const CompressParams& p, int64_t row,
                                                   int first) {
  // save_tokens will read all of the row.
  if (blockIdx.y == 0) {
    for (const Rows* rows : {&p.value, &p.gate}) {
      if (*rows)
        prefetch_lines(rows->row(row), p.width() * size_of(rows->dtype), threadIdx.x, blockDim.x);
    }
  }
  GuessedTerm guess(p, row);
  Chunk<kCount, kAllF32> chunk(p, guess.term, first);
  EntryTerm runs[kChunk];
#pragma unroll
  for (int j = 0; j < kChunk; ++j) {
    runs[j] = chunk.locate(j);
    chunk.prefetch(j, runs[j]);
  }
  std::byte* out = p.out.row(row) + first * size_of(p.out.dtype);
  settle_firmly(out);
  wait_for_inputs();
  release_dependents();

#pragma unroll
  for (int j = 0; j < kChunk; ++j) chunk.load(j, runs[j]);
  guess.fetch();
  // As a barrier, this also keeps the compiler from waiting for some loads before it starts others.
  if (__syncthreads_or(guess.faulty) != 0) return false;
  Pooled<kCount> pooled = chunk.pool();
#pragma unroll
  for (int d = 0; d < kCount; ++d)
    pooled.sum[d] = guess.closes ? __fdividef(pooled.sum[d], pooled.total[d]) : 0;
  const bool right = guess.was_right();
  round_and_store(pooled.sum, p.out.dtype, out, right && first < p.dim);
  return right;
}

// A block is (runs, teams). With several teams, each is one warp. With kGuesses a block has one
// row, and an entry one chunk.
template <int kCount, bool kAllF32, bool kGuesses>
__global__ void __launch_bounds__(kThreads, kAllF32 && !kGuesses ? 2 : 1)
    make_entries(const __grid_constant__ CompressParams p, const Faults faults,
                 const int rows_each) {
  __shared__ Pooled<kCount> of_teams[kMaxTeams][kWarp];
  const int first = (blockIdx.y * blockDim.x + threadIdx.x) * kCount;
  if (kGuesses && make_guessed_entry<kCount, kAllF32>(p, blockIdx.x, first)) return;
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
      EntryTerm found;
      if (const int i = term + lane_id(); lane_id() < kChunk && i < p.terms()) {
        found = p.term(first_row + row, closer, i, faults);
      }
      Chunk<kCount, kAllF32> chunk(p, found, first);
#pragma unroll
      for (int j = 0; j < kChunk; ++j) chunk.load(j, chunk.locate(j));
      const Pooled<kCount> of_chunk = chunk.pool();
      if (term == team * kChunk) {
        pooled = of_chunk;
      } else {
        pooled.merge(of_chunk);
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
// Nor do they wait for target(), which may give nulls.
template <typename Unit, typename Target>
__device__ __forceinline__ void save_row(const CompressParams& p, int64_t row, Target target) {
  constexpr int kInFlight = 8;  // Of each tensor.
  const auto units_in = [&](const Rows& rows) {
    return rows ? p.width() * size_of(rows.dtype) / int{sizeof(Unit)} : 0;
  };
  const std::byte* const sources[] = {p.value.row(row), p.gate.row(row)};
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
    const TokenRowsOf<std::byte> to = target();
    if (to.value == nullptr) return;
    std::byte* const targets[] = {to.value, to.gate};
    wait_for_inputs();
    for_each_unit([&](int tensor, int at, Unit& unit) { store(targets[tensor] + at, unit); });
  }
}

// A block is one warp. Its lanes check rows that lie a grid apart, so that a request's last rows,
// which are the ones to save, go to different warps. With kEveryRow it has just one row, and loads
// that whether or not it is to be saved.
template <typename Unit, bool kEveryRow>
__global__ void __launch_bounds__(kWarp)
    save_tokens(const __grid_constant__ CompressParams p, const Faults faults) {
  release_dependents();
  __threadfence();  // The loads below may not be served from before the inputs were complete.
  if (kEveryRow) {
    save_row<Unit>(p, blockIdx.x, [&] { return p.save_target(blockIdx.x, faults); });
    return wait_for_inputs();
  }
  const auto row_of = [](int64_t lane) { return lane * gridDim.x + blockIdx.x; };
  const TokenRowsOf<std::byte> own = p.save_target(row_of(lane_id()), faults);
  for (unsigned left = __ballot_sync(kAllLanes, own.value != nullptr); left != 0;
       left &= left - 1) {
    const int lane = __ffs(left) - 1;
    const TokenRowsOf<std::byte> to = {from_lane(own.value, lane), from_lane(own.gate, lane)};
    save_row<Unit>(p, row_of(lane), [&] { return to; });
  }
  wait_for_inputs();
}

template <int kCount, bool kAllF32, typename Unit>
void enqueue_both(const Call& call, const CompressParams& p) {
  constexpr int kBlocksPerSm = 4;  // Fewer blocks than this take one row each.
  constexpr int kSavingWarpsPerSm = 8;
  const int multiprocessors = call.device.multiprocessors;
  const bool small = p.tokens <= multiprocessors;
  const int teams = smaller(ceil_div(p.terms(), kChunk), kMaxTeams);
  const int warps = ceil_div(p.dim, kCount * kWarp);
  // A small call has smaller blocks, which spread its loads over more multiprocessors.
  const int warps_each = teams > 1 ? 1 : smaller(warps, small ? 2 : 4);
  const int stretches = ceil_div(warps, warps_each);
  const int64_t spare = small ? 1 : p.tokens * stretches / (kBlocksPerSm * multiprocessors);
  const int rows_each = larger<int64_t>(1, smaller(spare, smaller<int64_t>(p.ratio.value, kWarp)));
  const LaunchShape shape = {dim3(ceil_div(p.tokens, rows_each), stretches),
                             dim3(warps_each * kWarp, teams)};
  if (small && teams == 1) {
    launch<make_entries<kCount, kAllF32, true>>(call, shape, p, call.faults, rows_each);
    return launch<save_tokens<Unit, true>>(call, {shape.grid.x, kWarp}, p, call.faults);
  }
  launch<make_entries<kCount, kAllF32, false>>(call, shape, p, call.faults, rows_each);

  const int64_t saving = larger(smaller<int64_t>(p.tokens, kSavingWarpsPerSm * multiprocessors),
                                ceil_div(p.tokens, kWarp));
  launch<save_tokens<Unit, false>>(call, {static_cast<unsigned>(saving), kWarp}, p, call.faults);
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
