// index_scores for keys of any format, page size and alignment, and any heads that fit shared
// memory. It joins a key source, a decoder, the products and a sink; panels.cuh explains the words.
//
//   for each task of the block:
//     all warps: copy and decode the rows' queries into shared memory
//     each warpgroup, for its share of the tiles:
//       wait for the warp's 32 keys, decode them into registers, and refill their stage
//       for each part: products = keys x queries; add them to the rows' sums; store finished rows
//
// Keys of several slabs stay in their stage, and are decoded again for each part.
//
//   Barrier          Who arrives and waits   What it guards
//   cp.async group   a warp                  its stage is filled
//   __syncwarp       a warp                  its stage has been read
//   __syncthreads    the block               the queries are in place; later, they are done with
#pragma once

#include "impl/ops/index_scores/cuda/gather/queries.cuh"
#include "impl/ops/index_scores/cuda/gather/sink.cuh"
#include "impl/ops/index_scores/cuda/rescore.cuh"

namespace ixa::cuda::index_scores::gather {

// A decoder that is used for keys of one slab alone. Its kernel needs fewer registers, which with
// 8-bit operands leaves room for a third warpgroup.
template <typename Decoder>
struct OneSlab : Decoder {};

template <typename Decoder>
inline constexpr bool kIsOneSlab = false;
template <typename Decoder>
inline constexpr bool kIsOneSlab<OneSlab<Decoder>> = true;

template <typename Decoder>
inline constexpr int kMostWarpgroups = kIsOneSlab<Decoder> ? 3 : 2;

template <typename Decoder>
using SourceOf = KeySource<Decoder::kCode, kIsOneSlab<Decoder>>;

template <typename Decoder>
using SinkOf = ScoreSink<Decoder::kOperand == Code::kFp8>;

__device__ __forceinline__ void report_missing_pages(const Faults& faults, const Task& task,
                                                     int column, KeyState state) {
  if (!__any_sync(kAllLanes, state == KeyState::kPastCache)) return;
#pragma unroll 1
  for (int i = 0; i < task.rows; ++i) {
    if (column < task.length(i)) missing_score(state, faults, task.first_row + i);
  }
}

// Scores the oldest stage of `keys`, and refills it. Returns whether the lane's key is lost.
template <typename Decoder, typename Products>
__device__ __forceinline__ bool score_tile(const IndexScoresParams& p, const Layout& layout,
                                           const Task& task, uint32_t shared,
                                           SourceOf<Decoder>& keys, int column) {
  constexpr int kSlabPanels = slab_panels(Decoder::kOperand);
  SinkOf<Decoder> sink(p, layout, task, column, keys.state());
  typename Products::template Keys<Decoder> operand;
  RowFactor factor;
  const auto decode = [&](int slab, bool is_last_use) {
    uint32_t scales = keys.scales(slab);
    if constexpr (std::is_base_of_v<Mxfp4AsE5m2, Decoder>) {
      // Scales of 0 for the padding would lie far below the others, which is the slow case.
      scales = __byte_perm(scales, 0, layout.pages.scale_selector);
    }
    const bool is_mx = p.key_format.scale == Scale::kE8m0;
    factor = Products::template load<Decoder>(operand, keys.panels(slab),
                                              is_mx ? scales : kUnitScales, layout);
    if (p.has_score_scales()) factor.value *= bits_as<float>(scales);
    if (Products::kHoldsKeys && is_last_use) keys.refill();
  };
  if constexpr (kIsOneSlab<Decoder>) decode(0, true);
  const int slabs = kIsOneSlab<Decoder> ? 1 : layout.slabs;
  const int columns = task.rows * layout.row_octets * kOctet;
  int first = 0;
#pragma unroll 1
  do {
    const bool is_last_part = first + kPartColumns >= columns;
    PartProducts products;
    int slab = 0;
#pragma unroll 1
    do {
      if (!kIsOneSlab<Decoder> && (first == 0 || slabs > 1)) {
        decode(slab, slabs == 1 || (is_last_part && slab == slabs - 1));
      }
      const Panels queries = {shared + first * kPanelLine + slab * kSlabPanels * layout.panel_bytes,
                              layout.panel_bytes};
      Products::template multiply<Decoder>(products, operand, queries, columns - first, slab > 0);
      sink.prepare(shared + layout.weights_offset + first * sizeof(float));
      Products::wait(products);
    } while (++slab < slabs);
    if (!Products::kHoldsKeys && is_last_part) keys.refill();
    sink.add(products, factor.value);
  } while ((first += kPartColumns) < columns);
  return factor.is_lost;
}

// The queries are in the keys' format, or are floats beside fp8 keys.
template <typename Decoder, typename Body>
__device__ __forceinline__ void with_query_decoder(const IndexScoresParams& p, Body body) {
  constexpr Code kOperand = Decoder::kOperand;
  if constexpr (kOperand == Code::kF32) {
    body(Plain<kOperand>{});
  } else if constexpr (Decoder::kCode == Code::kFp8 && kOperand != Code::kFp8) {
    p.query_format.code == kOperand ? body(Reordered<kOperand>{}) : body(Decoder{});
  } else {
    body(Decoder{});
  }
}

template <typename Decoder, typename Products>
__device__ __forceinline__ void score_task(const IndexScoresParams& p, const Faults& faults,
                                           const Layout& layout, const Task& task,
                                           uint32_t shared) {
  const int warp = warp_id();
  int tile = task.first_tile + warp / kTileWarps;
  int column = task.first_tile * Layout::kTileKeys + warp * kWarp + row_of_lane(lane_id());
  const uint32_t stages = shared + layout.stages_offset + warp * layout.stages * layout.stage_bytes;
  SourceOf<Decoder> keys(p, layout, task, stages, column);
  with_query_decoder<Decoder>(
      p, [&]<typename Queries>(Queries) { QueryLoader<Queries>(p, layout, task, shared).start(); });
  keys.fill_stages();
  bool is_lost = false;
  with_query_decoder<Decoder>(p, [&]<typename Queries>(Queries) {
    is_lost = QueryLoader<Queries>(p, layout, task, shared).finish(SinkOf<Decoder>::weight_gain(p));
  });
  Products::publish_queries();
  __syncthreads();

#pragma unroll 1
  for (; tile < task.tile(task.tiles); tile += layout.warpgroups, column += layout.threads()) {
    keys.wait();
    report_missing_pages(faults, task, column, keys.state());
    is_lost |= score_tile<Decoder, Products>(p, layout, task, shared, keys, column);
  }
  wait_for_all_copies();  // The last refills write zeros.
  if constexpr (std::is_base_of_v<Mxfp4AsE5m2, Decoder>) {
    if (barrier_any(0, layout.threads(), is_lost))
      rescore_lost<Layout::kTileKeys>(p, task, layout.threads());
  } else {
    __syncthreads();
  }
}

template <typename Decoder, typename Products>
__global__ void __launch_bounds__(kMostWarpgroups<Decoder>* Layout::kTileKeys, 1)
    gather_scores(const __grid_constant__ IndexScoresParams p,
                  const __grid_constant__ Faults faults, const __grid_constant__ Layout layout,
                  const __grid_constant__ Plan plan) {
  extern __shared__ __align__(1024) std::byte shared_bytes[];
  wait_for_inputs();
  release_dependents();
  Schedule<Layout> schedule(p, faults, plan, layout);
  if (plan.windows.per_section > 1) fetch_spans(p, threadIdx.x, layout.threads());
  schedule.start(reinterpret_cast<uint32_t*>(shared_bytes + layout.section_costs_offset));
  for (Task task; schedule.next(task);) {
    score_task<Decoder, Products>(p, faults, layout, task, shared_address(shared_bytes));
  }
}

// Calls body(decoder) with the one that gives a 16-bit query's keys, or any 8-bit keys, as exact
// operands of 16 bits.
template <typename Body>
auto with_16_bit_decoder(const IndexScoresParams& p, Body body) {
  switch (p.key_format.code) {
    case Code::kFp4:
      return body(MxAsBF16<Code::kFp4>{});
    case Code::kFp8:
      return p.is_mx() || p.query.dtype == DType::kBF16 ? body(MxAsBF16<Code::kFp8>{})
                                                        : body(Fp8AsF16{});
    case Code::kF16:
      return body(Plain<Code::kF16>{});
    default:
      return body(Plain<Code::kBF16>{});
  }
}

template <typename Decoder>
Layout layout_for(const Device& device, const IndexScoresParams& p) {
  return Layout::of(device, p, Decoder::kOperand, kMostWarpgroups<Decoder>);
}

template <typename Decoder>
bool fits(const Device& device, const IndexScoresParams& p) {
  const Layout layout = layout_for<Decoder>(device, p);
  return layout.most_rows > 0 && p.cache.pages <= kInt32Max && Schedule<Layout>::fits(p, layout);
}

namespace {  // launch() is particular to each source file.

template <typename Decoder, typename Products>
void launch_scores(const Call& call, const IndexScoresParams& p) {
  const Layout layout = layout_for<Decoder>(call.device, p);
  const LaunchShape shape = {Schedule<Layout>::blocks(call.device, p),
                             static_cast<unsigned>(layout.threads()), layout.bytes};
  launch<gather_scores<Decoder, Products>>(call, shape, p, call.faults, layout,
                                           Plan{Windows::of(p, layout.most_rows), {}});
}

}  // namespace
}  // namespace ixa::cuda::index_scores::gather
