// What the two kernels for 64 heads share. In both, four scoring warps each hold Q for 16 heads in
// registers and turn tiles of keys into weights, P. Eight value warps hold O, and fill the tiles.
#pragma once

#include "impl/ops/sparse_attention/cuda/results.cuh"
#include "impl/ops/sparse_attention/cuda/share.cuh"

namespace ixa::cuda::sparse_attention::heads64 {

inline constexpr int kHeads = 64;
inline constexpr int kScoreWarps = kHeads / 16;
inline constexpr int kScoreThreads = kScoreWarps * kWarp;  // The block's first.
inline constexpr int kValueWarps = 8;
inline constexpr int kValueThreads = kValueWarps * kWarp;
inline constexpr int kThreads = kScoreThreads + kValueThreads;

__device__ __forceinline__ int first_head() { return static_cast<int>(blockIdx.x) * kHeads; }

// Where four warps hold 16 heads each: the block's head in a lane's half of an accumulator.
__device__ __forceinline__ int local_head(int half) {
  return thread_id() % kScoreThreads / kWarp * 16 + 8 * half + lane_id() / 4;
}

// A segment's tiles up to the last that holds anything but padding. In shared memory.
struct TileCount {
  int by_warp[kScoreWarps];

  // The sign of the thread's entry among a segment's last, for find().
  template <int kKeys>
  __device__ __forceinline__ static int fetch_last(const KeyTiles<kKeys>& tiles) {
    return tiles.fetch_sign(max(tiles.end - 1 - static_cast<int>(thread_id()), tiles.first_column));
  }

  // By the scoring warps, for which it is barrier `number`. Most segments end in a key, and only
  // the others are searched.
  template <int kKeys>
  __device__ __forceinline__ void find(KeyTiles<kKeys> tiles, int last_sign, int number) {
    const int column = max(tiles.end - 1 - static_cast<int>(thread_id()), tiles.first_column);
    tiles.read_lengths();
    const bool found = last_sign >= 0 && tiles.counts(column);
    publish(tiles, found ? column : -1);
    if (barrier_any(number, kScoreThreads, found)) return;
    publish(tiles, search(tiles));
    barrier_sync(number, kScoreThreads);
  }

  // The same with no barrier. A warp may search although another has found the last key.
  template <int kKeys>
  __device__ __forceinline__ void find(KeyTiles<kKeys> tiles, int last_sign) {
    const int column = max(tiles.end - 1 - static_cast<int>(thread_id()), tiles.first_column);
    tiles.read_lengths();
    const bool found = last_sign >= 0 && tiles.counts(column);
    publish(tiles, __any_sync(kAllLanes, found) ? (found ? column : -1) : search(tiles));
  }

  // After a barrier.
  __device__ __forceinline__ int get() const {
    return __reduce_max_sync(kAllLanes, by_warp[lane_id() % kScoreWarps]);
  }

 private:
  // `last` is the last column in which this thread found a key, or -1.
  template <int kKeys>
  __device__ __forceinline__ void publish(const KeyTiles<kKeys>& tiles, int last) {
    const int count =
        __reduce_max_sync(kAllLanes, last < 0 ? 0 : (last - tiles.first_column) / kKeys + 1);
    if (lane_id() == 0) by_warp[thread_id() / kWarp] = count;
  }

  template <int kKeys>
  __device__ __forceinline__ static int search(const KeyTiles<kKeys>& tiles) {
    constexpr int kInFlight = 16;
    int last = -1;
#pragma unroll 1
    for (int begin = tiles.first_column; begin < tiles.end;) {
      const TiledPool& pool = tiles.pool_at(begin);
      const std::byte* signs_at =
          offset_by(pool.list, tiles.row, pool.list_stride) + pool.high_word;
      const bool second = tiles.task.pool_of(begin) != 0;
      const int end = min(second ? tiles.end : min(tiles.end, tiles.task.second_column),
                          begin + kInFlight * kScoreThreads);
      const int first = begin + thread_id();
      const int entries = (second ? end : min(end, tiles.first_end)) - first;
      int signs[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const std::byte* at = offset_by(signs_at, first + i * kScoreThreads, pool.entry_stride);
        signs[i] = i * kScoreThreads < entries ? load<int>(at) : -1;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) last = signs[i] >= 0 ? first + i * kScoreThreads : last;
      begin = end;
    }
    return last;
  }
};

// The largest magnitudes of a part's sums, for each of kSlices of their dims. In shared memory.
template <int kSlices>
struct PartPeaks {
  float of_head[kSlices][kHeads];

