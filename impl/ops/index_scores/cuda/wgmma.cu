// index_scores on Hopper, for fp8 queries and keys of 128 dims and up to 64 heads.
//
// Four warps stream tiles of 64 keys into a ring with bulk copies. Warpgroups multiply a tile by
// the heads of several rows at once, so that ReLU and the sum over heads happen in the registers
// that receive the products. docs/internals/kernels/index-scores.md has the design.
#include "impl/cuda/ptx/wgmma.cuh"
#include "impl/cuda/runtime/launch.cuh"
#include "impl/cuda/runtime/tensor_map.cuh"
#include "impl/ops/index_scores/cuda/kernels.cuh"
#include "impl/ops/index_scores/cuda/schedule.cuh"

namespace ixa::cuda::index_scores {
namespace {

constexpr int kDims = 128;
constexpr int kKeys = 64;  // Of a tile.
constexpr int kTileBytes = kKeys * kDims;
constexpr int kConsumerBarrier = 1;
constexpr int64_t kLongCallKeys = 1 << 20;
constexpr int kScoresThatFitL2 = 5 << 20;
// One warp would take nearly as long to ask for a tile as memory takes to bring it.
constexpr int kProducers = kWarpgroup / kWarp;

// A column is one head of one row. A part is the columns of one wgmma, and a panel the parts whose
// weights one warpgroup holds. Warpgroups take a panel each, and any that are left over share out
// the tiles.
template <int kRowHeads, typename Shape>
struct Tiling : Shape {
  static constexpr int kHeads = kRowHeads;
  static constexpr int kPartRows = Shape::kPartColumns / kHeads;
  static constexpr int kPanelRows = Shape::kParts * kPartRows;
  static constexpr int kGroupRows = Shape::kConsumers * kPanelRows;
  static constexpr int kColumns = kGroupRows * kHeads;
  static constexpr int kConsumerThreads = Shape::kConsumers * kWarpgroup;
  static constexpr int kThreads = kConsumerThreads + kWarpgroup;
  static constexpr int kTileKeys = kKeys;
  static constexpr int kSetupCost = 2;
  static constexpr bool kServesCandidates = false;

  static IXA_INLINE int group_rows() { return kGroupRows; }
  static IXA_INLINE int threads() { return kThreads; }
  // Up to 256 columns, multiplying a tile takes no longer than reading it.
  static IXA_INLINE int cost_shift(int rows) { return kColumns > 256 && rows * kHeads > 256; }
};

// For one row to a request. It leaves room on a multiprocessor for the next kernel to start in.
struct Narrow {
  static constexpr int kConsumers = 2;
  static constexpr int kPartColumns = 64;
  static constexpr int kParts = 1;
  static constexpr int kStages = 8;
  static constexpr int kRegisters = 0;  // Of a consumer; 0 leaves them as launched.
  static constexpr int kBlocksThatFit = 2;
};

struct Wide {
  static constexpr int kConsumers = 2;
  static constexpr int kPartColumns = 128;
  static constexpr int kParts = 2;
  static constexpr int kStages = 8;
  static constexpr int kRegisters = 224;
  static constexpr int kProducerRegisters = 56;
  static constexpr int kBlocksThatFit = 1;
};

template <typename T>
struct Shared {
  static_assert(T::kStages % T::kConsumers == 0 && T::kStages % kProducers == 0,
                "a warp must see every phase of its stages");

  alignas(1024) std::byte keys[T::kStages][kTileBytes];
  std::byte queries[T::kColumns * kDims];
  float scales[T::kStages][kKeys];
  float weights[T::kColumns];
  Mbarrier filled[T::kStages];
  Mbarrier drained[T::kStages];
  uint32_t section_costs[kWarp];
  bool present[T::kStages];
};

// The place in the ring of the block's n-th tile.
template <typename T>
struct Turn {
  uint32_t n = 0;

  __device__ __forceinline__ int stage() const { return n % T::kStages; }
  __device__ __forceinline__ int phase() const { return n / T::kStages; }
};

// One of the warps that fill the ring. They take tiles in turn, so each keeps to its own stages.
template <typename T>
class Producer {
 public:
  __device__ __forceinline__ Producer(Shared<T>& shared, const IndexScoresParams& p,
                                      const Faults& faults, const CUtensorMap& key_map, int number)
      : shared_(shared),
        p_(p),
        faults_(faults),
        key_map_(key_map),
        turn_{static_cast<uint32_t>(number)},
        own_(number) {}

