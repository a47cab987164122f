// Sparse attention for 16 heads, by a block of four warps. An instance S has a ring of tiles
// (staging.cuh), a loader that fills it, and products on mma.sync (../mma16).
//
//   for each segment of the block's share:
//     load Q
//     for each window of slots:
//       read the slots into shared memory, and start the copies of the first tiles
//       for each tile:
//         wait until it has landed
//         S = Q K^T;  start the copy of a later tile, into the stage of the one before
//         P = softmax weights of S;  O += P V
//     write O
//
//   Barrier    Arrives          Waits      What it guards
//   landed[s]  the bulk copies  the block  stage s holds its rows, with BulkLoader
//   wait()     the block        the block  this tile has landed, and all have left the one before
#pragma once

#include "impl/ops/sparse_attention/cuda/heads16/staging.cuh"
#include "impl/ops/sparse_attention/cuda/results.cuh"

namespace ixa::cuda::sparse_attention::heads16 {

// Reads the window of slots that begins with the first of `tiles`. `entry` is this thread's first
// of them. Returns its tiles up to the last that holds a key, so that trailing padding costs
// nothing.
template <typename S>
__device__ __forceinline__ int read_window(KeyTiles<S::kKeys>& tiles, typename S::Ring& ring,
                                           Entry entry) {
  constexpr int kRounds = S::kWindow / kThreads;
  const int column = tiles.column(0, thread_id());
  const int rounds = ceil_div(tiles.end - tiles.first_column, kThreads);
  Entry entries[kRounds] = {entry};
#pragma unroll
  for (int round = 1; round < kRounds; ++round) {
    if (round >= rounds) break;
    entries[round] = tiles.fetch(column + round * kThreads);
  }
  tiles.read_lengths();
  bool beyond = false;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    if (round >= rounds) break;
    const int own = column + round * kThreads;
    const TiledPool& pool = tiles.pool_at(own);
    const int slot = tiles.slot(entries[round], own, beyond);
    const int i = round * kThreads + thread_id();
    const uint32_t present = __ballot_sync(kAllLanes, slot >= 0);
    const uint32_t place = static_cast<uint32_t>(slot) * (pool.row_stride >> 4) +
                           static_cast<uint32_t>(pool.page_of(slot)) * (pool.page_gap >> 4);
    ring.places[i] = slot >= 0 ? place : kAbsent;
    if constexpr (S::kFine) ring.in_page[i] = pool.in_page(max(slot, 0));
    if (lane_id() == 0) ring.present[i / 32] = present;
  }
  tiles.report(beyond);
  __syncthreads();
  const uint32_t present = lane_id() < min(rounds, kRounds) * kWarps ? ring.present[lane_id()] : 0;
  const int keys =
      __reduce_max_sync(kAllLanes, present == 0 ? 0 : 32 * (lane_id() + 1) - __clz(present));
  return ceil_div(static_cast<unsigned>(keys), S::kKeys);
}

template <typename S, typename Loader>
__device__ __forceinline__ void attend_segment(const TiledAttention& task,
                                               typename S::Shared& shared, Loader& loader,
                                               int row) {
  constexpr int kAhead = S::kStages - 1;
  KeyTiles<S::kKeys> tiles(task, shared.ring.share.of_row(task, row));
  typename S::Products products(task, shared);
  const std::byte* first_entry = tiles.entry_at(tiles.column(0, thread_id()));
  settle_firmly(first_entry);
  const auto query_rows = products.query_rows(tiles.row);
  wait_for_inputs();
  release_dependents();

  int count = 0;        // The window's tiles.
  int second_tile = 0;  // The first of pool 1.
  const auto pool_of = [&](int tile) -> const TiledPool& {
    return task.pools[tile >= second_tile];
  };
  const auto start_window = [&](Entry entry) {
    count = read_window<S>(tiles, shared.ring, entry);
    second_tile = uniform((task.second_column - tiles.first_column) / S::kKeys);
#pragma unroll 1
    for (int tile = 0; tile < kAhead; ++tile) {
      loader.look_up(tile);
      loader.start(pool_of(tile), tile, tile < count);
    }
  };
  const Entry entry = tiles.fetch(first_entry, tiles.column(0, thread_id()));
  products.load_query(query_rows);
  start_window(entry);
  // Inside the loop, this would leave Q in the registers of its loads, to be moved for every mma.
  products.prepare_query();
  while (true) {
    const int next_column = tiles.first_column + S::kWindow;
    const bool is_last = next_column >= tiles.end;
    for (int tile = 0, stage = 0, free_stage = kAhead; tile < count; ++tile) {
      loader.look_up(tile + kAhead);
      const auto present = reinterpret_cast<const typename S::Mask*>(shared.ring.present)[tile];
      loader.wait(stage);
      products.attend(stage, pool_of(tile).format, present, [&] {
        loader.start(pool_of(tile + kAhead), free_stage, tile + kAhead < count);
      });
      free_stage = stage;
      stage = stage == kAhead ? 0 : stage + 1;
    }
    if (is_last) break;
    tiles.open(shared.ring.share.of_row(task, row));
    tiles.first_column = next_column;
    const Entry next = tiles.fetch(tiles.column(0, thread_id()));
    __syncthreads();
    start_window(next);
  }
  products.finish(Results(task, shared.ring.share.of_row(task, row)));
}

template <typename S, typename Loader>
__global__ void __launch_bounds__(kThreads, S::kMostResident)
    attend(const __grid_constant__ TiledAttention task) {
  extern __shared__ __align__(1024) std::byte dynamic_shared[];
  auto& shared = *reinterpret_cast<typename S::Shared*>(dynamic_shared);
  Loader loader(task, shared.ring);
  take_share<S::kKeys>(task, shared.ring.share, shared.ring.estimates);
  if (shared.ring.share.empty()) return wait_for_inputs();
  for (int row = shared.ring.share.first.row;; ++row) {
    attend_segment<S>(task, shared, loader, row);
    if (row == shared.ring.share.last.row) break;
    __syncthreads();
  }
}

namespace {

template <typename S, template <typename> typename Loader>
TiledKernel describe() {
  constexpr int kBytes = sizeof(typename S::Shared);
  static_assert(kBytes <= S::kMostBytes);
  return {kHeads, S::kKeys, S::kMostResident, kBytes,
          [](const Call& call, const TiledAttention& task) {
            const int bytes = spreading_bytes(call.device, task.grid(), kBytes);
            launch<attend<S, Loader<S>>>(call, {task.grid(), kThreads, bytes}, task);
          }};
}

// Instance<formats>::describe() for the family of the pools, if it is one of those in kServed.
// Pools of one family may differ in format only if its scales are fine.
template <template <FormatSet> typename Instance, FormatSet kServed, int kIndex = 0>
TiledKernel describe_family(const TileContents& contents) {
  const auto [first, second] = contents.formats;
  if constexpr (kServed.has(kIndex)) {
    constexpr Family kFamily = Family::of(staged_format(kIndex));
    constexpr FormatSet kSet = kFamily.formats();
    if (first == kIndex && (kFamily.fine ? kSet.has(second) : second == first)) {
      return Instance<kSet>::describe();
    }
  }
  if constexpr (kIndex + 1 < kStagedFormats) {
    return describe_family<Instance, kServed, kIndex + 1>(contents);
  } else {
    return {};
  }
}

}  // namespace
}  // namespace ixa::cuda::sparse_attention::heads16
