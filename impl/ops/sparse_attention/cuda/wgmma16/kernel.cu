// Sparse attention for 16 heads on wgmma, over fp8 rows under a bf16 query. A warp that starts bulk
// copies is held until the copy engine has taken them, so one warpgroup does nothing else
// (gather.cuh). It runs as far ahead of the other (products.cuh) as the ring allows, into the next
// row too. Two blocks fit a multiprocessor.
//
//   gathering warps                          attending warps
//   for each segment of the block's share:   for each segment:
//     for each tile but those of padding:      load Q
//       wait until its stage is freed          while the next tile's label names this row:
//       label it, and start its copies           S = Q K^T;  P = softmax weights of S;  O += P V
//   label one more stage with no row             free the stage
//                                              write O
//
//   Barrier     Arrives                  Waits       What it guards
//   landed[s]   gathering warps, copies  attending   stage s holds its rows and its label
//   freed[s]    attending warps          gathering   all have left stage s
//   kAttending  attending warps          the same    Q is written; all have left a tile; the totals
//   kWeighed    attending warps          the same    P is written; whether the origin has to move
//   kRaised     attending warps          the same    each warp's wish for a new origin is written
#include "impl/ops/sparse_attention/cuda/wgmma16/gather.cuh"
#include "impl/ops/sparse_attention/cuda/wgmma16/products.cuh"

namespace ixa::cuda::sparse_attention {
namespace wgmma16 {
namespace {

constexpr int kResident = 2;

template <typename S>
__device__ __forceinline__ void attend_segments(const TiledAttention& task,
                                                typename S::Shared& shared) {
  const int last_row = uniform(shared.share.last.row);
  unsigned turn = 0;
  for (int row = uniform(shared.share.first.row); row <= last_row; ++row) {
    TransposedAttention<S> products(task, shared, uniform(shared.share.of_row(task, row)));
    wait_for_inputs();
    release_dependents();
    products.prepare_query();
    barrier_sync(kAttending, kThreads);
    for (;; ++turn) {
      const int stage = turn % kStages;
      shared.landed[stage].wait(turn / kStages);
      const TileLabel& label = shared.labels[stage];
      const uint32_t present = label.present[threadIdx.x / kWarp];
      if (__any_sync(kAllLanes, label.row != row)) break;
      products.attend(stage, present);
      shared.freed[stage].arrive();
      barrier_sync(kAttending, kThreads);
    }
    products.finish();
  }
}

template <typename S>
__global__ void __launch_bounds__(2 * kThreads, kResident)
    attend(const __grid_constant__ TiledAttention task) {
  auto& shared = block_shared<typename S::Shared>();
  if (thread_id() == kWarp) {
    for (Mbarrier& landed : shared.landed) landed.init(kWarps);
    for (Mbarrier& freed : shared.freed) freed.init(kThreads);
    fence_async_proxy();
  }
  take_share<kKeys>(task, shared.share, shared.estimates);
  if (__any_sync(kAllLanes, shared.share.empty())) return wait_for_inputs();
  if (warp_id() < kWarps) {
    grow_registers<208>();
    attend_segments<S>(task, shared);
  } else {
    shrink_registers<48>();
    Gatherer<S>(task, shared).run();
  }
}

template <typename S>
void enqueue(const Call& call, const TiledAttention& task) {
  const int bytes = spreading_bytes(call.device, task.grid(), sizeof(typename S::Shared));
  launch<attend<S>>(call, {task.grid(), 2 * kThreads, bytes}, task);
}

// It serves the formats that have a scale for whole panels.
template <int kIndex = 0>
TiledKernel describe(int index) {
  constexpr Format kFormat = staged_format(kIndex);
  if constexpr (kFormat.scale != Scale::kNone && kFormat.group >= kPanelDims) {
    constexpr int kBytes = sizeof(typename Shape<kIndex>::Shared);
    static_assert(kResident * (kBytes + 1024) <= kSm90SharedBytes + 1024);
    if (index == kIndex) return {kHeads, kKeys, kResident, kBytes, enqueue<Shape<kIndex>>};
  }
  if constexpr (kIndex + 1 < kStagedFormats) return describe<kIndex + 1>(index);
  return {};
}

}  // namespace
}  // namespace wgmma16

TiledKernel wgmma16_kernel(const TileContents& contents) {
  const auto [first, second] = contents.formats;
  if (contents.decoder != Decoder::kStaged || contents.type != DType::kBF16) return {};
  // With batch_invariant a call must suit one kernel, and wgmma64 takes all that mma16 cannot.
  if (first != second || !contents.near) return {};
  return wgmma16::describe(first);
}

}  // namespace ixa::cuda::sparse_attention