  // Where the pages of the warp's next tiles are listed, one to a lane, after `skipped` of the
  // task's.
  __device__ __forceinline__ IntVector page_entry(const Task& task, int skipped = 0) const {
    const int i = own_ + skipped + lane_id() * kProducers;
    if (!p_.cache || i >= task.tiles) return {};
    return p_.page_table.row(task.origin).from(task.tile(i) * kKeys >> p_.cache.page_size.shift);
  }

  // `pages` is what page_entry(task) holds.
  __device__ __forceinline__ void stream(const Task& task, FetchedInt pages) {
    first_sparing_ = first_tile_to_spare_scores(task);
    if (p_.cache) {
      stream_pages(task, pages);
    } else {
      stream_flat(task);
    }
    own_ -= task.tiles;
  }

 private:
  // Keys that serve few rows are read once, and should not push out of L2 the scores that top-k
  // reads next. But only a call's last scores can stay, and sparing earlier ones slows the reads.
  static __device__ __forceinline__ int first_tile_to_spare_scores(const Task& task) {
    if (T::cost_shift(task.rows) != 0) return task.tiles;
    if (task.cost_left == 0) return 0;
    return task.cost_left - static_cast<int>(kScoresThatFitL2 / kKeys / (gridDim.x * task.rows));
  }

  __device__ __forceinline__ L2Policy next_policy() const {
    return own_ >= first_sparing_ ? L2Policy::evict_first() : L2Policy::normal();
  }

  __device__ __forceinline__ int claim_stage() {
    const int stage = turn_.stage();
    shared_.drained[stage].wait(turn_.phase() - 1);
    turn_.n += kProducers;
    return stage;
  }

  __device__ __forceinline__ void stream_pages(const Task& task, FetchedInt next_pages) {
    while (own_ < task.tiles) {
      const int pages = larger<int64_t>(-1, smaller(next_pages.value(), p_.cache.pages));
      if (own_ + kWarp * kProducers < task.tiles) {
        next_pages = page_entry(task, kWarp * kProducers).fetch(0);
      }
#pragma unroll 1
      for (int lane = 0; lane < kWarp && own_ < task.tiles; ++lane, own_ += kProducers) {
        const int page = __shfl_sync(kAllLanes, pages, lane);
        const int position = task.tile(own_) * kKeys;
        const L2Policy policy = next_policy();
        const int stage = claim_stage();
        if (elect_one()) copy_page(stage, page, position & (p_.cache.page_size.value - 1), policy);
        if (page == p_.cache.pages && position < task.lane_length) {
          faults_.report(Fault::kPage, task.first_row + lane_id());
        }
      }
    }
  }

  __device__ __forceinline__ void copy_page(int stage, int page, int offset, L2Policy policy) {
    Mbarrier& filled = shared_.filled[stage];
    const bool present = state_of_page(p_.cache, page) == KeyState::kPresent;
    shared_.present[stage] = present;
    if (!present) return filled.arrive();
    fence_async_proxy();  // Ordinary loads have read the scales that the copy overwrites.
    filled.arrive_expecting(kTileBytes + sizeof shared_.scales[stage]);
    copy_box(shared_address(shared_.keys[stage]), key_map_, offset, page, filled, policy);
    bulk_copy(shared_address(shared_.scales[stage]), p_.cache.scale(page, offset),
              sizeof shared_.scales[stage], filled, policy);
  }

  // Flat scales have any stride and start, so lanes copy them one by one.
  __device__ __forceinline__ void stream_flat(const Task& task) {
#pragma unroll 1
    for (; own_ < task.tiles; own_ += kProducers) {
      const int first_key = task.origin + task.tile(own_) * kKeys;
      const L2Policy policy = next_policy();
      const int stage = claim_stage();
      Mbarrier& filled = shared_.filled[stage];
#pragma unroll
      for (int i = 0; i < kKeys; i += kWarp) {
        const int key = i + lane_id();
        if (p_.key_scales && first_key + key < p_.key_count) {
          copy4_async(shared_address(&shared_.scales[stage][key]),
                      p_.key_scales.row(first_key + key));
        }
      }
      filled.hold_for_copies();
      __syncwarp();
      if (elect_one()) {
        filled.arrive_expecting(kTileBytes);
        copy_box(shared_address(shared_.keys[stage]), key_map_, first_key, 0, filled, policy);
      }
    }
  }

