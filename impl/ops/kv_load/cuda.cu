// A thread widens the same run of a few tokens' rows, and starts all of its loads before any store.
#include "impl/cuda/rows/stored_run.cuh"
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/kv_load/params.h"

namespace ixa::cuda::kv_load {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = kStoredRun;
constexpr int kInFlight = 4;          // A thread's tokens.
constexpr int kMaxTokens = kThreads;  // Of a block.

// A block is (the runs of a row, some lines), and a line has kInFlight adjacent tokens. One thread
// finds each token's row for the whole block.
template <Code kCode, int kAlignment>
__global__ void load_runs(const __grid_constant__ KvLoadParams p, const Faults faults,
                          const int plain_offset) {
  __shared__ alignas(sizeof(StoredRow)) std::byte found_bytes[kMaxTokens * sizeof(StoredRow)];
  auto* found = reinterpret_cast<StoredRow*>(found_bytes);
  const Format& format = p.cache.format;
  const int first = threadIdx.x * kRun;
  const int tokens = blockDim.y * kInFlight;
  const int64_t block_token = int64_t{blockIdx.x} * tokens;
  const int64_t own_token = block_token + threadIdx.y * kInFlight;
  const int count = smaller<int64_t>(p.tokens - own_token, kInFlight);
  std::byte* out = p.floats.at(own_token, first);
  const int64_t out_stride = p.floats.at(1, first) - p.floats.at(0, first);
  settle(out);
  release_dependents();
  wait_for_inputs();

  for (int i = threadIdx.y * blockDim.x + threadIdx.x; i < tokens; i += blockDim.x * blockDim.y) {
    const int64_t token = block_token + i;
    found[i] = token < p.tokens ? p.source(token, faults) : StoredRow{};
  }
  __syncthreads();
  StoredRun<kCode, kAlignment> runs[kInFlight];
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    StoredRow row = found[threadIdx.y * kInFlight + i];
    if (row.data == nullptr) continue;
    settle(row.data);  // It also tells the compiler that these are global addresses.
    settle(row.scales);
    runs[i].load(format, plain_offset, row, first);
  }
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    if (i >= count) break;
    float x[kRun];
    runs[i].convert(format, first, x);
    round_and_store(x, p.floats.dtype(), out + i * out_stride);
  }
}

// A block is a token, in any format and at any alignment.
__global__ void load_numbers(const __grid_constant__ KvLoadParams p, const Faults faults) {
  release_dependents();
  wait_for_inputs();
  const int64_t token = blockIdx.x;
  const StoredRow row = p.source(token, faults);
  for (int i = threadIdx.x; i < p.floats.dims(); i += blockDim.x) {
    const float number = row.data != nullptr ? decode(p.cache.format, row, i) : 0;
    store_float(p.floats.at(token, i), p.floats.dtype(), 0, number);
  }
}

bool suits_runs(const Device& /*device*/, const KvLoadParams& p) {
  return p.floats.has_aligned_runs(kRun, kRunAlignment);
}

template <Code kCode>
void enqueue_codes(const Call& call, const KvLoadParams& p) {
  const int runs = p.floats.dims() / kRun;
  const int lines = smaller(ceil_div(kThreads, runs), kMaxTokens / kInFlight);
  const LaunchShape shape = {static_cast<unsigned>(ceil_div(p.tokens, lines * kInFlight)),
                             dim3(runs, lines)};
  const Format& format = p.cache.format;
  const int plain_offset = format.plain_offset();
  const auto aligned = [&](int bytes) {
    if (format.plain_dims > 0) return p.cache.aligned(bytes) && plain_offset % bytes == 0;
    return p.cache.aligned(format.quantised() ? smaller(bytes, kRun) : bytes);
  };
  if (aligned(kRunAlignment)) {
    launch<load_runs<kCode, kRunAlignment>>(call, shape, p, call.faults, plain_offset);
  } else if (aligned(4)) {
    launch<load_runs<kCode, 4>>(call, shape, p, call.faults, plain_offset);
  } else {
    launch<load_runs<kCode, 1>>(call, shape, p, call.faults, plain_offset);
  }
}

void enqueue_runs(const Call& call, const KvLoadParams& p) {
  const Code code = p.cache.format.code;
  if (code == Code::kFp8) return enqueue_codes<Code::kFp8>(call, p);
  if (code == Code::kFp4) return enqueue_codes<Code::kFp4>(call, p);
  enqueue_codes<Code::kF32>(call, p);
}

void enqueue_general(const Call& call, const KvLoadParams& p) {
  launch<load_numbers>(call, {static_cast<unsigned>(p.tokens), kThreads / 2}, p, call.faults);
}

constexpr Kernel<KvLoadParams> kKernels[] = {
    {"runs", enqueue_runs, suits_runs},
    {"general", enqueue_general},
};

}  // namespace

KernelTable<KvLoadParams> kernels() { return kKernels; }

WorkspaceSize workspace_size(const Device& /*device*/, const KvLoadParams& /*p*/) { return {}; }

}  // namespace ixa::cuda::kv_load
