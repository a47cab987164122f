// index_scores on the tensor cores of any GPU, for up to 64 heads of up to 128 dims.
//
// A warp keeps one row's query in registers and takes keys 16 at a time from a ring of tiles that
// the block fills with asynchronous copies. A group of fewer rows than warps splits each tile.
#include "impl/cuda/ptx/copy.cuh"
#include "impl/cuda/ptx/mma.cuh"
#include "impl/cuda/runtime/launch.cuh"
#include "impl/cuda/tiles/fp8.cuh"
#include "impl/ops/index_scores/cuda/kernels.cuh"
#include "impl/ops/index_scores/cuda/schedule.cuh"

namespace ixa::cuda::index_scores {
namespace {

constexpr int kHeads = 64;
constexpr int kDims = 128;
constexpr int kWarps = 8;
constexpr int kWarpKeys = 16;
constexpr int kHeadsAtOnce = 32;
constexpr int kStages = 2;  // Large tiles save more in look-ups and barriers than depth would gain.
constexpr float kNan = __builtin_nanf("");

// A dot product may take its dims in any order, so a lane loads whole pieces of 16 dims, of keys
// and queries alike: pieces lane % 4 and lane % 4 + 4.
constexpr int kPieceDims = 16;
constexpr int kLanePairs = kDims / 4 / 2;

template <DType kKeys>
struct Tiling {
  static constexpr int kWarpShare = kWarp / size_of(kKeys);  // Of a tile's keys, which fill 32 KB.
  static constexpr int kTileKeys = kWarps * kWarpShare;
  static constexpr int kGroupRows = kWarps;
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kSetupCost = 2;

  // Rows are served in powers of two.
  static IXA_INLINE int cost_shift(int rows) { return (rows > 1) + (rows > 2) + (rows > 4); }
};

template <DType kKeys>
struct Ring {
  static constexpr int kPieceChunks = size_of(kKeys);  // Chunks are 16 bytes.
  static constexpr int kKeyChunks = kDims / kPieceDims * kPieceChunks;

  uint4 keys[kStages][Tiling<kKeys>::kTileKeys][kKeyChunks];
  float scales[kStages][Tiling<kKeys>::kTileKeys];
  KeyState states[kStages][Tiling<kKeys>::kTileKeys];
  uint32_t section_costs[kWarp];

  // Eight lanes read two keys at once, so odd keys move to the banks that even ones leave free.
  __device__ __forceinline__ uint4& chunk(int stage, int key, int i) {
    return keys[stage][key][i ^ (key % 2 * (kKeys == DType::kFp8 ? 4 : 1))];
  }
};

template <DType kMath>
constexpr float kWideningFactor = kMath == DType::kF16 ? widening_factor(Widening::kSoftware) : 1;

// The pairs (0, 1) and (2, 3) of four codes, kWideningFactor times too small.
template <DType kMath>
__device__ __forceinline__ uint2 widen(uint32_t codes) {
  if constexpr (kMath == DType::kF16) return widen_adjacent<Widening::kSoftware>(codes);
  // bf16's exponent bias is 120 more than fp8's.
  const auto to_bf16_pair = [](uint32_t spread) {
    const auto tiny = bits_as<__nv_bfloat162>(spread << 4 & 0x87f087f0);
    return bits_as<uint32_t>(__hmul2(tiny, __float2bfloat162_rn(0x1p120F)));
  };
  return {to_bf16_pair(spread_codes<0, 1>(codes)), to_bf16_pair(spread_codes<2, 3>(codes))};
}

// A lane's share of one key or head, as pairs of kMath. chunk_at(i) gives the row's i-th 16 bytes.
template <DType kStored, DType kMath, typename ChunkAt>
__device__ __forceinline__ void load_pieces(uint32_t (&pairs)[kLanePairs], NanWatch& watch,
                                            ChunkAt chunk_at) {
  constexpr int kPieceChunks = size_of(kStored);
#pragma unroll
  for (int i = 0; i < 2 * kPieceChunks; ++i) {
    const int piece = i / kPieceChunks * 4 + lane_id() % 4;
    const uint4 chunk = chunk_at(piece * kPieceChunks + i % kPieceChunks);
    const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if constexpr (kStored == DType::kFp8) {
        watch.see(words[j]);
        const uint2 widened = widen<kMath>(words[j]);
        pairs[8 * i + 2 * j] = widened.x;
        pairs[8 * i + 2 * j + 1] = widened.y;
      } else {
        pairs[4 * i + j] = words[j];
      }
    }
  }
}

// One row, as the tensor cores' second operand. Heads and dims that it lacks are zeros.
template <DType kMath>
struct Query {
  uint32_t pairs[kHeads / 8][kLanePairs];
  float weights[kHeads / 4];
  NanWatch watch;

