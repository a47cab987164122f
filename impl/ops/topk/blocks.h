// The steps that turn top-k over blocks, and top-k among candidates, into a plain ranking.
//
//   blocks:      PoolBlocks, a ranking, AppendKept
//   candidates:  ListCandidates, GatherCandidates, a ranking, PlaceWinners
#pragma once

#include "impl/core/candidates.h"
#include "impl/ops/topk/params.h"

namespace ixa {

IXA_INLINE int blocks_in(int length, const Divisor& block_size) {
  return static_cast<int>(block_size.quotient(length + block_size.value - 1));
}

// Writes each block's best score, which is NaN only if all of its scores are.
struct PoolBlocks {
  TopkParams p;
  OutRows best;               // [R, blocks] fp32.
  int32_t* kept = nullptr;    // [R] How many of the row's last blocks outrank the others,
  int32_t* others = nullptr;  // [R] and how many blocks come before those.

  IXA_INLINE void count(int64_t row, int blocks) const {
    kept[row] = smaller(p.keep_blocks, blocks);
    others[row] = blocks - smaller(p.keep_blocks, blocks);
  }
};

// Puts the kept blocks behind the winners among the others, which fill up to `places` entries.
struct AppendKept {
  int64_t rows = 0;
  OutTable<int32_t> blocks;
  int places = 0;
  const int32_t* kept = nullptr;
  const int32_t* others = nullptr;

  // The row's winners, before any entry is appended.
  IXA_INLINE int winners(int64_t row) const {
    const OutVector<int32_t> list = blocks.row(row);
    const auto holds_block = [&](int i) { return load<int32_t>(list.data + i * list.stride) >= 0; };
    int high = smaller(places, others[row]);
    if (high == 0 || holds_block(high - 1)) return high;
    int low = 0;
    while (low < high) {
      const int middle = low + (high - low) / 2;
      if (holds_block(middle)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
  // Entry `winners + i`.
  IXA_INLINE int32_t entry(int64_t row, int i) const {
    return i < kept[row] ? others[row] + i : -1;
  }
};

// The candidates that hold a score, with the sizes of their compact rows.
struct CandidateList : Candidates {
  int64_t width = 0;        // No compact row is longer.
  int32_t* lens = nullptr;  // [R]

  // Takes the list's memory from `workspace`. Only the shapes of `p` are used.
  static CandidateList in(Workspace& workspace, const TopkParams& p);
  static int64_t bytes(const TopkParams& p);
  static int64_t width_of(const TopkParams& p);
};

// Fills the list, and reports the faults of the rows' spans.
struct ListCandidates {
  int64_t rows = 0;
  RowSpans spans;
  IntTable candidates;
  CandidateList list;

  // For a row of `length` with `count` candidates, of which `last` is the highest.
  IXA_INLINE void finish(int64_t row, int length, int count, int64_t last) const {
    const int64_t size = list.block_size.value;
    const int64_t missing = count > 0 ? larger<int64_t>((last + 1) * size - length, 0) : 0;
    list.lens[row] = static_cast<int32_t>(count * size - missing);
  }
};

// Copies the candidates' scores into compact rows.
struct GatherCandidates {
  RankingParams p;
  CandidateList list;
  OutRows compact;

  IXA_INLINE void copy(int64_t row, const std::byte* scores, int64_t i) const {
    const int64_t position = list.position(row, static_cast<int>(i));
    if (compact.dtype == DType::kF32) {
      store(compact.row(row) + i * 4, load<uint32_t>(scores + position * 4));
    } else {
      store(compact.row(row) + i * 2, load<uint16_t>(scores + position * 2));
    }
  }
};

// Turns the winners of the compact rows into positions and slots.
struct PlaceWinners {
  RankingParams p;
  CandidateList list;

  // Where the ranking leaves the winners.
  IXA_INLINE const OutTable<int32_t>& winners() const { return p.indices ? p.indices : p.slots; }
  IXA_INLINE void place(int64_t row, int64_t request, int64_t i, const Faults& faults) const {
    const OutVector<int32_t> found = winners().row(row);
    const auto winner = load<int32_t>(found.data + i * found.stride);
    const int position = winner >= 0 ? list.position(row, winner) : -1;
    p.indices.row(row).set(i, position);
    if (!p.slots) return;
    p.slots.row(row).set(i, winner >= 0 ? p.map.at(row, request).slot(position, faults) : -1);
  }
};

#define IXA_DECLARE_BLOCK_STEPS                                  \
  void run_step(const Call& call, const PoolBlocks& step);       \
  void run_step(const Call& call, const AppendKept& step);       \
  void run_step(const Call& call, const ListCandidates& step);   \
  void run_step(const Call& call, const GatherCandidates& step); \
  void run_step(const Call& call, const PlaceWinners& step);

namespace cpu::portable::topk {
IXA_DECLARE_BLOCK_STEPS
}
namespace cuda::topk {
IXA_DECLARE_BLOCK_STEPS
}
#undef IXA_DECLARE_BLOCK_STEPS

template <typename Step>
void run_step(const Call& call, const Step& step) {
  IXA_ON_CUDA(if (call.device.is_cuda()) return cuda::topk::run_step(call, step);)
  cpu::portable::topk::run_step(call, step);
}

// The ranking of compact rows of scores. The list's pointers may be null when it is only sized.
RankingParams compact_ranking(const RankingParams& p, const CandidateList& list,
                              const Rows& compact);

// That ranking and PlaceWinners: all of top-k among candidates that follows the compact rows.
void select_from_compact(const Call& call, const RankingParams& p, const CandidateList& list,
                         const Rows& compact);

}  // namespace ixa