  Shared<T>& shared_;
  const IndexScoresParams& p_;
  const Faults& faults_;
  const CUtensorMap& key_map_;
  Turn<T> turn_;
  int own_;  // Which of the task's tiles is the warp's next.
  int first_sparing_ = 0;
};

// All consumers bring a task's queries and weights to shared memory, with zeros for heads it lacks.
template <typename T>
__device__ __forceinline__ void request_queries(Shared<T>& shared, const IndexScoresParams& p,
                                                const Task& task) {
  constexpr int kChunks = kDims / 16;
  const int columns = task.rows * T::kHeads;
  const int chunk = threadIdx.x % kChunks;
#pragma unroll 2
  for (int column = threadIdx.x / kChunks; column < columns;
       column += T::kConsumerThreads / kChunks) {
    const int head = column % T::kHeads;
    const bool exists = head < p.heads;
    copy16_async(shared_address(shared.queries) + swizzled(column, chunk),
                 p.query.row(task.first_row + column / T::kHeads, exists ? head : 0) + 16 * chunk,
                 exists);
  }
#pragma unroll 1
  for (int column = threadIdx.x; column < columns; column += T::kConsumerThreads) {
    const int head = column % T::kHeads;
    const FloatVector weights = p.weights.row(task.first_row + column / T::kHeads);
    if (head < p.heads && weights.dtype == DType::kF32) {
      copy4_async(shared_address(shared.weights + column), weights.data + head * weights.stride);
    } else {
      shared.weights[column] = head < p.heads ? weights[head] : 0;
    }
  }
  commit_copies();
}

// Beside wgmma an addition issues faster than a maximum. Products of fp8 are never infinite.
__device__ __forceinline__ float twice_relu(float x) { return x + fabsf(x); }

// What a lane needs of a tile beside its products.
struct KeyFacts {
  int tile_start;
  float scale;
  bool present;
};

__device__ __forceinline__ int own_key() { return threadIdx.x / kWarp % 4 * 16 + dealt_key(); }

// The rows of one wgmma, as one lane sees them. Of each pair of rows it stores one key of one.
template <typename T>
class Part {
 public:
  __device__ __forceinline__ Part(Shared<T>& shared, const IndexScoresParams& p, const Task& task,
                                  int first_row)
      : queries_(
            SharedOperand::at(shared_address(shared.queries) + first_row * T::kHeads * kDims)) {
#pragma unroll
    for (int i = 0; i < T::kPartColumns / 4; ++i) {
      weights_[i] = 0.5F * shared.weights[first_row * T::kHeads + weighted_head(i)];
    }
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const int length = task.length(first_row + stored_row(pair));
      limits_[pair] = stored_row(pair) < T::kPartRows ? length - own_key() : 0;
      scores_[pair] =
          reinterpret_cast<float*>(p.scores.row(task.first_row + first_row + stored_row(pair))) +
          p.first_column({.start = task.origin}) + own_key();
    }
  }

  __device__ __forceinline__ void start_products(SharedOperand keys) {
    wgmma_fence();
#pragma unroll
    for (int dim = 0; dim < kDims; dim += 32) {
      wgmma_fp8(products_, keys + dim, queries_ + dim, dim > 0);
    }
    wgmma_commit();
  }

  // The order of the sums is the same for every row of every tiling.
  __device__ __forceinline__ void store_scores(const KeyFacts& key) {
    pin(products_);
    float halves[T::kPartRows];
#pragma unroll
    for (int row = 0; row < T::kPartRows; ++row) {
      float2 sums = {0, 0};
      add_heads<T::kHeads>(sums, products_ + row * T::kHeads / 2, weights_ + row * T::kHeads / 4,
                           twice_relu);
      halves[row] = sum_and_deal(sums.x, sums.y, 1);
    }
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const float sum = sum_and_deal(halves[2 * pair], halves[(2 * pair + 1) % T::kPartRows], 2);
      const bool needed = key.tile_start < limits_[pair];
      const float score = key.present ? sum * key.scale : -kInfinity;
      if (needed) scores_[pair][key.tile_start] = score;
    }
  }

 private:
  static constexpr int kPairs = (T::kPartRows + 1) / 2;

  static __device__ __forceinline__ int stored_row(int pair) {
    return 2 * pair + lane_id() / 2 % 2;
  }

  SharedOperand queries_;
  float products_[T::kPartColumns / 2];
  float weights_[T::kPartColumns / 4];  // Halved, for twice_relu.
  float* scores_[kPairs];
  int limits_[kPairs];  // The lane's key is in its row while the tile starts before this.
};