  template <DType kStored>
  __device__ __forceinline__ void load(const IndexScoresParams& p, int row) {
    const int chunks = p.dim / kPieceDims * size_of(kStored);
#pragma unroll
    for (int i = 0; i < kHeads / 8; ++i) {
      const int head = 8 * i + lane_id() / 4;
      const auto* source = reinterpret_cast<const uint4*>(p.query.row(row, head));
      load_pieces<kStored, kMath>(pairs[i], watch, [&](int chunk) {
        return head < p.heads && chunk < chunks ? source[chunk] : uint4{};
      });
    }
    watch.carries = __reduce_or_sync(kAllLanes, watch.carries);  // Any head spoils the row.
  }

  __device__ __forceinline__ void load_weights(const IndexScoresParams& p, int row) {
#pragma unroll
    for (int first = 0; first < kHeads; first += kWarp) {
      const int head = first + lane_id();
      const float weight = head < p.heads ? p.weights.row(row)[head] : 0;
#pragma unroll
      for (int i = 0; i < kWarp / 4; ++i) {
        weights[first / 4 + i] = __shfl_sync(kAllLanes, weight, weighted_head(i));
      }
    }
  }
};

// Copies a task's tiles into the ring, each warp its share. It looks pages up a tile ahead.
template <DType kKeys>
class KeyLoader {
 public:
  __device__ __forceinline__ KeyLoader(const IndexScoresParams& p, const Task& task)
      : p_(p), task_(task), longest_(task.longest()), tile_(task.first_tile), page_(look_up()) {}

  __device__ __forceinline__ void load_next(Ring<kKeys>& ring) {
    if (tile_ < task_.tile(task_.tiles)) {
      const KeyPlace place = place_of(p_, task_.origin, position(), page_.value());
      const int stage = tile_ % kStages;
      ++tile_;
      page_ = look_up();
      copy_keys(ring, stage, place);
    }
    commit_copies();
  }

 private:
  static constexpr int kShare = Tiling<kKeys>::kWarpShare;

  static __device__ __forceinline__ int first_key() { return threadIdx.x / kWarp * kShare; }
  static __device__ __forceinline__ int own_key() { return first_key() + lane_id() % kShare; }
  __device__ __forceinline__ int position() const {
    return tile_ * Tiling<kKeys>::kTileKeys + own_key();
  }

  __device__ __forceinline__ FetchedInt look_up() const {
    return position() < longest_ ? page_of(p_, task_.origin, position()) : FetchedInt{-1};
  }

  __device__ __forceinline__ void copy_keys(Ring<kKeys>& ring, int stage, const KeyPlace& place) {
    constexpr int kChunks = Ring<kKeys>::kKeyChunks;
    const bool present = place.state == KeyState::kPresent;
    const int chunk = lane_id() % kChunks;
    const bool in_dims = chunk < p_.dim / kPieceDims * Ring<kKeys>::kPieceChunks;
    const auto own_address = present ? reinterpret_cast<uintptr_t>(place.elements) : 0;
#pragma unroll
    for (int i = 0; i < kShare; i += kWarp / kChunks) {
      const int key = i + lane_id() / kChunks;
      const auto* source = reinterpret_cast<const uint4*>(__shfl_sync(kAllLanes, own_address, key));
      if (source != nullptr && in_dims) {
        copy16_async(shared_address(&ring.chunk(stage, first_key() + key, chunk)), source + chunk);
      }
    }
    if (lane_id() >= kShare) return;
    ring.states[stage][own_key()] = place.state;
    if (present && p_.has_score_scales()) {
      copy4_async(shared_address(&ring.scales[stage][own_key()]), place.scale);
    } else {
      ring.scales[stage][own_key()] = 1;
    }
  }

  const IndexScoresParams& p_;
  const Task& task_;
  int longest_;
  int tile_;
  FetchedInt page_;
};

// The sum over heads for key first_key + dealt_key() of a stage.
template <DType kKeys, DType kMath>
__device__ __forceinline__ float sum_heads(Ring<kKeys>& ring, int stage, int first_key,
                                           const Query<kMath>& query, int heads) {
  uint32_t keys[2][kLanePairs];
  NanWatch watches[2] = {query.watch, query.watch};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int key = first_key + 8 * i + lane_id() / 4;
    load_pieces<kKeys, kMath>(keys[i], watches[i],
                              [&](int chunk) { return ring.chunk(stage, key, chunk); });
  }
  float2 sums = {watches[0].any() ? kNan : 0, watches[1].any() ? kNan : 0};
#pragma unroll
  for (int first = 0; first < kHeads; first += kHeadsAtOnce) {
    if (first > 0 && first >= heads) break;
    float products[kHeadsAtOnce / 8][4] = {};
#pragma unroll
    for (int d = 0; d < kLanePairs; d += 2) {
      const uint32_t a[] = {keys[0][d], keys[1][d], keys[0][d + 1], keys[1][d + 1]};
#pragma unroll
      for (int i = 0; i < kHeadsAtOnce / 8; ++i) {
        const uint32_t* b = query.pairs[first / 8 + i];
        mma<kMath>(products[i], a, b[d], b[d + 1]);
      }
    }
    add_heads<kHeadsAtOnce>(sums, products[0], query.weights + first / 4,
                            [](float x) { return at_least(x, 0); });
  }
  const float half = sum_and_deal(sums.x, sums.y, 1);
  return half + __shfl_xor_sync(kAllLanes, half, 2);
}

