// Attention for any size, alignment and dtype, as accurate as fp32, with an online softmax.
// problem.cuh says how an operator describes its work.
//
// A block takes query rows that share their keys. Its warps divide each product by columns.
//
//   for each tile of kKeys keys:
//     for each piece of 32 columns of Q and K:          barrier A; S += Q K^T
//     store S; barrier B; P = softmax(S), in place
//     for each piece of 32 keys and 128 columns of V:   barrier A; O += P V
//
// The pieces pass, as fp32, through a ring of kStages buffers. After each barrier A, the block
// starts to fill the stage that it has just used, running ahead into the next tile.
//
//   Barrier  Publishes                         Frees
//   A        a piece; after B, P and decays    the stage of the piece before
//   B        S
#pragma once

#include "impl/cuda/attention/general/loader.cuh"
#include "impl/cuda/attention/general/products.cuh"

namespace ixa::cuda::general {

// The softmax so far of one row, which kLanes adjacent lanes share. Each has 8 of every 32 keys.
struct RowSoftmax {
  static constexpr int kLanes = 4;
  static constexpr int kRun = kWarp / kLanes;
  static constexpr int kRuns = kKeys / kWarp;

  float max = -kInfinity;
  float sum = 0;  // This lane's share.

  __device__ __forceinline__ static int own_row() { return threadIdx.x / kLanes; }

  // Turns the row's products with a tile into weights, in place.
  template <typename B, typename Problem>
  __device__ __forceinline__ void weigh(B& block, const Problem& problem, int tile,
                                        const uint32_t (&present)[kWarps]) {
    const int own = fresh_lane_id() % kLanes * kRun;
    float* numbers = &block.weights[own_row()][own];
    uint32_t seen = 0;  // A byte for each run.
#pragma unroll
    for (int run = 0; run < kRuns; ++run) seen |= (present[run] >> own & 0xff) << run * kRun;
    if (own_row() >= problem.rows()) seen = 0;
    if (!problem.sees_all(tile) && seen != 0) {
      uint32_t visible = 0;
#pragma unroll 1
      for (int run = 0; run < kRuns; ++run) {
        const uint32_t bits = seen >> run * kRun & 0xff;
        visible |= problem.visible(own_row(), tile + run * kWarp + own, bits) << run * kRun;
      }
      seen = visible;
    }
    if (problem.has_cap()) {
#pragma unroll 1
      for (int i = 0; i < kRuns * kRun; ++i) {
        float& product = numbers[i / kRun * kWarp + i % kRun];
        product = problem.cap(product);
      }
    }

    const auto run_at = [&](int run) -> auto& {
      return *reinterpret_cast<Packed<float, kRun>*>(numbers + run * kWarp);
    };
    Packed<float, kRun> runs[kRuns];
    float peaks[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      runs[run] = run_at(run);
      peaks[run] = max;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        float& x = runs[run].item[i];
        x = __fmul_rn(x, problem.logit_factor());
        if ((seen >> (run * kRun + i) & 1) != 0) peaks[run] = fmaxf(peaks[run], x);
      }
    }
    const float peak =
        lanes_max<1, kLanes>(fmaxf(fmaxf(peaks[0], peaks[1]), fmaxf(peaks[2], peaks[3])));
    const float origin = softmax_origin(peak);
    float added[kRuns] = {};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        float& x = runs[run].item[i];
        const float weight = fast_exp2(x - origin);
        x = (seen >> (run * kRun + i) & 1) != 0 ? weight : __uint_as_float(kHiddenBits);
        added[run] += x;
      }
      run_at(run) = runs[run];
    }
    const float decay = fast_exp2(max - origin);
    sum = fmaf(sum, decay, (added[0] + added[1]) + (added[2] + added[3]));
    max = peak;
    if (own == 0) block.decays[own_row()] = decay;
  }
};

template <typename B>
using Sums = Products<B::kSlabs>[kColumnRuns];

// Adds one tile's share to a run of O.
template <typename B>
__device__ __forceinline__ void add_tile(const B& block, const Products<B::kSlabs>& share,
                                         Products<B::kSlabs>& sums) {
  const int lane = fresh_lane_id();
#pragma unroll
  for (int i = 0; i < 4 * B::kSlabs; ++i) {
    const float decay = block.decays[i / 2 * 8 + lane / 4];
#pragma unroll
    for (int j = 0; j < kOctets; ++j) {
      sums[i / 4][j][i % 4] = fmaf(sums[i / 4][j][i % 4], decay, share[i / 4][j][i % 4]);
    }
  }
}

