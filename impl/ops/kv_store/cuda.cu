// A warp takes each stretch of a token's latent numbers, or of its RoPE numbers.
#include "impl/cuda/collectives/warp.cuh"
#include "impl/cuda/rows/runs.cuh"
#include "impl/cuda/runtime/launch.cuh"
#include "impl/formats/catalogue.h"
#include "impl/ops/kv_store/params.h"

namespace ixa::cuda::kv_store {
namespace {

constexpr int kGroup = describe(CacheFormat::kFp8Blocks, 1).group;
constexpr int kPerLane = 16;
constexpr int kStretch = kPerLane * kWarp;
constexpr int kTokensInBlock = 4;  // Blocks start too slowly for one each.

// A lane's numbers form one aligned run, or else kPerLane runs of one.
template <bool kAligned>
__global__ void store_rows(const __grid_constant__ KvStoreParams p, const Faults faults,
                           const bool fp8_instruction) {
  constexpr int kCount = kAligned ? kPerLane : 1;
  constexpr int kRuns = kPerLane / kCount;
  const uint32_t token = blockIdx.x * kTokensInBlock + threadIdx.y;
  const int rope_stretch = warp_id() - ceil_div(p.latent_dim, kStretch);
  const bool is_rope = rope_stretch >= 0;
  const int first =
      is_rope ? rope_stretch * kStretch + lane_id() * kPerLane : threadIdx.x * kPerLane;
  const int count = (is_rope ? p.rope_dim : p.latent_dim) - first;
  const int size = size_of(p.latent.dtype);
  const std::byte* source = (is_rope ? p.rope_key.row(token) : p.latent.row(token)) + first * size;
  settle(source);
  release_dependents();
  wait_for_inputs();
  if (token >= p.tokens) return;

  RawRun<kCount> raw[kRuns];
#pragma unroll
  for (int i = 0; i < kRuns; ++i) {
    if (i < count) raw[i].load(source + i * size, p.latent.dtype);
  }
  std::byte* row = p.target(token, faults);
  if (row == nullptr) return;

  float x[kRuns][kCount];
  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < kRuns; ++i) {
    raw[i].convert(p.latent.dtype, x[i]);
    largest = max(largest, largest_magnitude(x[i]));
  }
  float scale = 1;
  if (p.cache.format.quantised() && !is_rope) {
    scale = group_scale(lanes_max<1, kGroup / kPerLane>(largest), p.scale_format);
    if (first % kGroup == 0 && count > 0) {
      store_in_bytes<kAligned>(row + p.cache.format.code_bytes() + first / kGroup * 4, scale);
    }
  }
#pragma unroll
  for (int i = 0; i < kRuns; ++i) {
    if (i >= count) break;
    const int at = first + i;
    if (!p.cache.format.quantised()) {
      const int column = (is_rope ? p.latent_dim : 0) + at;
      round_and_store(x[i], p.cache.format.dtype(), row + column * size_of(p.cache.format.dtype()));
    } else if (!is_rope) {
      store_codes(row + at, x[i], scale, fp8_instruction);
    } else if constexpr (kAligned) {
      round_and_store(x[i], DType::kBF16, row + p.cache.format.plain_offset() + 2 * at);
    } else {
      // From a pair: ptxas 13.0 takes the low byte of a lone bf16 for a conversion to integer.
      const auto pair = bits_as<uint32_t>(__float2bfloat162_rn(x[i][0]));
      store_unaligned(row + p.cache.format.plain_offset() + 2 * at, static_cast<uint16_t>(pair));
    }
  }
}

bool suits_runs(const Device& /*device*/, const KvStoreParams& p) {
  return p.latent.aligned(kRunAlignment) && p.rope_key.aligned(kRunAlignment) &&
         p.cache.aligned(kRunAlignment) && p.latent_dim % kPerLane == 0 &&
         p.rope_dim % kPerLane == 0 &&
         (!p.cache.format.quantised() || p.rope_dim == 0 ||
          p.cache.format.plain_offset() % kRunAlignment == 0);
}

template <bool kAligned>
void enqueue_call(const Call& call, const KvStoreParams& p) {
  const int warps = ceil_div(p.latent_dim, kStretch) + ceil_div(p.rope_dim, kStretch);
  const LaunchShape shape = {static_cast<unsigned>(ceil_div(p.tokens, kTokensInBlock)),
                             dim3(warps * kWarp, kTokensInBlock)};
  launch<store_rows<kAligned>>(call, shape, p, call.faults, call.device.tier == Tier::kSm90a);
}

constexpr Kernel<KvStoreParams> kKernels[] = {
    {"runs", enqueue_call<true>, suits_runs},
    {"general", enqueue_call<false>},
};

}  // namespace

KernelTable<KvStoreParams> kernels() { return kKernels; }

WorkspaceSize workspace_size(const Device& /*device*/, const KvStoreParams& /*p*/) { return {}; }

}  // namespace ixa::cuda::kv_store