// A warpgroup's way through the tiles of a task.
template <typename T>
struct TileWalk {
  Shared<T>& shared;
  Turn<T> turn;
  uint32_t end_turn;
  int turn_step;
  int tile_start;
  int tile_start_step;
  int arrivals;  // Those of a warp make up for the warpgroups that skip the tile.

  __device__ __forceinline__ bool done() const { return turn.n >= end_turn; }
  __device__ __forceinline__ void advance() {
    turn.n += turn_step;
    tile_start += tile_start_step;
  }
  __device__ __forceinline__ SharedOperand keys() const {
    return SharedOperand::at(shared_address(shared.keys)) + turn.stage() * kTileBytes;
  }
  __device__ __forceinline__ void wait() const { shared.filled[turn.stage()].wait(turn.phase()); }
  __device__ __forceinline__ KeyFacts facts() const {
    return {tile_start, shared.scales[turn.stage()][own_key()], shared.present[turn.stage()]};
  }
  __device__ __forceinline__ void release() const {
    __syncwarp();
    if (lane_id() == 0) shared.drained[turn.stage()].arrive(arrivals);
  }
};

template <typename T>
__device__ __forceinline__ void score_one_part(TileWalk<T> walk, Part<T>& part) {
#pragma unroll 1
  for (; !walk.done(); walk.advance()) {
    walk.wait();
    part.start_products(walk.keys());
    const KeyFacts key = walk.facts();
    wgmma_wait<0>();
    walk.release();
    part.store_scores(key);
  }
}

// While one part is summed, the tensor cores work on the other.
template <typename T>
__device__ __forceinline__ void score_two_parts(TileWalk<T> walk, Part<T>& first, Part<T>& second) {
#pragma unroll 1
  for (; !walk.done(); walk.advance()) {
    walk.wait();
    first.start_products(walk.keys());
    second.start_products(walk.keys());
    const KeyFacts key = walk.facts();
    wgmma_wait<1>();
    first.store_scores(key);
    wgmma_wait<0>();
    walk.release();
    second.store_scores(key);
  }
}

template <typename T>
__device__ __forceinline__ void consume(Shared<T>& shared, const IndexScoresParams& p,
                                        const Task& task, Turn<T> first_turn, int warpgroup) {
  wait_for_copies<0>();
  fence_async_proxy();
  barrier_sync(kConsumerBarrier, T::kConsumerThreads);
  const int panels = ceil_div(task.rows, T::kPanelRows);
  const int ways = panels == 1 ? T::kConsumers : (panels == 2 ? T::kConsumers / 2 : 1);
  const int panel = panels == 1 ? 0 : (panels == 2 ? warpgroup % 2 : warpgroup);
  const int way = panels == 1 ? warpgroup : (panels == 2 ? warpgroup / 2 : 0);
  if (panel >= panels || way >= ways) return;
  const TileWalk<T> walk = {.shared = shared,
                            .turn = {first_turn.n + way},
                            .end_turn = first_turn.n + task.tiles,
                            .turn_step = ways,
                            .tile_start = task.tile(way) * kKeys,
                            .tile_start_step = ways * task.tile_step * kKeys,
                            .arrivals = panel == 0 ? T::kConsumers - panels + 1 : 1};
  const int first_row = panel * T::kPanelRows;
  Part<T> first(shared, p, task, first_row);
  if (T::kParts == 1 || task.rows <= first_row + T::kPartRows) {
    score_one_part(walk, first);
  } else {
    Part<T> second(shared, p, task, first_row + T::kPartRows);
    score_two_parts(walk, first, second);
  }
}

// Flat keys never write `present`, nor the scales when there are none.
template <typename T>
__device__ __forceinline__ void prepare(Shared<T>& shared, const IndexScoresParams& p) {
  if (threadIdx.x < T::kStages) {
    shared.filled[threadIdx.x].init(1);
    shared.drained[threadIdx.x].init(T::kConsumerThreads / kWarp);
    shared.present[threadIdx.x] = true;
    fence_barrier_init();
  }
  if (!p.cache && !p.key_scales && threadIdx.x < kKeys) {
    for (auto& scales : shared.scales) scales[threadIdx.x] = 1;
  }
  __syncthreads();
}