// Goes over all of the keys, for the values' columns from `first_column`.
template <typename B, typename Problem>
__device__ __forceinline__ void sweep(B& block, const Problem& problem, int first_column,
                                      RowSoftmax& softmax, Sums<B>& sums) {
  Loader<B, Problem> loader(block, problem, first_column);
  Products<B::kSlabs> partial = {};  // S, or this tile's share of a run of O.
  const int key_end = warp_uniform(problem.key_end());
#pragma unroll 1
  for (unsigned filled = 0;; ++filled) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    loader.fill(block.stages[filled % kStages]);
    commit_copies();
    if (filled < kStages - 1) continue;

    const auto& stage = block.stages[(filled + 1) % kStages];
    const Piece piece = {static_cast<PieceKind>(warp_uniform(static_cast<int>(stage.piece.kind))),
                         warp_uniform(stage.piece.tile), warp_uniform(stage.piece.first_key),
                         warp_uniform(stage.piece.first_column)};
    if (piece.kind == PieceKind::kEnd) break;
    const int keys = min(key_end - piece.tile, kKeys);
    if (piece.kind == PieceKind::kKeys) {
      const int depth = problem.dim() - piece.first_column;
      PieceProduct<B::kSlabs, false>(stage.queries, stage.numbers, keys).add_to(partial);
      if (depth > kDepth) continue;
      store_products(partial, block.weights);
      __syncthreads();
      if (__any_sync(kAllLanes, RowSoftmax::own_row() < B::kRows)) {
        softmax.weigh(block, problem, piece.tile, stage.present);
      }
    } else {
      const int depth = keys - piece.first_key;
      PieceProduct<B::kSlabs, true>(&block.weights[0][piece.first_key], stage.numbers,
                                    problem.value_dim() - piece.first_column)
          .add_to(partial);
      if (depth > kDepth) continue;
#pragma unroll
      for (int run = 0; run < kColumnRuns; ++run) {
        if (first_column + run * kWidth == piece.first_column) add_tile(block, partial, sums[run]);
      }
    }
    memset(partial, 0, sizeof partial);
  }
}

// O passes through the place of the weights, and a row's lanes write it.
template <typename B, typename Problem>
__device__ __forceinline__ void write_rows(B& block, const Problem& problem, int first_column,
                                           const RowSoftmax& softmax, const Sums<B>& sums) {
  constexpr int kLanes = RowSoftmax::kLanes;
  const int row = RowSoftmax::own_row();
  const int member = fresh_lane_id() % kLanes;
  const float total = lanes_sum<1, kLanes>(softmax.sum);
  const bool exists = row < problem.rows();
  const RowResult result =
      exists ? problem.finish(row, softmax.max, total, member == 0) : RowResult{};
  const bool has_quads = all_aligned(16, result.out) && problem.value_dim() % 4 == 0;
#pragma unroll
  for (int run = 0; run < kColumnRuns; ++run) {
    const int first = first_column + run * kWidth;
    if (first >= problem.value_dim()) break;
    store_products(sums[run], block.weights);
    __syncthreads();
    const int columns = exists ? min(problem.value_dim() - first, kWidth) : 0;
    if (has_quads) {
#pragma unroll 1
      for (int i = 4 * member; i < columns; i += 4 * kLanes) {
        const float4 x = *reinterpret_cast<const float4*>(&block.weights[row][i]);
        const float factor = result.factor;
        store_quad(result.out, result.dtype, first + i,
                   {x.x * factor, x.y * factor, x.z * factor, x.w * factor});
      }
    } else {
#pragma unroll 1
      for (int i = member; i < columns; i += kLanes) {
        store_float(result.out, result.dtype, first + i, block.weights[row][i] * result.factor);
      }
    }
    __syncthreads();
  }
}

// Called by a whole block of kThreads with sizeof(B) of shared memory, any number of times with a
// barrier between.
template <typename B, typename Problem>
__device__ __forceinline__ void attend(const Problem& problem) {
  extern __shared__ float4 general_shared[];
  B& block = *reinterpret_cast<B*>(general_shared);
  for (int column = 0; column == 0 || column < problem.value_dim(); column += kColumns) {
    RowSoftmax softmax;
    Sums<B> sums = {};
    sweep(block, problem, column, softmax, sums);
    write_rows(block, problem, column, softmax, sums);
  }
}

}  // namespace ixa::cuda::general
