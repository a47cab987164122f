// The shapes of the bulk kernel, and its shared memory. panels.cuh explains the words.
#pragma once

#include <cuda/std/array>

#include "impl/cuda/ptx/wgmma.cuh"
#include "impl/cuda/runtime/tensor_map.cuh"
#include "impl/ops/index_scores/cuda/panels.cuh"
#include "impl/ops/index_scores/cuda/schedule.cuh"

namespace ixa::cuda::index_scores::bulk {

inline constexpr int kKeys = 64;  // Of a tile.
inline constexpr int kWarpKeys = 16;
inline constexpr int kConsumerBarrier = 1;

// Consumers are warpgroups, and producers are warps: one would take nearly as long to ask for a
// tile as memory takes to bring it.
//
// While the tensor cores run, one warp adds products at a fraction of its usual rate, and it cannot
// add any while it starts the next. A third consumer fills more of those gaps.
//
// Reading a part's weights from shared memory would cost half as much as multiplying it, so a
// consumer holds those of up to kHeldParts parts in registers. With kSharesTiles, more parts are
// divided among the consumers. Without it, each decodes a tile for all of them, and reads weights.
//
// With kStoresLate, a part's scores are stored once the next part's products have started, which
// keeps the tensor cores busier but takes registers.
struct Wide {
  static constexpr Code kCode = Code::kFp8;
  static constexpr int kConsumers = 3;
  static constexpr int kProducers = 4;
  static constexpr int kStages = 12;
  static constexpr int kMostPartColumns = 128;
  static constexpr int kMostPartRows = 4;
  static constexpr int kHeldParts = 2;
  static constexpr bool kSharesTiles = true;
  static constexpr int kColumns = 768;
  static constexpr int kCheapColumns = 256;  // They take no longer to multiply than keys to read.
  static constexpr int kRegisters = 152;     // Of a consumer; 0 leaves them as launched.
  static constexpr int kProducerRegisters = 56;
  static constexpr int kBlocksThatFit = 1;
  static constexpr bool kMixesRelus = true;
  static constexpr bool kStoresLate = false;
  static constexpr bool kHasOutboxes = false;
  static constexpr bool kShortlists = false;
};

// For one row to a request. It leaves room on a multiprocessor for the next kernel to start in.
struct Narrow : Wide {
  static constexpr int kConsumers = 2;
  static constexpr int kStages = 8;
  static constexpr int kMostPartColumns = 64;
  static constexpr int kHeldParts = 1;
  static constexpr int kColumns = 128;
  static constexpr int kRegisters = 0;
  static constexpr int kBlocksThatFit = 2;
  static constexpr bool kMixesRelus = false;
};

// For many rows to a request, whose keys come from L2 and need fewer stages; see outbox.cuh.
struct Prefill : Wide {
  static constexpr int kProducers = 3;
  static constexpr int kStages = 6;
  static constexpr int kRegisters = 144;
  static constexpr int kProducerRegisters = 80;
  static constexpr bool kHasOutboxes = true;
};

struct PrefillShortlists : Prefill {
  static constexpr bool kShortlists = true;
};

struct WideBF16 : Wide {
  static constexpr Code kCode = Code::kBF16;
  static constexpr int kProducers = 3;
  static constexpr int kStages = 6;
  static constexpr int kColumns = 384;
  static constexpr int kHeldParts = 1;
  static constexpr bool kStoresLate = true;
};

struct WideFp4 : Wide {
  static constexpr Code kCode = Code::kFp4;
  static constexpr int kHeldParts = 1;
  static constexpr bool kSharesTiles = false;
  static constexpr int kColumns = 1024;
  static constexpr int kCheapColumns = 128;
  static constexpr bool kStoresLate = true;
};

// For about one row to a request, where decoding is most of the work.
struct NarrowFp4 : WideFp4 {
  static constexpr int kConsumers = 4;
  static constexpr int kStages = 16;
  static constexpr int kMostPartRows = 1;
  static constexpr int kColumns = 512;
  static constexpr int kRegisters = 104;
  static constexpr int kProducerRegisters = 64;
  static constexpr bool kMixesRelus = false;
  static constexpr bool kStoresLate = false;
};

// One head of one of a task's rows.
struct RowHead {
  int row;
  int head;
};

template <int kRowHeads, typename Shape>
struct Tiling : Shape {
  static constexpr Code kOperand = Shape::kCode == Code::kFp4 ? Code::kFp8 : Shape::kCode;
  static constexpr bool kHasScales = Shape::kCode != Code::kBF16;
  static constexpr int kHeads = kRowHeads;
  static constexpr int kPartRows = smaller(Shape::kMostPartColumns / kHeads, +Shape::kMostPartRows);
  static constexpr int kPartColumns = kPartRows * kHeads;
  static constexpr int kRowLanes = 4 / kPartRows;  // The lanes of a quad that share a row.
  static constexpr int kConsumerThreads = Shape::kConsumers * kWarpgroup;
  static constexpr int kThreads = kConsumerThreads + kWarpgroup;
  static constexpr int kTileBytes = kKeys * slab_bytes(Shape::kCode);
  static constexpr int kQueryPanelBytes = Shape::kColumns * kPanelLine;

