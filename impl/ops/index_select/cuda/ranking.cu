// RankShortlists. A block takes a row, and holds its list in registers.
//
//   bin and count the entries, and locate the bin of the k-th highest
//   mark the positions of the entries above that bin in a bitmap
//   rank those inside it, the finalists, exactly, and mark the winners
//   list the marked positions in order, and write them
#include "impl/cuda/collectives/block.cuh"
#include "impl/cuda/ptx/bits.cuh"
#include "impl/cuda/ptx/hopper.cuh"
#include "impl/ops/index_select/shortlists.h"
#include "impl/ops/topk/cuda/select/binning.cuh"

namespace ixa::cuda::index_select {
namespace {

using topk::kBins;
using topk::LinearBinning;
using topk::thread_id;

constexpr int kThreads = 256;
constexpr int kResident = 4;
constexpr int kOwnBins = kBins / kThreads;
constexpr int kQuadPositions = 128;  // Of the bitmap, in a uint4.

// An entry's code is its bin above its position.
constexpr int kPositionBits = 21;
constexpr uint32_t kPositionMask = (1U << kPositionBits) - 1;
static_assert(kLongestListed <= kPositionMask && uint64_t{kBins} << kPositionBits == 1ULL << 32);

static_assert(32 * kThreads <= kShortestListed);

struct Located {
  int bin;
  int above;
  int inside;
};

// The bitmap follows it.
struct alignas(16) Shared {
  union {
    int counts[kBins];
    int winners[kMostListedK];
  };
  uint64_t finalists[kThreads];  // The higher wins: a rank_key, then the order of ties.
  int warp_totals[kThreads / kWarp];
  Located located;
  int finalist_count;

  __device__ __forceinline__ uint4* bitmap() { return reinterpret_cast<uint4*>(this + 1); }
  // `chosen` is 0 or 1, which needs no branch.
  __device__ __forceinline__ void mark(uint32_t position, uint32_t chosen) {
    atomicOr(reinterpret_cast<uint32_t*>(bitmap()) + position / 32, chosen << position % 32);
  }
};

// A thread's share of a list. The places past its end are in bin 0.
class Entries {
 public:
  __device__ __forceinline__ Entries(const Shortlist& list, int count)
      : list_(list), count_(count) {
    const uint32_t spare = 32 * threadIdx.x;  // Keeps the lanes to different words of the bitmap.
#pragma unroll
    for (int i = 0; i < kOwn; i += 2) {
      uint4 pair = {kF32NanBits, spare, kF32NanBits, spare};
      if (number(i) < count)
        pair = __ldcs(reinterpret_cast<const uint4*>(list.entries + number(i)));
      scores_[i] = pair.x;
      codes_[i] = pair.y;
      scores_[i + 1] = pair.z;
      codes_[i + 1] = pair.w;
    }
  }

  __device__ __forceinline__ void count(Shared& shared, const LinearBinning& binning) {
    for_each([&](int i) {
      const uint32_t bin = binning.biased_bin(bits_as<float>(scores_[i]));
      const bool exists = i % 2 == 0 || number(i) < count_;
      codes_[i] = exists ? codes_[i] + (bin << kPositionBits) : 0;
      atomicAdd(shared.counts + (codes_[i] >> kPositionBits), 1);
    });
  }

  // Marks those above the bin, and lists the finalists.
  __device__ __forceinline__ void divide(Shared& shared, uint32_t bin, bool prefer_large) const {
    uint32_t finalists = 0;
    for_each([&](int i) {
      shared.mark(codes_[i] & kPositionMask, codes_[i] >> kPositionBits > bin);
      if (codes_[i] >> kPositionBits == bin) finalists |= 1U << i;
    });
#pragma unroll 1
    for (; finalists != 0; finalists &= finalists - 1) {
      const auto [score, position] = list_.entries[number(__ffs(finalists) - 1)];
      shared.finalists[atomicAdd(&shared.finalist_count, 1)] =
          uint64_t{rank_key(score)} << 32 | (prefer_large ? position : kPositionMask - position);
    }
  }

