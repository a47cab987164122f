// A thread widens the same run of a few tokens' rows, and starts all of its loads before any store.
#include "impl/cuda/rows/runs.cuh"
#include "impl/cuda/runtime/launch.cuh"
#include "impl/cuda/tiles/fp8.cuh"
#include "impl/ops/kv_load/params.h"

namespace ixa::cuda::kv_load {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = 8;               // One store of 16 bytes, in bf16.
constexpr int kInFlight = 4;          // A thread's tokens.
constexpr int kMaxTokens = kThreads;  // Of a block.

// A run of a cache row and its scale, as they were loaded. Until then it is zeros. kF32 stands for
// every kind of float.
template <Code kCode>
class StoredRun {
 public:
  __device__ __forceinline__ void load(const Format& format, int plain_offset, StoredRow row,
                                       int first) {
    if (!kQuantised) return run_.load(row.data + first * size_of(format.dtype()), format.dtype());
    if (is_plain(format, first)) {
      return run_.load(row.data + plain_offset + 2 * (first - format.coded_dims), DType::kBF16);
    }
    if (kCode == Code::kFp4) {
      run_.load_words<kRun / 8>(row.data + first / 2);
    } else {
      run_.load_words<kRun / 4>(row.data + first);
    }
    const int group = first >> group_shift(format);
    if (format.scale == Scale::kF32) scale_ = ixa::load<uint32_t>(row.scales + 4 * group);
    if (size_of(format.scale) == 1) scale_ = ixa::load<uint8_t>(row.scales + group);
  }

  __device__ __forceinline__ void convert(const Format& format, int first, float (&x)[kRun]) const {
    if (!kQuantised) return run_.convert(format.dtype(), x);
    if (is_plain(format, first)) return run_.convert(DType::kBF16, x);
    kCode == Code::kFp4 ? widen_fp4(x) : widen_fp8(x);
    const float scale = scale_from_bits(format.scale, scale_);
#pragma unroll
    for (float& number : x) number = __fmul_rn(number, scale);
  }

 private:
  static constexpr bool kQuantised = bits_of(kCode) <= 8;

  __device__ __forceinline__ static bool is_plain(const Format& format, int first) {
    return kCode == Code::kFp8 && first >= format.coded_dims;
  }

  // Shifted into an fp16, a code is worth 2^-14 of its value, subnormals included.
  __device__ __forceinline__ void widen_fp4(float (&x)[kRun]) const {
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i) {
      const uint32_t codes = run_.word(0) >> 4 * i;
      const float2 pair =
          unpack_pair<DType::kF16>((codes & 0x00070007) << 9 | (codes & 0x00080008) << 12);
      x[i] = pair.x * 0x1p14F;
      x[i + kRun / 2] = pair.y * 0x1p14F;
    }
  }

  __device__ __forceinline__ void widen_fp8(float (&x)[kRun]) const {
#pragma unroll
    for (int i = 0; i < kRun; i += 2) {
      const uint2 pairs = widen_adjacent<Widening::kSoftware>(run_.word(i / 4));
      const uint32_t shifted = i % 4 == 0 ? pairs.x : pairs.y;
      // Only a NaN code carries into the top bit of the exponent, which makes the fp16 NaN too.
      const float2 pair = unpack_pair<DType::kF16>(shifted | ((shifted + 0x00800080) & 0x40004000));
      x[i] = pair.x * widening_factor(Widening::kSoftware);
      x[i + 1] = pair.y * widening_factor(Widening::kSoftware);
    }
  }

  RawRun<kRun> run_;
  uint32_t scale_ = 0;
};

// A block is (the runs of a row, some lines), and a line has kInFlight adjacent tokens. One thread
// finds each token's row for the whole block.
template <Code kCode>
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
  StoredRun<kCode> runs[kInFlight];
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
  const Format& format = p.cache.format;
  const bool only_codes = format.quantised() && format.plain_dims == 0;
  return p.floats.has_aligned_runs(kRun, kRunAlignment) &&
         p.cache.aligned(only_codes ? kRun : kRunAlignment) &&
         (format.plain_dims == 0 || format.plain_offset() % kRunAlignment == 0);
}

template <Code kCode>
void enqueue_codes(const Call& call, const KvLoadParams& p) {
  const int runs = p.floats.dims() / kRun;
  const int lines = smaller(ceil_div(kThreads, runs), kMaxTokens / kInFlight);
  const LaunchShape shape = {static_cast<unsigned>(ceil_div(p.tokens, lines * kInFlight)),
                             dim3(runs, lines)};
  launch<load_runs<kCode>>(call, shape, p, call.faults, p.cache.format.plain_offset());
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
