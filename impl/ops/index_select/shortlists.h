// Selection in a long prefill, which writes and reads only the scores that come close to winning.
//
//   1. score one key of every kSampleStep
//   2. ChooseCutoffs: from that sample, a score that somewhat more than k keys very likely reach
//   3. score every key, and append those that reach the cutoff to the row's Shortlist
//   4. RankShortlists: write the winners of each row whose list holds them all
//
// The rows that are left over are scored and ranked whole, so no result depends on the sample.
#pragma once

#include <cmath>

#include "impl/core/shortlist.h"
#include "impl/ops/index_select/params.h"

namespace ixa::cuda::index_select {

inline constexpr int kSampleBits = 6;
inline constexpr int kSampleStep = 1 << kSampleBits;
// A shorter row is ranked whole for less than its sample and its list would cost.
inline constexpr int kShortestListed = 24576;
// A longer row's bitmap would not fit shared memory.
inline constexpr int kLongestListed = 3 << 19;
// The list of a higher k would too often overflow.
inline constexpr int kMostListedK = 2304;

// The cutoff's rank in the sample: four deviations beyond the winners that a sample holds.
inline int cutoff_rank(int k) {
  const double winners = static_cast<double>(k) / kSampleStep;
  return static_cast<int>(winners + 4 * std::sqrt(winners)) + 2;
}

// Starts each row's list, and reports the faults of the rows' spans.
struct ChooseCutoffs {
  int64_t rows = 0;
  RowSpans spans;
  Rows sample;  // fp32.
  int rank = 0;
  Shortlist* lists = nullptr;
  int32_t* listed_lens = nullptr;  // [R] 0 for a row that is short, or that ties would flood.
  int32_t* left_lens = nullptr;    // [R] Every row's length.
  int32_t* any_left = nullptr;     // Set to 0, unless it is null.
};

// Sets left_lens to -1 for each row that it writes, and any_left to 1 if it leaves one.
struct RankShortlists {
  RankingParams p;  // Without scores, and with listed_lens in its spans.
  const Shortlist* lists = nullptr;
  int32_t* left_lens = nullptr;
  int32_t* any_left = nullptr;
};

void run_step(const Call& call, const ChooseCutoffs& step);
void run_step(const Call& call, const RankShortlists& step);

// Whether shortlists serve the call, and repay their launches.
bool suits_shortlists(const Call& call, const IndexSelectParams& p);

// Writes the rows that shortlists settle, and returns the selection of the others. Their lengths
// are taken from the call's workspace.
IndexSelectParams select_from_shortlists(Call& call, const IndexSelectParams& p);

}  // namespace ixa::cuda::index_select
