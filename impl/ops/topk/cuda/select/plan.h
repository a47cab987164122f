// What the host settles from the shapes, and the launches that follow it.
#pragma once

#include <cuda/std/bit>

#include "impl/ops/topk/params.h"

namespace ixa::cuda::topk {

// Two wide blocks share an SM, so that one's loads hide the other's barriers. Four narrow ones do
// that better for many short rows. Only wide blocks form clusters.
inline constexpr int kWideThreads = 512;
inline constexpr int kNarrowThreads = 256;
inline constexpr int kResidentThreads = 1024;  // Of an SM, at 64 registers each.
inline constexpr int kMaxPartBits = 4;

inline constexpr int kQuadBits = 2;
inline constexpr int kQuad = 1 << kQuadBits;  // The scores of one vector load.
inline constexpr int kGranule = 32;           // Slices and segments meet at multiples of this.

// A thread lists a run of up to 32 scores, and a block's runs make a tile.
IXA_INLINE constexpr int tile_of(int threads) { return 32 * threads; }

// Blocks that must share SMs split a row only until its slices are this short.
inline constexpr int kLongSliceBits = 14;
// With SMs to spare, a row that leaves some of its team idle has slices up to this long.
inline constexpr int kShortSlice = 8192;
inline constexpr int kShortestSegment = 16384;

struct Plan {
  int threads = kWideThreads;
  int team_bits = 0;       // A row has a cluster of 2^team_bits blocks,
  int spare_bits = 0;      // of which 2^spare_bits could have an SM each.
  int solo_length = 2048;  // A row up to this long takes one block.
  int codes = 0;           // The scores whose bins shared memory holds.
  int list = 0;            // The entries of a block's list, or 0 if it has no room for all of them.

  // Without clusters, a row may be cut into 2^segment_bits segments that are ranked as rows of
  // their own. Their winners lie side by side, and `compact_lens` gets each row's count of those.
  int segment_bits = 0;
  int32_t* compact_lens = nullptr;

  // A table of contiguous int32 with pages of 2^page_shift is mapped in 32 bits, for the pages
  // below page_limit. Any other table has a negative shift.
  int page_shift = -1;
  uint32_t page_limit = 0;
  IntVector numbers[4] = {};  // The rows' lengths, starts, requests, and table starts or offsets.
  OutTable<int32_t> only_output = {};  // Contiguous indices or slots, if nothing else is asked for.
  // When the rows take turns on the SMs: how far ahead a block prefetches, or 0.
  int rows_ahead = 0;
  // Attention, which follows index_select, slows this kernel while it starts. It may then start
  // once the threshold is located, rather than as soon as the loads are under way.
  bool releases_late = false;
  bool discards = false;  // Whether L2 gives up the scores once they are read.

  // A row of this length uses the first 2^result blocks of its team. Exchanges grow dearer with
  // each block, so the best number goes as the length's square root: 2 at 4K, and 16 at 128K.
  IXA_INLINE int part_bits(int length) const {
    if (length <= solo_length) return 0;
    const int bits = ::cuda::std::bit_width(static_cast<uint32_t>(length - 1));
    return larger(smaller((bits - 9) >> 1, spare_bits), smaller(bits - kLongSliceBits, team_bits));
  }

  // Of every segment of a row but its last. It is at least k, so their winners leave no gaps.
  IXA_INLINE int segment_length(int length, int k) const {
    const int even = ((length - 1) >> segment_bits) + 1;
    return round_up(larger(larger(even, k), kShortestSegment), kGranule);
  }
};

// For blocks of plan.threads. A block's shared memory holds Shared, the codes, then the list.
int shared_bytes(const Plan& plan);
void launch_narrow(const Call& call, const RankingParams& p, const Plan& plan);
void launch_wide(const Call& call, const RankingParams& p, const Plan& plan);
// Whether the part of the GPU that the call's stream runs on has room for the plan's clusters.
bool team_fits(const Call& call, const RankingParams& p, const Plan& plan);

}  // namespace ixa::cuda::topk
