// The bulk kernel's products and sink. Keys are the rows of a product and heads its columns, so
// ReLU and the sum over heads happen in the registers that receive the products.
#pragma once

#include "impl/ops/index_scores/cuda/bulk/queries.cuh"

namespace ixa::cuda::index_scores::bulk {

// For products of fp8, which are never infinite.
__device__ __forceinline__ float twice_relu(float x) { return x + fabsf(x); }

// With no branch, which the compiler would otherwise put around the work that leads to `score`.
template <DType kScore>
__device__ __forceinline__ void store_if(bool condition, std::byte* at, float score) {
  if constexpr (kScore == DType::kF32) {
    asm volatile(
        "{\n.reg .pred yes;\nsetp.ne.b32 yes, %2, 0;\n@yes st.global.f32 [%0], %1;\n}" ::"l"(at),
        "f"(score), "r"(int{condition})
        : "memory");
  } else {
    asm volatile(
        "{\n.reg .pred yes;\nsetp.ne.b32 yes, %2, 0;\n@yes st.global.b16 [%0], %1;\n}" ::"l"(at),
        "h"(to_bf16(score)), "r"(int{condition})
        : "memory");
  }
}

// A warpgroup, as it scores its share of a task's tiles into scores of kScore.
template <typename T, DType kScore>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(Shared<T>& shared, const IndexScoresParams& p,
                                      const Task& task)
      : shared_(shared), p_(p), task_(task) {}

  // `turn` is that of the task's first tile. Returns whether the lane found a key that is lost.
  __device__ __forceinline__ bool run(Turn<T> turn, int warp) {
    constexpr int kHeldRows = T::kHeldParts * T::kPartRows;
    const int warpgroup = warp / 4;
    // Either all consumers take tiles in turn, or some take every tile, each for rows of its own.
    const int sharers = T::kSharesTiles ? ceil_div(task_.rows, kHeldRows) : 1;
    if (sharers > 1 && warpgroup >= sharers) return false;
    const int first_row = sharers > 1 ? warpgroup * kHeldRows : 0;
    const Walk walk = {.turn = turn,
                       .first_tile = sharers > 1 ? 0 : warpgroup,
                       .step = sharers > 1 ? 1 : T::kConsumers,
                       .first_row = first_row,
                       .first_key = warp % 4 * kWarpKeys};
    arrivals_ = first_row == 0 ? T::kConsumers - sharers + 1 : 1;
    constexpr int kManyParts = T::kSharesTiles ? T::kHeldParts : kAllParts;
    const bool has_one_part = kManyParts == 1 || task_.rows - first_row <= T::kPartRows;
    if constexpr (T::kHasOutboxes) {
      has_one_part ? sum_tiles<1>(walk) : sum_tiles<kManyParts>(walk);
      return false;
    } else {
      return has_one_part ? score_tiles<1>(walk) : score_tiles<kManyParts>(walk);
    }
  }

 private:
  // The keys whose scores a lane stores: of its two, both if it has a row to itself.
  static constexpr int kLaneKeys = T::kRowLanes == 1 ? 2 : 1;
  static constexpr int kSteps = slab_bytes(T::kOperand) / 32;
  static constexpr bool kDecodes = T::kCode == Code::kFp4;
  static constexpr bool kTakesKeysLate = T::kStoresLate && !kDecodes;
  static constexpr int kAllParts = 0;

  struct Walk {
    Turn<T> turn;
    int first_tile;
    int step;
    int first_row;
    int first_key;  // The warp's, within a tile.
  };

  // What a lane needs to turn a part's products into scores.
  struct Part {
    float weights[T::kPartColumns / 4];
    int room;  // The columns of the lane's row, from its first key of tile 0 on.
  };

  // What the sums of the lane's keys in a tile are multiplied by, if the tile is present.
  struct Factors {
    float of_keys[kLaneKeys] = {};
    bool is_present = false;
  };

  // A part's sums, and all that it takes to store their scores.
  struct Sums {
    float2 of_keys = {};
    Factors factors;
    int start = 0;
    int room = 0;
    std::byte* score = nullptr;
  };

  // Within a part.
  static __device__ __forceinline__ int own_row() { return lane_id() % 4 / T::kRowLanes; }

