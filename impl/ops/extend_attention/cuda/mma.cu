// extend_attention on sm_80's tensor cores. Every warp loads and multiplies: while a tile of keys
// becomes weights, its values and the next keys are on their way.
#include "impl/cuda/runtime/launch.cuh"
#include "impl/ops/extend_attention/cuda/fragments.cuh"
#include "impl/ops/extend_attention/cuda/kernels.cuh"

namespace ixa::cuda::extend_attention {
namespace {

constexpr int kThreads = kLoadWarps * kWarp;
constexpr int kBlocksPerMultiprocessor = 2;

// A warp has kSlabs slabs of 16 rows; two halve its reads of keys and values, if their sums fit its
// registers. If even one does not, kValueParts warps share a slab, each with part of the columns.
template <int kDimension, int kValueDimension, int kKeyCount, int kSlabCount, int kParts = 1>
struct Shape {
  static constexpr int kDim = kDimension;
  static constexpr int kValueDim = kValueDimension;
  static constexpr int kKeys = kKeyCount;
  static constexpr int kSlabs = kSlabCount;
  static constexpr int kValueParts = kParts;
  static constexpr int kColumns = kValueDim / kValueParts;
  static constexpr int kRows = 16 * kSlabs * kLoadWarps / kValueParts;
  using Thin = Shape<kDim, kValueDim, kKeys, 1, kValueParts>;  // Gives a row the same bytes.
  using Queries = Tile<kRows, kDim>;
  using Keys = Tile<kKeys, kDim>;
  using Values = Tile<kKeys, kValueDim>;
};

// The address of a lane's row for load_matrices, `step` times 16 columns after `first`'s.
template <typename T>
__device__ __forceinline__ uint32_t step_right(uint32_t first, int step) {
  return (first ^ step % 4 * 32) + step / 4 * T::kPanelBytes;
}

constexpr int kSlabBytes = 16 * kPanelRowBytes;

// Adds a * b to columns 16i..16i + 15 of a slab.
template <DType kType, int kCount>
__device__ __forceinline__ void mma_pair(float (&slab)[kCount], int i, const uint32_t (&a)[4],
                                         const uint32_t (&b)[4]) {
  mma<kType>(reinterpret_cast<float(&)[4]>(slab[8 * i]), a, b[0], b[1]);
  mma<kType>(reinterpret_cast<float(&)[4]>(slab[8 * i + 4]), a, b[2], b[3]);
}

template <DType kType, typename S>
__device__ __forceinline__ void multiply_keys(uint32_t queries, uint32_t keys,
                                              float (&products)[S::kSlabs][S::kKeys / 2]) {
  memset(products, 0, sizeof products);
  const int lane = fresh_lane_id();
  queries += swizzled(lane % 16, lane / 16);
  keys += swizzled(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
  for (int step = 0; step < S::kDim / 16; ++step) {
    uint32_t q[S::kSlabs][4];
#pragma unroll
    for (int slab = 0; slab < S::kSlabs; ++slab) {
      load_matrices(q[slab], step_right<typename S::Queries>(queries, step) + slab * kSlabBytes);
    }
#pragma unroll
    for (int i = 0; i < S::kKeys / 16; ++i) {
      uint32_t k[4];
      load_matrices(k, step_right<typename S::Keys>(keys, step) + i * kSlabBytes);
#pragma unroll
      for (int slab = 0; slab < S::kSlabs; ++slab) mma_pair<kType>(products[slab], i, q[slab], k);
    }
  }
}

template <typename S>
using Weights = uint32_t[S::kKeys / 16][S::kSlabs][4];

// All at once, which frees half of the products' registers for loading values ahead.
template <DType kType, typename S>
__device__ __forceinline__ void weigh(LazySoftmax (&softmax)[S::kSlabs],
                                      const float (&products)[S::kSlabs][S::kKeys / 2],
                                      float factor, Weights<S>& weights) {
#pragma unroll
  for (int i = 0; i < S::kKeys / 16; ++i) {
#pragma unroll
    for (int slab = 0; slab < S::kSlabs; ++slab) {
      softmax[slab].template weigh<kType>(products[slab], factor, i, weights[i][slab]);
    }
  }
  // Or the additions would be put off, holding every weight.
  for (LazySoftmax& one : softmax) asm volatile("" : "+f"(one.sum[0]), "+f"(one.sum[1]));
}

template <DType kType, typename S>
__device__ __forceinline__ void multiply_values(const Weights<S>& weights, uint32_t values,
                                                float (&sums)[S::kSlabs][S::kColumns / 2]) {
  const int lane = fresh_lane_id();
  values += swizzled(lane % 16, lane / 16);
#pragma unroll
  for (int i = 0; i < S::kKeys / 16; ++i) {
#pragma unroll
    for (int step = 0; step < S::kColumns / 16; ++step) {
      uint32_t v[4];
      load_matrices_transposed(v, step_right<typename S::Values>(values, step) + i * kSlabBytes);
#pragma unroll
      for (int slab = 0; slab < S::kSlabs; ++slab) {
        mma_pair<kType>(sums[slab], step, weights[i][slab], v);
      }
    }
  }
}

// Kept in shared memory, to leave the registers to the sums.
template <int kKeys>
struct Bookkeeping {
  Item item;
  KeyNotes notes[2];
  int2 slots[kKeys];  // The token table's entries for the next tile of keys.
};

template <DType kType, typename S>
__device__ __forceinline__ void attend(const ExtendAttentionParams& p, const Plan& plan,
                                       const LogitRule& rule, const Faults& faults,
                                       Bookkeeping<S::kKeys>& books) {
  using Keys = typename S::Keys;
  using Values = typename S::Values;
  extern __shared__ __align__(kPanelRowBytes) std::byte tiles[];
  const Item& item = books.item;
  const uint32_t queries = shared_address(tiles);
  const uint32_t values = queries + S::Queries::kBytes;
  const auto keys = [&](int tile) { return values + Values::kBytes + tile % 2 * Keys::kBytes; };
  const int warp = warp_id();
  const int first_row = warp / S::kValueParts * 16 * S::kSlabs;
  const int first_column = warp % S::kValueParts * S::kColumns;
  const bool has_rows = S::kSlabs > 1 || first_row < item.rows;

  const KeyLoader<S::kKeys> loader = {p, item, warp};
  int place = -1;
  const auto copy_keys = [&](int tile, int first_key) {
    if (item.plain.covers(first_key, S::kKeys)) {
      loader.template copy_plain<Keys>(keys(tile), p.key, first_key);
    } else if (tile < item.key_tiles) {
      int2& slot = books.slots[loader.own_key(0)];
      const FetchedInt fetched = tile == 0 ? loader.fetch_slot(first_key)
                                           : FetchedInt{slot.x, slot.y, item.request.slots.wide};
      place = loader.locate(first_key, fetched, faults, books.notes[tile % 2]);
      __syncwarp();
      loader.copy_slot(first_key + S::kKeys, slot);
      loader.template copy<Keys>(keys(tile), p.key_cache, p.key, first_key, place);
    }
    commit_copies();
  };
  copy_keys(0, item.first_tile_key);
  if (item.key_tiles > 0) copy_queries<typename S::Queries>(p, plan, item, queries, warp);

  LazySoftmax softmax[S::kSlabs];
  float sums[S::kSlabs][S::kColumns / 2] = {};
  for (int tile = 0; tile < item.key_tiles; ++tile) {
    const int first_key = item.first_tile_key + tile * S::kKeys;
    const bool plain = item.plain.covers(first_key, S::kKeys);
    wait_for_all_copies();
    __syncthreads();
    if (plain) {
      loader.template copy_plain<Values>(values, p.value, first_key);
    } else {
      loader.template copy<Values>(values, p.value_cache, p.value, first_key, place);
    }
    commit_copies();
    copy_keys(tile + 1, first_key + S::kKeys);

    Weights<S> weights;
    if (has_rows) {
      float products[S::kSlabs][S::kKeys / 2];
      multiply_keys<kType, S>(queries + first_row * kPanelRowBytes, keys(tile), products);
      const bool masked = !plain && __any_sync(kAllLanes, books.notes[tile % 2].any_masked());
      if (rule.reshapes || masked) {
#pragma unroll
        for (int slab = 0; slab < S::kSlabs; ++slab) {
          rule.reshape(products[slab]);
          if (!masked) continue;
          mask_products(p, plan, item, books.notes[tile % 2].present, first_row + 16 * slab,
                        first_key, products[slab]);
        }
      }
#pragma unroll
      for (int slab = 0; slab < S::kSlabs; ++slab) {
        softmax[slab].admit(products[slab], rule.factor,
                            [&](const auto& decay) { scale_rows(sums[slab], decay); });
      }
      weigh<kType, S>(softmax, products, rule.factor, weights);
    }

    wait_for_copies<1>();
    if (!item.even.covers(first_key, S::kKeys)) loader.template scrub<kType, Values>(plan, values);
    __syncthreads();
    if (has_rows) {
      multiply_values<kType, S>(weights,
                                values + first_column / kPanelColumns * Values::kPanelBytes, sums);
    }
  }

#pragma unroll
  for (int slab = 0; slab < S::kSlabs; ++slab) {
    store_results<kType>(p, plan, item, first_row + 16 * slab, first_column, softmax[slab],
                         sums[slab]);
  }
}

template <DType kType, typename S>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    extend_mma(const __grid_constant__ ExtendAttentionParams p, const __grid_constant__ Plan plan,
               const LogitRule rule, const Faults faults) {
  __shared__ Bookkeeping<S::kKeys> books;
  wait_for_inputs();
  release_dependents();
  for (int64_t index = blockIdx.x; index < plan.totals->items; index = claim_item_together(plan)) {
    if (warp_id() == 0) publish_item(p, plan, index, books.item);
    __syncthreads();
    if (S::kSlabs > 1 && __all_sync(kAllLanes, books.item.rows <= S::Thin::kRows)) {
      attend<kType, typename S::Thin>(p, plan, rule, faults, books);
    } else {
      attend<kType, S>(p, plan, rule, faults, books);
    }
  }
}

template <DType kType, typename S>
struct Kernel {
  static void enqueue(const Call& call, const ExtendAttentionParams& p, const Plan& plan) {
    constexpr int kSharedBytes = S::Queries::kBytes + 2 * S::Keys::kBytes + S::Values::kBytes;
    launch<extend_mma<kType, S>>(call, {plan_blocks(p, plan.tiling), kThreads, kSharedBytes}, p,
                                 plan, LogitRule::of(p), call.faults);
  }
};

}  // namespace

// All but the last fit twice in an A100's shared memory.
ExtendKernel mma_extend_kernel(const Device& device, const ExtendAttentionParams& p) {
  return kernel_among<Kernel, kBlocksPerMultiprocessor, Shape<64, 64, 64, 2>,
                      Shape<128, 128, 64, 2>, Shape<192, 128, 32, 2>, Shape<256, 256, 32, 1>,
                      Shape<576, 512, 16, 1, 2>>(device, p);
}

}  // namespace ixa::cuda::extend_attention
