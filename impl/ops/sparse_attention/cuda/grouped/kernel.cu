// sparse_attention with separate values, on mma.sync. A key serves only the heads of one group, so
// the kernel is bound by gathering, on every GPU. A block takes 16 heads of one row and KV head.
// Its warps take turns at the tiles of keys, each with a K and a V buffer of its own:
//
//   start copying K and V; copy Q; barrier A
//   for each of the warp's tiles:
//     wait for K; S = Q K^T; start copying the next K
//     P = softmax(S)
//     wait for V; O += P V; start copying the next V
//   leave O in the buffers; barrier B; merge the warps' O, and write it; barrier C
//
//   Barrier  Publishes                      Frees
//   A        Q
//   B        each warp's O, max and sum     Q
//   C                                       the buffers
#include "impl/cuda/attention/general/problem.cuh"
#include "impl/cuda/attention/panel_products.cuh"
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/sparse_attention/cuda/even_splits.cuh"
#include "impl/ops/sparse_attention/cuda/grouped/kernel.h"

namespace ixa::cuda::sparse_attention {
namespace {

constexpr int kHeads = 16;
constexpr int kNumberBytes = 2;
// Their copies in flight are enough to draw the memory's whole bandwidth.
constexpr int kBusyBlocksPerMultiprocessor = 2;
// The keys of a decode step will not be read again soon, while a prefill shares them through L2.
constexpr int kMostDecodeRows = 512;

// Smaller heads are padded. Values wider than kColumns are shared among blocks.
template <int kDimension, int kColumnCount, int kKeyCount, int kWarpCount>
struct Shape {
  static constexpr int kDim = kDimension;
  static constexpr int kColumns = kColumnCount;
  static constexpr int kKeys = kKeyCount;
  static constexpr int kWarps = kWarpCount;
  static constexpr int kSlabs = 1;
  static constexpr int kThreads = kWarps * kWarp;
  using Queries = PanelTile<kHeads, kDim>;
  using Keys = PanelTile<kKeys, kDim>;
  using Values = PanelTile<kKeys, kColumns>;
  static constexpr int kWarpBytes = Keys::kBytes + Values::kBytes;
  static constexpr int kSharedBytes = Queries::kBytes + kWarps * kWarpBytes;
  static_assert(kHeads * kColumns * sizeof(float) <= kWarpBytes);
};

using Small = Shape<128, 128, 32, 4>;
using Medium = Shape<256, 256, 16, 4>;
using Large = Shape<576, 256, 16, 2>;

// Along x are a row's parts, which are its blocks of heads and of columns, and then the rows. Along
// y are the splits. Along z are the KV heads, so that the rows of a prefill share one's keys in L2.
struct Grid {
  int head_blocks;
  int parts;
  int value_dim;  // 0 when `out` is absent.
  bool aligned;   // Whether keys and values are whole, aligned chunks.
};

struct Work {
  int64_t row;
  int kv_head;
  int first_head;
  int heads;
  int first_column;
};

__device__ __forceinline__ std::byte* shared_tiles() {
  extern __shared__ __align__(kPanelRowBytes) std::byte grouped_tiles[];
  return grouped_tiles;
}

// A query may come in two pieces, at any alignment.
template <typename S>
__device__ __forceinline__ void copy_queries(const SparseAttentionParams& p, const Work& work) {
  constexpr int kWarpHeads = kHeads / S::kWarps;
  const int lane = lane_id();
#pragma unroll 2
  for (int panel = 0; panel < S::Queries::kPanels; ++panel) {
    uint32_t pairs[kWarpHeads];
#pragma unroll
    for (int i = 0; i < kWarpHeads; ++i) {
      const int head = warp_id() * kWarpHeads + i;
      const auto number = [&](int column) -> uint32_t {
        if (head >= work.heads || column >= p.dim) return 0;
        return load<uint16_t>(p.query_at(work.row, work.first_head + head, column));
      };
      const int column = panel * kPanelColumns + 2 * lane;
      pairs[i] = number(column) | number(column + 1) << 16;
    }
#pragma unroll
    for (int i = 0; i < kWarpHeads; ++i) {
      const int chunk = swizzled(warp_id() * kWarpHeads + i, lane / 4);
      store(shared_tiles() + panel * S::Queries::kPanelBytes + chunk + lane % 4 * 4, pairs[i]);
    }
  }
}

// This warp's tiles of the block's split.
template <DType kType, typename S>
__device__ __forceinline__ void attend_tiles(const SparseAttentionParams& p, const Grid& grid,
                                             const EvenSplits& splits, const Faults& faults,
                                             const Work& work, OnlineSoftmax& softmax,
                                             float (&sums)[1][S::kColumns / 2]) {
  constexpr int kStep = S::kWarps * S::kKeys;
  const KeyPool& pool = p.pools[0];
  const int selected = pool.selected(work.row, faults);
  const int steps = ceil_div(selected, kStep);
  const int end = min(splits.first_tile(blockIdx.y + 1, steps) * kStep, selected);
  const IntVector slots = p.slots_of(pool, work.row, work.kv_head);
  // Lane i has key i of a tile. Its slot is fetched two tiles ahead, and checked one ahead.
  const auto fetch = [&](int first) {
    const int entry = first + lane_id();
    return lane_id() < S::kKeys && entry < end ? slots.fetch(entry)
                                               : FetchedInt{-1, -1, slots.wide};
  };
  const auto checked = [&](FetchedInt slot) {
    return p.holds(pool, slot.value(), work.row, faults) ? slot.value() : -1;
  };

  const uint32_t queries = shared_address(shared_tiles());
  const uint32_t keys = queries + S::Queries::kBytes + warp_id() * S::kWarpBytes;
  const uint32_t values = keys + S::Keys::kBytes;
  const L2Policy policy = p.rows <= kMostDecodeRows ? L2Policy::evict_first() : L2Policy::normal();
  const auto copy_keys = [&](int64_t slot) {
    const std::byte* row = slot >= 0 ? p.key_at(pool, slot, work.kv_head).data : nullptr;
    S::Keys::template gather_any<S::kKeys>(keys, 0, row, p.dim * kNumberBytes, grid.aligned,
                                           policy);
  };
  const auto copy_values = [&](int64_t slot) {
    const std::byte* row = p.value_at(pool, slot, work.kv_head) + work.first_column * kNumberBytes;
    S::Values::template gather_any<S::kKeys>(values, 0, slot >= 0 ? row : nullptr,
                                             (grid.value_dim - work.first_column) * kNumberBytes,
                                             grid.aligned, policy);
  };

  int first = splits.first_tile(blockIdx.y, steps) * kStep + warp_id() * S::kKeys;
  FetchedInt fetched = fetch(first);
  int64_t slot = checked(fetched);
  fetched = fetch(first + kStep);
  if (first < end) copy_keys(slot);
  commit_copies();
  if (first < end) copy_values(slot);
  commit_copies();
  copy_queries<S>(p, work);
  __syncthreads();

  for (; first < end; first += kStep) {
    const uint32_t present = __ballot_sync(kAllLanes, slot >= 0) >> 2 * (lane_id() % 4);
    slot = checked(fetched);
    fetched = fetch(first + 2 * kStep);

    float products[1][S::kKeys / 2];
    wait_for_copies<1>();
    __syncwarp();
    panels::multiply_keys<kType, S>(queries, keys, products);
    __syncwarp();
    if (first + kStep < end) copy_keys(slot);
    commit_copies();

#pragma unroll
    for (int i = 0; i < S::kKeys / 2; ++i) {
      const bool seen = (present >> (i / 4 * 8 + i % 2) & 1) != 0;
      products[0][i] = seen ? products[0][i] * (p.scale * kLog2E) : -kInfinity;
    }
    float decay[2];
    softmax.absorb(products[0], decay);
    decay_rows(sums[0], decay);
    panels::Weights<S> weights;
#pragma unroll
    for (int i = 0; i < S::kKeys / 16; ++i) pack_operand<kType>(weights[i][0], products[0], i);

    wait_for_copies<1>();
    __syncwarp();
    panels::multiply_values<kType, S>(weights, values, sums);
    __syncwarp();
    if (first + kStep < end) copy_values(slot);
    commit_copies();
  }
}

// Where a warp leaves a number of its O. The XOR spreads the rows over the banks.
template <typename S>
__device__ __forceinline__ float* left_sum(int warp, int head, int column) {
  std::byte* buffers = shared_tiles() + S::Queries::kBytes + warp * S::kWarpBytes;
  return reinterpret_cast<float*>(buffers) + head * S::kColumns + (column ^ head % 4 * 8);
}

template <typename S>
__device__ __forceinline__ void merge_warps(const SparseAttentionParams& p, const Grid& grid,
                                            const EvenSplits& splits, const Work& work,
                                            const OnlineSoftmax& softmax,
                                            const float (&sums)[S::kColumns / 2]) {
  __shared__ float2 statistics[S::kWarps][kHeads];  // The max and the sum.
  const int lane = lane_id();
  const int warp = warp_id();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int head = lane / 4 + 8 * half;
    const float total = softmax.total(half);
    if (lane % 4 == 0) statistics[warp][head] = {softmax.largest[half], total};
#pragma unroll
    for (int i = 0; i < S::kColumns / 8; ++i) {
      *reinterpret_cast<float2*>(left_sum<S>(warp, head, 8 * i + 2 * (lane % 4))) = {
          sums[4 * i + 2 * half], sums[4 * i + 2 * half + 1]};
    }
  }
  __syncthreads();

