// index_scores on Hopper for the models' shapes: up to 64 heads of 128 dims in fp8, mxfp4 or bf16,
// with keys that bulk copies can bring 64 at a time.
//
//   producer warps, taking the block's tiles in turn:
//     wait until the tile's stage is drained, and send on what its outbox holds, if it has one
//     copy the tile's keys and scales there
//   consumer warpgroups, for each task:
//     together, bring the rows' queries to shared memory
//     for its share of the tiles: wait until the stage is filled, and decode fp4 keys
//       for its share of the parts: products = keys x queries; ReLU; sum over heads;
//         store the scores, or leave the sums in the outbox
//
//   Barrier           Who arrives                 Who waits      What it guards
//   filled[stage]     a producer and its copies   consumers      the tile has landed, and
//                                                                the outbox is empty
//   drained[stage]    those consumers             the producer   the tile has been read, and
//                                                                the outbox is full
//   kConsumerBarrier  all consumers               the same       the queries are in place; later,
//                                                                they are done with
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/index_scores/cuda/bulk/consumer.cuh"
#include "impl/ops/index_scores/cuda/bulk/producer.cuh"
#include "impl/ops/index_scores/cuda/rescore.cuh"

namespace ixa::cuda::index_scores {
namespace bulk {
namespace {

constexpr int kMostHeads = 64;
constexpr int64_t kLongCallKeys = 1 << 19;
constexpr int64_t kLeastOutboxRows = 512;
// The share of L2 in which scores can wait for top-k.
constexpr double kScoresShareOfL2 = 0.4;
// Of each block. More would slow the kernel that is still running.
constexpr int kPrefetchedTiles = 2;

// Flat keys never write `present`, nor the scales when there are none.
template <typename T>
__device__ __forceinline__ void prepare(Shared<T>& shared, const IndexScoresParams& p) {
  if (threadIdx.x < T::kStages) {
    shared.filled[threadIdx.x].init(T::kHasOutboxes ? 1 + kWarp : 1);
    shared.drained[threadIdx.x].init(T::kConsumerThreads);
    shared.present[threadIdx.x] = true;
    fence_barrier_init();
  }
  if (T::kHasScales && !p.cache && !p.key_scales && threadIdx.x < kKeys) {
    const uint32_t unit = T::kCode == Code::kFp4 ? kUnitScales : bits_as<uint32_t>(1.0F);
    for (auto& scales : shared.scales) scales[threadIdx.x] = unit;
  }
  __syncthreads();
}

template <typename T>
__device__ __forceinline__ void consume(Shared<T>& shared, const IndexScoresParams& p,
                                        const Task& task, Turn<T> turn, int warp) {
  bool is_lost = receive_queries(shared, task);
  is_lost |= T::kHasOutboxes || p.scores.dtype == DType::kF32
                 ? Consumer<T, DType::kF32>(shared, p, task).run(turn, warp)
                 : Consumer<T, DType::kBF16>(shared, p, task).run(turn, warp);
  if constexpr (T::kCode == Code::kFp4) {
    if (barrier_any(kConsumerBarrier, T::kConsumerThreads, is_lost)) {
      rescore_lost<kKeys>(p, task, T::kConsumerThreads);
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(T::kThreads, T::kBlocksThatFit)
    bulk_scores(const __grid_constant__ KeyMaps<T> maps,
                const __grid_constant__ IndexScoresParams p, const __grid_constant__ Faults faults,
                const __grid_constant__ Plan plan, const int spared_tiles) {
  extern __shared__ __align__(1024) std::byte shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<T>*>(shared_bytes);
  const int warp = warp_id();
  if (T::kCode != Code::kFp4 && threadIdx.x == T::kConsumerThreads) {
    for (const CUtensorMap& map : maps.panels) prefetch_tensor_map(map);
  }
  prepare(shared, p);
  const T tiling;
  const FirstTask<kKeys> first(p, plan.head);

  if (warp >= T::kConsumerThreads / kWarp) {
    if constexpr (T::kRegisters > 0) shrink_registers<T::kProducerRegisters>();
    const bool produces = warp % 4 < T::kProducers;
    Producer<T> producer(shared, p, faults, maps, spared_tiles, warp % 4);
    IntVector first_entry = producer.page_entry(first.guess());
    settle(first_entry.data);
    wait_for_inputs();
    const FetchedInt first_pages = first_entry.fetch(0);
    Task task = first.confirmed();
    release_dependents();
    if (produces) producer.stream(task, first_pages);
    Schedule<T> schedule(p, faults, plan, tiling);
    if (plan.windows.per_section > 1) fetch_spans(p, threadIdx.x - T::kConsumerThreads, kWarpgroup);
    schedule.start(shared.section_costs);
    while (produces && schedule.next(task)) {
      producer.stream(task, producer.page_entry(task).fetch(0));
    }
    if (produces) producer.finish();
    wait_for_all_copies();  // A thread outlives its copies.
  } else {
    if constexpr (T::kRegisters > 0) grow_registers<T::kRegisters>();
    if (warp < kPrefetchedTiles) prefetch_tile<T>(p, first.guess(), warp);
    wait_for_inputs();
    release_dependents();
    request_queries(shared, p, first.guess());
    Task task = first.confirmed();
    Schedule<T> schedule(p, faults, plan, tiling);
    if (!plan.head.is_everything()) schedule.start(shared.section_costs);
    for (Turn<T> turn;;) {
      if (task.rows > 0) consume(shared, p, task, turn, warp);
      turn = turn.after(task.tiles);
      if (!schedule.next(task)) break;
      barrier_sync(kConsumerBarrier, T::kConsumerThreads);
      request_queries(shared, p, task);
    }
    // Add nothing here: ptxas would take the loop for divergent, and slow its products by a tenth.
  }
}

// Keys as [pages, rows, bytes], where flat keys are one long page.
struct KeyAxes {
  const std::byte* data;
  MapAxis rows;
  MapAxis pages;

  static KeyAxes of(const IndexScoresParams& p) {
    if (!p.cache) return {p.keys.data, {p.key_count, p.keys.stride[0]}, {1, 0}};
    return {p.cache.data,
            {p.cache.page_size.value, p.cache.code_bytes},
            {p.cache.pages, p.cache.page_stride}};
  }
};

template <typename T>
KeyMaps<T> map_keys(const IndexScoresParams& p) {
  const KeyAxes axes = KeyAxes::of(p);
  KeyMaps<T> maps = {};
  for (int i = 0; T::kCode != Code::kFp4 && i < slab_panels(T::kCode); ++i) {
    maps.panels[i] = swizzled_rows_map(axes.data + i * kPanelLine, axes.rows, axes.pages, kKeys);
  }
  return maps;
}

template <typename T>
void launch_scores(const Call& call, const IndexScoresParams& p) {
  static_assert(sizeof(Shared<T>) <= kSm90SharedBytes);
  // A long call gains more from a second block's copies than from the next kernel's early start.
  const bool is_long = p.rows * p.spans.max_length >= kLongCallKeys;
  const unsigned blocks = Schedule<T>::blocks(call.device, p) * (is_long ? T::kBlocksThatFit : 1);
  // A head start fits the ring, since Schedule::start may hold a barrier before any stage drains.
  const Plan plan = {Windows::of(p, T::group_rows()),
                     HeadStart::of(p, blocks, T::group_rows(), T::kStages)};
  const int bytes = spreading_bytes(call.device, blocks, sizeof(Shared<T>));
  const double spared_bytes = kScoresShareOfL2 * static_cast<double>(call.device.l2_bytes) / blocks;
  launch<bulk_scores<T>>(call, {blocks, T::kThreads, bytes}, map_keys<T>(p), p, call.faults, plan,
                         static_cast<int>(spared_bytes / (kKeys * size_of(p.scores.dtype))));
}

template <typename Shape>
void launch_for_heads(const Call& call, const IndexScoresParams& p) {
  if (p.heads <= kMostHeads / 2) return launch_scores<Tiling<kMostHeads / 2, Shape>>(call, p);
  launch_scores<Tiling<kMostHeads, Shape>>(call, p);
}

bool suits_format(const IndexScoresParams& p) {
  if (p.query_format.code != p.key_format.code) return false;
  if (p.key_format.code == Code::kBF16) return !p.key_scales;
  if (p.full_precision) return false;
  if (p.key_format.code == Code::kFp4) return p.query_scales.aligned(4) && p.key_scales.aligned(4);
  return p.key_format.code == Code::kFp8 && !p.is_mx();
}

bool suits_bulk_copies(const IndexScoresParams& p) {
  const KeyAxes axes = KeyAxes::of(p);
  const bool has_whole_tiles = !p.cache || (1 << larger(p.cache.page_size.shift, 0)) >= kKeys;
  if (!has_whole_tiles || !p.cache.aligned(16) || !p.keys.aligned(16)) return false;
  if (p.key_format.code != Code::kFp4)
    return fits_tensor_map(axes.rows) && fits_tensor_map(axes.pages);
  return axes.rows.stride == slab_bytes(Code::kFp4) && axes.pages.count <= kInt32Max;
}

// Half as many heads make twice the scores, and the producers would fall behind in storing them.
bool suits_outboxes(const IndexScoresParams& p) {
  return p.heads > kMostHeads / 2 && p.is_prefill() && p.rows >= kLeastOutboxRows &&
         p.scores.dtype == DType::kF32 && p.scores.aligned(16) && !p.absolute_columns;
}

}  // namespace
}  // namespace bulk

bool suits_wgmma_bulk(const Device& device, const IndexScoresParams& p) {
  using namespace bulk;
  return device.has_wgmma() && p.dim == kSlabDims && p.heads <= kMostHeads && p.relu &&
         !p.candidates && suits_format(p) && p.query.aligned(16) && suits_bulk_copies(p) &&
         Schedule<Tiling<kMostHeads, WideFp4>>::fits(p, {});
}

void run_wgmma_bulk(const Call& call, const IndexScoresParams& p) {
  using namespace bulk;
  if (p.shortlists != nullptr) return launch_for_heads<PrefillShortlists>(call, p);
  if (p.key_format.code == Code::kBF16) return launch_for_heads<WideBF16>(call, p);
  const bool rows_are_alone = p.rows == 1 || (p.cache && !p.spans.requests);
  // The shapes only hint at the requests' rows. Every tiling serves any, with the same bytes.
  if (p.key_format.code == Code::kFp4) {
    if (rows_are_alone || p.rows <= p.page_table.rows) return launch_for_heads<NarrowFp4>(call, p);
    return launch_for_heads<WideFp4>(call, p);
  }
  const bool is_decode = p.rows == p.page_table.rows && p.rows <= 2 * call.device.multiprocessors;
  if (rows_are_alone || is_decode) return launch_for_heads<Narrow>(call, p);
  if (suits_outboxes(p)) return launch_scores<Tiling<kMostHeads, Prefill>>(call, p);
  launch_for_heads<Wide>(call, p);
}

}  // namespace ixa::cuda::index_scores
