// The topk operator as rankings and the steps of blocks.h, on any device.
#include "impl/ops/topk/blocks.h"

namespace ixa {
namespace {

IntVector vector_of(const int32_t* data) {
  return {reinterpret_cast<const std::byte*>(data), sizeof(int32_t)};
}

constexpr int kScratchRowAlignment = 128;  // As RankingParams::scores_are_scratch asks.

int64_t row_bytes(int64_t width, DType dtype) {
  return round_up(width * size_of(dtype), kScratchRowAlignment);
}

OutRows take_rows(Workspace& workspace, int64_t rows, int64_t width, DType dtype) {
  const int64_t stride = row_bytes(width, dtype);
  return {workspace.take<std::byte>(rows * stride), {stride}, dtype};
}

Rows read_only(const OutRows& rows) { return {rows.data, {rows.stride[0]}, rows.dtype}; }

// A ranking of rows of scratch, with the options of `p` and no outputs yet.
RankingParams scratch_ranking(const RankingParams& p, const Rows& scores, const int32_t* lens,
                              int64_t width) {
  RankingParams ranking;
  ranking.rows = p.rows;
  ranking.scores = scores;
  ranking.spans.lens = vector_of(lens);
  ranking.spans.extent = ranking.spans.max_length = width;
  ranking.prefer_large = p.prefer_large;
  ranking.drop_neg_inf = p.drop_neg_inf;
  return ranking;
}

int most_blocks(const TopkParams& p) {
  return blocks_in(static_cast<int>(p.spans.max_length), p.block_size);
}

int64_t pool_bytes(const TopkParams& p) {
  return Workspace::bytes_for<std::byte>(p.rows * row_bytes(most_blocks(p), DType::kF32)) +
         2 * Workspace::bytes_for<int32_t>(p.rows);
}

RankingParams block_ranking(const PoolBlocks& pool) {
  const TopkParams& p = pool.p;
  const auto places = static_cast<int>(p.blocks.columns);
  RankingParams ranking = scratch_ranking(p, read_only(pool.best), pool.others, most_blocks(p));
  if (p.keep_blocks < places) {
    ranking.k = places - p.keep_blocks;
    ranking.indices = p.blocks;
    return ranking;
  }
  // The kept blocks leave no place for others, and compete among themselves.
  ranking.k = places;
  ranking.drop_neg_inf = false;
  ranking.spans.lens = vector_of(pool.kept);
  ranking.spans.starts = ranking.map.offsets = vector_of(pool.others);
  ranking.slots = p.blocks;
  return ranking;
}

void select_blocks(Call call, const TopkParams& p) {
  PoolBlocks pool = {.p = p,
                     .best = take_rows(call.workspace, p.rows, most_blocks(p), DType::kF32)};
  pool.kept = call.workspace.take<int32_t>(p.rows);
  pool.others = call.workspace.take<int32_t>(p.rows);
  run_step(call, pool);
  const RankingParams ranking = block_ranking(pool);
  run(call, ranking);
  if (ranking.k < p.blocks.columns) {
    run_step(call, AppendKept{p.rows, p.blocks, ranking.k, pool.kept, pool.others});
  }
}

int64_t gather_bytes(const TopkParams& p) {
  const int64_t stride = row_bytes(CandidateList::width_of(p), p.scores.dtype);
  return CandidateList::bytes(p) + Workspace::bytes_for<std::byte>(p.rows * stride);
}

void select_among_candidates(Call call, const TopkParams& p) {
  const CandidateList list = CandidateList::in(call.workspace, p);
  const OutRows compact = take_rows(call.workspace, p.rows, list.width, p.scores.dtype);
  run_step(call, ListCandidates{p.rows, p.spans, p.candidates, list});
  run_step(call, GatherCandidates{p, list, compact});
  select_from_compact(call, p, list, read_only(compact));
}

// The two rankings of a call as far as shapes decide them.
RankingParams outline_of_scores(const TopkParams& p) {
  if (!p.candidates) return p;
  const CandidateList list = {{p.block_size}, CandidateList::width_of(p)};
  return compact_ranking(p, list, {.dtype = p.scores.dtype});
}

RankingParams outline_of_blocks(const TopkParams& p) { return block_ranking({.p = p, .best = {}}); }

}  // namespace

TopkParams TopkParams::from(int64_t row) const {
  TopkParams rest = *this;
  rest.map = map.from(row);
  rest.indices = indices.from(row);
  rest.slots = slots.from(row);
  rest.values = values.from(row);
  rest.blocks = blocks.from(row);
  rest.candidates.data = advance(candidates.data, row * candidates.row_stride);
  return rest;
}

int64_t CandidateList::width_of(const TopkParams& p) {
  return smaller(p.candidates.columns * p.block_size.value, p.spans.max_length);
}

int64_t CandidateList::bytes(const TopkParams& p) {
  return Workspace::bytes_for<int32_t>(p.rows * p.candidates.columns) +
         Workspace::bytes_for<int32_t>(p.rows);
}

CandidateList CandidateList::in(Workspace& workspace, const TopkParams& p) {
  CandidateList list = {{p.block_size, p.candidates.columns}, width_of(p)};
  list.blocks = workspace.take<int32_t>(p.rows * list.columns);
  list.lens = workspace.take<int32_t>(p.rows);
  return list;
}

RankingParams compact_ranking(const RankingParams& p, const CandidateList& list,
                              const Rows& compact) {
  RankingParams ranking = scratch_ranking(p, compact, list.lens, list.width);
  ranking.k = p.k;
  ranking.indices = PlaceWinners{p, list}.winners();
  ranking.values = p.values;
  ranking.scores_are_scratch = !p.values && compact.aligned(kScratchRowAlignment);
  return ranking;
}

void select_from_compact(const Call& call, const RankingParams& p, const CandidateList& list,
                         const Rows& compact) {
  run(call, compact_ranking(p, list, compact));
  if (p.indices || p.slots) run_step(call, PlaceWinners{p, list});
}

// The blocks and the scores are ranked one after the other, so they share their scratch.
WorkspaceSize workspace_size(const Device& device, const TopkParams& p) {
  WorkspaceSize size;
  const auto serve = [&](int64_t own_bytes, const RankingParams& ranking) {
    const WorkspaceSize inner = workspace_size(device, ranking);
    size = {larger(size.minimum, own_bytes + inner.minimum),
            larger(size.preferred, own_bytes + inner.preferred)};
  };
  if (p.ranks_blocks()) serve(pool_bytes(p), outline_of_blocks(p));
  if (p.ranks_scores()) serve(p.candidates ? gather_bytes(p) : 0, outline_of_scores(p));
  return size;
}

const char* kernel_name(const Call& call, const TopkParams& p) {
  if (p.empty()) return kNoKernel;
  return kernel_name(call, p.ranks_scores() ? outline_of_scores(p) : outline_of_blocks(p));
}

void run(const Call& call, const TopkParams& p) {
  // The blocks go first, since the ranking of the scores may destroy them.
  if (p.ranks_blocks()) select_blocks(call, p);
  if (!p.ranks_scores()) return;
  if (p.candidates) return select_among_candidates(call, p);
  run(call, static_cast<const RankingParams&>(p));
}

}  // namespace ixa