  __device__ __forceinline__ void load_part(Part& part, int first_row, int own_key) const {
    load_weights(part.weights, shared_address(shared_.weights + first_row * T::kHeads));
    if constexpr (T::kCode == Code::kFp8) {
#pragma unroll
      for (int i = 0; i < T::kPartColumns / 4; ++i) {
        if (T::doubles(i)) part.weights[i] *= 0.5F;
      }
    }
    part.room = task_.length(first_row + own_row()) - own_key;
  }

  // kParts is the number of parts whose weights stay in registers, or kAllParts.
  template <int kParts>
  __device__ __forceinline__ bool score_tiles(Walk walk) {
    const int own_key = walk.first_key + (kLaneKeys == 1 ? dealt_key() : lane_id() / 4);
    const int first_start = task_.tile(walk.first_tile) * kKeys;
    const int start_step = walk.step * task_.tile_step * kKeys;
    std::byte* scores = score_address(p_, task_, walk.first_row + own_row(), first_start + own_key);
    settle(scores);
    const int64_t part_stride = T::kPartRows * p_.scores.stride[0];
    Part parts[larger(kParts, 1)];
#pragma unroll
    for (int i = 0; i < kParts; ++i)
      load_part(parts[i], walk.first_row + i * T::kPartRows, own_key);
    const int key_room = kDecodes ? task_.longest() - walk.first_key - dealt_key() : 0;
    bool is_lost = false;
    Turn<T> turn = walk.turn;
    turn.advance(walk.first_tile);
    const int end = task_.tile(task_.tiles) * kKeys;
#pragma unroll 1
    for (int start = first_start; start < end; start += start_step, turn.advance(walk.step)) {
      shared_.filled[turn.stage].wait(turn.phase);
      if constexpr (!kTakesKeysLate)
        is_lost |= take_keys(turn.stage, walk.first_key) && start < key_room;
      std::byte* score = scores;
      scores += start_step * size_of(kScore);
      if constexpr (kParts == kAllParts) {
#pragma unroll 1
        for (int row = 0; row < task_.rows; row += T::kPartRows, score += part_stride) {
          start_products(turn.stage, row);
          store_pending();
          load_part(parts[0], row, own_key);
          wait_for_products();
          finish(parts[0], start, score);
        }
      }
#pragma unroll
      for (int i = 0; i < kParts; ++i) {
        start_products(turn.stage, walk.first_row + i * T::kPartRows);
        // This wait passes at once. Without its branch, ptxas would store ahead of the start.
        if constexpr (kTakesKeysLate) shared_.filled[turn.stage].wait(turn.phase);
        store_pending();
        if (kTakesKeysLate && i == 0) take_keys(turn.stage, walk.first_key);
        wait_for_products();
        if (!kDecodes && i == kParts - 1) release(turn.stage);
        finish(parts[i], start, score + i * part_stride);
      }
    }
    store_pending();
    return is_lost;
  }

