// index_select as scoring and top-k over chunks of rows, as many at a time as the workspace holds.
// Among candidates, only their keys are scored, into compact rows.
#include "impl/ops/index_select/params.h"

#include <mutex>
#include <set>
#include <string>

#include "impl/ops/index_select/shortlists.h"
#include "impl/ops/topk/blocks.h"

namespace ixa {
namespace {

// With room for the C boundary to align it, the whole workspace stays within 256 MiB.
constexpr int64_t kPreferredBytes = (int64_t{256} << 20) - kWorkspaceAlignment;
// CPU scores should still be in cache when top-k reads them.
constexpr int64_t kPreferredCpuBytes = int64_t{32} << 20;
// Scoring reads keys once for about this many rows.
constexpr int64_t kGroupRows = 8;

int64_t score_row_bytes(const IndexSelectParams& p) {
  const int64_t width =
      p.selection.candidates ? CandidateList::width_of(p.selection) : p.scoring.spans.max_length;
  return Workspace::bytes_for<float>(larger<int64_t>(width, 1));
}

// Rows [first, first + count), with their scores at `scores`.
IndexSelectParams chunk_of(const IndexSelectParams& whole, int64_t first, int64_t count,
                           std::byte* scores) {
  IndexSelectParams chunk = whole.rows(first, count);
  const int64_t stride = score_row_bytes(whole);
  chunk.scoring.scores = {scores, {stride}, DType::kF32};
  chunk.selection.scores = {scores, {stride}, DType::kF32};
  chunk.selection.scores_are_scratch = !chunk.selection.values;
  return chunk;
}

IndexScoresParams compact_scoring(const IndexSelectParams& chunk, const CandidateList& list) {
  IndexScoresParams scoring = chunk.scoring;
  scoring.candidates = list;
  scoring.spans.lens = {reinterpret_cast<const std::byte*>(list.lens), sizeof(int32_t)};
  scoring.spans.max_length = scoring.width = list.width;
  return scoring;
}

// Calls visit(scoring, ranking) with a chunk's two steps, as far as shapes decide them.
template <typename Visit>
auto with_outline(const IndexSelectParams& chunk, Visit visit) {
  const TopkParams& selection = chunk.selection;
  if (!selection.candidates) return visit(chunk.scoring, selection);
  const CandidateList list = {{selection.block_size, selection.candidates.columns},
                              CandidateList::width_of(selection)};
  return visit(compact_scoring(chunk, list), compact_ranking(selection, list, selection.scores));
}

void run_chunk(Call call, const IndexSelectParams& chunk) {
  const TopkParams& selection = chunk.selection;
  if (!selection.candidates) {
    run(call, chunk.scoring);
    return run(call, selection);
  }
  const CandidateList list = CandidateList::in(call.workspace, selection);
  run_step(call, ListCandidates{selection.rows, selection.spans, selection.candidates, list});
  run(call, compact_scoring(chunk, list));
  select_from_compact(call, selection, list, selection.scores);
}

// The two steps run one after the other, so they share their own scratch.
int64_t bytes_for_rows(const Device& device, const IndexSelectParams& p, int64_t count) {
  const IndexSelectParams chunk = chunk_of(p, 0, count, nullptr);
  const int64_t list_bytes = p.selection.candidates ? CandidateList::bytes(chunk.selection) : 0;
  return count * score_row_bytes(p) + list_bytes +
         with_outline(chunk, [&](const auto& scoring, const auto& ranking) {
           return larger(workspace_size(device, scoring).preferred,
                         workspace_size(device, ranking).preferred);
         });
}

// The most rows that fit, by bisection: sizes never shrink as rows are added.
int64_t rows_that_fit(const Device& device, const IndexSelectParams& p, int64_t bytes) {
  int64_t low = 1;
  int64_t high = smaller(p.scoring.rows, bytes / score_row_bytes(p));
  if (bytes_for_rows(device, p, high) <= bytes) return high;
  while (low < high) {
    const int64_t middle = (low + high + 1) / 2;
    if (bytes_for_rows(device, p, middle) <= bytes) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

// Chunks of about one size, so that the last is no straggler, and of whole groups where one fits.
int64_t even_chunk_rows(int64_t rows, int64_t most) {
  if (most >= rows || most < kGroupRows) return most;
  const int64_t chunks = ceil_div(rows, most / kGroupRows * kGroupRows);
  return round_up(ceil_div(rows, chunks), kGroupRows);
}

int64_t rows_in_chunk(const Call& call, const IndexSelectParams& p) {
  // With the spare bytes an aligned 256 MiB holds a power of two of rows, rather than one fewer.
  const int64_t bytes = call.workspace.size + call.workspace.spare;
  return even_chunk_rows(p.scoring.rows, rows_that_fit(call.device, p, bytes));
}

void run_in_chunks(const Call& call, const IndexSelectParams& p) {
  const int64_t rows = p.scoring.rows;
  const int64_t chunk_rows = rows_in_chunk(call, p);
  Call inner = call;
  auto* scores = inner.workspace.take<std::byte>(chunk_rows * score_row_bytes(p));
  for (int64_t first = 0; first < rows; first += chunk_rows) {
    const IndexSelectParams chunk = chunk_of(p, first, smaller(chunk_rows, rows - first), scores);
    inner.faults = call.faults.from(first);
    run_chunk(inner, chunk);
  }
}

bool uses_shortlists([[maybe_unused]] const Call& call,
                     [[maybe_unused]] const IndexSelectParams& p) {
  IXA_ON_CUDA(if (call.device.is_cuda()) return cuda::index_select::suits_shortlists(call, p);)
  return false;
}

}  // namespace

IndexSelectParams IndexSelectParams::rows(int64_t first, int64_t count) const {
  IndexSelectParams part = {scoring, selection.from(first)};
  part.scoring.rows = part.selection.rows = count;
  part.scoring.query = scoring.query.from(first);
  part.scoring.query_scales = scoring.query_scales.from(first);
  part.scoring.weights.data = scoring.weights.row(first).data;
  part.scoring.spans = part.selection.spans = scoring.spans.from(first);
  return part;
}

WorkspaceSize workspace_size(const Device& device, const IndexSelectParams& p) {
  if (p.selection.empty()) return {};
  const int64_t minimum = bytes_for_rows(device, p, 1);
  const int64_t cap = device.is_cuda() ? kPreferredBytes : kPreferredCpuBytes;
  const int64_t rows = smaller(p.scoring.rows, ceil_div(cap, score_row_bytes(p)));
  return {minimum, larger(minimum, smaller(cap, bytes_for_rows(device, p, rows)))};
}

// The two kernels of the first chunk, joined by a plus. Callers may keep the text.
const char* kernel_name(const Call& call, const IndexSelectParams& p) {
  if (p.selection.empty()) return kNoKernel;
  if (uses_shortlists(call, p)) return "wgmma_bulk+shortlists";
  const IndexSelectParams chunk = chunk_of(p, 0, rows_in_chunk(call, p), nullptr);
  const std::string name = with_outline(chunk, [&](const auto& scoring, const auto& ranking) {
    return std::string(kernel_name(call, scoring)) + "+" + kernel_name(call, ranking);
  });
  static std::mutex mutex;
  static std::set<std::string> names;
  const std::lock_guard lock(mutex);
  return names.insert(name).first->c_str();
}

void run(const Call& call, const IndexSelectParams& p) {
  if (p.selection.empty()) return;
#ifdef IXA_HAVE_CUDA
  if (uses_shortlists(call, p)) {
    Call rest = call;
    const IndexSelectParams left = cuda::index_select::select_from_shortlists(rest, p);
    return run_in_chunks(rest, left);
  }
#endif
  run_in_chunks(call, p);
}

}  // namespace ixa