  // Whether a lane's i-th weight is halved, and its products rectified by twice_relu(). Additions
  // and maxima have separate pipes, so with kMixesRelus every other weight takes maxima.
  static IXA_INLINE constexpr bool doubles(int i) {
    return kOperand == Code::kFp8 && (!Shape::kMixesRelus || i % 2 == 1);
  }

  // For a Schedule.
  static constexpr int kTileKeys = kKeys;
  static constexpr bool kIsAlwaysCheap = Shape::kColumns <= Shape::kCheapColumns;
  static constexpr int kCheapCost = Shape::kSharesTiles && !kIsAlwaysCheap ? 2 : 1;
  static constexpr int kSetupCost = kCheapCost == 2 ? 8 : 2;
  static constexpr bool kGathers = false;
  static IXA_INLINE constexpr int group_rows() { return Shape::kColumns / kHeads; }
  static IXA_INLINE constexpr int threads() { return kThreads; }
  static IXA_INLINE uint32_t tile_cost(uint32_t rows) {
    if constexpr (kIsAlwaysCheap) return kCheapCost;
    // Two consumers that share a tile leave the third idle, and the tensor cores with more gaps.
    const uint32_t sharers = ceil_div(rows * kHeads, Shape::kHeldParts * kPartColumns);
    return kCheapCost * ceil_div(rows * kHeads, Shape::kCheapColumns) +
           (Shape::kSharesTiles && sharers == 2);
  }

  // A row's heads form four strands, of which strand s has heads 2s and 2s + 1 of every octet.
  // Every kernel sums each strand in order, and then adds (0 + 1) + (2 + 3). Here a lane gets whole
  // strands of one row only, which saves it most of the shuffles.
  static __device__ __forceinline__ RowHead head_of(int column) {
    constexpr int kRowOctets = kHeads / kOctet;
    const int octet = column % kPartColumns / kOctet;
    const int quad_lane = column % kOctet / 2;
    const int strand = quad_lane % kRowLanes * kPartRows + octet / kRowOctets;
    return {column / kPartColumns * kPartRows + quad_lane / kRowLanes,
            octet % kRowOctets * kOctet + 2 * strand + column % 2};
  }
};

// What the consumers leave in a stage, and where it is to go; see outbox.cuh.
template <typename T>
struct StageOutbox {
  // For each lane of a quad in each part: the sums of the keys 16w + g and 16w + g + 8 at 8w + g.
  // The rows are padded to start in different banks.
  alignas(16) float2 sums[T::kColumns / T::kPartColumns * 4][kKeys / 2 + 4];
  struct alignas(8) Row {
    int room;      // Its columns, from the tile's first on.
    float cutoff;  // With kShortlists.
  } rows[kWarp];
  struct alignas(8) {
    int first_row;
    int start;
  } label;
};

template <typename T>
struct Shared {
  static_assert(T::kStages % T::kConsumers == 0 && T::kStages % T::kProducers == 0,
                "a warp must see every phase of its stages");
  static_assert(!T::kSharesTiles || T::kColumns == T::kConsumers * T::kHeldParts * T::kPartColumns);

  alignas(1024) std::byte keys[T::kStages][T::kTileBytes];
  std::byte queries[slab_panels(T::kOperand)][T::kQueryPanelBytes];
  float weights[T::kColumns];                              // At weight_index().
  uint32_t scales[T::kHasScales ? T::kStages : 1][kKeys];  // One fp32, or four e8m0.
  uint32_t query_scales[T::kCode == Code::kFp4 ? T::kColumns : 1];
  [[no_unique_address]] ::cuda::std::array<StageOutbox<T>, T::kHasOutboxes ? T::kStages : 0>
      outboxes;
  Mbarrier filled[T::kStages];
  Mbarrier drained[T::kStages];
  uint32_t section_costs[kWarp];
  bool present[T::kStages];
};

// A place in the ring of stages.
template <typename T>
struct Turn {
  int stage = 0;
  int phase = 0;

  __device__ __forceinline__ Turn after(uint32_t tiles) const {
    const uint32_t n = stage + tiles;
    return {static_cast<int>(n % T::kStages), static_cast<int>(phase + n / T::kStages)};
  }
  // By no more than the ring's length.
  __device__ __forceinline__ void advance(int tiles) {
    stage += tiles;
    if (stage < T::kStages) return;
    stage -= T::kStages;
    ++phase;
  }
};

// One for each panel of a key. fp4 keys are not swizzled, and need none.
template <typename T>
struct KeyMaps {
  CUtensorMap panels[slab_panels(T::kCode)];
};

}  // namespace ixa::cuda::index_scores::bulk
