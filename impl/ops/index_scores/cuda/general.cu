// index_scores for any shape, dtype and alignment, in fp32 products. A thread scores one key.
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/index_scores/cuda/kernels.cuh"

namespace ixa::cuda::index_scores {
namespace {

constexpr int kTileKeys = 128;
constexpr int kTileHeads = 32;
constexpr int kTileDims = kWarp;
constexpr int kBlocksThatFit = 2;

struct Tiles {
  const std::byte* key_rows[kTileKeys];  // Null for a key that is not read.
  const std::byte* key_scales[kTileKeys];
  float keys[kTileKeys][kTileDims + 1];
  alignas(16) float query[kTileHeads][kTileDims];
};

// Widens kTileDims dims of the keys and of kTileHeads heads, with zeros past either's end.
__device__ void load_tiles(Tiles& tiles, const IndexScoresParams& p, int64_t row, int first_head,
                           int first_dim) {
  constexpr int kWarps = kTileKeys / kWarp;
  const int dim = first_dim + lane_id();
  for (int i = threadIdx.x / kWarp; i < kTileKeys; i += kWarps) {
    const StoredRow key = {tiles.key_rows[i], tiles.key_scales[i]};
    tiles.keys[i][lane_id()] =
        key.data != nullptr && dim < p.dim ? number(p.key_format, key, dim) : 0;
  }
  for (int i = threadIdx.x / kWarp; i < kTileHeads; i += kWarps) {
    const bool exists = first_head + i < p.heads && dim < p.dim;
    tiles.query[i][lane_id()] =
        exists ? number(p.query_format, p.head(row, first_head + i), dim) : 0;
  }
}

// The sum over heads for the thread's key of tiles.key_rows.
__device__ float sum_heads(Tiles& tiles, const IndexScoresParams& p, int64_t row) {
  float sum = 0;
  for (int first_head = 0; first_head < p.heads; first_head += kTileHeads) {
    float products[kTileHeads] = {};
    for (int first_dim = 0; first_dim < p.dim; first_dim += kTileDims) {
      __syncthreads();
      load_tiles(tiles, p, row, first_head, first_dim);
      __syncthreads();
#pragma unroll 4
      for (int d = 0; d < kTileDims; ++d) {
#pragma unroll
        for (int h = 0; h < kTileHeads; ++h) {
          products[h] = fmaf(tiles.query[h][d], tiles.keys[threadIdx.x][d], products[h]);
        }
      }
    }
    const float weight =
        first_head + lane_id() < p.heads ? p.weights.row(row)[first_head + lane_id()] : 0;
#pragma unroll
    for (int h = 0; h < kTileHeads; ++h) {
      const float added =
          fmaf(at_least(products[h], floor_of(p)), __shfl_sync(kAllLanes, weight, h), sum);
      if (first_head + h < p.heads) sum = added;
    }
  }
  return sum;
}

// blockIdx.x is the row, whose tiles are dealt over blockIdx.y.
__global__ void __launch_bounds__(kTileKeys, kBlocksThatFit)
    general_scores(const __grid_constant__ IndexScoresParams p, const Faults faults) {
  __shared__ Tiles tiles;
  wait_for_inputs();
  release_dependents();
  const int64_t row = blockIdx.x;
  const RowSpan span = p.spans.at(row, faults);
  if (span.length <= p.skip_up_to) return;
  const int64_t origin = p.cache ? span.request : span.start;
  for (int first = blockIdx.y * kTileKeys; first < span.length; first += gridDim.y * kTileKeys) {
    const int column = first + threadIdx.x;
    const bool needed = column < span.length;
    const int position = needed && p.candidates ? p.candidates.position(row, column) : column;
    const KeyPlace key =
        place_of(p, origin, position, needed ? page_of(p, origin, position).value() : -1);
    const bool present = key.state == KeyState::kPresent;
    tiles.key_rows[threadIdx.x] = present ? key.elements : nullptr;
    tiles.key_scales[threadIdx.x] = key.scale;
    const float sum = sum_heads(tiles, p, row);
    if (!needed) continue;
    const float scale = present && p.has_score_scales() ? load_unaligned<float>(key.scale) : 1;
    store_float(p.scores.row(row), p.scores.dtype, p.first_column(span) + column,
                present ? sum * scale : missing_score(key.state, faults, row));
  }
}

}  // namespace

void run_general_scores(const Call& call, const IndexScoresParams& p) {
  const dim3 grid = row_grid(call.device, p.rows, ceil_div(p.spans.max_length, kTileKeys));
  launch<general_scores>(call, LaunchShape{grid, kTileKeys}, p, call.faults);
}

}  // namespace ixa::cuda::index_scores