  // Every value warp calls this for its sums of 16 heads from `heads`. A barrier follows.
  template <int kCount>
  __device__ __forceinline__ void note(int slice, int heads, const float (&sums)[kCount]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float peak = row_peak(sums, half);
      if (lane_id() % 4 == 0) of_head[slice][heads + 8 * half + lane_id() / 4] = peak;
    }
  }

  // The factor on the sums of one of the block's heads, whether they are a part's or not.
  __device__ __forceinline__ float factor(const Results& results, int slice, int head,
                                          float normaliser) const {
    if (!results.partial()) return normaliser;
    float peak = 0;
#pragma unroll
    for (int i = 0; i < kSlices; ++i) peak = fmaxf(peak, of_head[i][head]);
    return results.partial_factor(first_head() + head, normaliser, peak * normaliser,
                                  slice == 0 && lane_id() % 4 == 0);
  }
};

// A scoring warp's softmax.
struct HeadSoftmax : LazySoftmax {
  float max_logit = -kInfinity;  // Of half lane % 2, if it is asked for.

  // Whether prepare() has work even where no key is absent.
  __device__ __forceinline__ static bool always_prepares(const TiledAttention& task) {
    return !(task.p.scale > 0) || task.outputs.max_logits;
  }

  // Returns the positive factor that turns the products into logits. mask(products) sets those of
  // absent keys to -inf.
  template <int kCount, typename Mask>
  __device__ __forceinline__ float prepare(const TiledAttention& task, float (&products)[kCount],
                                           Mask mask) {
    float factor = task.p.scale * kLog2E;
    if (!(factor > 0)) [[unlikely]] {
      scale_rows(products, {factor, factor});
      factor = 1;
    }
    mask(products);
    if (task.outputs.max_logits) {
      float top[2] = {-kInfinity, -kInfinity};
#pragma unroll
      for (int i = 0; i < kCount; ++i) top[half_of(i)] = fmaxf(top[half_of(i)], products[i]);
      top[0] = lanes_max<1, 4>(top[0]);
      top[1] = lanes_max<1, 4>(top[1]);
      max_logit = fmaxf(max_logit, (lane_id() % 2 == 0 ? top[0] : top[1]) * factor);
    }
    return factor;
  }

  // Writes the normalisers for the value warps, calls hand_over(), and writes the statistics.
  template <typename HandOver>
  __device__ __forceinline__ void finish(const Results& results, float* normalisers,
                                         HandOver hand_over) const {
    const int half = lane_id() % 2;
    const float totals[2] = {total(0), total(1)};
    const float weight = half == 0 ? totals[0] : totals[1];
    const float origin = half == 0 ? largest[0] : largest[1];
    const int head = first_head() + local_head(half);
    const float normaliser = results.normaliser(head, origin, weight);
    const bool writes = lane_id() % 4 == half;
    __syncwarp();
    if (writes) normalisers[local_head(half)] = normaliser;
    hand_over();
    if (writes) results.store_statistics(head, origin, weight, max_logit);
  }
};

// Instance<type, decoder>::describe(contents).
template <template <DType, Decoder> typename Instance, DType kType = DType::kBF16>
TiledKernel describe_for(const TileContents& contents) {
  if (contents.type != kType) return describe_for<Instance, DType::kF16>(contents);
  if (contents.decoder == Decoder::kCopy)
    return Instance<kType, Decoder::kCopy>::describe(contents);
  if (contents.decoder == Decoder::kAny) return Instance<kType, Decoder::kAny>::describe(contents);
  return Instance<kType, Decoder::kStaged>::describe(contents);
}

}  // namespace ixa::cuda::sparse_attention::heads64
