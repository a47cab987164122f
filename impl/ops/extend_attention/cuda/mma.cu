// extend_attention on mma.sync. Every warp loads and multiplies:
//
//   for each item: copy Q and the first K
//     for each tile of keys:
//       wait for K; barrier A; start copying V and the next K
//       P = softmax(Q K^T)
//       wait for V; barrier B; O += P V
//     write O
//
//   Barrier  Publishes        Frees
//   A        K and its notes  V, and the other stage of K
//   B        V
#include "impl/cuda/attention/panel_products.cuh"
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
  using Queries = PanelTile<kRows, kDim>;
  using Keys = PanelTile<kKeys, kDim>;
  using Values = PanelTile<kKeys, kValueDim>;
};

// All at once, which frees half of the products' registers for loading values ahead.
template <DType kType, typename S>
__device__ __forceinline__ void weigh(LazySoftmax (&softmax)[S::kSlabs],
                                      const float (&products)[S::kSlabs][S::kKeys / 2],
                                      float factor, panels::Weights<S>& weights) {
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

// The plain and unmasked tiles that a plain one follows, which are most of a prefill's. The tensor
// cores idle while a tile's copies are started, so these tiles skip every other question.
struct alignas(16) QuickTiles {
  const std::byte* next_keys;  // Where tile 1 would lie among the new tokens.
  const std::byte* values;     // Where tile 0 would.
  Interval tiles;

  __device__ __forceinline__ static QuickTiles of(const ExtendAttentionParams& p, const Plan& plan,
                                                  const Item& item) {
    const int64_t row = item.request.first_row + item.first_tile_key;
    return {p.key.row(row + plan.tiling.keys, item.kv_head),
            p.value.row(row, item.kv_head),
            {max(item.plain.begin, item.unmasked.begin),
             min(min(item.plain.end, item.key_tiles) - 1, item.unmasked.end)}};
  }
};

// Kept in shared memory, to leave the registers to the sums.
template <int kKeys>
struct Bookkeeping {
  Item item;
  QuickTiles quick;
  KeyNotes notes[2];
  int2 slots[kKeys];  // The token table's entries for the next tile of keys.
};

// Returns whether this thread's sums are finite.
template <DType kType, typename S>
__device__ __forceinline__ bool attend(const ExtendAttentionParams& p, const Plan& plan,
                                       const LogitRule& rule, const Faults& faults,
                                       Bookkeeping<S::kKeys>& books) {
  using Keys = typename S::Keys;
  using Values = typename S::Values;
  extern __shared__ __align__(kPanelRowBytes) std::byte tiles[];
  const Item& item = books.item;
  const uint32_t queries = shared_address(tiles);
  const uint32_t values = queries + S::Queries::kBytes;
  const auto keys = [&](int stage) { return values + Values::kBytes + stage * Keys::kBytes; };
  const int warp = warp_id();
  const int first_row = warp / S::kValueParts * 16 * S::kSlabs;
  const int first_column = warp % S::kValueParts * S::kColumns;
  const bool has_rows = S::kSlabs > 1 || first_row < warp_uniform(item.rows);
  // The largest accumulators leave no registers for the item's bounds, nor for the bit mask's words
  // during the key product.
  constexpr bool kHasRoom = S::kSlabs * (S::kColumns + S::kKeys) / 2 < 192;
  const std::conditional_t<kHasRoom, Item, const Item&> bounds = item;

  const KeyLoader<S::kKeys> loader = {p, item, warp, plan.aligned};
  int place = -1;
  // With `follows`, the tile before this one has fetched its slots.
  const auto copy_keys = [&](int stage, int tile, bool follows) {
    const int first_key = bounds.first_tile_key + tile * S::kKeys;
    if (tile >= bounds.key_tiles) return;
    if (bounds.plain.holds(tile)) {
      return loader.template copy_plain<Keys>(keys(stage), p.key, first_key, p.dim);
    }
    int2& slot = books.slots[loader.own_key(0)];
    const FetchedInt fetched = follows ? FetchedInt{slot.x, slot.y, item.request.slots.wide}
                                       : loader.fetch_slot(first_key);
    place = loader.locate(first_key, fetched, faults, 0, books.notes[stage]);
    __syncwarp();
    loader.copy_slot(first_key + S::kKeys, slot);
    loader.template copy<Keys>(keys(stage), p.key_cache, p.key, first_key, place, p.dim);
  };
  TileWalk<S::kKeys> walk(plan, item);
  copy_keys(0, 0, false);
  if (bounds.key_tiles > 0)
    copy_queries<typename S::Queries>(p, plan, item, queries, warp, plan.aligned);

  LazySoftmax softmax[S::kSlabs];
  float sums[S::kSlabs][S::kColumns / 2] = {};
  for (int tile = 0, stage = 0; tile < bounds.key_tiles; stage ^= 1) {
    const int first_key = bounds.first_tile_key + tile * S::kKeys;
    const int next = plan.mask ? warp_uniform(walk.after(tile)) : tile + 1;
    MaskWords<S::kKeys> words[S::kSlabs];
    const auto fetch_words = [&] {
#pragma unroll
      for (int slab = 0; slab < S::kSlabs; ++slab) {
        words[slab].fetch(plan, item, first_row + 16 * slab, tile);
      }
    };
    if (kHasRoom) fetch_words();
    const QuickTiles quick = books.quick;
    const bool is_quick = quick.tiles.holds(tile);
    wait_for_all_copies();
    __syncthreads();
    if (is_quick) [[likely]] {
      const unsigned offset = tile * S::kKeys;
      loader.template copy_rows<Values>(values, quick.values, offset, p.value, p.value_dim);
      commit_copies();
      loader.template copy_rows<Keys>(keys(stage ^ 1), quick.next_keys, offset, p.key, p.dim);
    } else {
      if (bounds.plain.holds(tile)) {
        loader.template copy_plain<Values>(values, p.value, first_key, p.value_dim);
      } else {
        loader.template copy<Values>(values, p.value_cache, p.value, first_key, place, p.value_dim);
      }
      commit_copies();
      copy_keys(stage ^ 1, next, next == tile + 1);
    }
    commit_copies();

    panels::Weights<S> weights;
    if (has_rows) {
      float products[S::kSlabs][S::kKeys / 2];
      panels::multiply_keys<kType, S>(queries + first_row * kPanelRowBytes, keys(stage), products);
      const KeyNotes& notes = books.notes[stage];
      const bool masked =
          !is_quick && (bounds.plain.holds(tile)
                            ? !bounds.unmasked.holds(tile)
                            : __any_sync(kAllLanes, (notes.flags() & KeyNotes::kMasked) != 0));
      if (rule.reshapes || masked) {
        if (!kHasRoom) fetch_words();
#pragma unroll
        for (int slab = 0; slab < S::kSlabs; ++slab) {
          rule.reshape(products[slab]);
          if (!masked) continue;
          const auto present = [&](int run) {
            return bounds.plain.holds(tile) ? KeyLoader<S::kKeys>::kAllPresent : notes.present[run];
          };
          hide(products[slab], plan.mask
                                   ? words[slab].visible(item, tile)
                                   : visible_by_rules<S::kKeys>(p, plan, item, present,
                                                                first_row + 16 * slab, first_key));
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
    if (!is_quick && bounds.careful && !item.even.covers(first_key, S::kKeys))
      loader.template scrub<kType, Values>(plan, values);
    __syncthreads();
    if (has_rows) {
      panels::multiply_values<kType, S>(
          weights, values + first_column / kPanelColumns * Values::kPanelBytes, sums);
    }
    tile = next;
  }

#pragma unroll
  for (int slab = 0; slab < S::kSlabs; ++slab) {
    store_results<kType>(p, plan, item, first_row + 16 * slab, first_column, softmax[slab],
                         sums[slab], plan.aligned);
  }
  return values_were_finite(sums[0]);
}

template <DType kType, typename S>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    extend_mma(const __grid_constant__ ExtendAttentionParams p, const __grid_constant__ Plan plan,
               const LogitRule rule, const Faults faults) {
  __shared__ Bookkeeping<S::kKeys> books;
  touch_parameters(p, plan);
  wait_for_inputs();
  release_dependents();
  for (int64_t index = blockIdx.x; index < plan.totals->items; index = claim_item_together(plan)) {
    if (warp_id() == 0) publish_item(p, plan, index, books.item);
    if (threadIdx.x == 0) books.quick = QuickTiles::of(p, plan, books.item);
    __syncthreads();
    for (;;) {
      const bool thin = S::kSlabs > 1 && __all_sync(kAllLanes, books.item.rows <= S::Thin::kRows);
      const bool finite = thin ? attend<kType, typename S::Thin>(p, plan, rule, faults, books)
                               : attend<kType, S>(p, plan, rule, faults, books);
      if (__syncthreads_or(!finite && !books.item.careful) == 0) break;
      if (threadIdx.x == 0) {
        books.item.make_careful();
        books.quick.tiles = {0, 0};
      }
      __syncthreads();
    }
  }
}

template <DType kType, typename S>
struct Kernel {
  static constexpr int kSharedBytes = S::Queries::kBytes + 2 * S::Keys::kBytes + S::Values::kBytes;

  static void enqueue(const Call& call, const ExtendAttentionParams& p, const Plan& plan) {
    launch<extend_mma<kType, S>>(call, {plan_blocks(p, plan.tiling), kThreads, kSharedBytes}, p,
                                 plan, LogitRule::of(p), call.faults);
  }
};

}  // namespace

// Each fits 99 KB of shared memory, and all but the last fit twice in an A100's.
ExtendKernel mma_extend_kernel(const Device& device, const ExtendAttentionParams& p) {
  return kernel_among<Kernel, kBlocksPerMultiprocessor, Shape<64, 64, 64, 2>,
                      Shape<128, 128, 64, 2>, Shape<192, 128, 32, 2>, Shape<256, 256, 32, 1>,
                      Shape<576, 512, 16, 1, 2>>(device, p);
}

}  // namespace ixa::cuda::extend_attention
