// The order of the steps in shortlists.h, and their memory.
#include "impl/ops/index_select/shortlists.h"

#include "impl/ops/index_scores/cuda/kernels.cuh"

namespace ixa::cuda::index_select {
namespace {

// Chunks must spare top-k this many scores to repay their launches.
constexpr int64_t kLeastSparedScores = 1 << 25;

IntVector vector_of(const int32_t* data) {
  return {reinterpret_cast<const std::byte*>(data), sizeof(int32_t)};
}

int64_t sample_row_bytes(const IndexSelectParams& p) {
  return Workspace::bytes_for<float>(p.scoring.spans.max_length >> kSampleBits);
}

// Two lengths for each of the call's rows come first, and whether any is left over.
int64_t rows_that_fit(const Call& call, const IndexSelectParams& p) {
  const int64_t room = call.workspace.size - 2 * Workspace::bytes_for<int32_t>(p.scoring.rows + 1);
  return smaller(p.scoring.rows, room / (sample_row_bytes(p) + int64_t{sizeof(Shortlist)}));
}

IndexScoresParams sampling_of(IndexScoresParams scoring) {
  scoring.sample_bits = kSampleBits;
  scoring.skip_up_to = kShortestListed - 1;
  return scoring;
}

// The notes on a chunk's rows; see ChooseCutoffs.
struct Notes {
  int32_t* listed_lens;
  int32_t* left_lens;
  int32_t* any_left;  // Of the whole call.
  bool is_first;
};

void run_chunk(Call call, IndexSelectParams chunk, const Notes& notes) {
  const auto [listed_lens, left_lens, any_left, is_first] = notes;
  IndexScoresParams& scoring = chunk.scoring;
  const int64_t stride = sample_row_bytes(chunk);
  auto* lists = call.workspace.take<Shortlist>(scoring.rows);
  auto* sample = call.workspace.take<std::byte>(scoring.rows * stride);

  scoring.scores = {sample, {stride}, DType::kF32};
  index_scores::run_wgmma_gather({call.device, call.stream, {}, Faults{}}, sampling_of(scoring));
  run_step(call, ChooseCutoffs{.rows = scoring.rows,
                               .spans = scoring.spans,
                               .sample = {sample, {stride}, DType::kF32},
                               .rank = cutoff_rank(chunk.selection.k),
                               .lists = lists,
                               .listed_lens = listed_lens,
                               .left_lens = left_lens,
                               .any_left = is_first ? any_left : nullptr});
  scoring.spans.lens = chunk.selection.spans.lens = vector_of(listed_lens);
  scoring.shortlists = lists;
  index_scores::run_wgmma_bulk(call, scoring);
  run_step(call, RankShortlists{chunk.selection, lists, left_lens, any_left});
}

}  // namespace

bool suits_shortlists(const Call& call, const IndexSelectParams& p) {
  const IndexScoresParams& scoring = p.scoring;
  const TopkParams& selection = p.selection;
  const bool picks_alone = selection.ranks_scores() && !selection.values &&
                           !selection.ranks_blocks() && !selection.candidates;
  const int64_t rows = rows_that_fit(call, p);
  const int64_t spared = rows * (scoring.spans.max_length - kShortestListed);
  // Room for kSampleStep samples is room for one whole row, which the rows left over need.
  const bool repays = scoring.is_prefill() && rows >= kSampleStep && spared >= kLeastSparedScores;
  return picks_alone && repays && selection.k <= kMostListedK &&
         scoring.spans.max_length <= kLongestListed && scoring.key_format.code == Code::kFp8 &&
         index_scores::suits_wgmma_bulk(call.device, scoring) &&
         index_scores::suits_wgmma_gather(call.device, scoring);
}

IndexSelectParams select_from_shortlists(Call& call, const IndexSelectParams& p) {
  const int64_t rows = p.scoring.rows;
  const int64_t chunk_rows = ceil_div(rows, ceil_div(rows, rows_that_fit(call, p)));
  auto* left_lens = call.workspace.take<int32_t>(rows + 1);
  int32_t* any_left = left_lens + rows;
  Call inner = call;
  auto* listed_lens = inner.workspace.take<int32_t>(rows);
  for (int64_t first = 0; first < rows; first += chunk_rows) {
    inner.faults = call.faults.from(first);
    run_chunk(inner, p.rows(first, smaller(chunk_rows, rows - first)),
              {listed_lens, left_lens + first, any_left, first == 0});
  }
  IndexSelectParams left = p;
  left.scoring.spans.lens = left.selection.spans.lens = vector_of(left_lens);
  left.scoring.has_keys = any_left;
  left.selection.skips_negative_lens = true;
  return left;
}

}  // namespace ixa::cuda::index_select