  const int columns = min(grid.value_dim - work.first_column, +S::kColumns);
#pragma unroll 1
  for (int head = warp; head < work.heads; head += S::kWarps) {
    float largest = -kInfinity;
    for (const auto& of_warp : statistics) largest = fmaxf(largest, of_warp[head].x);
    float factors[S::kWarps];
    float total = 0;
#pragma unroll
    for (int w = 0; w < S::kWarps; ++w) {
      factors[w] = fast_exp2(statistics[w][head].x - softmax_origin(largest));
      total = fmaf(factors[w], statistics[w][head].y, total);
    }
    const RowResult result =
        finish_row(splits.outputs, blockIdx.y * p.rows + work.row, work.first_head + head, largest,
                   total, lane == 0 && work.first_column == 0);
    for (int column = lane; column < columns; column += kWarp) {
      float sum = 0;
#pragma unroll
      for (int w = 0; w < S::kWarps; ++w)
        sum = fmaf(factors[w], *left_sum<S>(w, head, column), sum);
      store_float(result.out, result.dtype, work.first_column + column, sum * result.factor);
    }
  }
  __syncthreads();
}

template <DType kType, typename S>
__global__ void __launch_bounds__(S::kThreads, kBusyBlocksPerMultiprocessor)
    attend_grouped_heads(const __grid_constant__ SparseAttentionParams p, const Grid grid,
                         const __grid_constant__ EvenSplits splits, const Faults faults) {
  wait_for_inputs();
  release_dependents();
  const int group = p.group_heads();
  const int kv_head = static_cast<int>(blockIdx.z);
  for (int64_t index = blockIdx.x; index < p.rows * grid.parts; index += gridDim.x) {
    const int64_t row = index / grid.parts;
    const int part = static_cast<int>(index - row * grid.parts);
    const int first_in_group = part % grid.head_blocks * kHeads;
    const Work work = {row, kv_head, kv_head * group + first_in_group,
                       min(group - first_in_group, kHeads), part / grid.head_blocks * S::kColumns};
    OnlineSoftmax softmax;
    float sums[1][S::kColumns / 2] = {};
    attend_tiles<kType, S>(p, grid, splits, faults, work, softmax, sums);
    merge_warps<S>(p, grid, splits, work, softmax, sums[0]);
  }
}

bool has_aligned_rows(const SparseAttentionParams& p) {
  const int64_t bytes =
      p.key_head_stride | p.value_head_stride | (p.dim | p.value_dim) * kNumberBytes;
  return p.pools[0].cache.aligned(kChunkBytes) && p.values.aligned(kChunkBytes) &&
         bytes % kChunkBytes == 0;
}

template <typename S>
void attend_with(const Call& call, const SparseAttentionParams& p) {
  const int value_dim = p.out ? p.value_dim : 0;
  const int head_blocks = ceil_div(p.group_heads(), kHeads);
  const Grid grid = {head_blocks, head_blocks * larger(ceil_div(value_dim, S::kColumns), 1),
                     value_dim, has_aligned_rows(p)};
  const int busy =
      smaller(kBusyBlocksPerMultiprocessor, call.device.blocks_that_fit(S::kSharedBytes));
  const int count = best_even_splits(call, p, p.rows * grid.parts * p.kv_heads,
                                     ceil_div(p.pools[0].k, S::kWarps * S::kKeys),
                                     busy * call.device.multiprocessors);
  attend_in_even_splits(call, p, count, [&](const EvenSplits& splits) {
    const dim3 blocks(capped_blocks(p.rows * grid.parts), count, p.kv_heads);
    const LaunchShape shape = {blocks, S::kThreads,
                               spreading_bytes(call.device, blocks, S::kSharedBytes)};
    if (p.query.dtype == DType::kBF16) {
      launch<attend_grouped_heads<DType::kBF16, S>>(call, shape, p, grid, splits, call.faults);
    } else {
      launch<attend_grouped_heads<DType::kF16, S>>(call, shape, p, grid, splits, call.faults);
    }
  });
}

}  // namespace

bool suits_grouped(const Device& /*device*/, const SparseAttentionParams& p) {
  return p.values && p.query.dtype != DType::kF32 && p.dim <= Large::kDim;
}

void attend_grouped(const Call& call, const SparseAttentionParams& p) {
  if (larger(p.dim, p.value_dim) <= Small::kDim) return attend_with<Small>(call, p);
  p.dim <= Medium::kDim ? attend_with<Medium>(call, p) : attend_with<Large>(call, p);
}

}  // namespace ixa::cuda::sparse_attention
