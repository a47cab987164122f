// Chooses a kernel, and how many ways to split each row's keys.
#include <cstdlib>

#include "impl/cuda/attention/partials.cuh"
#include "impl/ops/sparse_attention/cuda/kernels.h"
#include "impl/ops/sparse_attention/cuda/tiles.cuh"

namespace ixa::cuda::sparse_attention {
namespace {

constexpr int kMaxSplits = 64;
// Splitting stops paying once its results would fill the GPU this many times over.
constexpr int kMaxResultsPerMultiprocessor = 4 * 64;

// Beyond this many rows a call is a prefill, whose rows share their keys through L2.
bool is_streaming(const SparseAttentionParams& p) { return p.rows <= 512; }

bool has_model_shape(const SparseAttentionParams& p) {
  const Format& format = p.pools[0].cache.format;
  return (!format.quantised() || format == kByteRow) && !p.values && !p.pools[1].cache && p.out &&
         p.query.dtype != DType::kF32 && p.value_dim == kLatentDim && p.query_dim == kLatentDim &&
         p.dim == kLatentDim + kRopeDim;
}

bool can_tile(const SparseAttentionParams& p) {
  return has_model_shape(p) && p.query.aligned(16) && p.query_rope.aligned(16) &&
         p.pools[0].cache.aligned(16) && p.out.aligned(16) && p.pools[0].k > 0 &&
         p.pools[0].cache.slots <= kInt32Max &&
         std::abs(p.pools[0].cache.row_stride) <= kInt32Max &&
         std::abs(p.pools[0].cache.page_gap) <= kInt32Max &&
         std::abs(p.pools[0].slots.column_stride) <= kInt32Max &&
         (p.pools[0].cache.page_gap == 0 || p.pools[0].cache.page_size.shift >= 0);
}

int most_splits(const SparseAttentionParams& p) {
  return p.batch_invariant ? 1 : smaller(kMaxSplits, ceil_div(p.pools[0].k, 32));
}

int64_t most_results(const Device& device, const SparseAttentionParams& p) {
  return smaller<int64_t>(p.rows * p.heads * most_splits(p),
                          device.multiprocessors * kMaxResultsPerMultiprocessor);
}

// A kernel, with rough times on Hopper in microseconds. Only their ratios matter.
struct Candidate {
  TiledKernel kernel;
  float start;        // Of a block, beyond its tiles.
  float tile_alone;   // With the multiprocessor to itself.
  float tile_shared;  // The multiprocessor's time for a tile when it is full.
};

Candidate candidate(Tier tier, const SparseAttentionParams& p, int heads) {
  const bool bytes = p.pools[0].cache.format.quantised();
  const bool hopper = tier == Tier::kSm90a;
  if (heads > 16) {
    const float tile = hopper ? (bytes ? 2.1F : 1.5F) : (bytes ? 1.1F : 0.95F);
    return {(hopper ? wgmma_kernel : wide_mma_kernel)(p.query.dtype, bytes), 7.0F, tile, tile};
  }
  const TiledKernel kernel =
      hopper ? hopper_mma_kernel(p.pools[0].cache.format.dtype(), is_streaming(p))
             : mma_kernel(p.pools[0].cache.format.dtype());
  if (!bytes) return {kernel, 5.0F, 0.7F, 0.5F};
  return {kernel, 5.5F, hopper ? 1.0F : 1.4F, hopper ? 0.72F : 0.85F};
}

struct Choice {
  TiledKernel kernel;
  int splits = 1;
  float time = kInfinity;
};

float expected_time(const Device& device, const SparseAttentionParams& p, const Candidate& c,
                    int splits) {
  constexpr float kBytesPerMicrosecond = 2.5e6F;  // Of scattered rows.
  constexpr float kMergeStart = 1.0F;
  constexpr float kResultsPerMicrosecond = 900;  // Written and read again.
  const int64_t blocks = p.rows * ceil_div(p.heads, c.kernel.heads) * splits;
  const int64_t share = ceil_div(blocks, device.multiprocessors);
  const float tiles = ceil_div(ceil_div(p.pools[0].k, c.kernel.keys), splits);
  const float waves = ceil_div(share, c.kernel.resident);
  const float gather = 1.0F * p.rows * p.pools[0].k *
                       (p.pools[0].cache.format.quantised() ? kByteRowBytes : kFloatRowBytes) /
                       kBytesPerMicrosecond;
  const float work = larger(waves * tiles * c.tile_alone, share * tiles * c.tile_shared);
  const float merge =
      splits > 1 ? kMergeStart + splits * p.rows * p.heads / kResultsPerMicrosecond : 0;
  return waves * c.start + larger(work, is_streaming(p) ? gather : 0) + merge;
}

Choice best_splits(const Call& call, const SparseAttentionParams& p, int heads) {
  Choice best;
  const Candidate c = candidate(call.device.tier, p, heads);
  for (int splits = 1; splits <= most_splits(p); ++splits) {
    const int64_t results = splits * p.rows * p.heads;
    const bool fits = results <= most_results(call.device, p) &&
                      Partials::bytes(results, kLatentDim) <= call.workspace.size;
    if (splits > 1 && !fits) break;
    const float time = expected_time(call.device, p, c, splits);
    if (time < best.time) best = {c.kernel, splits, time};
  }
  return best;
}

void launch_tiled(const Call& call, const SparseAttentionParams& p, const Choice& choice,
                  const AttentionOutputs& outputs) {
  constexpr int64_t kMaxGridRows = 65535;
  TiledAttention task = {.p = p,
                         .outputs = outputs,
                         .faults = call.faults,
                         .splits = choice.splits,
                         .head_blocks = ceil_div(p.heads, choice.kernel.heads),
                         .row_stride = static_cast<int>(p.pools[0].cache.row_stride),
                         .page_gap = static_cast<int>(p.pools[0].cache.page_gap),
                         .slot_stride = static_cast<int>(p.pools[0].slots.column_stride),
                         .streaming = is_streaming(p)};
  if (p.pools[0].cache.page_gap == 0) task.p.pools[0].cache.page_size = {};
  for (int64_t first = 0; first < p.rows; first += kMaxGridRows) {
    task.first_row = static_cast<int>(first);
    task.rows = static_cast<int>(smaller(p.rows - first, kMaxGridRows));
    choice.kernel.launch(call, task);
  }
}

template <int kHeads>
float cost(const Call& call, const SparseAttentionParams& p) {
  return best_splits(call, p, kHeads).time;
}

bool suits_wgmma64(const Device& device, const SparseAttentionParams& p) {
  return device.tier == Tier::kSm90a && p.heads > 16 && can_tile(p);
}

bool suits_mma64(const Device& device, const SparseAttentionParams& p) {
  return device.tier != Tier::kSm90a && p.heads > 16 && can_tile(p);
}

// With batch_invariant, the choice depends on the heads alone.
bool suits_mma16(const Device& /*device*/, const SparseAttentionParams& p) {
  return (p.heads <= 16 || !p.batch_invariant) && can_tile(p);
}

template <int kHeads>
void attend(const Call& call, const SparseAttentionParams& p) {
  const Choice best = best_splits(call, p, kHeads);
  const AttentionOutputs outputs = {p.out, p.lse, p.max_logits, p.sinks};
  if (best.splits == 1) return launch_tiled(call, p, best, outputs);
  Workspace workspace = call.workspace;
  Partials partials = Partials::take(workspace, best.splits, p.rows, p.heads, kLatentDim);
  if (!p.max_logits) partials.outputs.max_logits = {};
  launch_tiled(call, p, best, partials.outputs);
  merge_parts(call, partials.parts, outputs);
}

constexpr Kernel<SparseAttentionParams> kKernels[] = {
    {"wgmma64", attend<64>, suits_wgmma64, cost<64>},
    {"mma64", attend<64>, suits_mma64, cost<64>},
    {"mma16", attend<16>, suits_mma16, cost<16>},
    {"general", attend_general},
};

}  // namespace

KernelTable<SparseAttentionParams> kernels() { return kKernels; }

WorkspaceSize workspace_size(const Device& device, const SparseAttentionParams& p) {
  if (most_splits(p) <= 1) return {};
  return {0, Partials::bytes(most_results(device, p), p.value_dim)};
}

}  // namespace ixa::cuda::sparse_attention
