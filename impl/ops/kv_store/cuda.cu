// A thread takes one run of a token's row. A block is (runs, tokens).
#include "impl/cuda/ptx/prefetch.cuh"
#include "impl/cuda/rows/encode.cuh"
#include "impl/cuda/runtime/launch.cuh"
#include "impl/formats/catalogue.h"
#include "impl/ops/kv_store/params.h"

namespace ixa::cuda::kv_store {
namespace {

constexpr int kRun = 16;
constexpr int kTokensInBlock = 4;  // Blocks start too slowly for one each.

// The threads of a KV format's largest group. A token has whole teams, and a block whole warps.
constexpr int kTeamSize = describe(CacheFormat::kFp8Blocks, 1).group / kRun;
static_assert(kTeamSize * kTokensInBlock % kWarp == 0);

template <bool kAlignedRuns>
struct GroupTeam : WithinWarp<GroupTeam<kAlignedRuns>, kRun> {
  static constexpr bool kModel = false;
  static constexpr bool kAligned = kAlignedRuns;

  __device__ static constexpr int size() { return kTeamSize; }
};

// The bf16 numbers after a row's codes, which may have any alignment unless the run is aligned.
template <int kCount>
__device__ __forceinline__ void store_plain(float (&x)[kCount], std::byte* to) {
  if constexpr (kCount > 1) {
    round_and_store(x, DType::kBF16, to);
  } else {
    // From a pair: ptxas 13.0 takes the low byte of a lone bf16 for a conversion to integer.
    store_unaligned(to, static_cast<uint16_t>(bits_as<uint32_t>(__float2bfloat162_rn(x[0]))));
  }
}

// The call, with what the kernel knows of it compiled in. The rest costs a branch each.
template <Scale kScale>
__device__ __forceinline__ KvStoreParams known(KvStoreParams p) {
  if constexpr (kScale != Scale::kNone) {
    p.floats.latent.dtype = DType::kBF16;
    p.cache.format.code = Code::kFp8;
    p.cache.format.scale = kScale;
  }
  if constexpr (kScale == Scale::kF32) {
    p.cache.format.group = kTeamSize * kRun;
    p.cache.format.scale_padding = 1;
  }
  return p;
}

// How a thread moves its run.
enum class Access {
  kVectors,
  kStaged,  // It loads vectors, and the cache is off alignment.
  kNumbers,
};

// With Access::kStaged, a row is made in shared memory, where each of its parts is aligned.
struct RowDraft {
  int code_bytes;
  int scale_bytes;
  int scales_offset;
  int bytes;
  bool has_words;  // Whether the cache's codes and plain numbers are aligned to 4 bytes.

  static RowDraft of(const OutKvCache& cache) {
    const Format& format = cache.format;
    const int scales_offset = round_up(format.code_bytes() + 2 * format.plain_dims, kRunAlignment);
    return {format.code_bytes(), format.scale_bytes(), scales_offset,
            scales_offset + round_up(format.scale_bytes(), kRunAlignment),
            cache.aligned(4) && (format.plain_dims == 0 || format.plain_offset() % 4 == 0)};
  }

  __device__ __forceinline__ OutStoredRow row() const {
    extern __shared__ __align__(kRunAlignment) std::byte staged_rows[];
    std::byte* own = staged_rows + threadIdx.y * bytes;
    return {own, own + scales_offset};
  }