  // As score_tiles(), but the sums go to the stages' outboxes.
  template <int kParts>
  __device__ __forceinline__ void sum_tiles(Walk walk) {
    Part parts[kParts];
#pragma unroll
    for (int i = 0; i < kParts; ++i) load_part(parts[i], walk.first_row + i * T::kPartRows, 0);
    auto& sums = shared_.outboxes[0].sums;
    const uint32_t own_sums = unsplittable(shared_address(
        &sums[walk.first_row * T::kRowLanes + lane_id() % 4][walk.first_key / 2 + lane_id() / 4]));
    Turn<T> turn = walk.turn;
    turn.advance(walk.first_tile);
#pragma unroll 1
    for (int i = walk.first_tile; i < task_.tiles; i += walk.step, turn.advance(walk.step)) {
      shared_.filled[turn.stage].wait(turn.phase);
      const uint32_t to = own_sums + turn.stage * sizeof(StageOutbox<T>);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        start_products(turn.stage, walk.first_row + part * T::kPartRows);
        wait_for_products();
        *shared_pointer<float2>(to + part * 4 * sizeof sums[0]) = sum_strands(parts[part].weights);
      }
      release(turn.stage);
    }
  }

  // Of the tile from column `start`.
  __device__ __forceinline__ void finish(const Part& part, int start, std::byte* score) {
    pending_ = {sum_strands(part.weights), factors_, start, part.room, score};
    if constexpr (!T::kStoresLate) store_scores(pending_);
  }

  __device__ __forceinline__ void store_pending() const {
    if constexpr (T::kStoresLate) store_scores(pending_);
  }

  // By every lane, since racecheck follows a lane's accesses only through its own arrival.
  __device__ __forceinline__ void release(int stage) const {
    shared_.drained[stage].arrive(arrivals_);
  }

  // Reads what the lane needs of a stage. Returns whether the key at dealt_key() is lost.
  __device__ __forceinline__ bool take_keys(int stage, int first_key) {
    factors_.is_present = shared_.present[stage];
    RowFactor factor;
    if constexpr (kDecodes) {
      const Panels panel = {shared_address(shared_.keys[stage]) + first_key * line_bytes(T::kCode)};
      factor =
          Mxfp4AsE5m2::load(keys_, panel, shared_.scales[stage][first_key + dealt_key()], false);
      release(stage);
    }
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      if constexpr (T::kCode == Code::kFp8) {
        const int key = kLaneKeys == 1 ? dealt_key() : lane_id() / 4 + 8 * i;
        factors_.of_keys[i] = bits_as<float>(shared_.scales[stage][first_key + key]);
      } else {
        const bool is_own = kLaneKeys == 1 || !kDecodes;
        factors_.of_keys[i] = is_own ? factor.value : __shfl_sync(kAllLanes, factor.value, i, 4);
      }
    }
    return factor.is_lost && factors_.is_present;
  }

  // Of the part that starts at the task's `row`.
  __device__ __forceinline__ void start_products(int stage, int row) {
    const SharedOperand tile =
        SharedOperand::at(shared_address(shared_.keys)) + stage * T::kTileBytes;
    const SharedOperand queries =
        SharedOperand::at(shared_address(shared_.queries)) + row * T::kHeads * kPanelLine;
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const SharedOperand columns = queries + (step / 4 * T::kQueryPanelBytes + step % 4 * 32);
      const SharedOperand rows = tile + (step / 4 * kKeys * kPanelLine + step % 4 * 32);
      if constexpr (kDecodes) {
        wgmma_fp8<Fp8::kE5m2>(products_, keys_.words[0][step], columns, step > 0);
      } else if constexpr (T::kCode == Code::kFp8) {
        wgmma_fp8(products_, rows, columns, step > 0);
      } else {
        wgmma<DType::kBF16>(products_, rows, columns, step > 0);
      }
    }
    wgmma_commit();
  }

  __device__ __forceinline__ void wait_for_products() {
    wgmma_wait<0>();
    pin(products_);
  }

  // The sums of the lane's strands, for its two keys.
  __device__ __forceinline__ float2 sum_strands(const float* weights) const {
    int taken = 0;  // add_heads() takes two products for each weight in turn.
    const auto rectify = [&](float x) {
      return T::doubles(taken++ / 2) ? twice_relu(x) : at_least(x, 0);
    };
    float2 sums[T::kPartRows] = {};
#pragma unroll
    for (int i = 0; i < T::kPartRows; ++i) {
      add_heads<T::kHeads>(sums[i], products_ + i * T::kHeads / 2, weights + i * T::kHeads / 4,
                           rectify);
    }
#pragma unroll
    for (int step = 1; step < T::kPartRows; step *= 2) {
#pragma unroll
      for (int i = 0; i < T::kPartRows; i += 2 * step) {
        sums[i] = {sums[i].x + sums[i + step].x, sums[i].y + sums[i + step].y};
      }
    }
    return sums[0];
  }

  __device__ __forceinline__ static void store_scores(const Sums& part) {
    auto [sums, factors, start, room, score] = part;
    if constexpr (T::kRowLanes > 1) sums.x = sum_and_deal(sums.x, sums.y, 1);
    if constexpr (T::kRowLanes > 2) sums.x += __shfl_xor_sync(kAllLanes, sums.x, 2);
    const bool stores = T::kRowLanes <= 2 || lane_id() % 4 < 2;
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      const float value =
          factors.is_present ? (i == 0 ? sums.x : sums.y) * factors.of_keys[i] : -kInfinity;
      store_if<kScore>(stores && start + 8 * i < room, score + 8 * i * size_of(kScore), value);
    }
  }

  Shared<T>& shared_;
  const IndexScoresParams& p_;
  const Task& task_;
  Fragments<T::kOperand, 1> keys_;
  Factors factors_;
  Sums pending_;
  int arrivals_;  // Those of a lane make up for the consumers that skip the tile.
  float products_[T::kPartColumns / 2];
};

}  // namespace ixa::cuda::index_scores::bulk
