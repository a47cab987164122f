// The steps of blocks.h, a row to a task.
#include <algorithm>

#include "impl/cpu/runtime/threads.h"
#include "impl/ops/topk/blocks.h"

namespace ixa::cpu::portable::topk {
namespace {

template <DType kType>
float best_of(const std::byte* scores, int64_t begin, int64_t end) {
  auto best = bits_as<float>(kF32NanBits);
  uint32_t best_key = 0;
  for (int64_t i = begin; i < end; ++i) {
    const float score = load_float(scores, kType, i);
    const uint32_t key = rank_key(score);
    best = key > best_key ? score : best;
    best_key = larger(key, best_key);
  }
  return best;
}

void pool_row(const PoolBlocks& step, int64_t row, const Faults& faults) {
  const TopkParams& p = step.p;
  const RowSpan span = p.spans.at(row, faults);
  const int blocks = blocks_in(span.length, p.block_size);
  step.count(row, blocks);
  const auto best = p.scores.dtype == DType::kF32    ? best_of<DType::kF32>
                    : p.scores.dtype == DType::kBF16 ? best_of<DType::kBF16>
                                                     : best_of<DType::kF16>;
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t begin = block * p.block_size.value;
    const int64_t end = smaller<int64_t>(begin + p.block_size.value, span.length);
    store_float(step.best.row(row), DType::kF32, block, best(p.first_score(row, span), begin, end));
  }
}

void list_row(const ListCandidates& step, int64_t row, const Faults& faults) {
  const int length = step.spans.at(row, faults).length;
  const int blocks = blocks_in(length, step.list.block_size);
  const IntVector candidates = step.candidates.row(row);
  int32_t* const first = step.list.blocks + row * step.list.columns;
  int32_t* end = first;
  for (int64_t i = 0; i < step.candidates.columns; ++i) {
    const int64_t block = candidates[i];
    if (block >= 0 && block < blocks) *end++ = static_cast<int32_t>(block);
  }
  if (!std::is_sorted(first, end)) std::sort(first, end);
  end = std::unique(first, end);
  step.finish(row, length, static_cast<int>(end - first), end > first ? end[-1] : 0);
}

}  // namespace

void run_step(const Call& call, const PoolBlocks& step) {
  parallel_for(call.device, step.p.rows, 3.0 * step.p.rows * step.p.spans.max_length,
               [&](int64_t row) { pool_row(step, row, call.faults); });
}

void run_step(const Call& call, const AppendKept& step) {
  parallel_for(call.device, step.rows, 50.0 * step.rows, [&](int64_t row) {
    const int winners = step.winners(row);
    for (int i = 0; winners + i < step.blocks.columns; ++i) {
      step.blocks.row(row).set(winners + i, step.entry(row, i));
    }
  });
}

void run_step(const Call& call, const ListCandidates& step) {
  parallel_for(call.device, step.rows, 10.0 * step.rows * step.candidates.columns,
               [&](int64_t row) { list_row(step, row, call.faults); });
}

void run_step(const Call& call, const GatherCandidates& step) {
  parallel_for(call.device, step.p.rows, 4.0 * step.p.rows * step.list.width, [&](int64_t row) {
    const int length = step.list.lens[row];
    if (length == 0) return;
    const std::byte* scores = step.p.first_score(row, step.p.spans.at(row, Faults{}));
    for (int i = 0; i < length; ++i) step.copy(row, scores, i);
  });
}

void run_step(const Call& call, const PlaceWinners& step) {
  parallel_for(call.device, step.p.rows, 15.0 * step.p.rows * step.p.k, [&](int64_t row) {
    const int64_t request = step.p.spans.at(row, Faults{}).request;
    for (int i = 0; i < step.p.k; ++i) step.place(row, request, i, call.faults);
  });
}

}  // namespace ixa::cpu::portable::topk