  // Called by the threads that have a run.
  __device__ __forceinline__ void copy_to(OutStoredRow to, const Format& format,
                                          int plain_offset) const {
    const int threads = format.dims() / kRun;
    const auto copy = [&](std::byte* part, const std::byte* from, int count) {
      has_words ? copy_units<4>(part, from, count, threadIdx.x, threads)
                : copy_units<1>(part, from, count, threadIdx.x, threads);
    };
    copy(to.data, row().data, code_bytes);
    copy(to.data + plain_offset, row().data + code_bytes, 2 * format.plain_dims);
    copy_units<1>(to.scales, row().scales, scale_bytes, threadIdx.x, threads);
  }
};

// With a kScale, the call takes bf16 to fp8 codes with such scales.
template <Access kAccess, Scale kScale>
__global__ void store_rows(const __grid_constant__ KvStoreParams given, const Faults faults,
                           const int plain_offset, const bool fp8_instruction,
                           const RowDraft draft) {
  const KvStoreParams p = known<kScale>(given);
  constexpr bool kAligned = kAccess != Access::kNumbers;
  constexpr bool kStaged = kAccess == Access::kStaged;
  constexpr int kPiece = kAligned ? kRun : 1;
  constexpr int kPieces = kRun / kPiece;
  const uint32_t token = blockIdx.x * kTokensInBlock + threadIdx.y;
  const int first = threadIdx.x * kRun;
  const int count = token < p.tokens ? p.floats.dims() - first : 0;
  const Format& format = p.cache.format;
  const std::byte* source = p.floats.at(token, first);
  settle(source);
  IntVector slots = p.slots.from(token);
  settle(slots.data);
  if (count > 0) {
    prefetch_line(source);
    prefetch_line(slots.data);
  }
  release_dependents();
  wait_for_inputs();

  const FetchedInt slot = count > 0 ? slots.fetch(0) : FetchedInt{-1};
  RawRun<kPiece> raw[kPieces];
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    if (i < count) raw[i].load(i == 0 ? source : p.floats.at(token, first + i), p.floats.dtype());
  }
  OutStoredRow target = p.target(token, slot.value(), faults);
  // fp32 scales are never in planes, and this is the shorter way to them.
  if (kScale == Scale::kF32) target.scales = target.data + format.coded_dims;
  const OutStoredRow row = kStaged ? draft.row() : target;

  float pieces[kPieces][kPiece];
  float x[kRun];
#pragma unroll
  for (int i = 0; i < kPieces; ++i) raw[i].convert(p.floats.dtype(), pieces[i]);
#pragma unroll
  for (int i = 0; i < kRun; ++i) x[i] = pieces[i / kPiece][i % kPiece];
  const int coded = format.coded_dims - first;
  if (format.quantised()) {
    const Encoder encoder = {format, p.scale_format, fp8_instruction};
    encoder.store_run<GroupTeam<kAligned>>(x, first, target.data != nullptr ? coded : 0, row);
  }
  if (!kStaged && target.data == nullptr) return;
  std::byte* plain = row.data + (kStaged ? draft.code_bytes : plain_offset);
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    if (i >= count) break;
    if (!format.quantised()) {
      round_and_store(pieces[i], format.dtype(), row.data + (first + i) * size_of(format.dtype()));
    } else if (i >= coded) {
      store_plain(pieces[i], plain + 2 * (i - coded));
    }
  }
  if constexpr (kStaged) {
    __syncthreads();
    if (target.data != nullptr) draft.copy_to(target, format, plain_offset);
  }
}

bool suits_runs(const Device& /*device*/, const KvStoreParams& p) {
  return p.floats.has_aligned_runs(kRun, kRunAlignment);
}

template <Access kAccess, Scale kScale = Scale::kNone>
void enqueue_call(const Call& call, const KvStoreParams& p) {
  const RowDraft draft = kAccess == Access::kStaged ? RowDraft::of(p.cache) : RowDraft{};
  const LaunchShape shape = {
      static_cast<unsigned>(ceil_div(p.tokens, kTokensInBlock)),
      dim3(round_up(ceil_div(p.floats.dims(), kRun), kTeamSize), kTokensInBlock),
      kTokensInBlock * draft.bytes};
  launch<store_rows<kAccess, kScale>>(call, shape, p, call.faults, p.cache.format.plain_offset(),
                                      call.device.has_fp8_conversion(), draft);
}

void enqueue_runs(const Call& call, const KvStoreParams& p) {
  const Format& format = p.cache.format;
  if (!p.cache.aligned(kRunAlignment) ||
      (format.plain_dims > 0 && format.plain_offset() % kRunAlignment != 0)) {
    return enqueue_call<Access::kStaged>(call, p);
  }
  if (p.floats.dtype() == DType::kBF16 && format.code == Code::kFp8) {
    if (format.scale == Scale::kF32) return enqueue_call<Access::kVectors, Scale::kF32>(call, p);
    if (format.scale == Scale::kE8m0) return enqueue_call<Access::kVectors, Scale::kE8m0>(call, p);
  }
  enqueue_call<Access::kVectors>(call, p);
}

constexpr Kernel<KvStoreParams> kKernels[] = {
    {"runs", enqueue_runs, suits_runs},
    {"general", enqueue_call<Access::kNumbers>},
};

}  // namespace

KernelTable<KvStoreParams> kernels() { return kKernels; }

WorkspaceSize workspace_size(const Device& /*device*/, const KvStoreParams& /*p*/) { return {}; }

}  // namespace ixa::cuda::kv_store
