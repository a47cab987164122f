#include "impl/cuda/attention/merge.cuh"
#include "impl/cuda/attention/partials.cuh"
#include "impl/cuda/ptx/copy.cuh"
#include "impl/cuda/runtime/launch.cuh"

namespace ixa::cuda {
namespace {

using namespace merge;

constexpr int kWarps = 8;
constexpr int kMaxQuickParts = 2 * kWarp;
constexpr int kLineDims = kLineBytes / sizeof(float);
// Ada and the RTX Blackwells hold 1536 threads in a multiprocessor, and the others 2048.
#if __CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1200
constexpr int kMostResident = 6;
#else
constexpr int kMostResident = 8;
#endif

// Both kernels give a block one chunk of dims (z) of some heads (y) of a row (x).
__device__ __forceinline__ int block_head() { return blockIdx.y * blockDim.y + threadIdx.y; }
__device__ __forceinline__ int lane_dim() {
  return blockIdx.z * kChunkDims + lane_id() * kLaneDims;
}

__global__ void __launch_bounds__(kWarps* kWarp)
    merge_any(const __grid_constant__ Parts parts,
              const __grid_constant__ AttentionOutputs outputs) {
  wait_for_inputs();
  release_dependents();
  if (block_head() >= parts.heads || lane_dim() >= parts.value_dim) return;
  Merged merged;
  for (int64_t base = 0; base < parts.count; base += kBatch) {
    add_batch<false>(merged, parts, parts.outs.dtype, base, parts.count, blockIdx.x, block_head(),
                     lane_dim());
  }
  store_merged<false>(merged, outputs, parts.value_dim, blockIdx.x, block_head(), lane_dim());
}

// The lines that a warp has read of parts [first, end), which are at most kBatch.
__device__ __forceinline__ void discard_values(const Parts& parts, int number_bytes, int first,
                                               int end) {
  const int lines = kChunkDims * number_bytes / kLineBytes;
  const int part = first + lane_id() / lines;
  const int offset = (blockIdx.z * lines + lane_id() % lines) * kLineBytes;
  __syncwarp();
  if (part < end && offset < parts.value_dim * number_bytes) {
    discard_line(parts.outs.row(part, blockIdx.x, block_head()) + offset);
  }
}

// For aligned rows and at most kMaxQuickParts, in one trip to memory. The warps along x form a team
// in which each sums kParts parts; all work out every weight, so that their sums simply add up.
// Held to fewer registers than the bounds allow, ptxas would wait for each load before the next.
template <int kParts, bool kFloat32>
__global__ void __launch_bounds__(kWarps* kWarp, kParts == kBatch ? 4
                                                 : kParts == 4    ? 6
                                                                  : kMostResident)
    merge_quick(const __grid_constant__ Parts parts,
                const __grid_constant__ AttentionOutputs outputs) {
  __shared__ float4 shares[kWarps][kWarp];
  const int row = blockIdx.x;
  const int head = min(block_head(), parts.heads - 1);
  const int dim = min(lane_dim(), parts.value_dim - kLaneDims);
  const int count = static_cast<int>(parts.count);
  const int member = kParts == kBatch ? threadIdx.x / kWarp : 0;
  const int first = member * kParts;
  const DType dtype = kFloat32                           ? DType::kF32
                      : parts.outs.dtype == DType::kBF16 ? DType::kBF16
                                                         : DType::kF16;
  const auto discard = [&] {
    if (parts.scratch && head == block_head()) {
      discard_values(parts, kFloat32 ? 4 : 2, first, min(first + kParts, count));
    }
  };
  const std::byte* values = parts.outs.row(first, row, head) + dim * size_of(dtype);
  const auto lse_of = [&](int part) {
    return parts.lses.row(part, row).data + head * parts.lses.column_stride;
  };
  const std::byte* lse[2] = {lse_of(lane_id()), lse_of(kWarp + lane_id())};
  std::byte* out = outputs.out.row(row, head);
  settle_firmly(values);
  settle_firmly(lse[0]);
  if constexpr (kParts == kBatch) settle_firmly(lse[1]);
  settle_firmly(out);
  wait_for_inputs();
  release_dependents();

  // Widening waits for its load, so it comes after all of them.
  using Stored = std::conditional_t<kFloat32, float4, uint2>;
  Stored stored[kParts] = {};
#pragma unroll
  for (int i = 0; i < kParts; ++i, values += parts.outs.stride[0]) {
    if (first + i < count) stored[i] = load<Stored>(values);
  }
  // Or most of those loads would start only after the shuffles have waited for these.
  if constexpr (kParts == kBatch) __syncthreads();
  float lses[2] = {-kInfinity, -kInfinity};
  float units[2] = {1, 1};
#pragma unroll
  for (int i = 0; i < (kParts == kBatch ? 2 : 1); ++i) {
    if (i * kWarp + lane_id() >= count) continue;
    if (!kFloat32 && parts.has_units) units[i] = load<float>(lse[i] + sizeof(float));
    lses[i] = load<float>(lse[i]);
  }
  for (float& x : lses) x = usual_lse(x);
  constexpr int kLanes = kParts == kBatch ? kWarp : kParts;  // Those that hold an lse.
  const float largest = __shfl_sync(kAllLanes, lanes_max<1, kLanes>(fmaxf(lses[0], lses[1])), 0);
  const float weights[2] = {__expf(lses[0] - softmax_origin(largest)),
                            __expf(lses[1] - softmax_origin(largest))};
  const float total = __shfl_sync(kAllLanes, lanes_sum<1, kLanes>(weights[0] + weights[1]), 0);
  float4 sum = {};
#pragma unroll
  for (int i = 0; i < kParts; ++i) {
    const float weight = __shfl_sync(
        kAllLanes, first < kWarp ? weights[0] * units[0] : weights[1] * units[1], first + i);
    if (weight == 0) stored[i] = {};  // Its values may be anything.
    float x[kLaneDims];
    load_dims<true>(x, reinterpret_cast<const std::byte*>(&stored[i]), dtype, 0, 0);
    sum = {sum.x + weight * x[0], sum.y + weight * x[1], sum.z + weight * x[2],
           sum.w + weight * x[3]};
  }
  if (const int team = blockDim.x / kWarp; kParts == kBatch && team > 1) {
    shares[threadIdx.y * team + member][lane_id()] = sum;
    __syncthreads();
    if (member != 0) return discard();
#pragma unroll
    for (int other = 1; other < kWarps; ++other) {
      if (other >= team) continue;
      const float4 share = shares[threadIdx.y * team + other][lane_id()];
      sum = {sum.x + share.x, sum.y + share.y, sum.z + share.z, sum.w + share.w};
    }
  }
  if (head != block_head()) return;

  const float factor = outputs.normaliser(head, largest * kLog2E, total);
  sum = {sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor};
  if (dim == lane_dim() && outputs.out) store_quad(out, outputs.out.dtype, dim, sum);
  discard();
  if (blockIdx.z != 0) return;
  if (outputs.lse && lane_id() == 0) outputs.lse.row(row).set(head, largest + logf(total));
  if (outputs.max_logits) {
    const auto of_part = [&](int part) {
      return part < count ? parts.max_logits.row(part, row)[head] : -kInfinity;
    };
    const float max_logit = lanes_max(fmaxf(of_part(lane_id()), of_part(kWarp + lane_id())));
    if (lane_id() == 0) outputs.max_logits.row(row).set(head, max_logit);
  }
}

template <bool kFloat32>
void launch_quick(const Call& call, const LaunchShape& shape, const Parts& parts,
                  const AttentionOutputs& outputs) {
  if (parts.count <= 2) return launch<merge_quick<2, kFloat32>>(call, shape, parts, outputs);
  if (parts.count <= 4) return launch<merge_quick<4, kFloat32>>(call, shape, parts, outputs);
  launch<merge_quick<kBatch, kFloat32>>(call, shape, parts, outputs);
}

bool whole_quads(const auto& rows) { return rows.aligned(kLaneDims * size_of(rows.dtype)); }

}  // namespace

bool merges_quickly(const Parts& parts, const AttentionOutputs& outputs) {
  return parts.count <= kMaxQuickParts && parts.value_dim % kLaneDims == 0 &&
         whole_quads(parts.outs) && whole_quads(outputs.out);
}

void merge_parts(const Call& call, const Parts& parts, const AttentionOutputs& outputs) {
  const bool quick = merges_quickly(parts, outputs);
  const int team = quick ? ceil_div(larger<int>(parts.count, 1), kBatch) : 1;
  const int heads = kWarps / team;
  const LaunchShape shape = {
      .grid = dim3(parts.rows, ceil_div(parts.heads, heads), ceil_div(parts.value_dim, kChunkDims)),
      .threads = dim3(team * kWarp, heads),
      .most_shared = parts.scratch};
  if (!quick) return launch<merge_any>(call, shape, parts, outputs);
  if (parts.outs.dtype == DType::kF32) return launch_quick<true>(call, shape, parts, outputs);
  launch_quick<false>(call, shape, parts, outputs);
}

Partials Partials::take(Workspace& workspace, int64_t count, int64_t rows, int heads,
                        int value_dim) {
  const int64_t results = count * rows * heads;
  auto* outs = reinterpret_cast<std::byte*>(workspace.take<float>(results * value_dim));
  auto* lses = reinterpret_cast<std::byte*>(workspace.take<float>(results));
  auto* max_logits = reinterpret_cast<std::byte*>(workspace.take<float>(results));
  const int64_t row = int64_t{heads} * 4;
  const int64_t vector = int64_t{value_dim} * 4;
  return {
      .parts = {count,
                rows,
                heads,
                value_dim,
                {outs, {rows * heads * vector, heads * vector, vector}},
                {lses, {rows * row, row}, 4},
                {max_logits, {rows * row, row}, 4},
                value_dim % kLineDims == 0},
      .outputs = {{outs, {heads * vector, vector}},
                  {lses, heads, row, 4},
                  {max_logits, heads, row, 4},
                  {}},
  };
}

}  // namespace ixa::cuda