template <typename T>
__global__ void __launch_bounds__(T::kThreads, T::kBlocksThatFit)
    wgmma_scores(const __grid_constant__ CUtensorMap key_map,
                 const __grid_constant__ IndexScoresParams p, const __grid_constant__ Faults faults,
                 const __grid_constant__ Plan plan) {
  extern __shared__ __align__(1024) std::byte shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<T>*>(shared_bytes);
  const int warp = warp_id();
  if (threadIdx.x == T::kConsumerThreads) prefetch_tensor_map(key_map);
  prepare(shared, p);
  const T tiling;
  const FirstTask<kKeys> first(p, plan.head);

  if (warp >= T::kConsumerThreads / kWarp) {
    if constexpr (T::kRegisters > 0) shrink_registers<T::kProducerRegisters>();
    Producer<T> producer(shared, p, faults, key_map, warp % kProducers);
    IntVector first_entry = producer.page_entry(first.guess());
    settle(first_entry.data);
    wait_for_inputs();
    const FetchedInt first_pages = first_entry.fetch(0);
    Task task = first.confirmed();
    release_dependents();
    producer.stream(task, first_pages);
    Schedule<T> schedule(p, faults, plan, tiling);
    schedule.start(shared.section_costs);
    while (schedule.next(task)) producer.stream(task, producer.page_entry(task).fetch(0));
    commit_copies();
    wait_for_copies<0>();  // A thread outlives its copies.
  } else {
    if constexpr (T::kRegisters > 0) grow_registers<T::kRegisters>();
    wait_for_inputs();
    release_dependents();
    request_queries(shared, p, first.guess());
    Task task = first.confirmed();
    Schedule<T> schedule(p, faults, plan, tiling);
    if (!plan.head.is_everything()) schedule.start(shared.section_costs);
    for (Turn<T> turn;;) {
      if (task.rows > 0) consume(shared, p, task, turn, warp / 4);
      turn.n += task.tiles;
      if (!schedule.next(task)) break;
      barrier_sync(kConsumerBarrier, T::kConsumerThreads);  // The last queries are done with.
      request_queries(shared, p, task);
    }
  }
}

// Keys as [pages, rows, bytes], where flat keys are one long page.
CUtensorMap map_keys(const IndexScoresParams& p) {
  if (p.cache) {
    return swizzled_rows_map(p.cache.data, {p.cache.page_size.value, kDims},
                             {p.cache.pages, p.cache.page_stride}, kKeys);
  }
  return swizzled_rows_map(p.keys.data, {p.key_count, p.keys.stride[0]}, {1, 0}, kKeys);
}

template <typename T>
void launch_scores(const Call& call, const IndexScoresParams& p) {
  // A long call gains more from a second block's copies than from the next kernel's early start.
  const bool is_long = p.rows * p.spans.max_length >= kLongCallKeys;
  const unsigned blocks = Schedule<T>::blocks(call.device, p) * (is_long ? T::kBlocksThatFit : 1);
  // A head start fits the ring, since Schedule::start may hold a barrier before any stage drains.
  const Plan plan = {Windows::of(p), HeadStart::of(p, blocks, T::kGroupRows, T::kStages)};
  const int bytes = spreading_bytes(call.device, blocks, sizeof(Shared<T>));
  launch<wgmma_scores<T>>(call, {blocks, T::kThreads, bytes}, map_keys(p), p, call.faults, plan);
}

template <typename Shape>
void launch_for_heads(const Call& call, const IndexScoresParams& p) {
  if (p.heads <= 32) return launch_scores<Tiling<32, Shape>>(call, p);
  launch_scores<Tiling<64, Shape>>(call, p);
}

bool suits_bulk_copies(const IndexScoresParams& p) {
  if (!p.cache) return p.keys.aligned(16) && fits_tensor_map({p.key_count, p.keys.stride[0]});
  return p.cache.aligned(16) && (1 << larger(p.cache.page_size.shift, 0)) >= kKeys &&
         fits_tensor_map({p.cache.pages, p.cache.page_stride});
}

}  // namespace

bool suits_wgmma_bulk(const Device& device, const IndexScoresParams& p) {
  return device.has_wgmma() && !p.candidates && p.query.dtype == DType::kFp8 && !p.is_mx() &&
         p.relu && !p.full_precision && p.scores.dtype == DType::kF32 && p.dim == kDims &&
         p.heads <= 64 && p.query.aligned(16) && suits_bulk_copies(p) &&
         Schedule<Tiling<64, Wide>>::fits(p, {});
}

void run_wgmma_bulk(const Call& call, const IndexScoresParams& p) {
  const bool rows_are_alone = p.rows == 1 || (p.cache && !p.spans.requests);
  if (rows_are_alone) return launch_for_heads<Narrow>(call, p);
  launch_for_heads<Wide>(call, p);
}

}  // namespace ixa::cuda::index_scores