template <DType kKeys, DType kMath>
__device__ __forceinline__ void score_task(Ring<kKeys>& ring, const IndexScoresParams& p,
                                           const Faults& faults, const Task& task) {
  KeyLoader<kKeys> loader(p, task);
  __syncthreads();
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) loader.load_next(ring);

  // The warps of one row take equal spans of each tile.
  const int warp = warp_id();
  const int shift = Tiling<kKeys>::cost_shift(task.rows);
  const int row_in_task = warp % (1 << shift);
  const int span_keys = Tiling<kKeys>::kWarpShare << shift;
  const int span_start = (warp >> shift) * span_keys;
  const int length = task.length(row_in_task);
  const int row = task.first_row + smaller(row_in_task, task.rows - 1);

  Query<kMath> query;
  float gain = kKeys == DType::kFp8 ? kWideningFactor<kMath> : 1;
  if (kKeys == DType::kFp8 && kMath == DType::kF16 && p.query.dtype == DType::kFp8) {
    query.template load<DType::kFp8>(p, row);
    gain *= kWideningFactor<kMath>;
  } else {
    query.template load<kMath>(p, row);
  }
  query.load_weights(p, row);
  float* scores = first_score(p, task, row);

  for (int tile = task.first_tile; tile < task.tile(task.tiles); ++tile) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    loader.load_next(ring);
    const int stage = tile % kStages;
    const int tile_start = tile * Tiling<kKeys>::kTileKeys;
    const int span_end = smaller(span_start + span_keys, length - tile_start);
#pragma unroll 1
    for (int first_key = span_start; first_key < span_end; first_key += kWarpKeys) {
      const float sum = sum_heads(ring, stage, first_key, query, p.heads) * gain;
      const int key = first_key + dealt_key();
      if (key >= span_end || lane_id() % 4 >= 2) continue;
      const KeyState state = ring.states[stage][key];
      scores[tile_start + key] = state == KeyState::kPresent ? sum * ring.scales[stage][key]
                                                             : missing_score(state, faults, row);
    }
  }
}

template <DType kKeys, DType kMath>
__global__ void __launch_bounds__(Tiling<kKeys>::kThreads, 1)
    mma_scores(const __grid_constant__ IndexScoresParams p, const __grid_constant__ Faults faults,
               const __grid_constant__ Plan plan) {
  static_assert(sizeof(Ring<kKeys>) <= kSm80SharedBytes);
  extern __shared__ uint4 shared[];
  auto& ring = *reinterpret_cast<Ring<kKeys>*>(shared);
  if (p.dim < kDims) {  // Copies never touch the dims that keys lack.
    for (int i = threadIdx.x; i < sizeof ring.keys / sizeof(uint4); i += Tiling<kKeys>::kThreads) {
      shared[i] = {};
    }
  }
  wait_for_inputs();
  release_dependents();
  Schedule<Tiling<kKeys>> schedule(p, faults, plan);
  schedule.start(ring.section_costs);
  for (Task task; schedule.next(task);) score_task<kKeys, kMath>(ring, p, faults, task);
}

template <DType kKeys, DType kMath>
void launch_scores(const Call& call, const IndexScoresParams& p) {
  const LaunchShape shape = {Schedule<Tiling<kKeys>>::blocks(call.device, p),
                             Tiling<kKeys>::kThreads, sizeof(Ring<kKeys>)};
  launch<mma_scores<kKeys, kMath>>(call, shape, p, call.faults, Plan{Windows::of(p), {}});
}

}  // namespace

bool suits_mma_scores(const Device& /*device*/, const IndexScoresParams& p) {
  return !p.is_mx() && p.relu && p.scores.dtype == DType::kF32 && p.query.dtype != DType::kF32 &&
         p.heads <= kHeads && p.dim <= kDims && p.dim % kPieceDims == 0 && p.query.aligned(16) &&
         p.cache.aligned(16) && p.keys.aligned(16) && Schedule<Tiling<DType::kF16>>::fits(p);
}

void run_mma_scores(const Call& call, const IndexScoresParams& p) {
  using enum DType;
  if (p.key_format.code == Code::kFp8) {
    return p.query.dtype == kBF16 ? launch_scores<kFp8, kBF16>(call, p)
                                  : launch_scores<kFp8, kF16>(call, p);
  }
  p.query.dtype == kBF16 ? launch_scores<kBF16, kBF16>(call, p)
                         : launch_scores<kF16, kF16>(call, p);
}

}  // namespace ixa::cuda::index_scores