 private:
  static constexpr int kOwn = 2 * ceil_div(Shortlist::kCapacity, 2 * kThreads);

  static __device__ __forceinline__ int number(int i) {
    return (i & -2) * kThreads + 2 * thread_id() + (i & 1);
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (i % 2 == 0 && i * kThreads >= count_) break;
      visit(i);
    }
  }

  const Shortlist& list_;
  int count_;
  uint32_t scores_[kOwn];
  uint32_t codes_[kOwn];  // Positions, until count().
};

// It holds three barriers.
__device__ __forceinline__ Located locate(Shared& shared, int k) {
  __syncthreads();
  alignas(16) int counts[kOwnBins];
  int own = 0;
#pragma unroll
  for (int i = 0; i < kOwnBins; i += 4) {
    const int4 four = reinterpret_cast<const int4*>(shared.counts + thread_id() * kOwnBins)[i / 4];
    memcpy(counts + i, &four, sizeof four);
    own += four.x + four.y + four.z + four.w;
  }
  const PrefixSum<int> sum = block_prefix_sum(own, shared.warp_totals);
  int reaching = sum.total - sum.before;
  if (reaching - own < k && k <= reaching) {
#pragma unroll
    for (int i = 0; i < kOwnBins; reaching -= counts[i++]) {
      if (k <= reaching)
        shared.located = {thread_id() * kOwnBins + i, reaching - counts[i], counts[i]};
    }
  }
  __syncthreads();
  return shared.located;
}

// It holds one barrier.
__device__ __forceinline__ void mark_best_finalists(Shared& shared, int count, int vacancies,
                                                    bool prefer_large) {
  __syncthreads();
  if (thread_id() >= count) return;
  const uint64_t own = shared.finalists[thread_id()];
  int better = 0;
#pragma unroll 1
  for (int i = 0; i < count; ++i) better += shared.finalists[i] > own;
  const auto order = static_cast<uint32_t>(own);
  shared.mark(prefer_large ? order : kPositionMask - order, better < vacancies);
}

// Each thread takes a run of the bitmap, of an odd length to spread the banks. It holds three
// barriers.
__device__ __forceinline__ void list_marked(Shared& shared, int quads) {
  const int run = ceil_div<unsigned>(quads, kThreads);
  const int begin = thread_id() * (run | 1);
  const int end = min(begin + (run | 1), quads);
  __syncthreads();
  int own = 0;
#pragma unroll 1
  for (int i = begin; i < end; ++i) {
    const uint4 quad = shared.bitmap()[i];
    own += __popc(quad.x) + __popc(quad.y) + __popc(quad.z) + __popc(quad.w);
  }
  int* entry = shared.winners + block_prefix_sum(own, shared.warp_totals).before + own;
#pragma unroll 1
  for (int i = end - 1; i >= begin; --i) {
    const uint4 quad = shared.bitmap()[i];
    uint32_t words[] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
    for (int j = 3; j >= 0; --j) {
#pragma unroll 1
      while (words[j] != 0) {
        const int bit = highest_bit(words[j]);
        words[j] ^= 1U << bit;
        *--entry = i * kQuadPositions + 32 * j + bit;
      }
    }
  }
  __syncthreads();
}

// The bulk kernel's pages are a power of two, and the table holds every position of a row. Usual
// slots take 32 bits, and a thread writes its slots again if any was unusual.
__device__ __forceinline__ void write_slots(const Shared& shared, const RankingParams& p,
                                            int64_t row, int64_t request, const Faults& faults) {
  const OutVector<int32_t> slots = p.slots.row(row);
  const IntTable& table = p.map.table;
  if (table && !table.wide && table.column_stride == 4 && slots.stride == 4) [[likely]] {
    const auto* pages = reinterpret_cast<const uint32_t*>(table.row(request).data);
    const int shift = p.map.page_size.shift;
    uint32_t highest = 0;
#pragma unroll 4
    for (int i = thread_id(); i < p.k; i += kThreads) {
      const uint32_t position = shared.winners[i];
      const uint32_t page = pages[position >> shift];
      highest = max(highest, page);
      reinterpret_cast<uint32_t*>(slots.data)[i] = page << shift | (position & ((1U << shift) - 1));
    }
    if (highest < smaller(p.map.page_count, (kInt32Max + 1) >> shift)) return;
  }
  const RowSlotMap map = p.map.at(row, request);
#pragma unroll 1
  for (int i = thread_id(); i < p.k; i += kThreads)
    slots.set(i, map.slot(shared.winners[i], faults));
}

// Memory would idle while the blocks rank, so each prefetches the list `rows_ahead` of its own.
__global__ void __launch_bounds__(kThreads, kResident)
    rank_shortlists(const __grid_constant__ RankShortlists step, const Faults faults,
                    int rows_ahead) {
  extern __shared__ __align__(16) std::byte shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const RankingParams& p = step.p;
  const int64_t row = blockIdx.x;
  const Shortlist& list = step.lists[row];
#pragma unroll
  for (int i = 0; i < kBins / 4; i += kThreads) {
    reinterpret_cast<int4*>(shared.counts)[i + thread_id()] = {};
  }
  if (thread_id() == 0) shared.finalist_count = 0;
  wait_for_inputs();
  release_dependents();
  const int count = list.count;
  const int64_t request = p.spans.requests.get(row, p.spans.first_request + row);
  const Shortlist& later = step.lists[smaller(row + rows_ahead, p.rows - 1)];
  const int later_count = row + rows_ahead < p.rows ? min(later.count, Shortlist::kCapacity) : 0;
  const auto leave = [&] {
    if (thread_id() == 0) *step.any_left = 1;
  };
  const auto binning = LinearBinning::over(list.cutoff, list.high - list.cutoff);
  const int quads = ceil_div<unsigned>(step.left_lens[row], kQuadPositions);
  if (count < p.k || count > Shortlist::kCapacity || binning.scale == 0) return leave();
  Entries entries(list, count);
#pragma unroll 1
  for (int i = thread_id(); i < quads; i += kThreads) shared.bitmap()[i] = {};
  __syncthreads();

  entries.count(shared, binning);
  if (warp_id() == 0 && later_count > 1 && elect_one()) {
    bulk_prefetch(later.entries, later_count / 2 * 2 * sizeof(Shortlist::Entry));
  }
  const auto [bin, above, inside] = locate(shared, p.k);
  if (bin == 0 || inside > kThreads) return leave();
  entries.divide(shared, bin, p.prefer_large);
  mark_best_finalists(shared, inside, p.k - above, p.prefer_large);
  list_marked(shared, quads);

  if (p.slots) write_slots(shared, p, row, request, faults);
  if (p.indices) {
    const OutVector<int32_t> indices = p.indices.row(row);
#pragma unroll 2
    for (int i = thread_id(); i < p.k; i += kThreads) indices.set(i, shared.winners[i]);
  }
  if (thread_id() == 0) step.left_lens[row] = -1;
}

}  // namespace

void run_step(const Call& call, const RankShortlists& step) {
  const auto quads = static_cast<int>(ceil_div(step.p.spans.max_length, kQuadPositions));
  static_assert(sizeof(Shared) + kLongestListed / 8 <= kSm90SharedBytes);
  const int bytes = sizeof(Shared) + quads * sizeof(uint4);
  launch<rank_shortlists>(call, {static_cast<unsigned>(step.p.rows), kThreads, bytes}, step,
                          call.faults, kResident * call.device.multiprocessors);
}

}  // namespace ixa::cuda::index_select
